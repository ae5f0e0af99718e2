// The rows of the containers that training leaves. Each is described where it is defined.
#pragma once

#include "container/container.h"

namespace unquant {

Container torch_save_row();
Container dcp_row();
Container rank_files_row();
Container deepspeed_row();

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
