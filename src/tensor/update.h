// What an adapter adds to a tensor. Like a recipe, it says where the numbers are and holds none.
#pragma once

#include <bit>
#include <memory>
#include <mutex>
#include <optional>

#include "safetensors/header.h"

namespace unquant {

struct Factors;

/// A stack of low-rank matrices B·A, or of their transposes. Matrix e takes the rows of A from
/// e * rank on, and the columns e, e + matrices, e + 2 * matrices and so on of B; or, if they are
/// `grouped`, its columns from e * rank on.
struct Product {
  const StoredTensor* a = nullptr;
  const StoredTensor* b = nullptr;  ///< Null for a bias, whose product is `a` itself, as one row.
  u64 rank = 1;
  u64 matrices = 1;
  u64 rows = 1;  ///< Of each matrix, after any transposing.
  u64 columns = 0;
  bool transposed = false;
  const StoredTensor* magnitude = nullptr;  ///< DoRA's norm for each output feature.
  bool grouped = false;

  /// The stored values, for as long as some worker uses them.
  struct Cache {
    std::mutex mutex;
    std::weak_ptr<Factors> factors;
  };
  std::unique_ptr<Cache> cache = std::make_unique<Cache>();
};

/// W + scale * product, in F32.
struct Update {
  std::shared_ptr<const Product> product;
  float scale = 1;
  u64 first_row = 0;  ///< Of the stack. Not 0 for an expert that is a tensor of its own.
  std::optional<u64> only_matrix{};  ///< Set if the product is for one expert of a stacked tensor.
  bool rescales = product->magnitude != nullptr;  ///< To the magnitudes, after the sum.
};

/// Calls `visit(name, value)` for everything that decides an update's values, as for a recipe.
void for_each_field(const Update& update, const auto& visit) {
  const Product& product = *update.product;
  for (const StoredTensor* tensor : {product.a, product.b, product.magnitude}) {
    if (tensor) visit("factor", *tensor);
  }
  for (const u64 number :
       {product.rank, product.matrices, product.rows, product.columns, u64{product.transposed},
        u64{product.grouped}, update.first_row, update.only_matrix.value_or(UINT64_MAX),
        u64{std::bit_cast<u32>(update.scale)}})
    visit("update", number);
}

}  // namespace unquant
