// Deciding which stored bytes are read together, and keeping a few such batches in memory.
#pragma once

#include <deque>
#include <list>
#include <map>

#include "engine/budget.h"
#include "engine/job.h"

namespace unquant {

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

}  // namespace unquant
