// A language model in GGUF has llama.cpp's names, and some of its tensors are altered to suit that
// program. With the original's config (--like), this gives back what transformers loads.
#pragma once

#include "formats/recognize.h"

namespace unquant {

/// For a GGUF set. It restores all of the tensors. Or else it changes none, and adds the reasons to
/// the findings of `found`; a model with no need of it stays as it is.
void restore_original_tensors(Recognition& found, const WeightSet& weights, const Policy& policy);

/// Whether `--dtype auto` is FP16 for a GGUF set whose config does not say so.
bool gguf_prefers_f16(const WeightSet& weights);

}  // namespace unquant
