#include "engine/task_queue.h"

#include <algorithm>
#include <system_error>

#include "base/threads.h"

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

/// One batch for the whole of a job and of its followers. It takes the gaps between stripes too,
/// since only runs merge with each other, and one job's gaps may be another's stripes.
BatchPlan plan_with_followers(const JobList& list, size_t side, size_t first) {
  const size_t end = first + list[first]->followers + 1;
  std::vector<Extent> extents;
  for (size_t item = first; item < end; ++item)
    list[item]->add_extents(side, {0, list[item]->units()}, extents);
  for (Extent& extent : extents) extent.stripes = extent.stripes.with_gaps();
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

namespace {

/// A transposed matrix may fill its lane's memory. Then the next is read only when the last claim
/// on this one has ended, and short claims keep the other workers' wait short.
constexpr u64 shared_transposed_units = 512 * KiB;

}  // namespace

TaskQueue::TaskQueue(std::span<const JobList> lists, const FetchLimits& limits)
    : lists_{lists}, limits_(limits), lanes_(limits.lanes) {
  for (Lane& lane : lanes_) {
    for (size_t side = 0; side < limits.sides; ++side)
      lane.sides.emplace_back(lists_, lane.lists, side, limits_);
  }
  readers_.start(limits.readers, [this] { read_ahead(); });
}

std::optional<Task> TaskQueue::next(Claim& claim, bool may_wait) {
  while (claim.next_ < claim.end_ || renew(claim, may_wait)) {
    if (claim.next_ == claim.end_) continue;  // An empty list.
    const auto [item, begin] = claim.next_;
    const Job& job = *lists_.all[claim.list_][item];
    Task task{&job, {begin, item == claim.end_.item ? claim.end_.unit : job.units()}};
    for (size_t side = 0; side < limits_.sides; ++side)
      task.batches[side] = &claim.entries_[side]->batch;
    claim.next_ = {item + 1, 0};
    if (task.units.size() > 0) return task;
  }
  return std::nullopt;
}

void TaskQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

bool TaskQueue::renew(Claim& claim, bool may_wait) {
  std::unique_lock lock(mutex_);
  for (size_t side = 0; side < limits_.sides && claim.entries_[side]; ++side) {
    --std::exchange(claim.entries_[side], nullptr)->users;
    lanes_[*claim.lane_].sides[side].collect();
  }
  bool claimed = false;
  const auto is_settled = [&] {
    if (closed_ || !choose_lane(claim)) return true;
    claimed = try_to_claim(claim, may_wait);
    return claimed || !may_wait;
  };
  if (!is_settled()) {
    notify_unlocked(changed_, lock);
    wait_until(changed_, lock, is_settled);
  }
  lock.unlock();
  changed_.notify_all();
  for (size_t side = 0; claimed && side < limits_.sides; ++side) claim.entries_[side]->batch.load();
  return claimed;
}

/// False if no lane has work.
bool TaskQueue::choose_lane(Claim& claim) {
  if (claim.lane_ && !lanes_[*claim.lane_].sides[0].ended()) return true;
  claim.lane_.reset();
  for (size_t i = 0; i < lanes_.size(); ++i) {
    if (lanes_[i].sides[0].ended()) continue;
    if (!claim.lane_ || lanes_[i].workers < lanes_[*claim.lane_].workers) claim.lane_ = i;
  }
  if (claim.lane_) ++lanes_[*claim.lane_].workers;
  return claim.lane_.has_value();
}

/// False if the lane's next batch has to wait for memory.
bool TaskQueue::try_to_claim(Claim& claim, bool may_change_list) {
  Lane& lane = lanes_[*claim.lane_];
  std::array<BatchStream::Entry*, most_sides> entries{};
  Position limit{SIZE_MAX, 0};
  for (size_t side = 0; side < limits_.sides; ++side) {
    entries[side] = lane.sides[side].current();
    if (!entries[side]) return false;
    limit = std::min(limit, entries[side]->end);
  }
  // A worker that still owes one file a chunk must not take the start of the next. The others
  // would fill every block with what follows that, and leave none for the chunk.
  if (!may_change_list && entries[0]->list != claim.list_) return false;

  claim.entries_ = entries;
  claim.list_ = entries[0]->list;
  claim.next_ = lane.next;
  claim.end_ = lane.next = end_of_claim(claim.list_, lane.next, limit, lane.workers > 1);
  for (size_t side = 0; side < limits_.sides; ++side) {
    ++entries[side]->users;
    if (entries[side]->end == lane.next) lane.sides[side].pass();
  }
  if (lane.next.item == lists_.all[claim.list_].size()) lane.next = {};
  return true;
}

/// Small tensors are claimed many at a time, and large ones in pieces.
Position TaskQueue::end_of_claim(size_t list, Position begin, Position limit, bool shared) const {
  const JobList& jobs = lists_.all[list];
  Position at = begin;
  u64 stop = 0;
  for (u64 left = limits_.claim_units; at < limit; at = position_in(jobs, at.item, stop)) {
    stop = at.item == limit.item ? limit.unit : jobs[at.item]->units();
    if (stop - at.unit > left) break;
    left -= stop - at.unit;
  }
  if (at != begin || at == limit) return at;

  const Job& job = *jobs[at.item];
  u64 end = 0;
  for (size_t side = 0; side < limits_.sides; ++side) {
    u64 units = limits_.claim_units;
    if (shared && job.is_scattered(side, at.unit)) units = std::min(units, shared_transposed_units);
    end = std::max(end, job.cut(side, at.unit, std::max(units, job.least_task(at.unit))));
  }
  return position_in(jobs, at.item, std::min(end, stop));
}

void TaskQueue::read_ahead() {
  std::unique_lock lock(mutex_);
  try {
    for (size_t turn = 0, idle = 0; !closed_; ++turn) {
      // Streams take turns, so that none is starved by one that is far ahead.
      BatchStream& stream =
          lanes_[turn / limits_.sides % lanes_.size()].sides[turn % limits_.sides];
      if (BatchStream::Entry* entry = stream.next_to_read()) {
        idle = 0;
        ++entry->users;
        lock.unlock();
        changed_.notify_all();
        entry->batch.read_next();
        lock.lock();
        --entry->users;
        stream.collect();
        notify_unlocked(changed_, lock);
      } else if (++idle == lanes_.size() * limits_.sides) {
        idle = 0;
        changed_.wait(lock);
      }
    }
  } catch (const std::bad_alloc&) {
    // A worker will try to plan the same batch, and report what happens.
  }
}

}  // namespace unquant
