// Showing repeated layers once: model.layers.{0..60}.mlp.up_proj.weight
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/integers.h"

namespace unquant {

struct Foldable {
  std::string_view name;
  std::string traits;  ///< Only items with equal traits fold together.
};

struct Fold {
  std::string name;
  size_t first;  ///< The position of one of its items.
  u64 count;
};

/// Folds the numbers in names exactly: a fold stands for every combination of its ranges.
/// Sorted by name, leaving the numbers aside.
std::vector<Fold> fold_names(std::span<const Foldable> items);

}  // namespace unquant
