#include "checkpoint/shard.h"

#include <algorithm>

#include "core/interrupt.h"
#include "core/parallel.h"

namespace unquant {
namespace {

// Parsing a header takes several times its size, and few shards are not worth a thread.
constexpr u64 most_readers = 4;
constexpr u64 least_shards_per_reader = 8;

}  // namespace

Shard open_shard(const Store& store, const Path& path, Findings& findings) {
  check_interrupt();
  Shard shard{store.open(path, Store::Content::weights), {}};
  shard.header = read_header(*shard.file, findings);
  return shard;
}

std::vector<ShardWithFaults> open_shards_apart(const Store& store, std::span<const Path> paths,
                                               u64 threads, const Policy& policy) {
  std::vector<ShardWithFaults> opened(paths.size());
  bool any_far = false;
  for (size_t i = 0; i < paths.size(); ++i) {
    check_interrupt();
    opened[i].shard.file = store.open(paths[i], Store::Content::weights);
    any_far = any_far || is_far(opened[i].shard.file->medium());
  }
  const u64 readers =
      any_far ? far_readers
              : std::min<u64>({threads, paths.size() / least_shards_per_reader, most_readers});
  for_each_in_parallel(paths.size(), readers, [&](u64 i) {
    check_interrupt();
    Findings faults(policy);
    opened[i].shard.header = read_header(*opened[i].shard.file, faults);
    opened[i].faults = faults.all();
    opened[i].is_sound = !faults.failed();
  });
  return opened;
}

std::vector<Shard> open_shards(const Store& store, std::span<const Path> paths, u64 threads,
                               Findings& findings) {
  std::vector<Shard> shards;
  shards.reserve(paths.size());
  for (ShardWithFaults& opened : open_shards_apart(store, paths, threads, findings.policy())) {
    for (Finding& fault : opened.faults) findings.add(std::move(fault));
    shards.push_back(std::move(opened.shard));
  }
  return shards;
}

}  // namespace unquant
