// Does a model agree with its own config? Loaders fill what is missing at random, and only warn.
//
// Where the model has a schema, that decides. The rules here guess from names for the rest: none is
// about one architecture, and a rule whose key is absent is skipped.
#pragma once

#include "base/finding.h"
#include "checkpoint/config.h"
#include "checkpoint/weight_set.h"
#include "model/conformance.h"
#include "model/dimensions.h"
#include "model/outline.h"

namespace unquant {

/// Finds weights that have no elements. It needs no config, so it applies to an adapter too.
std::vector<Finding> find_empty_weights(std::span<const OutputTensor> tensors);

/// The finding is mild unless the head is certain to be needed.
std::optional<Finding> find_missing_head(std::span<const std::string_view> names,
                                         const Config& config, bool is_component);

struct Suspect {
  std::span<const OutputTensor> tensors;
  std::span<const std::string> dropped_biases;  ///< They were all zero, so none is missed.
  const Embeddings& embeddings;
  const Config& config;
  const Conformance* conformance;  ///< Null if the model has no schema.
  bool is_component;               ///< Of a pipeline, or of a model that computes embeddings.
};

/// A finding is mild if the model loads and is right in spite of it.
std::vector<Finding> find_contradictions(const Suspect& model);

}  // namespace unquant
