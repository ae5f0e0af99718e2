#include "engine/view.h"

#include <algorithm>

#include "base/text.h"
#include "kernels/cpu/cpu_decoder.h"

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

Finding zero_scale_finding(const OutputTensor& tensor) {
  return make_finding(
      Code::zero_scale, tensor.location(),
      "{} has a scale of zero, which erases the weights under it; if that is meant, "
      "pass --allow zero-scale",
      quote(tensor.name));
}

Finding overflow_finding(const OutputTensor& tensor, DType dtype) {
  return make_finding(
      Code::overflow, tensor.location(),
      "{} has finite values that overflow {}; {}convert --on-overflow saturate|inf goes on",
      quote(tensor.name), dtype_name(dtype),
      dtype == DType::F16 ? "--dtype bf16 has more range, and " : "");
}

Finding non_finite_finding(const OutputTensor& tensor, const Anomalies& seen) {
  return make_finding(Code::non_finite, tensor.location(),
                      "{} holds {} and {}; check whether training or quantization diverged",
                      quote(tensor.name), count_of(seen.nans, "NaN"),
                      count_of(seen.infinities, "infinite value"));
}

void check_dense_values(const View& view, const Anomalies& seen, const Policy& policy) {
  const OutputTensor& tensor = *view.tensor;
  if (seen.zero_scales > 0 && !policy.allows(Code::zero_scale))
    throw Error(zero_scale_finding(tensor));
  if (seen.overflows == 0) return;
  fail(Code::overflow, tensor.location(), "{} has finite values that overflow {}",
       quote(tensor.name), dtype_name(seen.f32_overflows > 0 ? DType::F32 : view.output.dtype));
}

void fail_not_finite(const OutputTensor& dense) {
  Finding finding =
      make_finding(Code::non_finite, dense.location(),
                   "{} holds NaN or infinity; training may have diverged", quote(dense.name));
  finding.fatal = true;
  throw Error(std::move(finding));
}

bool is_clipping_bound(const OutputTensor& tensor) {
  return tensor.units() == 1 && is_one_of(last_component(tensor.name),
                                          {"input_min", "input_max", "output_min", "output_max"});
}

Anomalies find_stored_anomalies(const View& view, std::span<const u8> bytes) {
  Anomalies seen = count_non_finite(view.output.dtype, bytes);
  if (seen.infinities > 0 && is_clipping_bound(*view.tensor)) seen.infinities = 0;
  return seen;
}

void AnomalyLog::add(const Chunk& chunk) {
  if (!chunk.anomalies.any()) return;
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[{chunk.list, chunk.item}];
  entry.view = chunk.view;
  entry.seen += chunk.anomalies;
}

std::vector<AnomalyLog::Entry> AnomalyLog::entries() const {
  std::vector<Entry> all;
  all.reserve(entries_.size());
  for (const auto& [position, entry] : entries_) all.push_back(entry);
  return all;
}

}  // namespace unquant
