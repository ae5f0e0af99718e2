// Sharing out the tasks of several shards, so that workers seldom write to the same file.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/integers.h"

namespace unquant::encode {

/// How many tasks each item of a list has.
using TaskCounts = std::vector<u64>;

struct TaskId {
  size_t list;
  size_t item;
  u64 task;
};

/// Calls `perform(worker, id)` once for each task. The tasks of a list are begun in order. A worker
/// keeps to one list, and joins another's only when none is left unstarted, because the writers of
/// one file queue on its lock.
void for_each_task(std::span<const TaskCounts> lists, u64 workers,
                   const std::function<void(u64, const TaskId&)>& perform);

}  // namespace unquant::encode
