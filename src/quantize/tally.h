// What encoding did to some elements. x is DENSE's value, r is REF's, and y is the output's.
#pragma once

#include <cmath>
#include <limits>

#include "core/integers.h"

namespace unquant::encode {

struct Tally {
  u64 codes = 0;
  u64 codes_changed = 0;
  u64 groups_refitted = 0;
  u64 clipped = 0;

  double value_squares = 0;    ///< The sum of x^2,
  double error_squares = 0;    ///< of (y - x)^2,
  double update_squares = 0;   ///< of (x - r)^2,
  double update_products = 0;  ///< and of (y - r)(x - r).

  double relative_error() const {
    return error_squares == 0 ? 0 : std::sqrt(error_squares / value_squares);
  }

  /// How much of the way from r to x the output goes. NaN if no element is changed.
  double update_kept() const {
    return update_squares > 0 ? update_products / update_squares
                              : std::numeric_limits<double>::quiet_NaN();
  }

  Tally& operator+=(const Tally& other) {
    codes += other.codes;
    codes_changed += other.codes_changed;
    groups_refitted += other.groups_refitted;
    clipped += other.clipped;
    value_squares += other.value_squares;
    error_squares += other.error_squares;
    update_squares += other.update_squares;
    update_products += other.update_products;
    return *this;
  }
};

/// What rounding does to the changed elements among a few, in the terms of `Tally`.
struct UpdateSample {
  double value_squares = 0;  ///< Of all the elements, changed or not.
  double update_squares = 0;
  double update_products = 0;

  /// The squared rounding errors, and what they would be if x lay anywhere between two codes.
  /// Neither counts an element whose r is zero, since weights crowd around zero in any case.
  double error_squares = 0;
  double even_error_squares = 0;

  /// Adds a sample that stands for `times` as many elements as it has.
  void add(const UpdateSample& other, double times) {
    value_squares += times * other.value_squares;
    update_squares += times * other.update_squares;
    update_products += times * other.update_products;
    error_squares += times * other.error_squares;
    even_error_squares += times * other.even_error_squares;
  }
};

}  // namespace unquant::encode
