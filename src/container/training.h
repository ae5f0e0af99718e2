// The rows of the containers that training leaves. Each is described where it is defined.
#pragma once

#include <algorithm>

#include "container/container.h"

namespace unquant {

Container torch_save_row();
Container dcp_row();
Container rank_files_row();
Container deepspeed_row();

/// A `Container::find` for a container that can be opened from any file that `is_its_name` accepts.
template <auto is_its_name>
std::optional<std::string> find_first(std::span<const std::string> names) {
  const auto found = std::ranges::find_if(names, is_its_name);
  return found == names.end() ? std::nullopt : std::optional(*found);
}

/// Joins the safetensors files that PyTorch's `HuggingFaceStorageWriter` saves, each with one
/// rank's piece of every tensor. The first of `shards` then lists the whole tensors.
void join_safetensors_pieces(std::span<Shard> shards);
bool holds_pieces(const Shard& shard);

/// Adds a file of a checkpoint to `files`. Throws `Error` if it is absent, saying `what` it is.
const Input& open_needed(const Store& store, const Path& path, std::string_view what,
                         ModelFiles& files);

/// How many files or chunks to read at once. Reading their headers is mostly waiting.
u64 header_readers(const Input& file, u64 threads);

}  // namespace unquant
