#include "stream/task_queue.h"

#include <algorithm>

namespace unquant {

TaskQueue::TaskQueue(std::span<const ViewList> lists, Cutter task_end)
    : lists_(lists), task_end_(std::move(task_end)), cursors_(lists.size()) {}

std::optional<Task> TaskQueue::next(Assignment& assigned) {
  const std::lock_guard lock(mutex_);
  if (closed_) return std::nullopt;
  if (!assigned || !has_work(*assigned)) assigned = assign();
  if (!assigned) return std::nullopt;

  Cursor& cursor = cursors_[*assigned];
  Task task{lists_[*assigned][cursor.item], cursor.position, 0, *assigned, cursor.item};
  task.end = cursor.position = task_end_(task);
  return task;
}

void TaskQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

bool TaskQueue::has_work(size_t list) {
  Cursor& cursor = cursors_[list];
  for (; cursor.item < lists_[list].size(); ++cursor.item, cursor.position = 0) {
    if (cursor.position < lists_[list][cursor.item].tensor->units()) return true;
  }
  return false;
}

TaskQueue::Assignment TaskQueue::assign() {
  std::erase_if(open_, [&](size_t list) { return !has_work(list); });
  while (unopened_ < lists_.size() && !has_work(unopened_)) ++unopened_;
  if (unopened_ < lists_.size() && open_.size() < most_open_lists) open_.push_back(unopened_++);
  if (open_.empty()) return std::nullopt;
  const size_t list =
      *std::ranges::min_element(open_, {}, [&](size_t each) { return cursors_[each].workers; });
  ++cursors_[list].workers;
  return list;
}

}  // namespace unquant
