// Applying adapters to a model. This only edits the descriptions of its tensors; the sums are made
// as they are read.
#pragma once

#include <functional>

#include "adapter/adapter.h"
#include "model/model.h"

namespace unquant {

struct MergeReport {
  /// Counts of the base's tensors.
  struct Entry {
    std::string path;
    u64 updated = 0;
    u64 replaced = 0;
    u64 unselected = 0;  ///< Those that would be either, but are not written.
  };

  std::vector<Entry> adapters;
  bool untied = false;
  std::optional<u64> vocab_size;  ///< If it has changed.
};

/// Whether two tensors of floats, of one shape, are equal throughout.
using SameValues = std::function<bool(const OutputTensor&, const OutputTensor&)>;

/// Reports every tensor of an adapter that finds no place. The adapters must outlive the model's
/// use.
MergeReport apply_adapters(std::span<const Adapter> adapters, Model& model, ModelLoader& loader,
                           const SameValues& same_values, Findings& findings);

}  // namespace unquant
