// A language model in GGUF has llama.cpp's names, and some of its tensors are altered to suit that
// program. With the folder of the original (--like), these give back what transformers loads.
#pragma once

#include "checkpoint/side_files.h"
#include "formats/recognize.h"

namespace unquant::gguf {

inline constexpr std::string_view gguf_embedding = "token_embd.weight";
inline constexpr std::string_view gguf_head = "output.weight";

/// What llama.cpp's converter does to the architecture that the file states; or null.
const GgufLayout* find_layout(const WeightSet& set);

/// The GGUF may be a fine-tune of the original. This edits config.json to describe its tensors, and
/// adds the chat template and the end token that only it has. It reports special tokens that the
/// original's tokenizer spells otherwise.
void fit_original(WeightSet& set, SideFiles& files, Findings& findings);

/// Restores all of the tensors. Or else it changes none, and adds the reasons to the findings of
/// `found`; a model with no need of it stays as it is.
void restore_tensors(Recognition& found, const WeightSet& weights, const Policy& policy);

}  // namespace unquant::gguf
