#pragma once

#include "decode/slab.h"

namespace unquant {

/// Decodes `rect` one element at a time into `out`, row after row (column after column if the slab
/// is transposed). Alone among the kernels, it settles NaN bits and overflow.
Anomalies decode_reference(const Slab& slab, const Rect& rect, const Output& output, void* out);

}  // namespace unquant
