// Codes in `Packing::blocks`, which carry their own scales.
#pragma once

#include <optional>

#include "decode/slice.h"

namespace unquant {

/// Like `decode_on_cpu`.
Anomalies decode_blocks(const Slice& slice, const Rect& rect, const Output& output, void* out);

/// The first scale that is not finite, in the blocks of `rect`.
std::optional<float> find_bad_block_scale(const Slice& slice, const Rect& rect);

}  // namespace unquant
