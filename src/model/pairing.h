// The tensors of two models, matched by dense name, or else by the name that the loader gives them.
#pragma once

#include "model/model.h"

namespace unquant {

/// One of the sides is null if only the other has the name.
struct TensorPair {
  std::string name;  ///< With its set's label, if either model has several sets.
  const OutputTensor* a = nullptr;
  const OutputTensor* b = nullptr;

  /// For a name on one side only: its set, and the set of the other side that would hold it, if
  /// any.
  const ModelSet* holding = nullptr;
  const ModelSet* lacking = nullptr;
};

/// In the order of `a`, followed by what only `b` has. Stray files take no part.
std::vector<TensorPair> pair_tensors(const Model& a, const Model& b);

}  // namespace unquant
