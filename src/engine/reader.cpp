#include "engine/reader.h"

#include <algorithm>
#include <cstring>

#include "base/threads.h"
#include "engine/task_queue.h"
#include "kernels/cpu/cpu_decoder.h"

namespace unquant {

void SegmentReader::start(const ViewRange& wanted, const Segment& segment, Interval range) {
  view_ = wanted.view.unmerged();
  stored_.use(wanted.batch);
  recipe_ = &segment.recipe;
  range_ = {segment.first + range.begin, segment.first + range.end};
  slice_end_ = range_.begin;
}

Rect SegmentReader::take_rect(u64 most) {
  if (range_.begin == slice_end_) load_next_slice();
  most = std::min(most, limits_.chunk_units(view_, *recipe_));
  Rect rect = first_region(*recipe_, range_.begin, slice_end_, most).rect;
  rect.row -= loaded_.row;
  rect.column -= loaded_.column;
  range_.begin += rect.size();
  return rect;
}

SegmentReader::Submitted SegmentReader::submit() {
  const Rect rect = take_rect(UINT64_MAX);
  decoder_->submit(loaded_.slice, rect, view_.output);
  return {rect.size(), std::exchange(loaded_.zero_scales, 0)};
}

SegmentReader::Placed SegmentReader::place(u64 most, u8* out, u64 pitch) {
  const Rect rect = take_rect(most);
  Anomalies seen = decoder_->decode_into(loaded_.slice, rect, view_.output, out, pitch);
  seen.zero_scales += std::exchange(loaded_.zero_scales, 0);
  return {rect.size(), seen};
}

std::span<const u8> SegmentReader::copy() {
  const u64 begin = range_.begin;
  range_.begin += std::min(range_.size(), limits_.chunk_units(view_, *recipe_));
  return stored_.read(plain_bytes(recipe_->codes(), {begin, range_.begin}));
}

void SegmentReader::load_next_slice() {
  const Recipe& recipe = *recipe_;
  const Codes codes =
      leaves_codes_in_place(recipe, stored_, *decoder_) ? Codes::in_place : Codes::copied;
  const Region region = limits_.slice_region(view_, recipe, range_, codes);
  loaded_ = load_slice(view_.tensor->name, recipe, region, stored_, rows_, *decoder_);
  slice_end_ = range_.begin + region.rect.size();
}

namespace {

/// Copies `count` values to every `stride`-th place of `to`.
template <u64 width>
void spread(const u8* from, u64 count, u64 stride, u8* to) {
  for (u64 i = 0; i < count; ++i) std::memcpy(to + i * stride * width, from + i * width, width);
}

/// Whether its matrices' rows lie side by side, as do those of Llama 4's gate and up weights.
bool is_side_by_side(const Band& band) {
  return std::ranges::all_of(band.segments, [](const Segment& segment) {
    return segment.recipe.transposed && segment.run == segment.recipe.rows &&
           segment.first % segment.run == 0;
  });
}

Merger make_merger(const ReadLimits& limits) {
  // The sums and their rounded copy together are no larger than a chunk.
  const u64 most = std::max<u64>(limits.chunk_bytes / 2 / sizeof(float), 1);
  const auto read_aside = [limits](const OutputTensor& tensor, Interval range,
                                   const Merger::Visitor& visit) {
    Reader reader(limits);
    reader.open({{&tensor, {DType::F32}}, range.begin, range.end});
    while (const auto chunk = reader.next()) {
      visit(chunk->begin, {reinterpret_cast<const float*>(chunk->bytes.data()),
                           chunk->bytes.size() / sizeof(float)});
    }
  };
  const u64 ideal = std::clamp<u64>(limits.ideal_chunk_bytes / sizeof(float), 1, most);
  return {{ideal, most, limits.chunk_rows}, read_aside};
}

}  // namespace

Reader::Reader(const ReadLimits& limits, DecoderMaker make_decoder)
    : make_decoder_(std::move(make_decoder)), limits_(limits), merger_(make_merger(limits)) {
  feeds_.push_back({SegmentReader(make_decoder_(), limits_)});
}

Anomalies Reader::read(const View& view, Interval units, u8* out, const Batch* batch) {
  if (view.verbatim && view.tensor->segments.size() == 1) {
    const u64 first = view.tensor->segments.front().first;
    RangeReader stored;
    stored.use(batch);
    stored.copy(plain_bytes(view.tensor->first_codes(), {first + units.begin, first + units.end}),
                out);
    return {};
  }
  Anomalies seen;
  open({.view = view, .begin = units.begin, .end = units.end, .batch = batch});
  if (view.tensor->segments.size() == 1 && !view.merges()) {
    const Segment& segment = view.tensor->segments.front();
    SegmentReader& reader = feeds_.front().reader;
    while (const std::optional<ViewRange> range = take_opened()) {
      reader.start(*range, segment, {range->begin, range->end});
      for (u64 left = range->end - range->begin; left > 0;) {
        check_interrupt();
        const auto [placed, anomalies] = reader.place(left, out, dense_row_length(segment.recipe));
        seen += anomalies;
        out += placed * dtype_width(view.output.dtype);
        left -= placed;
      }
    }
    return seen;
  }
  while (const auto chunk = next()) {
    seen += chunk->anomalies;
    out = std::ranges::copy(chunk->bytes, out).out;
  }
  return seen;
}

void Reader::open(const ViewRange& range) {
  // The caller may have left the last range before its end.
  for (; !pending_.empty(); pending_.pop_front()) feeds_.front().reader.collect();
  rest_ = {};
  unmerged_ = {};
  opened_ = range;
}

std::optional<Chunk> Reader::next() {
  check_interrupt();
  return next([this](bool /*may_wait*/) { return take_opened(); });
}

std::optional<ViewRange> Reader::take_opened() {
  if (opened_.begin == opened_.end) return std::nullopt;
  ViewRange range = opened_;
  if (!range.batch) {
    JobList list;
    list.push_back(std::make_unique<ViewJob>(range, limits_));
    BatchPlan plan = plan_batch(list, 0, {}, large_read_bytes, limits_.batch_bytes);
    if (plan.end.item == 0) range.end = range.begin + plan.end.unit;
    u8* memory = batch_memory_.reserve(plan.layout.bytes);
    own_batch_.emplace(std::move(plan.layout), memory, large_read_bytes, false).load();
    range.batch = &*own_batch_;
  }
  opened_.begin = range.end;
  return range;
}

std::optional<Chunk> Reader::next(const RangeSource& source) {
  try {
    if (unmerged_.bytes.empty()) {
      const std::optional<Piece> piece = next_piece(source);
      if (!piece) return std::nullopt;
      if (!piece->view.merges()) return Chunk(*piece);
      unmerged_ = *piece;
    }
    return merge_chunk(source);
  } catch (const Error&) {
    rest_.begin = rest_.end;
    unmerged_ = {};
    throw;
  }
}

std::optional<Reader::Piece> Reader::next_piece(const RangeSource& source) {
  SegmentReader& reader = feeds_.front().reader;
  while (pending_.size() < reader.depth()) {
    if (rest_.begin == rest_.end) {
      const std::optional<ViewRange> wanted = source(pending_.empty());
      if (!wanted) break;
      rest_ = *wanted;
      form_ = rest_.view.unmerged();
      band_end_ = rest_.begin;
    }
    if (rest_.begin == band_end_) start_band();
    const bool woven = band_.segments.size() > 1;
    if ((woven || form_.verbatim) && !pending_.empty()) break;
    if (woven) return weave_chunk();
    if (form_.verbatim) {
      const std::span<const u8> bytes = reader.copy();
      Piece piece = take(bytes.size() / dtype_width(form_.output.dtype));
      piece.bytes = bytes;
      return piece;
    }
    const auto [units, zero_scales] = reader.submit();
    pending_.emplace_back(take(units)).anomalies.zero_scales = zero_scales;
  }
  if (pending_.empty()) return std::nullopt;
  Piece piece = pending_.front();
  pending_.pop_front();
  const Decoded decoded = reader.collect();
  piece.bytes = decoded.bytes;
  piece.anomalies += decoded.anomalies;
  return piece;
}

/// One block of the merger's, which need not end where a piece does, but lies within one range.
Chunk Reader::merge_chunk(const RangeSource& source) {
  Chunk chunk{ViewRange(unmerged_)};
  const View& view = chunk.view;
  chunk.end = merger_.start(*view.tensor, {chunk.begin, unmerged_.range_end});
  while (merger_.missing() > 0) {
    if (unmerged_.bytes.empty()) unmerged_ = next_piece(source).value();
    const DType dtype = unmerged_.form.output.dtype;
    const u64 count = std::min(merger_.missing(), unmerged_.end - unmerged_.begin);
    const Anomalies seen = merger_.fill(dtype, unmerged_.bytes.data(), count);
    chunk.anomalies += unmerged_.form.verbatim ? seen : std::exchange(unmerged_.anomalies, {});
    unmerged_.begin += count;
    unmerged_.bytes = unmerged_.bytes.subspan(count * dtype_width(dtype));
  }
  const Decoded merged = merger_.finish(view.output);
  chunk.bytes = merged.bytes;
  chunk.anomalies += merged.anomalies;
  return chunk;
}

void Reader::start_band() {
  band_ = rest_.view.tensor->band_at(rest_.begin);
  band_end_ = std::min(band_.end(), rest_.end);
  for (size_t i = 0; i < band_.segments.size(); ++i) {
    if (i == feeds_.size()) feeds_.push_back({SegmentReader(make_decoder_(), limits_)});
    const Segment& segment = band_.segments[i];
    feeds_[i].ready = {};
    feeds_[i].reader.start(rest_, segment,
                           {segment.count_before(rest_.begin), segment.count_before(band_end_)});
  }
}

Reader::Piece Reader::take(u64 units) {
  Piece taken{{rest_}, form_, rest_.end};
  taken.end = rest_.begin += units;
  return taken;
}

/// A chunk of a band whose segments take turns. Each is decoded on its own: in its place if they
/// lie side by side, and else to be copied there.
Reader::Piece Reader::weave_chunk() {
  const u64 width = dtype_width(form_.output.dtype);
  const bool in_place = !form_.verbatim && is_side_by_side(band_);
  const u64 left = band_end_ - rest_.begin;
  u64 most = std::min(limits_.ideal_chunk_bytes, limits_.chunk_bytes) / width;
  if (in_place) {
    const u64 each = limits_.chunk_units(form_, band_.segments.front().recipe);
    most = band_.segments.size() * std::min(left, each);
  }
  const u64 units = std::min(left, most);
  Piece chunk = take(units);
  chunk.bytes = {woven_.reserve(units * width), units * width};
  for (size_t i = 0; i < band_.segments.size(); ++i) {
    if (in_place) {
      place_segment(band_.segments[i], feeds_[i].reader, chunk);
    } else {
      weave_segment(band_.segments[i], feeds_[i], chunk);
    }
  }
  return chunk;
}

u8* Reader::place_of(const Segment& segment, u64 unit, const Chunk& chunk) {
  const u64 position = segment.offset + unit / segment.run * segment.stride + unit % segment.run;
  return woven_.data() + (position - chunk.begin) * dtype_width(form_.output.dtype);
}

void Reader::place_segment(const Segment& segment, SegmentReader& reader, Chunk& chunk) {
  const u64 end = segment.count_before(chunk.end);
  for (u64 i = segment.count_before(chunk.begin); i < end;) {
    const auto [units, seen] = reader.place(end - i, place_of(segment, i, chunk), segment.stride);
    chunk.anomalies += seen;
    i += units;
  }
}

void Reader::weave_segment(const Segment& segment, Feed& feed, Chunk& chunk) {
  const u64 width = dtype_width(form_.output.dtype);
  const u64 end = segment.count_before(chunk.end);
  for (u64 i = segment.count_before(chunk.begin), count = 0; i < end; i += count) {
    if (feed.ready.empty() && form_.verbatim) feed.ready = feed.reader.copy();
    if (feed.ready.empty()) {
      chunk.anomalies.zero_scales += feed.reader.submit().zero_scales;
      const Decoded decoded = feed.reader.collect();
      chunk.anomalies += decoded.anomalies;
      feed.ready = decoded.bytes;
    }
    u8* to = place_of(segment, i, chunk);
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
