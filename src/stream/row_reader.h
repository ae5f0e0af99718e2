// The one primitive behind every command: this range of this dense tensor, in this type.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "adapter/merger.h"
#include "stream/segment_reader.h"

namespace unquant {

class RowReader {
 public:
  /// While chunks are pending it may not wait, since other workers may be waiting for those.
  using TaskSource = std::function<std::optional<Task>(bool may_wait)>;
  using DecoderMaker = std::function<std::unique_ptr<Decoder>()>;

  RowReader(DecoderMaker make_decoder, const ReadLimits& limits);

  /// The next chunk, valid until the next call; nothing once `source` and all work have run out.
  /// Chunks come in the order of their tasks. After an `Error` the task is abandoned, and the
  /// reader can go on with the next.
  std::optional<Chunk> next(const TaskSource& source);

  /// The task that was being read when `next` threw.
  const Task& current_task() const { return task_; }

 private:
  /// The reader of one segment of the current band, and what it has given that is not used yet.
  struct Feed {
    SegmentReader reader;
    std::span<const u8> ready{};
  };

  /// A chunk of the segments' values, to which no update has been made.
  struct Piece : Chunk {
    View form;
    u64 task_end = 0;
  };

  std::optional<Piece> next_piece(const TaskSource& source);
  Chunk merge_chunk(const TaskSource& source);
  void start_band();
  Piece take(u64 units);
  Piece weave_chunk();
  u8* place_of(const Segment& segment, u64 unit, const Chunk& chunk);
  void place_segment(const Segment& segment, SegmentReader& reader, Chunk& chunk);
  void weave_segment(const Segment& segment, Feed& feed, Chunk& chunk);

  DecoderMaker make_decoder_;
  ReadLimits limits_;
  std::deque<Feed> feeds_;
  Task task_;  // What is left of it.
  View form_;  // In which it is read.
  Band band_;
  u64 band_end_ = 0;  // Or the task's, if that comes first.
  std::deque<Piece> pending_;
  Buffer woven_;
  Merger merger_;
  Piece unmerged_;  // What the merger has not taken yet.
};

}  // namespace unquant
