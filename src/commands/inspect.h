// The `inspect` command.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/integers.h"
#include "model/model.h"

namespace unquant {

// Folding shows repeated layers on one line: model.layers.{0..60}.mlp.up_proj.weight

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

struct InspectOptions {
  Path source;
  ModelOptions model;
  TypeOptions types;
};

struct Totals {
  u64 tensors = 0;
  u64 parameters = 0;
  u64 stored_bytes = 0;
  u64 dense_bytes = 0;
  u64 undecodable_bytes = 0;  ///< Stored bytes whose parameters cannot be counted.

  double bits_per_weight() const {
    return 8 * static_cast<double>(stored_bytes - undecodable_bytes) /
           static_cast<double>(parameters);
  }
};

struct InspectedSet {
  const ModelSet* set = nullptr;
  DType decoded_type = DType::BF16;
  std::vector<DType> types;  ///< What each of the set's tensors would become.
  Totals totals;
  std::map<std::string, Totals> formats;
};

struct InspectReport {
  std::unique_ptr<Model> model;
  std::vector<InspectedSet> sets;
};

InspectReport inspect(const InspectOptions& options, Findings& findings);

/// A recipe's format, or the stored type of a dense tensor.
std::string format_of(const OutputTensor& tensor);

/// The stored tensors that the selection leaves, by file and offset.
std::vector<const StoredTensor*> stored_tensors(const ModelSet& set);

}  // namespace unquant
