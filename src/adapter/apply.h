// Applying adapters to a model. This only edits the descriptions of its tensors; the sums are made
// as they are read.
#pragma once

#include <functional>

#include "adapter/adapter.h"
#include "model/model.h"

namespace unquant {

struct MergeReport {
  /// How many of the base's tensors one adapter has changed.
  struct Entry {
    std::string path;
    double strength = 1;
    u64 updated = 0;
    u64 replaced = 0;
    u64 unselected = 0;  ///< Tensors that it would change, but that are not selected.
  };

  std::vector<Entry> adapters;
  bool untied = false;
  std::optional<u64> vocab_size;         ///< Set if an adapter has resized the vocabulary.
  std::optional<std::string> new_class;  ///< Set if an adapter has brought a head of its own.
};

/// Whether two tensors of floats, of one shape, are equal throughout.
using SameValues = std::function<bool(const OutputTensor&, const OutputTensor&)>;

/// Reports every adapter tensor that matches no tensor of the base. `model` points into `adapters`
/// afterwards, so they must live for as long as it is used.
MergeReport apply_adapters(std::span<const Adapter> adapters, Model& model, ModelLoader& loader,
                           const SameValues& same_values, Findings& findings);

}  // namespace unquant
