// Whether a model has a tokenizer, and one whose ids it can embed.
#pragma once

#include "model/model.h"

namespace unquant {

/// `tokenizer` and `settings` are tokenizer.json and tokenizer_config.json, or null.
void check_tokenizer(const ModelSet& set, const Checkpoint& checkpoint, const Json& tokenizer,
                     const Json& settings, Findings& findings);

}  // namespace unquant
