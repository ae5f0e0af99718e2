// Handing out tasks, each with the stored bytes that it needs.
//
// Work flows in lanes. A lane goes through one list at a time, in order, and has memory of its own
// for batches. Workers keep to their lane while it has work, because writers to one file queue on
// its lock. Where reads are slow, more threads do nothing but read ahead.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <list>
#include <map>

#include "base/threads.h"
#include "engine/budget.h"
#include "engine/job.h"

namespace unquant {

// Deciding which stored bytes are read together, and keeping a few such batches in memory.

struct BatchPlan {
  BatchLayout layout;  ///< Empty if not even a few values' bytes would fit.
  Position end;
};

/// The batch of one side that starts at `begin`: about `ideal_bytes`, and never over `most_bytes`.
///
/// Each output row of a transposed matrix takes a little from all of its stored rows. So such a
/// matrix is in one batch if it fits, and else is read in passes, as few as possible.
BatchPlan plan_batch(const JobList& list, size_t side, Position begin, u64 ideal_bytes,
                     u64 most_bytes);

/// The batches of one side, for one list after another, in a fixed amount of memory. Its owner does
/// the locking.
class BatchStream {
 public:
  struct Entry {
    Entry(size_t of_list, BatchPlan plan, u8* memory, const FetchLimits& limits)
        : list(of_list),
          end(plan.end),
          bytes(plan.layout.bytes),
          start(memory),
          batch(std::move(plan.layout), memory, limits.read_bytes, limits.drop_cache) {}

    size_t list;
    Position end;
    u64 bytes;
    u8* start;
    Batch batch;
    u64 users = 0;  ///< The threads that are reading into it or from it.
    bool passed = false;
  };

  /// The lists of a run, and the first of them that no stream has taken.
  struct Lists {
    std::span<const JobList> all;
    size_t untaken = 0;
  };

  /// The first side takes the next of `lists` when it needs one, and notes it in `taken`. The other
  /// side of its lane follows it there.
  BatchStream(Lists& lists, std::vector<size_t>& taken, size_t side, const FetchLimits& limits)
      : lists_(lists), taken_(taken), side_(side), limits_(limits) {}

  /// The first batch that has not been passed. Null if there is no room for it yet, or if `ended`.
  Entry* current();
  bool ended() const;

  /// A batch with a read that nobody has begun, as far ahead as the limits allow; or null.
  Entry* next_to_read();

  /// No more tasks will be cut from the current batch.
  void pass() { current()->passed = true; }

  /// Frees the memory of those that have been passed and have no users.
  void collect();

 private:
  Entry* extend();
  u8* allocate(u64 bytes);

  Lists& lists_;
  std::vector<size_t>& taken_;
  size_t side_;
  const FetchLimits& limits_;

  Buffer memory_;
  std::map<u8*, u64> used_;

  size_t planned_lists_ = 0;       // Of `taken_`.
  Position planned_;               // How far the next one is.
  std::optional<BatchPlan> next_;  // It waits for memory.
  std::list<Entry> entries_;
};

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
