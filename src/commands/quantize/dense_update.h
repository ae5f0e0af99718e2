#pragma once

#include "commands/quantize/weight.h"

namespace unquant::encode {

/// For a weight that is dense in REF: gives `count` of its `stored` elements DENSE's `values`. One
/// that is unchanged keeps its bits. Throws `Error` if a changed one is not finite, or overflows.
void update_dense(const Weight& weight, const u8* values, u64 count, u8* stored);

}  // namespace unquant::encode
