#pragma once

#include "core/dtype.h"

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

}  // namespace unquant
