#pragma once

#include "decode/slice.h"

namespace unquant {

/// Decodes `rect` one element at a time into `out`, row after row (column after column if the slice
/// is transposed). Alone among the kernels, it settles NaN bits and overflow.
Anomalies decode_reference(const Slice& slice, const Rect& rect, const Output& output, void* out);

}  // namespace unquant
