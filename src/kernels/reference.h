#pragma once

#include <vector>

#include "kernels/slice.h"

namespace unquant {

/// Whether kernels may decode `rect` of `slice`. They check none of this themselves, except that
/// builds with assertions, such as the sanitizer builds, assert it before every kernel.
bool meets_preconditions(const Slice& slice, const Rect& rect);

/// Under `Packing::rotated`: the group of codes that starts at `column`, times a Hadamard matrix.
/// That is a Kronecker power of the 4 by 4 matrix with -1 on its anti-diagonal and 1 elsewhere.
std::vector<i32> rotated_sums(const Slice& slice, u64 row, u64 column);

/// Decodes `rect` one element at a time into `out`, row after row (column after column if the slice
/// is transposed). Alone among the kernels, it settles NaN bits and overflow.
Anomalies decode_reference(const Slice& slice, const Rect& rect, const Output& output, void* out);

}  // namespace unquant
