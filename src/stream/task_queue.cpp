#include "stream/task_queue.h"

#include <algorithm>

namespace unquant {

TaskQueue::TaskQueue(std::span<const Lane> lanes, Cutter task_end)
    : lanes_(lanes), task_end_(std::move(task_end)), cursors_(lanes.size()) {}

std::optional<Task> TaskQueue::next(Seat& seat) {
  const std::lock_guard lock(mutex_);
  if (closed_) return std::nullopt;
  if (!seat || !has_work(*seat)) seat = find_seat();
  if (!seat) return std::nullopt;

  Cursor& cursor = cursors_[*seat];
  Task task{lanes_[*seat][cursor.item], cursor.position, 0, *seat, cursor.item};
  task.end = cursor.position = task_end_(task);
  return task;
}

void TaskQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

bool TaskQueue::has_work(size_t lane) {
  Cursor& cursor = cursors_[lane];
  for (; cursor.item < lanes_[lane].size(); ++cursor.item, cursor.position = 0) {
    if (cursor.position < lanes_[lane][cursor.item].tensor->units()) return true;
  }
  return false;
}

TaskQueue::Seat TaskQueue::find_seat() {
  std::erase_if(open_, [&](size_t lane) { return !has_work(lane); });
  while (unopened_ < lanes_.size() && !has_work(unopened_)) ++unopened_;
  if (unopened_ < lanes_.size() && open_.size() < most_open_lanes) open_.push_back(unopened_++);
  if (open_.empty()) return std::nullopt;
  const size_t lane =
      *std::ranges::min_element(open_, {}, [&](size_t each) { return cursors_[each].workers; });
  ++cursors_[lane].workers;
  return lane;
}

}  // namespace unquant
