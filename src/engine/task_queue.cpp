#include "engine/task_queue.h"

#include <algorithm>
#include <cassert>
#include <system_error>

#include "base/threads.h"

namespace unquant {
namespace {

/// A transposed matrix may fill its lane's memory. Then the next is read only when the last claim
/// on this one has ended, and short claims keep the other workers' wait short.
constexpr u64 shared_transposed_units = 512 * KiB;

}  // namespace

TaskQueue::TaskQueue(std::span<const ViewList> lists, std::span<const ViewList> twins,
                     const Budget& budget)
    : sides_{lists}, budget_(budget), lanes_(budget.fetch.lanes) {
  assert(twins.empty() || lanes_.size() == 1);
  if (!twins.empty()) sides_.push_back(twins);
  for (Lane& lane : lanes_) {
    for (size_t side = 0; side < sides_.size(); ++side)
      lane.sides.emplace_back(sides_[side], unopened_[side], budget_,
                              budget.fetch.lane_bytes[side]);
  }
  readers_.start(budget.fetch.readers, [this] { read_ahead(); });
}

std::optional<Task> TaskQueue::next(Claim& claim, bool may_wait) {
  while (claim.next_ < claim.end_ || renew(claim, may_wait)) {
    if (claim.next_ == claim.end_) continue;  // An empty list.
    const auto [item, begin] = claim.next_;
    const View& view = sides_[0][claim.list_][item];
    const u64 end = item == claim.end_.item ? claim.end_.unit : view.tensor->units();
    claim.next_ = {item + 1, 0};
    if (begin < end) return Task{view, begin, end, claim.list_, item, &claim.entries_[0]->batch};
  }
  return std::nullopt;
}

Task TaskQueue::twin_of(const Task& task, const Claim& claim) const {
  Task twin = task;
  twin.view = sides_[1][task.list][task.item];
  twin.list += sides_[0].size();
  twin.batch = &claim.entries_[1]->batch;
  return twin;
}

void TaskQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

bool TaskQueue::renew(Claim& claim, bool may_wait) {
  std::unique_lock lock(mutex_);
  for (size_t side = 0; side < sides_.size() && claim.entries_[side]; ++side) {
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
  for (size_t side = 0; claimed && side < sides_.size(); ++side) claim.entries_[side]->batch.load();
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
  std::array<BatchStream::Entry*, 2> entries{};
  Position limit{SIZE_MAX, 0};
  for (size_t side = 0; side < sides_.size(); ++side) {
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
  for (size_t side = 0; side < sides_.size(); ++side) {
    ++entries[side]->users;
    if (entries[side]->end == lane.next) lane.sides[side].pass();
  }
  if (lane.next.item == sides_[0][claim.list_].size()) lane.next = {};
  return true;
}

/// Small tensors are claimed many at a time, and large ones in pieces.
Position TaskQueue::end_of_claim(size_t list, Position begin, Position limit, bool shared) const {
  const ViewList& views = sides_[0][list];
  Position at = begin;
  u64 stop = 0;
  for (u64 left = budget_.fetch.claim_units; at < limit; at = position_in(views, at.item, stop)) {
    stop = at.item == limit.item ? limit.unit : views[at.item].tensor->units();
    if (stop - at.unit > left) break;
    left -= stop - at.unit;
  }
  if (at != begin || at == limit) return at;

  u64 end = 0;
  for (const auto& side : sides_) {
    const View& view = side[list][at.item];
    const Recipe& recipe = view.tensor->band_at(at.unit).segments.front().recipe;
    u64 units = budget_.fetch.claim_units;
    if (recipe.transposed) {
      if (shared) units = std::min(units, shared_transposed_units);
      units = std::max(units, budget_.read.chunk_units(view, recipe));
    }
    end = std::max(end, budget_.read.cut(view, at.unit, units));
  }
  return position_in(views, at.item, std::min(end, stop));
}

void TaskQueue::read_ahead() {
  std::unique_lock lock(mutex_);
  try {
    for (size_t turn = 0, idle = 0; !closed_; ++turn) {
      // Streams take turns, so that none is starved by one that is far ahead.
      BatchStream& stream =
          lanes_[turn / sides_.size() % lanes_.size()].sides[turn % sides_.size()];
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
      } else if (++idle == lanes_.size() * sides_.size()) {
        idle = 0;
        changed_.wait(lock);
      }
    }
  } catch (const std::bad_alloc&) {
    // A worker will try to plan the same batch, and report what happens.
  }
}

}  // namespace unquant
