// A language model in GGUF has llama.cpp's names, and some of its tensors are altered to suit that
// program. With the folder of the original (--like), these give back what transformers loads.
#pragma once

#include <functional>

#include "checkpoint/side_files.h"
#include "formats/recognize.h"

namespace unquant::gguf {

inline constexpr std::string_view gguf_embedding = "token_embd.weight";
inline constexpr std::string_view gguf_head = "output.weight";

/// What a config says of the rope. transformers 5 gathers that in one object, or in one for each
/// kind of layer, and earlier releases kept some of it at the top.
struct Rope {
  explicit Rope(const Json& of)
      : config(of),
        key(config["rope_scaling"].is_set() ? "rope_scaling" : "rope_parameters"),
        own(config[key]["full_attention"].otherwise(config[key])) {}

  const Json& operator[](std::string_view name) const { return own[name].otherwise(config[name]); }
  std::string_view type() const { return own["rope_type"].otherwise(own["type"]).string(); }

  const Json& config;
  const char* key;
  const Json& own;
};

/// What llama.cpp's converter does to the architecture that the file states; or null.
const GgufLayout* find_layout(const WeightSet& set);

/// The GGUF may be a fine-tune of the original. This edits config.json to describe its tensors, and
/// adds the chat template and the end token that only it has. It reports special tokens that the
/// original's tokenizer spells otherwise.
void fit_original(WeightSet& set, SideFiles& files, Findings& findings);

/// The config of the text model, if the set's describes one with towers.
std::optional<std::string> text_model_config(const WeightSet& set);

/// Finds a tensor of the model that is about to be written like the GGUF; null if there is none.
using FindTensor = std::function<const OutputTensor*(std::string_view name)>;

/// Restores all of the tensors. Or else it changes none, and adds the reasons to the findings of
/// `found`; a model with no need of it stays as it is.
///
/// With `tuned`, the config is that model's, and may be null. Experts then get its form, and the
/// settings that the output takes from it are not compared.
void restore_tensors(Recognition& found, const WeightSet& weights, const Policy& policy,
                     const FindTensor& tuned = {});

}  // namespace unquant::gguf
