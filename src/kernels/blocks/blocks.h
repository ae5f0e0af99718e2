// Codes in `Packing::blocks`, which carry their own scales: the quantized types of GGUF.
//
//   value = code * (scale * slice's scale) + bias + slice's bias
//
// where `layouts.h` says what the first three are. A slice's grids have one cell, if it has any.
#pragma once

#include <optional>
#include <string_view>

#include "base/dtype.h"
#include "kernels/slice.h"

namespace unquant {

constexpr Coding coding_of(const BlockType& type) {
  return {Element::integer, Packing::blocks, 8 * type.bytes, 0, static_cast<u32>(type.kind),
          type.values};
}

/// Like `decode_on_cpu`. The blocks must have passed `find_bad_block_scale`.
Anomalies decode_blocks(const Slice& slice, const Rect& rect, const Output& output, void* out);

/// Like `decode_reference`: value by value.
Anomalies decode_blocks_plainly(const Slice& slice, const Rect& rect, const Output& output,
                                void* out);

/// Like `SimdTarget::decode`, for slices with no bias, and with no scale unless they are NVFP4.
using BlockKernel = bool (*)(const Slice& slice, const Rect& rect, DType dtype, void* out);

/// Null if there is none for this instruction set.
BlockKernel block_kernel(std::string_view isa);

/// The first scale that is not finite, in the blocks of `rect`.
std::optional<float> find_bad_block_scale(const Slice& slice, const Rect& rect);

}  // namespace unquant
