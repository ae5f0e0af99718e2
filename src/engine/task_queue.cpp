#include "engine/task_queue.h"

#include <algorithm>
#include <system_error>

#include "base/threads.h"

namespace unquant {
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
  changed_.notify_all();
  wait_until(changed_, lock, is_settled);
  changed_.notify_all();
  lock.unlock();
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
        changed_.notify_all();
        lock.unlock();
        entry->batch.read_next();
        lock.lock();
        --entry->users;
        stream.collect();
        changed_.notify_all();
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
