#include "checkpoint/shard.h"

#include <algorithm>
#include <deque>
#include <future>

#include "core/interrupt.h"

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

std::vector<Shard> open_shards(const Store& store, std::span<const Path> paths, u64 threads,
                               Findings& findings) {
  const u64 readers = std::clamp<u64>(
      std::min<u64>(threads, paths.size() / least_shards_per_reader), 1, most_readers);
  std::vector<Shard> shards(paths.size());
  const auto open_share = [&](u64 reader, Findings& found) {
    for (u64 i = paths.size() * reader / readers; i < paths.size() * (reader + 1) / readers; ++i)
      shards[i] = open_shard(store, paths[i], found);
  };

  std::deque<Findings> found_by_helper;
  std::vector<std::future<void>> helpers;
  for (u64 reader = 1; reader < readers; ++reader) {
    Findings& found = found_by_helper.emplace_back(findings.policy());
    helpers.push_back(std::async(open_share, reader, std::ref(found)));
  }
  open_share(0, findings);
  for (size_t i = 0; i < helpers.size(); ++i) {
    helpers[i].wait();
    for (const Finding& finding : found_by_helper[i].all()) findings.add(finding);
    helpers[i].get();
  }
  return shards;
}

}  // namespace unquant
