#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "stream/view.h"

namespace unquant {

/// Hands out tasks, cutting them as they are asked for. Workers keep to lists of their own for as
/// long as there are enough, because writers to one file queue on its lock.
class TaskQueue {
 public:
  /// The list that a worker takes its tasks from.
  using Assignment = std::optional<size_t>;
  using Cutter = std::function<u64(const Task& start)>;

  /// `task_end` says where a task should end.
  TaskQueue(std::span<const ViewList> lists, Cutter task_end);

  std::optional<Task> next(Assignment& assigned);

  /// No more tasks are handed out.
  void close();

 private:
  struct Cursor {
    size_t item = 0;
    u64 position = 0;
    size_t workers = 0;
  };

  /// Bounds the open files, and the work that a crash loses.
  static constexpr size_t most_open_lists = 16;

  bool has_work(size_t list);
  Assignment assign();

  std::span<const ViewList> lists_;
  Cutter task_end_;
  std::mutex mutex_;
  std::vector<Cursor> cursors_;
  std::vector<size_t> open_;
  size_t unopened_ = 0;
  bool closed_ = false;
};

}  // namespace unquant
