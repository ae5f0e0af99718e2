// Does a model agree with its own config? Loaders fill what is missing at random, and only warn.
//
// No rule is about one architecture, and a rule whose key is absent is skipped.
#pragma once

#include "checkpoint/config.h"
#include "model/embeddings.h"

namespace unquant {

/// `dropped_biases` were zero, so no layer needs their like.
std::vector<Finding> find_contradictions(std::span<const OutputTensor> tensors,
                                         std::span<const std::string> dropped_biases,
                                         const Embeddings& embeddings, const Config& config);

}  // namespace unquant
