#include "stream/view.h"

#include <algorithm>

namespace unquant {
namespace {

u64 forced_units(const View& view, u64 rows) {
  const Shape& shape = view.tensor->shape;
  return checked_product({&rows, 1}, shape.empty() ? 1 : shape.back()).value_or(UINT64_MAX);
}

}  // namespace

u64 ReadLimits::task_end(const View& view, u64 begin) const {
  const Band band = view.tensor->band_at(begin);
  const Segment& lead = band.segments.front();
  const Recipe& recipe = lead.recipe;
  const u64 done = lead.count_before(begin);
  if (done == lead.count) return band.end();

  const Interval rest{lead.first + done, lead.first + lead.count};
  // A transposed strip costs a read for each stored row, so it is as wide as memory allows.
  const Region region = recipe.transposed
                            ? slice_region(view, recipe, rest)
                            : first_region(recipe, rest.begin, rest.end,
                                           std::max(task_units, forced_units(view, chunk_rows)));
  if (band.segments.size() == 1) return begin + region.rect.size();
  return band.begin() + ceil_div(done + region.rect.size(), lead.run) * lead.stride;
}

Region ReadLimits::slice_region(const View& view, const Recipe& recipe, Interval range) const {
  const Region region = fitting_region(recipe, range.begin, range.end, slice_bytes);
  if (chunk_rows == 0) return region;
  const Region forced =
      first_region(recipe, range.begin, range.end, forced_units(view, chunk_rows));
  return forced.rect.size() > region.rect.size() ? forced : region;
}

u64 ReadLimits::chunk_units(const View& view, const Recipe& recipe) const {
  if (chunk_rows > 0) return forced_units(view, chunk_rows);
  const u64 width = dtype_width(view.output.dtype);
  u64 units = ideal_chunk_bytes / width;
  if (recipe.transposed) {
    // Enough output rows to use whole cache lines of the codes: a line holds 128 nibbles of a
    // stored row, but only 16 words.
    const u64 rows = recipe.coding.packing == Packing::down_columns ? strip_rows : 4 * strip_rows;
    units = std::max(units, rows * dense_row_length(recipe));
  }
  return std::min(units, chunk_bytes / width);
}

}  // namespace unquant
