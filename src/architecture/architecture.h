// All that is known by hand of each `model_type`, as data. No other code names one.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "architecture/names.h"
#include "base/text.h"

namespace unquant {

/// How a mixture of experts is published, where quantizers save it otherwise.
///
/// An expert has three matrices: gate G and up U, [I, H], and down D, [H, I]. [G;U] is G's rows and
/// then U's. B is the block that holds E experts.
struct ExpertLayout {
  enum class Form : u8 {
    one_by_one,    ///< B.experts.e.NAME for G, U and D.
    three_stacks,  ///< B.NAME for G, U and D, each [E, rows, columns].
    two_stacks,    ///< B.NAME for [G;U] and D.
    unknown,       ///< Not as quantizers save them, and in no form that can be written.
  };
  struct Replacement {
    std::string_view from;
    std::string_view to;
  };

  Form form;
  Names names{};
  bool transposed = false;  ///< Each expert of a stack is [in, out].
  bool biases = false;      ///< They are stacked too, as NAME_bias.

  bool alternating = false;  ///< The rows of G and U take turns.

  /// The loader takes both orientations, and tells them apart by shape.
  bool oriented_by_shape = false;

  Replacement block{};   ///< Of the end of B, in every name under it.
  Replacement member{};  ///< Of the start of what follows B.

  Names only_blocks{};  ///< If there are any, the layout is only for a B that ends in one.

  /// Nothing unless `name` is an expert's tensor in a block that this layout is for.
  std::optional<ExpertName> parse(std::string_view name) const;

  /// Whether it is such a tensor, and under a name that the architecture does not load.
  bool is_split(std::string_view name) const;
};

/// What another program's converter does to one module. `.weight` or `.bias` follows both names,
/// unless `edit` or `form` says otherwise.
struct Rule {
  enum class Edit : u8 {
    none,
    drop,           ///< Loaders compute it from the config.
    norm_plus_one,  ///< The model multiplies by 1 + w, and the converter has added the 1.
    query_pairs,    ///< The two rows of a head that rotate together have been made neighbours.
    key_pairs,      ///< Likewise, in the key-value heads.

    // In linear attention, several value heads share a key head. They were neighbours, and are
    // stored as the first of each key head, then the second of each, and so on.
    value_rows,
    last_value_rows,  ///< They lie below the rows of the queries and the keys.
    value_columns,
    value_decays,  ///< Each is a single number, which is stored as -exp(x).

    each_expert,       ///< A stack, for a tensor of each expert. The original's name has a `*`.
    each_gate_and_up,  ///< The same, with the rows of each expert's `up` below its gate's.

    // The original is a stack, whose name ends in "" or `_bias`.
    upper_rows,        ///< The first half of each matrix,
    lower_rows,        ///< and the second.
    transposed_stack,  ///< Its last two axes are swapped.
    left_columns,      ///< The same, as the first half of the original's columns,
    right_columns,     ///< the second half,
    even_columns,      ///< the even ones,
    odd_columns,       ///< or the odd ones.

    head_keys,    ///< For each head, the first rows that it has in the original, transposed,
    head_values,  ///< and the rest of its rows.
  };

  enum class Form : u8 {
    module,
    parameter,  ///< Both names are whole.
    kernel,     ///< The original is [channels, 1, taps], and its middle axis is lost or last.
    one_row,    ///< The original is a matrix of one row, and may have lost that axis.
  };

  std::string_view stored;
  std::string_view original;
  Edit edit = Edit::none;
  Form form = Form::module;
  std::string_view up{};  ///< For `each_gate_and_up`: the last component of the other module.
};

/// The last rule with a stored name is the one that counts.
using Rules = std::vector<Rule>;

/// What llama.cpp's converter does.
struct GgufLayout {
  Names names;  ///< Those that its `general.architecture` may have.
  Rules outer;
  Rules in_layers;  ///< Under `blk.N.`, which is `model.layers.N.`.
  /// Settings of the config whose usual key in GGUF means something else here.
  Names uncompared{};
  /// If there are any, the layers that predict further tokens are `mtp.layers.N.`, and these
  /// tensors of theirs lie directly under `mtp.`.
  Rules predicting{};
  bool gates_queries = false;     ///< A query head has twice the rows of a key head.
  bool trims_vocabulary = false;  ///< The embedding loses the rows of image tokens.
  bool is_always_tied = false;    ///< llama.cpp loads no head for it.
  bool has_gelu = false;          ///< llama.cpp applies GELU in its MLP, and SiLU in all others.

  bool has_name(std::string_view name) const { return std::ranges::count(names, name) > 0; }
};

/// A row also serves its type with `_text` added, unless that has a row of its own.
struct Architecture {
  std::string_view model_type;  ///< It may end in `*`.

  // As transformers has it.
  bool has_conv1d = false;  ///< Its linear layers are GPT-2's, whose weights are [in, out].
  /// Its linear layers are of a class of its own, which transformers does not replace for FP8.
  bool has_own_linear = false;
  const ExpertLayout* experts = nullptr;
  /// The experts of its text model alone, which does not read the names that the whole publishes.
  const ExpertLayout* text_experts = nullptr;
  /// The type and the class of its text model, which is all that a converter keeps of it.
  std::string_view text_type{};
  std::string_view text_class{};
  /// Its rope has sections for time, height and width, which for text are all the same.
  bool has_mrope = false;

  // What other programs do to it.
  const GgufLayout* gguf = nullptr;
  const Rules* mlx = nullptr;  ///< For the ends of names. mlx-lm keeps every other tensor as it is.
  bool exl2_renames = false;
  bool exl2_repeats_head_norms = false;
  bool exl2_renames_projector = false;
  bool unsloth_groups_experts = false;  ///< In adapters that do not state their order.
  /// Its publisher's FP8 blocks restart for each KV head.
  bool attention_quantized_by_head = false;
};

std::span<const Architecture> architectures();

/// One with no traits if the type is not known.
const Architecture& find_architecture(std::string_view model_type);

/// In place of the rules that give each expert its own tensors, for a model that has them in two
/// stacks, as transformers holds them in memory.
const Rules& stacked_expert_rules(bool transposed);

/// Whether a module of an architecture that `has_conv1d` is one.
bool is_conv1d_name(std::string_view module);

}  // namespace unquant
