// GGUF files as a source: finding them, and opening all the parts of one model as a set.
#pragma once

#include "checkpoint/weight_set.h"

namespace unquant {

inline constexpr std::string_view gguf_embedding = "token_embd.weight";
inline constexpr std::string_view gguf_head = "output.weight";

bool has_gguf_name(std::string_view name);

/// Whether a file is read as GGUF: it starts as one, or has such a name and is no safetensors file.
bool is_taken_for_gguf(const Store& store, const Path& path);

/// A file of the one model among `names`, which are GGUF files in `folder`. Nothing if there are
/// several models, which is reported.
std::optional<Path> choose_gguf_model(const Path& folder, std::span<const std::string> names,
                                      Findings& findings);

/// Fills `set` from the file at `path`, and from the other parts if it is one of a split model.
/// If it was chosen `among_others`, the numbers in its name must be true.
void gather_gguf(const Store& store, WeightSet& set, const Path& path, bool among_others,
                 Findings& findings);

}  // namespace unquant
