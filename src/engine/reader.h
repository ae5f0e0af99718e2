// The one primitive behind every command: this range of this dense tensor, in this type.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "engine/merger.h"
#include "engine/view.h"
#include "tensor/slice_loader.h"

namespace unquant {

// Streaming a range of one recipe's result: slice by slice in, chunk by chunk out.

class SegmentReader {
 public:
  SegmentReader(std::unique_ptr<Decoder> decoder, const ReadLimits& limits)
      : decoder_(std::move(decoder)), limits_(limits) {}

  /// Takes up `range` of a segment's own units. Chunks that were submitted can still be collected.
  void start(const Task& task, const Segment& segment, Interval range);
  bool has_more() const { return range_.begin < range_.end; }

  /// How many chunks may be submitted and not yet collected.
  size_t depth() const { return decoder_->depth(); }

  struct Submitted {
    u64 units;
    u64 zero_scales;
  };

  /// Starts on the next chunk of a view that is decoded.
  Submitted submit();
  Decoded collect() { return decoder_->collect(); }

  struct Placed {
    u64 units;
    Anomalies anomalies;
  };

  /// Decodes the next chunk at once, of at most `most` units, with its rows `pitch` units apart.
  /// It is whole rows, or a part of one.
  Placed place(u64 most, u8* out, u64 pitch);

  /// The next chunk of a view that is copied.
  std::span<const u8> copy();

 private:
  /// Of the loaded slice, with at most `most` units.
  Rect take_rect(u64 most);
  void load_next_slice();

  std::unique_ptr<Decoder> decoder_;
  ReadLimits limits_;
  RangeReader stored_;
  RowMap rows_;
  View view_;
  const Recipe* recipe_ = nullptr;
  Interval range_;  // What is left, in the recipe's units.
  LoadedSlice loaded_;
  u64 slice_end_ = 0;
};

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
