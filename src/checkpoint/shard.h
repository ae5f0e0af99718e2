// An open safetensors file and its checked header.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "safetensors/header.h"

namespace unquant {

struct Shard {
  std::unique_ptr<Input> file;
  Header header;
};

Shard open_shard(const Path& path, IoMethod method, Findings& findings);

/// Uses up to `threads` threads, but reports and throws as one would.
std::vector<Shard> open_shards(std::span<const Path> paths, IoMethod method, u64 threads,
                               Findings& findings);

}  // namespace unquant
