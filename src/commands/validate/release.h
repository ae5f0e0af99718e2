// Whether a folder has the files that its loaders will ask for.
#pragma once

#include "model/model.h"

namespace unquant {

// Whether a model has a tokenizer, and one whose ids it can embed.

/// `tokenizer` and `settings` are tokenizer.json and tokenizer_config.json, or null.
void check_tokenizer(const ModelSet& set, const Checkpoint& checkpoint, const Json& tokenizer,
                     const Json& settings, Findings& findings);

// What only `validate --release` asks of a set's weights.

void check_release_weights(const ModelSet& set, Findings& findings);

void check_release_files(const Model& model, Findings& findings);

}  // namespace unquant
