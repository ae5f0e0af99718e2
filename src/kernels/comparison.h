// Comparing two arrays of values, and measuring how far apart they are.
#pragma once

#include <string_view>

#include "base/dtype.h"

namespace unquant {

struct Tolerance {
  bool exact = false;  ///< A value does not match its own rounding.
  double absolute = 0;
  double relative = 0;
};

/// The sums leave out pairs with a value that is not finite.
struct Distance {
  u64 differing = 0;
  double largest_error = 0;
  double squared_error = 0;
  double squared_a = 0;
  double squared_b = 0;
  double product = 0;

  Distance& operator+=(const Distance& other);

  /// Relative to B.
  double relative_rms() const;
  double cosine() const;
};

/// Values to compare.
struct Side {
  const u8* values;
  DType dtype;
};

/// Whether values of these types can be compared at all.
bool comparable(DType a, DType b);

/// `isa` names the instruction set. Counts do not depend on it; the rest agrees to six digits.
Distance compare(const Side& a, const Side& b, u64 count, const Tolerance& tolerance,
                 std::string_view isa);

// The usual case of a comparison, in F32 vectors.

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
