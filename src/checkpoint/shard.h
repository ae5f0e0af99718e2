// An open file of weights and its checked header.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "io/store.h"
#include "safetensors/header.h"

namespace unquant {

struct Shard {
  std::unique_ptr<Input> file;
  Header header;
};

struct ShardWithFaults {
  Shard shard;
  std::vector<Finding> faults;
  bool is_sound = false;
};

Shard open_shard(const Store& store, const Path& path, Findings& findings);

/// Reads the headers on up to `threads` threads, or on many if the files are far.
std::vector<ShardWithFaults> open_shards_apart(const Store& store, std::span<const Path> paths,
                                               u64 threads, const Policy& policy);

/// The same, with the faults reported in the order of `paths`.
std::vector<Shard> open_shards(const Store& store, std::span<const Path> paths, u64 threads,
                               Findings& findings);

}  // namespace unquant
