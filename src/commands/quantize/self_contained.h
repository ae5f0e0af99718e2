// `quantize --like` for a reference that holds its settings and its tokenizer too. The output is
// that file with new values: its keys, and its tensors' order, types and shapes.
#pragma once

#include "commands/quantize/quantize.h"

namespace unquant::encode {

struct SelfContained : Contents {
  std::vector<std::string> left_out;
  bool had_importance_matrix = false;

  // What the plan points into.
  std::deque<OutputTensor> restored;  ///< What converting the reference would give.
  std::deque<Recipe> recipes;
  std::deque<StoredTensor> new_tensors;
  std::deque<Constant> constants;
};

/// Weights that are given by the name of their file still have the tokenizer and the template of
/// their model's folder. Call it before adapters are applied.
void take_files_beside(Model& dense);

/// Nothing if the two do not fit each other, which has been reported. The reference gets the config
/// of `dense`.
std::optional<Plan> plan_self_contained(const Model& dense, Model& reference,
                                        const QuantizeOptions& options, SelfContained& contents,
                                        Findings& findings);

}  // namespace unquant::encode
