#include "commands/quantize/task_lists.h"

#include <algorithm>
#include <numeric>

#include "base/threads.h"

namespace unquant::encode {

void for_each_task(std::span<const TaskCounts> lists, u64 workers,
                   const std::function<void(u64, const TaskId&)>& perform) {
  struct Queue {
    std::vector<u64> starts{0};  // Of each item, and then the end of the last.
    std::atomic<u64> next = 0;
  };
  std::vector<Queue> queues(lists.size());
  u64 total = 0;
  for (size_t list = 0; list < lists.size(); ++list) {
    std::vector<u64>& starts = queues[list].starts;
    std::partial_sum(lists[list].begin(), lists[list].end(), std::back_inserter(starts));
    total += starts.back();
  }

  const auto drain = [&](u64 worker, size_t list) {
    auto& [starts, next] = queues[list];
    for (u64 task = next++; task < starts.back(); task = next++) {
      check_interrupt();
      const auto start = std::ranges::upper_bound(starts, task) - 1;
      perform(worker, {list, static_cast<size_t>(start - starts.begin()), task - *start});
    }
  };
  std::atomic<size_t> unstarted = 0;
  workers = std::min(workers, total);
  for_each_in_parallel(workers, workers, [&](u64 worker) {
    for (size_t list = unstarted++; list < lists.size(); list = unstarted++) drain(worker, list);
    for (size_t i = 0; i < lists.size(); ++i) drain(worker, (worker + i) % lists.size());
  });
}

}  // namespace unquant::encode
