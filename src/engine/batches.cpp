#include "engine/batches.h"

#include <algorithm>

namespace unquant {
namespace {

/// A batch of matrices that are read in order grows by this many values at a time.
constexpr u64 portion_units = MiB;
constexpr u64 least_portion_units = 256;

/// Each parameter costs a small read, and this many more bytes of codes make up for it.
constexpr u64 bytes_per_read = 512 * KiB;

/// Bounds the time for which planning holds up other workers.
constexpr size_t most_extents = 4096;

u64 estimate(std::span<const Extent> extents) {
  u64 bytes = 0;
  for (const Extent& extent : extents) bytes += extent.stripes.bytes();
  return bytes + bytes / 8 + extents.size() * BatchLayout::small_overhead;
}

/// A batch of one portion alone, or of as much of it as fits.
BatchPlan plan_large(const JobList& list, size_t side, Position begin, u64 end, u64 most_bytes) {
  const Job& job = *list[begin.item];
  for (u64 stop = end, units = end - begin.unit;;) {
    std::vector<Extent> extents;
    job.add_extents(side, {begin.unit, stop}, extents);
    BatchLayout layout(std::move(extents));
    if (layout.bytes <= most_bytes) return {std::move(layout), position_in(list, begin.item, stop)};
    units /= ceil_div(layout.bytes, std::max<u64>(most_bytes, 1));
    if (units < least_portion_units) return {{}, position_in(list, begin.item, end)};
    stop = job.cut(side, begin.unit, units);
  }
}

/// One batch for the whole of a job and of its followers.
BatchPlan plan_with_followers(const JobList& list, size_t side, size_t first) {
  const size_t end = first + list[first]->followers + 1;
  std::vector<Extent> extents;
  for (size_t item = first; item < end; ++item)
    list[item]->add_extents(side, {0, list[item]->units()}, extents);
  return {BatchLayout(std::move(extents)), {end, 0}};
}

}  // namespace

BatchPlan plan_batch(const JobList& list, size_t side, Position begin, u64 ideal_bytes,
                     u64 most_bytes) {
  std::vector<Extent> extents;
  Position at = begin;
  u64 bytes = sector_bytes;
  while (at.item < list.size() && (at == begin || bytes < ideal_bytes) &&
         extents.size() < most_extents) {
    const Job& job = *list[at.item];
    if (job.followers > 0 && at.unit == 0) {
      BatchPlan shared = plan_with_followers(list, side, at.item);
      if (shared.layout.bytes > 0 && shared.layout.bytes <= most_bytes) {
        if (at == begin) return shared;
        break;
      }
    }

    u64 end = 0;
    if (job.units() > 0) {
      const size_t known = extents.size();
      end = job.cut(side, at.unit, job.is_scattered(side, at.unit) ? UINT64_MAX : portion_units);
      job.add_extents(side, {at.unit, end}, extents);
      const auto added = std::span(extents).subspan(known);
      bytes += estimate(added);
      // Half, so that the next batch can be read while this one is used.
      if (bytes > most_bytes / 2) {
        if (known == 0) return plan_large(list, side, at, end, most_bytes);
        extents.erase(extents.begin() + static_cast<ptrdiff_t>(known), extents.end());
        break;
      }
      ideal_bytes = std::max(ideal_bytes, std::min<u64>(added.size(), 8) * bytes_per_read);
    }
    at = position_in(list, at.item, end);
  }
  return {BatchLayout(std::move(extents)), at};
}

BatchStream::Entry* BatchStream::current() {
  const auto found = std::ranges::find(entries_, false, &Entry::passed);
  return found == entries_.end() ? extend() : &*found;
}

bool BatchStream::ended() const {
  return planned_lists_ == taken_.size() && lists_.untaken == lists_.all.size() &&
         std::ranges::all_of(entries_, &Entry::passed);
}

BatchStream::Entry* BatchStream::next_to_read() {
  u64 ahead = 0;
  for (Entry& entry : entries_) {
    if (entry.batch.has_unclaimed_reads()) return &entry;
    // The current batch does not count, so that the next is read however large this one is.
    if (entry.passed || &entry == current()) continue;
    // Planning past a batch that needs no reads would take lists that other lanes could have.
    if (entry.bytes == 0) return nullptr;
    ahead += entry.bytes;
  }
  constexpr size_t most_batches = 256;  // Keeps these searches short.
  return ahead < limits_.ahead_bytes && entries_.size() < most_batches ? extend() : nullptr;
}

void BatchStream::collect() {
  entries_.remove_if([&](const Entry& entry) {
    if (!entry.passed || entry.users > 0) return false;
    used_.erase(entry.start);
    return true;
  });
}

BatchStream::Entry* BatchStream::extend() {
  if (planned_lists_ == taken_.size()) {
    if (side_ > 0 || lists_.untaken == lists_.all.size()) return nullptr;
    taken_.push_back(lists_.untaken++);
  }
  const size_t number = taken_[planned_lists_];
  const JobList& list = lists_.all[number];
  if (!next_)
    next_ = plan_batch(list, side_, planned_, limits_.batch_bytes, limits_.lane_bytes[side_]);
  u8* start = nullptr;
  if (next_->layout.bytes > 0) {
    start = allocate(next_->layout.bytes);
    if (!start) return nullptr;
  }
  Entry& entry = entries_.emplace_back(number, std::move(*next_), start, limits_);
  next_.reset();
  planned_ = entry.end;
  if (planned_.item == list.size()) {
    ++planned_lists_;
    planned_ = {};
  }
  return &entry;
}

/// The first gap that fits, so that the same few pages are used again and again.
u8* BatchStream::allocate(u64 bytes) {
  const u64 memory_bytes = limits_.lane_bytes[side_];
  u8* start = memory_.reserve(memory_bytes);
  for (const auto& [taken, size] : used_) {
    if (static_cast<u64>(taken - start) >= bytes) break;
    start = taken + size;
  }
  if (bytes > memory_bytes - static_cast<u64>(start - memory_.data())) return nullptr;
  used_.emplace(start, bytes);
  return start;
}

}  // namespace unquant
