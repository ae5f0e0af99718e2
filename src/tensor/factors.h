// The values of one product's stored tensors, in F32 and laid out for the kernel.
#pragma once

#include "kernels/low_rank.h"
#include "tensor/output_tensor.h"

namespace unquant {

struct Factors {
  explicit Factors(const Product& source);

  LowRank of_matrix(u64 matrix, float scale) const;

  const Product& product;
  std::vector<float> left;
  std::vector<float> right;
  std::vector<float> magnitudes;

  /// DoRA's m ÷ n, where the features are columns and so take a pass over the whole tensor. The
  /// first worker to need them makes that pass.
  std::mutex ratios_mutex;
  std::vector<float> column_ratios;
};

/// Reads a product's factors, or shares those that another worker holds. Any thread may call it.
std::shared_ptr<Factors> load_factors(const Product& product);

}  // namespace unquant
