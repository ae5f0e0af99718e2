// The schemes of `quantize --scheme`: the tensors that a weight becomes, and the config for them.
#pragma once

#include <deque>

#include "base/text.h"
#include "tensor/constant.h"
#include "tensor/encoding.h"

namespace unquant {

/// What the schemes of one output leave open.
struct SchemeSettings {
  u64 group = 128;          ///< Of integers.
  bool searches = true;     ///< Where the scheme has a search.
  bool has_stacks = false;  ///< The chosen weights are whole stacks of experts.
  std::vector<std::string> dense_modules{};
  /// Regular expressions for the same modules, under whatever prefix a loader gives them.
  std::vector<std::string> dense_patterns{};
};

/// A matrix that is to be quantized, or a stack of them.
struct NewWeight {
  std::string module;
  u64 rows;
  u64 columns;
  DType dtype;                   ///< That of its dense form.
  bool has_power_scales;         ///< In its source, where keeping them so loses nothing.
  std::optional<u64> stacked{};  ///< The number of its matrices, if it stays a stack.
};

struct NamedScheme {
  enum class Target : u8 {
    language_model,  ///< A folder, whose config tells loaders of the scheme.
    one_file,        ///< A diffusion model, which labels its layers itself.
  };

  std::string_view name;
  Target target;
  u64 multiple;    ///< Of a weight's rows and columns, as the kernels of servers need.
  bool is_packed;  ///< Its codes are `weight_packed`, and not `weight`.
  /// compressed-tensors decodes it to BF16, so the model runs only if the rest loads so too.
  bool loads_as_bf16;
  bool holds_stacks;  ///< It also has a form for stacks whose gate and up rows take turns.
  /// What transformers does to routed experts in this scheme; empty if it loads them.
  std::string_view expert_fault;

  /// Adds the weight's stored tensors to `parts`, each holding what a weight of zeros would have.
  std::pair<Recipe, Scheme> (*lay_out)(const NewWeight& weight, const SchemeSettings& settings,
                                       std::deque<Constant>& parts);
  /// The text of `quantization_config`. Null for `Target::one_file`.
  std::string (*config)(const SchemeSettings& settings);

  /// On a GPU, transformers loads it by replacing each layer whose class is exactly `nn.Linear`.
  bool replaces_layers = false;
};

std::span<const NamedScheme> named_schemes();

}  // namespace unquant
