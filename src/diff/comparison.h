// Comparing two arrays of values, and measuring how far apart they are.
#pragma once

#include <string_view>

#include "diff/distance.h"

namespace unquant {

/// Whether values of these types can be compared at all.
bool comparable(DType a, DType b);

/// `isa` names the instruction set. Counts do not depend on it; the rest agrees to six digits.
Distance compare(const Side& a, const Side& b, u64 count, const Tolerance& tolerance,
                 std::string_view isa);

}  // namespace unquant
