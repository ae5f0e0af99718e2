// Does a model agree with its own config? Loaders fill what is missing at random, and only warn.
//
// No rule is about one architecture, and a rule whose key is absent is skipped.
#pragma once

#include "base/finding.h"
#include "checkpoint/config.h"
#include "checkpoint/weight_set.h"
#include "model/dimensions.h"
#include "model/outline.h"

namespace unquant {

/// Finds weights that have no elements. It needs no config, so it applies to an adapter too.
std::vector<Finding> find_empty_weights(std::span<const OutputTensor> tensors);

/// The finding is mild unless the head is certain to be needed.
std::optional<Finding> find_missing_head(std::span<const std::string_view> names,
                                         const Config& config, bool is_component);

/// `dropped_biases` were all zero, so no layer is faulted for lacking one. A finding is mild if the
/// model loads and is right in spite of it.
std::vector<Finding> find_contradictions(std::span<const OutputTensor> tensors,
                                         std::span<const std::string> dropped_biases,
                                         const Embeddings& embeddings, const Config& config);

}  // namespace unquant
