#include "stream/row_reader.h"

#include <algorithm>
#include <cstring>

namespace unquant {
namespace {

/// Copies `count` values to every `stride`-th place of `to`.
template <u64 width>
void spread(const u8* from, u64 count, u64 stride, u8* to) {
  for (u64 i = 0; i < count; ++i) std::memcpy(to + i * stride * width, from + i * width, width);
}

}  // namespace

RowReader::RowReader(DecoderMaker make_decoder, const ReadLimits& limits)
    : make_decoder_(std::move(make_decoder)), limits_(limits) {
  feeds_.push_back({SegmentReader(make_decoder_(), limits_)});
}

std::optional<Chunk> RowReader::next(const TaskSource& source) {
  SegmentReader& reader = feeds_.front().reader;
  try {
    while (pending_.size() < reader.depth()) {
      if (task_.begin == task_.end) {
        const std::optional<Task> task = source(pending_.empty());
        if (!task) break;
        task_ = *task;
        band_end_ = task_.begin;
      }
      if (task_.begin == band_end_) start_band();
      const bool woven = band_.segments.size() > 1;
      if ((woven || task_.view.verbatim) && !pending_.empty()) break;
      if (woven) return weave_chunk();
      if (task_.view.verbatim) {
        const std::span<const u8> bytes = reader.copy();
        return Chunk{take(bytes.size() / dtype_width(task_.view.output.dtype)), bytes, {}};
      }
      const auto [units, zero_scales] = reader.submit();
      pending_.push_back({take(units), {}, {.zero_scales = zero_scales}});
    }
  } catch (const Error&) {
    task_.begin = task_.end;
    throw;
  }
  if (pending_.empty()) return std::nullopt;
  Chunk chunk = pending_.front();
  pending_.pop_front();
  const Decoded decoded = reader.collect();
  chunk.bytes = decoded.bytes;
  chunk.anomalies += decoded.anomalies;
  return chunk;
}

void RowReader::start_band() {
  band_ = task_.view.tensor->band_at(task_.begin);
  band_end_ = std::min(band_.end(), task_.end);
  for (size_t i = 0; i < band_.segments.size(); ++i) {
    if (i == feeds_.size()) feeds_.push_back({SegmentReader(make_decoder_(), limits_)});
    const Segment& segment = band_.segments[i];
    feeds_[i].ready = {};
    feeds_[i].reader.start(task_, segment,
                           {segment.count_before(task_.begin), segment.count_before(band_end_)});
  }
}

Task RowReader::take(u64 units) {
  Task taken = task_;
  taken.end = task_.begin += units;
  return taken;
}

/// A chunk of a band whose segments take turns. Each is decoded on its own, and copied into place.
Chunk RowReader::weave_chunk() {
  const u64 width = dtype_width(task_.view.output.dtype);
  const u64 most = std::min(limits_.ideal_chunk_bytes, limits_.chunk_bytes) / width;
  const u64 units = std::min(band_end_ - task_.begin, most);
  Chunk chunk{take(units), {woven_.reserve(units * width), units * width}, {}};
  for (size_t i = 0; i < band_.segments.size(); ++i)
    weave_segment(band_.segments[i], feeds_[i], chunk);
  return chunk;
}

void RowReader::weave_segment(const Segment& segment, Feed& feed, Chunk& chunk) {
  const u64 width = dtype_width(task_.view.output.dtype);
  const u64 end = segment.count_before(chunk.task.end);
  for (u64 i = segment.count_before(chunk.task.begin), count = 0; i < end; i += count) {
    if (feed.ready.empty() && task_.view.verbatim) feed.ready = feed.reader.copy();
    if (feed.ready.empty()) {
      chunk.anomalies.zero_scales += feed.reader.submit().zero_scales;
      const Decoded decoded = feed.reader.collect();
      chunk.anomalies += decoded.anomalies;
      feed.ready = decoded.bytes;
    }
    const u64 position = segment.offset + i / segment.run * segment.stride + i % segment.run;
    u8* to = woven_.data() + (position - chunk.task.begin) * width;
    count = std::min(end - i, feed.ready.size() / width);
    if (segment.run == 1 && (width == 2 || width == 4)) {
      (width == 2 ? spread<2> : spread<4>)(feed.ready.data(), count, segment.stride, to);
    } else {
      count = std::min(count, segment.run - i % segment.run);
      std::memcpy(to, feed.ready.data(), count * width);
    }
    feed.ready = feed.ready.subspan(count * width);
  }
}

}  // namespace unquant
