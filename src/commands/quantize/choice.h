// Which of a model's tensors a named scheme quantizes.
//
// A wrong choice gives a model that loads and is wrong, so only layers that are known to be linear
// are chosen. Their names say so, and where the class has a schema, that must agree. Everything
// else stays dense and is listed in the config, under its stored name and the one that the loader
// gives it.
#pragma once

#include "formats/named_schemes.h"
#include "model/model.h"

namespace unquant::encode {

struct ChosenWeight {
  const OutputTensor* dense;
  std::string module;
  u64 rows;
  u64 columns;
  /// The same for all weights that a server fuses, since those need one global scale.
  std::string family{};

  // Where its values lie in `dense`, if that is a stack of experts.
  std::optional<u64> stacked{};  ///< The number of its matrices, if it is the whole stack.
  bool is_transposed = false;
  u64 offset = 0;
  u64 stride = 0;  ///< Of the stack's rows, if it has only a part of each.
};

struct DenseMatrix {
  std::string name;
  std::string_view reason;
};

struct LayerChoice {
  std::vector<ChosenWeight> chosen;  ///< In the order of the set's tensors.
  std::vector<DenseMatrix> dense;
  SchemeSettings settings;
  bool has_experts = false;  ///< Among those that are chosen.
};

/// Reports a choice that cannot be vouched for, and throws `Error` if there can be none.
LayerChoice choose_layers(const ModelSet& set, const NamedScheme& scheme, Globs& kept,
                          Findings& findings);

}  // namespace unquant::encode
