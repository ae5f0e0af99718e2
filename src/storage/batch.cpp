#include "storage/batch.h"

#include <algorithm>

#include "base/threads.h"

namespace unquant {
namespace {

constexpr u64 line_bytes = 64;
constexpr u64 narrowest_gap = 512;

std::pair<uintptr_t, u64> place_of(const Extent& extent) {
  return {reinterpret_cast<uintptr_t>(extent.file), extent.stripes.offset};
}

u64 end_of(const Extent& extent) { return extent.stripes.offset + extent.stripes.span(); }

Stripes run_of(u64 begin, u64 end) { return {begin, end - begin, end - begin, 1}; }

}  // namespace

BatchLayout::BatchLayout(std::vector<Extent> wanted) {
  std::erase_if(wanted, [](const Extent& extent) { return extent.stripes.bytes() == 0; });
  if (wanted.empty()) return;
  std::ranges::sort(wanted, {}, place_of);

  // Reading through a gap saves a read. Together the gaps add about a sixteenth at most.
  u64 total = 0;
  for (const Extent& extent : wanted) total += extent.stripes.bytes();
  const u64 widest_gap = std::clamp(total / 16 / wanted.size(), narrowest_gap, large_overhead);
  for (const Extent& extent : wanted) {
    const u64 begin = extent.stripes.offset;
    if (extent.stripes.span() > extent.stripes.bytes()) {
      striped.push_back(extent);
    } else if (!runs.empty() && runs.back().file == extent.file &&
               begin <= end_of(runs.back()) + widest_gap) {
      Extent& last = runs.back();
      last.stripes = run_of(last.stripes.offset, std::max(end_of(last), end_of(extent)));
      last.pass = std::max(last.pass, extent.pass);
    } else {
      runs.push_back({extent.file, run_of(begin, end_of(extent)), true, extent.pass});
    }
  }

  for (Extent& run : runs) {
    // Direct I/O needs whole sectors, in the file and in memory. Any other run keeps its place in
    // a cache line, so that a tensor which is aligned in its file is aligned here.
    const u64 unit = run.stripes.length >= least_direct_bytes ? sector_bytes : line_bytes;
    run.position = round_up(bytes, unit) + run.stripes.offset % unit;
    bytes = round_up(run.position + run.stripes.length, unit) + line_bytes;
  }
  for (Extent& extent : striped) {
    extent.position = bytes;
    bytes += round_up(extent.stripes.bytes(), line_bytes) + line_bytes;
  }
  bytes = round_up(bytes, sector_bytes);
}

Batch::Batch(BatchLayout layout, u8* memory, u64 read_bytes, bool drop_cache)
    : layout_(std::move(layout)), memory_(memory), drop_cache_(drop_cache) {
  for (const Extent& run : layout_.runs) add_reads(run, read_bytes);
  for (const Extent& extent : layout_.striped) add_reads(extent, read_bytes);
}

void Batch::add_reads(const Extent& extent, u64 read_bytes) {
  const auto& [offset, length, stride, count] = extent.stripes;
  if (count > 1) {
    const u64 rows = std::max<u64>(read_bytes / stride, 1);
    for (u64 row = 0; row < count; row += rows) {
      reads_.push_back({extent.file,
                        {offset + row * stride, length, stride, std::min(rows, count - row)},
                        extent.spent,
                        extent.pass,
                        extent.position + row * length});
    }
    return;
  }
  const u64 unit = length >= least_direct_bytes ? sector_bytes : 1;
  const u64 begin = round_down(offset, unit);
  const u64 end = std::min(round_up(offset + length, unit), extent.file->size());
  // Equal pieces, so that none is a sliver.
  const u64 pieces = std::max<u64>((end - begin + read_bytes / 2) / read_bytes, 1);
  const u64 piece = round_up(ceil_div(end - begin, pieces), sector_bytes);
  for (u64 at = begin; at < end; at += piece) {
    reads_.push_back({extent.file, run_of(at, std::min(at + piece, end)), true, extent.pass,
                      extent.position + at - offset});
  }
}

bool Batch::has_unclaimed_reads() const {
  const std::lock_guard lock(mutex_);
  return begun_ < reads_.size() && !failure_;
}

bool Batch::read_next() {
  std::unique_lock lock(mutex_);
  if (begun_ == reads_.size() || failure_) return false;
  const Extent& read = reads_[begun_++];
  lock.unlock();
  std::exception_ptr failure;
  try {
    check_interrupt();
    perform(read);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  if (!failure_) failure_ = failure;
  if (++ended_ == reads_.size() || failure_) loaded_.notify_all();
  return true;
}

void Batch::perform(const Extent& read) const {
  if (read.pass == Pass::only) {
    read.file->read(read.stripes, memory_ + read.position);
  } else {
    read.file->read_cached(read.stripes, memory_ + read.position);
  }
  // A small run shares its pages with others, which are still to be read.
  if (!drop_cache_ || !read.spent || read.pass == Pass::first ||
      read.stripes.span() < least_direct_bytes)
    return;
  // The kernel keeps a large page that is only partly in the range, so ranges overlap.
  const u64 overlap = std::min(read.stripes.offset, 8 * MiB);
  read.file->release(read.stripes.offset - overlap, read.stripes.span() + overlap);
}

void Batch::load() {
  while (read_next()) {
  }
  std::unique_lock lock(mutex_);
  wait_until(loaded_, lock, [&] { return ended_ == reads_.size() || failure_; });
  if (failure_) std::rethrow_exception(failure_);
}

Window Batch::find(const Input* file, const Stripes& stripes) const {
  const Extent wanted{file, stripes};
  const auto first_after = [&](const std::vector<Extent>& extents) {
    return std::ranges::upper_bound(extents, place_of(wanted), {}, place_of);
  };
  if (auto run = first_after(layout_.runs); run != layout_.runs.begin()) {
    if ((--run)->file == file && end_of(wanted) <= end_of(*run))
      return {memory_ + run->position + (stripes.offset - run->stripes.offset), stripes.stride};
  }
  for (auto extent = first_after(layout_.striped);
       extent != layout_.striped.begin() && (--extent)->file == file;) {
    const auto& [offset, length, stride, count] = extent->stripes;
    const u64 row = (stripes.offset - offset) / stride;
    const u64 column = (stripes.offset - offset) % stride;
    if ((stripes.count == 1 || stripes.stride == stride) && row + stripes.count <= count &&
        column + stripes.length <= length)
      return {memory_ + extent->position + row * length + column, length};
  }
  return {};
}

}  // namespace unquant
