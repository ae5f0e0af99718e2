// The one primitive behind every command: this range of this dense tensor, in this type.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "engine/merger.h"
#include "engine/view.h"
#include "kernels/cpu/cpu_decoder.h"
#include "tensor/slice_loader.h"

namespace unquant {

/// Streams a range of one recipe's result: slice by slice in, chunk by chunk out.
class SegmentReader {
 public:
  SegmentReader(std::unique_ptr<Decoder> decoder, const ReadLimits& limits)
      : decoder_(std::move(decoder)), limits_(limits) {}

  /// Takes up `range` of a segment's own units. Chunks that were submitted can still be collected.
  void start(const ViewRange& wanted, const Segment& segment, Interval range);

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

/// For one thread.
class Reader {
 public:
  /// While chunks are pending it may not wait, since other workers may be waiting for those.
  using RangeSource = std::function<std::optional<ViewRange>(bool may_wait)>;
  using DecoderMaker = std::function<std::unique_ptr<Decoder>()>;

  explicit Reader(const ReadLimits& limits = {}, DecoderMaker make_decoder = make_cpu_decoder);

  /// Puts `units` of a view at `out`, and returns what is odd about the values that it decoded. It
  /// takes the stored bytes from `batch`. With none, it makes batches of its own, so that each
  /// stored byte is read about once however the tensor is laid out.
  Anomalies read(const View& view, Interval units, u8* out, const Batch* batch = nullptr);

  /// The same chunk by chunk: after `open`, each `next` gives one that is valid until the next
  /// call.
  void open(const ViewRange& range);
  std::optional<Chunk> next();

  /// The same for one range after another, each with its batch; nothing once `source` and all work
  /// have run out. After an `Error` the range is abandoned, and the reader can go on with the next.
  std::optional<Chunk> next(const RangeSource& source);

  /// The range that was being read when `next` threw.
  const ViewRange& current() const { return rest_; }

 private:
  /// The reader of one segment of the current band, and what it has given that is not used yet.
  struct Feed {
    SegmentReader reader;
    std::span<const u8> ready{};
  };

  /// A chunk of the segments' values, to which no update has been made.
  struct Piece : Chunk {
    View form;
    u64 range_end = 0;
  };

  std::optional<ViewRange> take_opened();
  std::optional<Piece> next_piece(const RangeSource& source);
  Chunk merge_chunk(const RangeSource& source);
  void start_band();
  Piece take(u64 units);
  Piece weave_chunk();
  u8* place_of(const Segment& segment, u64 unit, const Chunk& chunk);
  void place_segment(const Segment& segment, SegmentReader& reader, Chunk& chunk);
  void weave_segment(const Segment& segment, Feed& feed, Chunk& chunk);

  DecoderMaker make_decoder_;
  ReadLimits limits_;
  std::deque<Feed> feeds_;
  ViewRange opened_;  // What has not been begun of it.
  Buffer batch_memory_;
  std::optional<Batch> own_batch_;

  ViewRange rest_;  // What is left of the range that is being read.
  View form_;       // In which it is read.
  Band band_;
  u64 band_end_ = 0;  // Or the range's, if that comes first.
  std::deque<Piece> pending_;
  Buffer woven_;
  Merger merger_;
  Piece unmerged_;  // What the merger has not taken yet.
};

}  // namespace unquant
