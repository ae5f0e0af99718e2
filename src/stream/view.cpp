#include "stream/view.h"

#include <algorithm>

namespace unquant {
namespace {

/// Few enough that the F32 parameters of small groups stay in cache until they are used.
constexpr u64 chunks_per_slice = 4;

u64 units_of_rows(const View& view, u64 rows) {
  const Shape& shape = view.tensor->shape;
  return checked_product({&rows, 1}, shape.empty() ? 1 : shape.back()).value_or(UINT64_MAX);
}

u64 whole_steps(u64 units, u64 step) { return units > step ? round_down(units, step) : units; }

}  // namespace

View View::unmerged() const {
  if (!merges()) return *this;
  const DType stored = tensor->first_codes().dtype;
  if (tensor->is_stored_as(stored)) return {tensor, {stored}, true};
  return {tensor, {DType::F32, output.saturate}, false};
}

u64 ReadLimits::cut(const View& view, u64 begin, u64 units) const {
  const Band band = view.tensor->band_at(begin);
  const Segment& lead = band.segments.front();
  const Recipe& recipe = lead.recipe;
  const u64 done = lead.count_before(begin);
  if (done == lead.count) return band.end();

  // A dense tensor is cut at whole strips too, since `diff` cuts a transposed one where it is cut.
  const u64 step = recipe.transposed ? chunk_units(view, recipe) : units_of_rows(view, strip_rows);
  units = std::max(whole_steps(units, step), units_of_rows(view, chunk_rows));
  const u64 size =
      first_region(recipe, lead.first + done, lead.first + lead.count, units).rect.size();
  if (band.segments.size() == 1) return begin + size;
  return band.begin() + ceil_div(done + size, lead.run) * lead.stride;
}

Region ReadLimits::slice_region(const View& view, const Recipe& recipe, Interval range,
                                Codes codes) const {
  if (chunk_rows > 0)
    return first_region(recipe, range.begin, range.end, units_of_rows(view, chunk_rows));
  if (!recipe.transposed) {
    const u64 most = chunks_per_slice * chunk_units(view, recipe);
    range.end = range.begin + first_region(recipe, range.begin, range.end, most).rect.size();
  }
  return fitting_region(recipe, range.begin, range.end, slice_bytes, codes);
}

u64 ReadLimits::chunk_units(const View& view, const Recipe& recipe) const {
  if (chunk_rows > 0) return units_of_rows(view, chunk_rows);
  const u64 width = dtype_width(view.output.dtype);
  const u64 most = chunk_bytes / width;
  if (!recipe.transposed) return std::min(ideal_chunk_bytes / width, most);

  // Enough output rows to use whole cache lines of the codes: a line holds 128 nibbles of a
  // stored row, but only 16 words.
  const u64 strip = strip_rows * dense_row_length(recipe);
  const u64 least = recipe.coding.packing == Packing::down_columns ? strip : 4 * strip;
  return whole_steps(std::min(std::max(ideal_chunk_bytes / width, least), most), strip);
}

}  // namespace unquant
