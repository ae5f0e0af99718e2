// Deciding which stored bytes are read together. Nothing here reads any.
#pragma once

#include <list>
#include <map>
#include <optional>

#include "base/buffer.h"
#include "engine/budget.h"
#include "engine/view.h"

namespace unquant {

struct BatchPlan {
  BatchLayout layout;  ///< Empty if not even a few values' bytes would fit.
  Position end;
};

/// The batch that starts at `begin`: about `ideal_bytes`, and never over `most_bytes`.
///
/// Each output row of a transposed matrix takes a little from all of its stored rows. So such a
/// matrix is in one batch if it fits, and else is read in passes, as few as possible.
BatchPlan plan_batch(const ViewList& list, Position begin, const ReadLimits& limits,
                     u64 ideal_bytes, u64 most_bytes);

/// The memory that a batch needs for a whole matrix of each segment; 0 unless one is transposed.
u64 whole_matrix_bytes(const Band& band);

/// The batches of one list after another, in a fixed amount of memory. Its owner does the locking.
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

  /// `unopened` is the first list that no stream has taken.
  BatchStream(std::span<const ViewList> lists, size_t& unopened, const Budget& budget,
              u64 memory_bytes)
      : lists_(lists), unopened_(unopened), budget_(budget), memory_bytes_(memory_bytes) {}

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

  std::span<const ViewList> lists_;
  size_t& unopened_;
  const Budget& budget_;
  u64 memory_bytes_;
  Buffer memory_;
  std::map<u8*, u64> used_;

  std::optional<size_t> list_;     // The one that is being planned.
  Position planned_;               // How far.
  std::optional<BatchPlan> next_;  // It waits for memory.
  std::list<Entry> entries_;
};

}  // namespace unquant
