// The one primitive behind every command: this range of this dense tensor, in this type.
#pragma once

#include <deque>
#include <optional>

#include "model/slice_loader.h"

namespace unquant {

/// A tensor, and the form in which it is wanted.
struct View {
  const DenseTensor* tensor = nullptr;
  Output output;
  bool verbatim = false;  ///< The stored bytes, untouched. Then `output.dtype` is the stored type.

  u64 bytes() const { return tensor->units() * dtype_width(output.dtype); }
};

struct Task {
  View view;
  u64 begin = 0;  ///< In the tensor's units.
  u64 end = 0;
  size_t lane = 0;  ///< For the caller: where the view came from.
  size_t item = 0;
};

struct Chunk {
  Task task;  ///< With the range of this chunk.
  std::span<const u8> bytes;
  Anomalies anomalies;
};

/// How one reader divides its memory.
struct ReadLimits {
  u64 slice_bytes = 0;      ///< For codes and their parameters.
  u64 chunk_bytes = 0;      ///< For output, at most.
  u64 tile_bytes = 0;       ///< For output, as the processor likes it.
  u64 task_units = 0;       ///< For tensors whose rows are read in order.
  u64 chunk_rows = 0;       ///< If not 0, overrides all of these.
  bool drop_cache = false;  ///< Evicts what has been read from the page cache.

  /// Where a task that starts at `begin` should end.
  u64 task_end(const View& view, u64 begin) const;
};

class RowReader {
 public:
  using TaskSource = std::function<std::optional<Task>()>;

  RowReader(std::unique_ptr<Decoder> decoder, const ReadLimits& limits)
      : decoder_(std::move(decoder)), limits_(limits) {}

  /// The next chunk, valid until the next call; nothing once `source` and all work have run out.
  /// The chunks of one task come in order. After an `Error` the task is abandoned, and the reader
  /// can go on with the next.
  std::optional<Chunk> next(const TaskSource& source);

  /// The task that was being read when `next` threw.
  const Task& current_task() const { return task_; }

 private:
  Task take(u64 units);
  Chunk copy_chunk();
  void load_next_slice();
  void submit_chunk();
  void drop_behind(u64 offset, u64 length) const;

  std::unique_ptr<Decoder> decoder_;
  ReadLimits limits_;
  Task task_;  // What is left of it.
  LoadedSlice loaded_;
  u64 slice_end_ = 0;
  std::deque<Chunk> pending_;
  Buffer copied_;
};

}  // namespace unquant
