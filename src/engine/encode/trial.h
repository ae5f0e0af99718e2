// Encoding a little of a weight with and without its adapters' update, to see how much of it lasts.
#pragma once

#include "base/finding.h"
#include "tensor/encoding.h"

namespace unquant::encode {

/// d is the update of an element, and m is how far its rounded value moves.
struct UpdateTrial {
  double update_squares = 0;   ///< The sum of d^2,
  double update_products = 0;  ///< of m * d,
  double variance = 0;         ///< and of (m * d)^2, which bounds the variance of that sum.

  UpdateTrial& operator+=(const UpdateTrial& other) {
    update_squares += other.update_squares;
    update_products += other.update_products;
    variance += other.variance;
    return *this;
  }
};

/// Whether a trial has to read the whole weight, because a scale depends on all of it.
bool needs_whole_weight(const Encoding& weight);

/// Tries one strip of a weight that has no reference. The sums stand for the whole weight.
UpdateTrial try_update(const Encoding& weight, const Policy& policy);

}  // namespace unquant::encode
