// What a GGUF file that is written like a reference takes from the fine-tune instead: whatever
// training may change besides the weights. Defined by ggml-org/llama.cpp, conversion/base.py and
// gguf-py/gguf/vocab.py.
#pragma once

#include "checkpoint/side_files.h"
#include "checkpoint/weight_set.h"
#include "container/gguf_writer.h"

namespace unquant::gguf {

// Each `reference` here has the config of the fine-tune's text model, which may be null, and
// `files` are the fine-tune's.

/// The reference's keys, less those about its own origin and files.
GgufKeys inherited_keys(const WeightSet& reference);

/// Sets the chat templates, the special tokens, the context length, the window and the rope.
void follow_fine_tune(GgufKeys& keys, const WeightSet& reference, const SideFiles& files,
                      Findings& findings);

/// The factors that llama.cpp takes from tensors and transformers computes, by the tensors' names.
/// A tensor that only one side has is reported.
std::map<std::string, std::vector<float>> rope_factors(const WeightSet& reference,
                                                       Findings& findings);

/// The output has the reference's tokenizer, so this reports a fine-tune whose own is another.
/// Its embedding has `rows`.
void check_same_vocabulary(const WeightSet& reference, const SideFiles& files, u64 rows,
                           Findings& findings);

}  // namespace unquant::gguf
