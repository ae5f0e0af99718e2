#include "engine/encode/gatherer.h"

#include <algorithm>
#include <cstring>

#include "engine/job.h"

namespace unquant::encode {
namespace {

/// How many values are read at once where only some of them are wanted.
constexpr u64 window_units = MiB;

/// A run of this many values is worth reading on its own.
constexpr u64 long_run = 256;

/// Values that follow each other in the weight, and lie close together in one dense tensor.
struct Span {
  View view;
  const Segment* segment;
  Interval units;  ///< Of the segment.
  u64 place;       ///< Of its first value, in the area.
  u64 dense_end;   ///< Where the last of the area's values lies in that tensor.

  u64 position_of(u64 unit) const {
    return segment->offset + unit / segment->run * segment->stride + unit % segment->run;
  }
  /// With any values of other weights that lie between its own.
  Interval dense() const { return {position_of(units.begin), position_of(units.end - 1) + 1}; }
  bool is_contiguous() const { return dense().size() == units.size(); }
};

/// Where the units of a segment's recipe lie among those of the weight. Most recipes have the
/// weight's own order. But one whose matrices lie within each other deals the weight's rows out to
/// them in turn, and a segment is in one of those hands.
class Dealing {
 public:
  explicit Dealing(const Segment& segment) {
    const Recipe& recipe = segment.recipe;
    if (recipe.matrices == 1 || recipe.matrix_pitch >= recipe.pitch) return;
    const u64 share = recipe.rows * recipe.columns;
    length_ = recipe.columns;
    round_ = recipe.matrices * length_;
    first_unit_ = round_down(segment.first, share);
    first_place_ = segment.first / share * length_;
  }

  /// The hand's first unit that is at `place` or after it.
  u64 unit_from(u64 place) const {
    return first_unit_ + place / round_ * length_ +
           std::clamp(place % round_, first_place_, first_place_ + length_) - first_place_;
  }
  u64 place_of(u64 unit) const {
    return (unit - first_unit_) / length_ * round_ + first_place_ + unit % length_;
  }
  /// How many units follow each other in the weight too.
  u64 run_from(u64 unit) const { return length_ - unit % length_; }

 private:
  u64 length_ = whole_axis;
  u64 round_ = whole_axis;
  u64 first_unit_ = 0;
  u64 first_place_ = 0;
};

void for_each_span(const Encoding& weight, const Area& area, const auto& visit) {
  const Recipe& recipe = weight.recipe();
  const Rect& rect = area.rect;
  const u64 pitch = dense_row_length(recipe);
  const u64 first = area.matrix * recipe.rows * recipe.columns + rect.row * pitch + rect.column;
  const u64 last = first + (rect.rows - 1) * pitch + rect.columns;
  const u64 length = rect.columns == pitch ? rect.size() : rect.columns;

  for (const auto& [segment, dense] : weight.sources) {
    const u64 segment_end = segment->first + segment->count;
    const Dealing dealing(*segment);
    const u64 last_unit = std::min(dealing.unit_from(last), segment_end);
    if (last_unit <= std::max(dealing.unit_from(first), segment->first)) continue;
    Span span{view_as(*dense, weight.dtype), segment, {}, 0, 0};
    span.dense_end = span.position_of(last_unit - segment->first - 1) + 1;
    for (u64 row = first, done = 0; row < last; row += std::max(length, pitch), done += length) {
      const u64 end = std::min(dealing.unit_from(row + length), segment_end);
      for (u64 at = std::max(dealing.unit_from(row), segment->first); at < end;
           at += span.units.size()) {
        const u64 unit = at - segment->first;
        const u64 most = segment->run >= long_run || segment->run == segment->count
                             ? segment->run - unit % segment->run
                             : std::max<u64>(window_units * segment->run / segment->stride, 1);
        span.units = {unit, unit + std::min({most, end - at, dealing.run_from(at)})};
        span.place = done + dealing.place_of(at) - row;
        visit(span);
      }
    }
  }
}

bool is_one_stored_run(const View& view) {
  return view.verbatim && view.tensor->segments.size() == 1;
}

ByteRange stored_bytes_of(const Span& span) {
  const OutputTensor& tensor = *span.view.tensor;
  const u64 first = tensor.segments.front().first;
  return plain_bytes(tensor.first_codes(), {first + span.dense().begin, first + span.dense().end});
}

/// Takes `next`, which is one run, as a further stripe of `range` if it is one.
bool extend(ByteRange& range, const ByteRange& next) {
  Stripes& stripes = range.stripes;
  if (range.tensor != next.tensor || stripes.length != next.stripes.length) return false;
  const u64 distance = next.stripes.offset - stripes.offset;
  if (next.stripes.offset < stripes.offset + stripes.length) return false;
  if (stripes.count == 1) stripes.stride = distance;
  if (distance != stripes.count * stripes.stride) return false;
  ++stripes.count;
  return true;
}

/// Copies every other value.
template <u64 width>
void take_alternate(const u8* from, u64 count, u8* to) {
  for (u64 i = 0; i < count; ++i) std::memcpy(to + i * width, from + 2 * i * width, width);
}

/// Copies a span's values out of `from`, which holds its `dense` range.
void sift(const Span& span, const u8* from, u64 width, u8* to) {
  const Segment& segment = *span.segment;
  if (segment.run == 1 && segment.stride == 2 && width <= 4)
    return (width == 2 ? take_alternate<2> : take_alternate<4>)(from, span.units.size(), to);
  for (u64 unit = span.units.begin, count = 0; unit < span.units.end; unit += count) {
    count = std::min(span.units.end - unit, segment.run - unit % segment.run);
    std::memcpy(to + (unit - span.units.begin) * width,
                from + (span.position_of(unit) - span.dense().begin) * width, count * width);
  }
}

bool is_scattered_at(const View& view, u64 unit) {
  return is_scattered(view.tensor->band_at(unit));
}

}  // namespace

bool has_scattered_values(const Encoding& weight) {
  return std::ranges::any_of(weight.sources, [](const Encoding::Source& source) {
    return is_scattered(source.dense->band_at(source.segment->offset));
  });
}

void add_value_extents(const Encoding& weight, const Area& area, std::vector<Extent>& extents) {
  if (area.rect.size() == 0) return;
  std::vector<ByteRange> runs;
  const Segment* covered = nullptr;
  for_each_span(weight, area, [&](const Span& span) {
    const View stored = span.view.unmerged();
    if (is_one_stored_run(stored)) {
      const ByteRange run = stored_bytes_of(span);
      if (runs.empty() || !extend(runs.back(), run)) runs.push_back(run);
    } else if (area.is_sample) {
      // Of a transposed matrix, the spans of a roughly square sample take neighbouring bytes of the
      // same few stored rows. Read whole, those rows merge into one read. A wide sample touches
      // most stored rows, so it takes only its own bytes of them.
      const bool is_block = area.rect.columns <= 16 * area.rect.rows;
      const size_t known = extents.size();
      add_view_extents(stored, span.dense(), extents);
      for (Extent& extent : std::span(extents).subspan(known)) {
        if (is_block && extent.stripes.count <= area.rect.columns)
          extent.stripes = extent.stripes.with_gaps();
      }
    } else if (std::exchange(covered, span.segment) != span.segment) {
      add_view_extents(stored, {span.dense().begin, span.dense_end}, extents);
    }
  });
  for (const ByteRange& run : runs) extents.push_back(extent_of(run, false));
}

Rows<const u8> Gatherer::gather(const Encoding& weight, const Area& area, Reader& reader,
                                const Batch* batch) {
  const u64 width = dtype_width(weight.dtype);
  const auto read = [&](const View& view, Interval units, u8* out) {
    const Anomalies seen = reader.read(view, units, out, batch);
    check_dense_values(view, seen, policy_);
    zero_scales += seen.zero_scales;
  };

  stored_.use(batch);
  const u8* values = nullptr;
  const Segment* windowed = nullptr;
  Interval window;
  for_each_span(weight, area, [&](const Span& span) {
    const Interval dense = span.dense();
    if (span.units.size() == area.rect.size() && span.is_contiguous() &&
        is_one_stored_run(span.view)) {
      values = stored_.find(stored_bytes_of(span)).data;
      if (values) return;
    }
    values = values_.reserve(area.rect.size() * width + code_padding);
    u8* out = values_.data() + span.place * width;

    // Decoding one row of a transposed matrix costs nearly as much as decoding many, unless only a
    // sliver of each is wanted.
    const bool is_wide = 16 * area.rect.columns >= dense_row_length(weight.recipe());
    const bool reads_on = !area.is_sample && is_wide && dense.end < span.dense_end &&
                          is_scattered_at(span.view, dense.begin);
    if (windowed != span.segment || dense.end > window.end) {
      if (span.is_contiguous() && !reads_on) return read(span.view, dense, out);
      windowed = span.segment;
      window = dense;
      if (reads_on) window.end = std::clamp(dense.begin + window_units, dense.end, span.dense_end);
      read(span.view, window, window_.reserve(window.size() * width));
    }
    sift(span, window_.data() + (dense.begin - window.begin) * width, width, out);
  });
  return {values, area.rect.columns * width};
}

}  // namespace unquant::encode
