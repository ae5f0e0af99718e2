// An open safetensors file and its checked header.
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

Shard open_shard(const Store& store, const Path& path, Findings& findings);

/// Uses up to `threads` threads, but reports and throws as one would.
std::vector<Shard> open_shards(const Store& store, std::span<const Path> paths, u64 threads,
                               Findings& findings);

}  // namespace unquant
