#include "formats/prefetch.h"

#include <algorithm>

#include "core/parallel.h"

namespace unquant {
namespace {

struct WantedRange {
  const Input* file;
  u64 offset;
  u64 length;
};

/// By file, then offset, as the tensors are.
std::vector<WantedRange> find_wanted(const WeightSet& weights, const std::set<const Input*>& files,
                                     const BytesWanted& bytes_wanted, TensorEnd end) {
  std::vector<WantedRange> wanted;
  for (const StoredTensor* tensor : weights.tensors) {
    if (!files.contains(tensor->file)) continue;
    const u64 length = std::min(bytes_wanted(*tensor), tensor->bytes);
    const u64 skipped = end == TensorEnd::last ? tensor->bytes - length : 0;
    if (length > 0) wanted.push_back({tensor->file, tensor->offset + skipped, length});
  }
  return wanted;
}

std::vector<WantedRange> merge_neighbours(std::span<const WantedRange> wanted, u64 widest_gap) {
  std::vector<WantedRange> merged;
  for (const WantedRange& next : wanted) {
    WantedRange* last = merged.empty() ? nullptr : &merged.back();
    if (last && last->file == next.file && next.offset >= last->offset + last->length &&
        next.offset - (last->offset + last->length) <= widest_gap) {
      last->length = next.offset + next.length - last->offset;
    } else {
      merged.push_back(next);
    }
  }
  return merged;
}

}  // namespace

void prefetch(const WeightSet& weights, const BytesWanted& bytes_wanted, TensorEnd end) {
  std::set<const Input*> far_files;
  u64 far_bytes = 0;
  for (const auto* shards : {&weights.shards, &weights.borrowed_shards}) {
    for (const Shard& shard : *shards) {
      if (!is_far(shard.file->medium())) continue;
      far_files.insert(shard.file.get());
      far_bytes += shard.file->size();
    }
  }
  if (far_files.empty()) return;
  const std::vector<WantedRange> wanted = find_wanted(weights, far_files, bytes_wanted, end);
  if (wanted.empty()) return;

  // A gap saves a request, but is fetched and kept for nothing. Together they stay within 1% of the
  // files and 32 MiB.
  const u64 widest_gap = std::min(64 * KiB, std::min(far_bytes / 100, 32 * MiB) / wanted.size());
  const std::vector<WantedRange> ranges = merge_neighbours(wanted, widest_gap);
  for_each_in_parallel(ranges.size(), far_readers,
                       [&](u64 i) { ranges[i].file->keep(ranges[i].offset, ranges[i].length); });
}

}  // namespace unquant
