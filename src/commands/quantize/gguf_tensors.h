// What each tensor of a GGUF output is made from.
//
// No rule is written twice for this. The reference is restored as `convert --like` would restore
// it, which says where each of its stored values would land in the dense model. The encoder reads
// those same places of the source, so every rule runs backwards.
#pragma once

#include "commands/quantize/self_contained.h"

namespace unquant::encode {

struct GgufTensor {
  const StoredTensor* entry;  ///< What the header says of it.
  View view;
};

struct GgufTensors {
  std::vector<GgufTensor> tensors;  ///< In the order of the file.
  bool is_language_model = false;
};

/// `reference` has the config of the source's text model. What is refused is reported.
GgufTensors match_gguf_tensors(const Model& dense, const ModelSet& reference,
                               const QuantizeOptions& options, SelfContained& contents,
                               Findings& findings);

/// A stored tensor of zeros, which stands for bytes that are yet to be made.
StoredTensor blank_tensor(StoredTensor like);

}  // namespace unquant::encode
