// Handing out tasks, each with the stored bytes that it needs.
//
// Work flows in lanes. A lane goes through one list at a time, in order, and has memory of its own
// for batches. Workers keep to their lane while it has work, because writers to one file queue on
// its lock. Where reads are slow, more threads do nothing but read ahead.
#pragma once

#include <array>
#include <atomic>
#include <deque>

#include "base/threads.h"
#include "engine/batches.h"

namespace unquant {

class TaskQueue {
 public:
  /// What one worker has taken: a stretch of one list, and a share in the batches that hold it.
  class Claim {
    friend TaskQueue;
    std::optional<size_t> lane_;
    size_t list_ = 0;
    Position next_;
    Position end_;
    std::array<BatchStream::Entry*, most_sides> entries_{};
  };

  TaskQueue(std::span<const JobList> lists, const FetchLimits& limits);
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;
  ~TaskQueue() { close(); }

  /// Ends the worker's last task, whose batch may then go. Nothing at the end, or if it would have
  /// to wait for other workers and may not. Throws if the task's bytes cannot be read.
  std::optional<Task> next(Claim& claim, bool may_wait = true);

  /// No more tasks are handed out.
  void close();

 private:
  struct Lane {
    std::vector<size_t> lists;
    std::deque<BatchStream> sides;
    Position next;
    u64 workers = 0;
  };

  bool renew(Claim& claim, bool may_wait);
  bool choose_lane(Claim& claim);
  bool try_to_claim(Claim& claim, bool may_change_list);
  Position end_of_claim(size_t list, Position begin, Position limit, bool shared) const;
  void read_ahead();

  BatchStream::Lists lists_;
  const FetchLimits limits_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Lane> lanes_;
  bool closed_ = false;
  ThreadGroup readers_;
};

}  // namespace unquant
