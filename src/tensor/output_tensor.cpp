#include "tensor/output_tensor.h"

#include <algorithm>
#include <cassert>
#include <unordered_set>

#include "tensor/byte_ranges.h"

namespace unquant {

u64 Segment::count_before(u64 position) const {
  if (position <= offset || count == 0) return 0;
  const u64 distance = position - offset;
  return std::min(distance / stride * run + std::min(distance % stride, run), count);
}

u64 Band::end() const {
  u64 end = begin();
  for (const Segment& segment : segments) end += segment.count;
  return end;
}

OutputTensor::OutputTensor(std::string dense_name, Shape dense_shape, Recipe recipe)
    : name(std::move(dense_name)), shape(std::move(dense_shape)) {
  segments.push_back({std::move(recipe)});
}

u64 OutputTensor::units() const {
  const Segment& last = segments.back();
  if (last.run == last.count) return last.offset + last.count;
  return last.offset + (last.count / last.run - 1) * last.stride + last.run;
}

Band OutputTensor::band_at(u64 position) const {
  // The last segment that starts at or before `position` is in the band, as bands do not overlap.
  auto end = std::ranges::upper_bound(segments, position, {}, &Segment::offset);
  while (end != segments.end() && !std::prev(end)->ends_band) ++end;
  auto begin = std::prev(end);
  while (begin != segments.begin() && !std::prev(begin)->ends_band) --begin;
  return {{begin, end}};
}

const Recipe& OutputTensor::main_recipe() const {
  if (replaced) return replaced->main_recipe();
  for (const Segment& segment : segments) {
    if (segment.recipe.quantized()) return segment.recipe;
  }
  return segments.front().recipe;
}

DType OutputTensor::stored_dtype() const {
  if (replaced) return replaced->stored_dtype();
  const DType type = main_recipe().codes().dtype;
  const auto has_it = [&](const Segment& segment) { return segment.recipe.codes().dtype == type; };
  return quantized() || std::ranges::all_of(segments, has_it) ? type : DType::F32;
}

bool OutputTensor::is_stored_as(DType dtype) const {
  return std::ranges::all_of(segments, [&](const Segment& segment) {
    const Recipe& recipe = segment.recipe;
    // Rows that do not follow each other are not in the order of the stored bytes.
    const bool in_order =
        recipe.rows <= 1 || recipe.pitch == packed_bytes(recipe.coding, recipe.columns);
    return !recipe.quantized() && !recipe.transposed && recipe.codes().dtype == dtype &&
           recipe.parameters.empty() && in_order;
  });
}

std::vector<const StoredTensor*> OutputTensor::parts() const {
  std::vector<const StoredTensor*> all;
  std::unordered_set<const StoredTensor*> seen_codes;
  for (const Segment& segment : segments) {
    const Recipe& recipe = segment.recipe;
    if (segments.size() == 1 || seen_codes.insert(&recipe.codes()).second)
      all.insert(all.end(), recipe.parts.begin(), recipe.parts.end());
  }
  return all;
}

u64 OutputTensor::stored_bytes() const {
  u64 bytes = 0;
  for (const Segment& segment : segments) {
    // A slice of a weight, such as one expert of a stack, has its share of the parts.
    const u64 slices = segment.count == 0 ? 1 : segment.recipe.units() / segment.count;
    for (const StoredTensor* part : segment.recipe.parts) bytes += part->bytes / slices;
  }
  return bytes;
}

namespace {

/// Joins `tensors` into one. `land` is called on each to set where its segments go.
OutputTensor merge(std::vector<OutputTensor> tensors, std::string name, Shape shape,
                   const auto& land) {
  std::vector<Segment> segments;
  for (OutputTensor& tensor : tensors) {
    land(tensor);
    std::ranges::move(tensor.segments, std::back_inserter(segments));
  }
  OutputTensor merged = std::move(tensors.front());
  merged.name = std::move(name);
  merged.shape = std::move(shape);
  merged.segments = std::move(segments);
  assert(merged.units() == element_count(merged.shape));
  return merged;
}

}  // namespace

OutputTensor slice_of(OutputTensor tensor, u64 first, Shape shape) {
  Segment& segment = tensor.segments.front();
  assert(tensor.segments.size() == 1 && first + element_count(shape) <= segment.count);
  segment.first += first;
  segment.count = segment.run = segment.stride = element_count(shape);
  tensor.shape = std::move(shape);
  return tensor;
}

OutputTensor transpose(OutputTensor tensor) {
  Recipe& recipe = tensor.segments.front().recipe;
  Shape& shape = tensor.shape;
  assert(tensor.segments.size() == 1 && tensor.units() == recipe.units() && shape.size() >= 2);
  reshape(recipe, shape[shape.size() - 2], shape.back());
  assert(dense_row_length(recipe) == shape.back() &&
         recipe.matrices * shape[shape.size() - 2] * shape.back() == recipe.units());
  recipe.transposed = !recipe.transposed;
  std::swap(shape[shape.size() - 2], shape.back());
  return tensor;
}

OutputTensor concatenate(std::vector<OutputTensor> tensors, std::string name, Shape shape) {
  u64 offset = 0;
  return merge(std::move(tensors), std::move(name), std::move(shape), [&](OutputTensor& tensor) {
    const u64 units = tensor.units();
    for (Segment& segment : tensor.segments) segment.offset += offset;
    offset += units;
  });
}

OutputTensor interleave(std::vector<OutputTensor> tensors, u64 run, std::string name, Shape shape) {
  const u64 stride = run * tensors.size();
  u64 offset = 0;
  return merge(std::move(tensors), std::move(name), std::move(shape), [&](OutputTensor& tensor) {
    Segment& segment = tensor.segments.front();
    assert(tensor.segments.size() == 1 && segment.count % run == 0);
    segment.offset = offset;
    segment.run = run;
    segment.stride = stride;
    offset += run;
    segment.ends_band = offset == stride;
  });
}

}  // namespace unquant
