// What llama.cpp's converter does to the tensors of each architecture that --like can undo.
#pragma once

#include <string_view>
#include <vector>

#include "base/integers.h"

namespace unquant {

/// One module of a GGUF file. `.weight` or `.bias` follows both names, unless `edit` says
/// otherwise.
struct GgufModule {
  enum class Edit : u8 {
    none,
    drop,              ///< Loaders compute it from the config.
    parameter,         ///< The original's name has no `.weight`.
    norm_plus_one,     ///< The model multiplies by 1 + w, and the converter has added the 1.
    query_pairs,       ///< The two rows of a head that rotate together have been made neighbours.
    key_pairs,         ///< Likewise, in the key-value heads.
    each_expert,       ///< A stack, for a tensor of each expert. The original's name has a `*`.
    each_gate_and_up,  ///< The same, with the rows of each expert's `up_proj` below its gate's.
    turned_stack,  ///< Stored with its last two axes swapped; the original ends in "" or `_bias`.
    even_columns,  ///< The same, as the even columns of the original,
    odd_columns,   ///< of which these are the rest.
  };

  std::string_view stored;
  std::string_view original;
  Edit edit = Edit::none;
};

struct GgufArchitecture {
  std::string_view name;
  std::vector<std::string_view> model_types;

  // In both, the last row with a stored name is the one that counts.
  std::vector<GgufModule> outer;
  std::vector<GgufModule> in_layers;  ///< Under `blk.N.`, which is `model.layers.N.`.
};

const std::vector<GgufArchitecture>& gguf_architectures();

}  // namespace unquant
