// Streaming a range of one recipe's result: slice by slice in, chunk by chunk out.
#pragma once

#include "recipe/slice_loader.h"
#include "stream/view.h"

namespace unquant {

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

}  // namespace unquant
