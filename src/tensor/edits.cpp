#include "tensor/edits.h"

#include <algorithm>
#include <cassert>

#include "recipe/regions.h"

namespace unquant {
namespace {

/// `tensors` become one, once `land` has set where each segment goes.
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
