// The SIMD kernels, one build of them for each instruction set.
#pragma once

#include <span>
#include <string_view>

#include "kernels/slice.h"

namespace unquant {

struct SimdTarget {
  std::string_view name;

  /// Like `decode_reference`. Returns false, leaving `out` to be redone, if any value is not
  /// finite. Output rows are `pitch` elements apart.
  bool (*decode)(const Slice& slice, const Rect& rect, DType dtype, void* out, u64 pitch);
};

/// Those that this processor runs, best first. Older processors have none.
std::span<const SimdTarget> simd_targets();

}  // namespace unquant
