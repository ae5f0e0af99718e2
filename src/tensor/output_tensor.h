// A dense tensor of the output, and which recipes its values come from.
#pragma once

#include "recipe/recipe.h"
#include "tensor/update.h"

namespace unquant {

/// A range of one recipe's result, and where it lands. All numbers count units of the flattened
/// tensors: unit i of the range goes to  offset + i / run * stride + i % run.
///
/// Most segments land in one run. Those that take turns, such as the left and the right halves of
/// the same rows, follow each other in the list and have the same stride; together they are a band.
struct Segment {
  Recipe recipe;
  u64 first = 0;
  u64 count = recipe.units();
  u64 offset = 0;
  u64 run = count;
  u64 stride = count;
  bool ends_band = true;

  /// How many of its units land before `position`.
  u64 count_before(u64 position) const;
};

/// Segments that together fill one range of their tensor.
struct Band {
  std::span<const Segment> segments;

  u64 begin() const { return segments.front().offset; }
  u64 end() const;
};

struct OutputTensor {
  std::string name;
  Shape shape;
  std::vector<Segment> segments;  ///< By offset; at least one.

  // What adapters have done to it.
  std::vector<Update> updates;  ///< Made in order, to the segments' values.
  /// The base's own, if the segments are an adapter's. It still decides the type and the format.
  std::shared_ptr<const OutputTensor> replaced;
  u64 adapter_checksum = 0;

  OutputTensor(std::string dense_name, Shape dense_shape, Recipe recipe);

  /// A stored tensor as it is.
  explicit OutputTensor(const StoredTensor& stored)
      : OutputTensor(stored.name, stored.shape, plain_recipe(stored)) {}

  /// Elements, or bytes for the dense types narrower than a byte.
  u64 units() const;

  /// The band that `position`, which is below `units`, lies in.
  Band band_at(u64 position) const;

  /// The first quantized segment's recipe, or else the first one. It stands for all in reports.
  const Recipe& main_recipe() const;
  bool quantized() const { return main_recipe().quantized(); }

  bool adapted() const { return replaced || !updates.empty(); }

  /// F32 for dense floats of several types, since that holds them all.
  DType stored_dtype() const;

  /// Whether the stored bytes, unchanged, are its values in `dtype`.
  bool can_be_copied_as(DType dtype) const { return updates.empty() && is_stored_as(dtype); }

  /// The same for its values before any update.
  bool is_stored_as(DType dtype) const;

  /// The tensor belongs to the shard of these codes.
  const StoredTensor& first_codes() const { return segments.front().recipe.codes(); }
  Location location() const { return {first_codes().file->path(), name}; }

  std::vector<const StoredTensor*> parts() const;
  u64 stored_bytes() const;
};

/// Calls `visit(name, value)` for everything that decides a tensor's values, as for a recipe.
void for_each_field(const OutputTensor& tensor, const auto& visit) {
  for (const Segment& segment : tensor.segments) {
    for_each_field(segment.recipe, visit);
    for (const u64 number :
         {segment.first, segment.count, segment.offset, segment.run, segment.stride})
      visit("segment", number);
  }
  for (const Update& update : tensor.updates) for_each_field(update, visit);
  if (tensor.adapted()) visit("adapters", tensor.adapter_checksum);
}

}  // namespace unquant
