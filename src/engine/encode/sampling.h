// Encoding a little of a weight, to see how much of a fine-tuning lasts.
#pragma once

#include "base/finding.h"
#include "kernels/encode/kernels.h"
#include "tensor/encoding.h"

namespace unquant::encode {

/// Whether a sample needs a little of every stored row, and so costs as much as the whole weight.
bool is_permuted(const Encoding& weight);

/// A part of a weight. Its sums are scaled up to the size of the whole.
struct Spot {
  u64 units = 0;     ///< About so many values,
  double place = 0;  ///< from this far through the weight: at least 0, and less than 1.
};

/// For a weight that has a reference.
UpdateSample sample_weight(const Encoding& weight, Spot spot, const Policy& policy);

/// A sum that is known from a sample.
struct Estimate {
  double sum = 0;
  double variance = 0;

  void add(double term) { *this += {term, term * term}; }

  Estimate& operator+=(const Estimate& other) {
    sum += other.sum;
    variance += other.variance;
    return *this;
  }
};

/// An update d makes x of an element, which is rounded to y. Without it, it would be rounded to r.
struct UpdateTrial {
  double value_squares = 0;   ///< The sum of x^2,
  double update_squares = 0;  ///< of d^2,
  double error_squares = 0;   ///< of (r - x)^2,
  Estimate update_products;   ///< of (y - r) * d,
  Estimate gain;              ///< and of (r - x)^2 - (y - x)^2.

  UpdateTrial& operator+=(const UpdateTrial& other) {
    value_squares += other.value_squares;
    update_squares += other.update_squares;
    error_squares += other.error_squares;
    update_products += other.update_products;
    gain += other.gain;
    return *this;
  }
};

/// Whether the weight's values depend on a scale that only all of them together can tell.
bool has_wide_scale(const Encoding& weight);

/// Where a trial takes such a scale from.
enum class WideScales : u8 { from_sample, from_whole_weight };

/// Encodes a weight that has no reference both with and without its adapters' update.
UpdateTrial try_update(const Encoding& weight, Spot spot, WideScales scales, const Policy& policy);

}  // namespace unquant::encode
