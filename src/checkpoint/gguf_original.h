// Fitting the side files of the original model (--like) to a GGUF, which may be a fine-tune of it.
#pragma once

#include "checkpoint/side_files.h"
#include "checkpoint/weight_set.h"

namespace unquant {

/// Edits config.json among `files` to describe the tensors of `set`, and makes it the set's config.
void fit_original_config(WeightSet& set, SideFiles& files);

/// Adds the chat template and the end token that only the GGUF has. Reports special tokens that
/// the original's tokenizer spells otherwise.
void fit_original_tokenizer(const WeightSet& set, SideFiles& files, Findings& findings);

}  // namespace unquant
