#include "engine/job.h"

#include <algorithm>

namespace unquant {

u64 ViewJob::cut(size_t /*side*/, u64 begin, u64 count) const {
  const u64 segments = band_at(begin).segments.size();
  const u64 end = limits_.cut(range_.view, range_.begin + begin, ceil_div(count, segments));
  return std::min(end, range_.end) - range_.begin;
}

u64 ViewJob::least_task(u64 at) const {
  const Band band = band_at(at);
  const Recipe& recipe = band.segments.front().recipe;
  return recipe.transposed ? band.segments.size() * limits_.chunk_units(range_.view, recipe) : 0;
}

bool ViewJob::is_scattered(size_t side, u64 at) const {
  return side == 0 && unquant::is_scattered(band_at(at));
}

void ViewJob::add_extents(size_t side, Interval range, std::vector<Extent>& extents) const {
  if (side == 0)
    add_view_extents(range_.view, {range_.begin + range.begin, range_.begin + range.end}, extents);
}

std::optional<ViewRange> ViewJob::view_range(const Task& task) const {
  return ViewRange{range_.view,
                   range_.begin + task.units.begin,
                   range_.begin + task.units.end,
                   range_.list,
                   range_.item,
                   task.batches[0]};
}

bool is_scattered(const Band& band) {
  return std::ranges::any_of(
      band.segments, [](const Segment& segment) { return has_scattered_rows(segment.recipe); });
}

Extent extent_of(const ByteRange& range, bool in_order) {
  Stripes stripes = range.stripes;
  if (stripes.count > 1 && stripes.stride - stripes.length <= stripes.length / (in_order ? 1 : 32))
    stripes = stripes.with_gaps();
  const bool at_right_edge =
      stripes.count <= 1 ||
      (stripes.offset - range.tensor->offset + stripes.length) % stripes.stride == 0;
  return {range.tensor->file, stripes, at_right_edge};
}

void add_view_extents(const View& view, Interval units, std::vector<Extent>& extents) {
  thread_local std::vector<ByteRange> ranges;
  while (units.size() > 0) {
    const Band band = view.tensor->band_at(units.begin);
    for (const Segment& segment : band.segments) {
      const u64 end = segment.first + segment.count_before(units.end);
      u64 at = segment.first + segment.count_before(units.begin);
      if (view.verbatim) {
        extents.push_back(extent_of(plain_bytes(segment.recipe.codes(), {at, end})));
        continue;
      }
      while (at < end) {
        const Region region = first_region(segment.recipe, at, end, UINT64_MAX);
        list_byte_ranges(segment.recipe, region, ranges);
        for (const ByteRange& range : ranges)
          extents.push_back(extent_of(range, !segment.recipe.transposed));
        at += region.rect.size();
      }
    }
    units.begin = std::min(band.end(), units.end);
  }
}

}  // namespace unquant
