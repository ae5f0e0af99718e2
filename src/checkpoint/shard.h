// Opening shards, and checking that their downloads are whole.
#pragma once

#include <span>
#include <vector>

#include "container/safetensors.h"
#include "storage/store.h"

namespace unquant {

struct ShardWithFaults {
  Shard shard;
  std::vector<Finding> faults;
  bool is_sound = false;
};

Shard open_shard(const Store& store, const Path& path, Findings& findings,
                 const OpenOptions& options = {});

/// Reads the headers on several threads (more for remote files), keeping faults by shard.
std::vector<ShardWithFaults> open_shards_apart(const Store& store, std::span<const Path> paths,
                                               const OpenOptions& options, const Policy& policy);

/// Like `open_shards_apart`, but reports the faults to `findings` in the order of `paths`.
std::vector<Shard> open_shards(const Store& store, std::span<const Path> paths,
                               const OpenOptions& options, Findings& findings);

// Finding a download that was cut off after its space was reserved, so that it ends in zeros.
//
// Real weights may end in zeros too, but those fill whole rows: padding, or a layer that was never
// trained. A download stops anywhere.

/// Reports each shard whose trailing zeros begin inside a row. A healthy shard costs one page read.
void check_for_cut_downloads(std::span<const Shard> shards, Findings& findings);

}  // namespace unquant
