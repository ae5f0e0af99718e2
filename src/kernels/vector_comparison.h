// The usual case of a comparison, in F32 vectors.
#pragma once

#include <string_view>

#include "kernels/comparison.h"

namespace unquant {

/// Short enough that sums in F32 lose nothing that a report shows.
inline constexpr u64 comparison_block = 2048;
inline constexpr u64 comparison_step = 16;

/// For up to a block of F32, F16 or BF16 values, in whole steps. Returns false if F32 arithmetic
/// cannot settle it: a value is not finite, is extreme, or lies at the edge of the tolerance.
using VectorComparison = bool (*)(const Side& a, const Side& b, u64 count,
                                  const Tolerance& tolerance, Distance& result);

/// Null if there is none for this instruction set.
VectorComparison vector_comparison(std::string_view isa);

}  // namespace unquant
