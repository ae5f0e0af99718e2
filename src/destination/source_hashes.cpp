#include "destination/source_hashes.h"

#include <unordered_set>

#include "plan/shard_maker.h"

namespace unquant {
namespace {

/// For ranges that arrive before their turn to be hashed: one for each connection.
constexpr u64 usual_spare_bytes = 64 * MiB;

void for_each_source_tensor(const Plan& plan, const PlannedFile& file, const auto& visit) {
  for_each_field(plan, file, [&]<class Value>(const char* /*name*/, const Value& value) {
    if constexpr (std::is_same_v<Value, StoredTensor>) visit(value);
  });
}

}  // namespace

std::set<const Input*> sources_of(const Plan& plan, const PlannedFile& file) {
  std::set<const Input*> sources;
  if (file.original) sources.insert(file.original.get());
  const Input* last = nullptr;
  for_each_source_tensor(plan, file, [&](const StoredTensor& tensor) {
    if (std::exchange(last, tensor.file) != tensor.file) sources.insert(tensor.file);
  });
  return sources;
}

SourceHashes::SourceHashes(const Plan& plan, std::span<const PlannedFile* const> shards,
                           const Resources& resources)
    : plan_(plan) {
  std::unordered_set<const StoredTensor*> counted;
  std::map<const Input*, u64> needed;
  for (const PlannedFile* shard : shards) {
    bool any_listed = false;
    for (const Input* file : sources_of(plan, *shard)) {
      if (file->hash_state() != Input::HashState::unchecked) continue;
      ++shards_to_come_[file];
      any_listed = true;
    }
    if (!any_listed) continue;
    for_each_source_tensor(plan, *shard, [&](const StoredTensor& tensor) {
      // Its entry in the header has been read too.
      if (counted.insert(&tensor).second)
        needed[tensor.file] += tensor.bytes + tensor.name.size() + 80;
    });
  }

  // A little may be left over, such as the tensors that conversion drops.
  std::erase_if(shards_to_come_, [&](const auto& entry) {
    const u64 size = entry.first->size();
    return needed[entry.first] + std::max(size / 10, 64 * KiB) < size;
  });
  const u64 limit = resources.memory_limit(4 * usual_spare_bytes);
  for (const auto& [file, count] : shards_to_come_)
    file->expect_whole(limit > 0 ? std::min(limit / 8, usual_spare_bytes) : usual_spare_bytes);
}

void SourceHashes::finish(const PlannedFile& shard) {
  if (shards_to_come_.empty()) return;
  for (const Input* file : sources_of(plan_, shard)) {
    std::unique_lock lock(mutex_);
    const auto waiting = shards_to_come_.find(file);
    if (waiting == shards_to_come_.end() || --waiting->second > 0) continue;
    lock.unlock();
    file->check_hash();
  }
}

std::vector<std::string> unchecked_sources(const Plan& plan, std::span<const size_t> shards) {
  using enum Input::HashState;
  std::set<std::string> paths;
  for (const size_t shard : shards) {
    for (const Input* file : sources_of(plan, plan.files[shard])) {
      if (file->hash_state() == unknown || file->hash_state() == unchecked)
        paths.insert(file->path());
    }
  }
  return {paths.begin(), paths.end()};
}

}  // namespace unquant
