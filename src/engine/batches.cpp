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

bool is_scattered(const Band& band) {
  return std::ranges::any_of(
      band.segments, [](const Segment& segment) { return has_scattered_rows(segment.recipe); });
}

/// `in_order` says that the range is of whole rows, so that what lies between them is padding, or
/// rows that come next.
Extent extent_of(const ByteRange& range, bool in_order) {
  Stripes stripes = range.stripes;
  if (stripes.count > 1 && stripes.stride - stripes.length <= stripes.length / (in_order ? 1 : 32))
    stripes = {stripes.offset, stripes.span(), stripes.span(), 1};
  const bool at_right_edge =
      stripes.count <= 1 ||
      (stripes.offset - range.tensor->offset + stripes.length) % stripes.stride == 0;
  return {range.tensor->file, stripes, at_right_edge};
}

/// Adds what `units` of a band are made from.
void add_extents(const View& view, const Band& band, Interval units, std::vector<Extent>& extents) {
  thread_local std::vector<ByteRange> ranges;
  for (const Segment& segment : band.segments) {
    const u64 end = segment.first + segment.count_before(units.end);
    u64 at = segment.first + segment.count_before(units.begin);
    if (view.verbatim) {
      extents.push_back(extent_of(plain_bytes(segment.recipe.codes(), {at, end}), true));
      continue;
    }
    while (at < end) {
      const Region region = first_region(segment.recipe, at, end, UINT64_MAX);
      list_byte_ranges(segment.recipe, region, ranges);
      for (const ByteRange& range : ranges)
        extents.push_back(extent_of(range, !segment.recipe.transposed));
      at += region.rect.size();
    }
  }
}

u64 estimate(std::span<const Extent> extents) {
  u64 bytes = 0;
  for (const Extent& extent : extents) bytes += extent.stripes.bytes();
  return bytes + bytes / 8 + extents.size() * BatchLayout::small_overhead;
}

/// A batch of one portion alone, or of as much of it as fits.
BatchPlan plan_large(const ViewList& list, Position begin, u64 end, const ReadLimits& limits,
                     u64 most_bytes) {
  const View& view = list[begin.item];
  const Band band = view.tensor->band_at(begin.unit);
  for (u64 stop = end, units = (end - begin.unit) / band.segments.size();;) {
    std::vector<Extent> extents;
    add_extents(view, band, {begin.unit, stop}, extents);
    BatchLayout layout(std::move(extents));
    if (layout.bytes <= most_bytes) return {std::move(layout), position_in(list, begin.item, stop)};
    units /= ceil_div(layout.bytes, std::max<u64>(most_bytes, 1));
    if (units < least_portion_units) return {{}, position_in(list, begin.item, end)};
    stop = limits.cut(view, begin.unit, units);
  }
}

}  // namespace

BatchPlan plan_batch(const ViewList& list, Position begin, const ReadLimits& limits,
                     u64 ideal_bytes, u64 most_bytes) {
  std::vector<Extent> extents;
  Position at = begin;
  u64 bytes = sector_bytes;
  while (at.item < list.size() && (at == begin || bytes < ideal_bytes) &&
         extents.size() < most_extents) {
    const View& view = list[at.item];
    u64 end = 0;
    if (view.tensor->units() > 0) {
      const Band band = view.tensor->band_at(at.unit);
      const size_t known = extents.size();
      end = limits.cut(view, at.unit, is_scattered(band) ? UINT64_MAX : portion_units);
      add_extents(view, band, {at.unit, end}, extents);
      const auto added = std::span(extents).subspan(known);
      bytes += estimate(added);
      // Half, so that the next batch can be read while this one is used.
      if (bytes > most_bytes / 2) {
        if (known == 0) return plan_large(list, at, end, limits, most_bytes);
        extents.erase(extents.begin() + static_cast<ptrdiff_t>(known), extents.end());
        break;
      }
      ideal_bytes = std::max(ideal_bytes, std::min<u64>(added.size(), 8) * bytes_per_read);
    }
    at = position_in(list, at.item, end);
  }
  return {BatchLayout(std::move(extents)), at};
}

u64 whole_matrix_bytes(const Band& band) {
  if (!is_scattered(band)) return 0;
  u64 bytes = 0;
  for (const Segment& segment : band.segments) {
    for (const StoredTensor* part : segment.recipe.parts)
      bytes +=
          part->bytes / std::max<u64>(segment.recipe.matrices, 1) + BatchLayout::large_overhead;
  }
  return bytes;
}

BatchStream::Entry* BatchStream::current() {
  const auto found = std::ranges::find(entries_, false, &Entry::passed);
  return found == entries_.end() ? extend() : &*found;
}

bool BatchStream::ended() const {
  return !list_ && unopened_ == lists_.size() && std::ranges::all_of(entries_, &Entry::passed);
}

BatchStream::Entry* BatchStream::next_to_read() {
  u64 ahead = 0;
  for (Entry& entry : entries_) {
    if (entry.batch.has_unclaimed_reads()) return &entry;
    // The current batch does not count, so that the next is read however large this one is.
    if (!entry.passed && &entry != current()) ahead += entry.bytes;
  }
  constexpr size_t most_batches = 256;  // Keeps these searches short.
  return ahead < budget_.fetch.ahead_bytes && entries_.size() < most_batches ? extend() : nullptr;
}

void BatchStream::collect() {
  entries_.remove_if([&](const Entry& entry) {
    if (!entry.passed || entry.users > 0) return false;
    used_.erase(entry.start);
    return true;
  });
}

BatchStream::Entry* BatchStream::extend() {
  if (!list_) {
    if (unopened_ == lists_.size()) return nullptr;
    list_ = unopened_++;
    planned_ = {};
  }
  const ViewList& list = lists_[*list_];
  if (!next_)
    next_ = plan_batch(list, planned_, budget_.read, budget_.fetch.batch_bytes, memory_bytes_);
  u8* start = nullptr;
  if (next_->layout.bytes > 0) {
    start = allocate(next_->layout.bytes);
    if (!start) return nullptr;
  }
  Entry& entry = entries_.emplace_back(*list_, std::move(*next_), start, budget_.fetch);
  next_.reset();
  planned_ = entry.end;
  if (planned_.item == list.size()) list_.reset();
  return &entry;
}

/// The first gap that fits, so that the same few pages are used again and again.
u8* BatchStream::allocate(u64 bytes) {
  u8* start = memory_.reserve(memory_bytes_);
  for (const auto& [taken, size] : used_) {
    if (static_cast<u64>(taken - start) >= bytes) break;
    start = taken + size;
  }
  if (bytes > memory_bytes_ - static_cast<u64>(start - memory_.data())) return nullptr;
  used_.emplace(start, bytes);
  return start;
}

}  // namespace unquant
