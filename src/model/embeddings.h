// The tensors whose rows are a model's vocabulary.
#pragma once

#include "model/dimensions.h"
#include "tensor/output_tensor.h"

namespace unquant {

struct Embeddings {
  std::vector<OutputTensor> inputs;
  std::vector<OutputTensor> heads;

  explicit Embeddings(std::span<const OutputTensor> tensors = {});

  /// Whether the config ties the only head to the only embedding.
  bool are_tied(const Dimensions& dimensions) const;
};

bool is_head_name(std::string_view name);

/// Holds their shapes against the vocabulary and the width that the config states.
void check_embeddings(const Embeddings& embeddings, const Dimensions& dimensions,
                      std::vector<Finding>& findings);

}  // namespace unquant
