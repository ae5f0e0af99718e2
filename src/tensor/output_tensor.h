// A dense tensor of the output: the recipes that give its values, and the edits that make one.
#pragma once

#include <bit>
#include <memory>
#include <mutex>
#include <optional>

#include "container/safetensors.h"
#include "tensor/recipe.h"

namespace unquant {

// What an adapter adds to a tensor. Like a recipe, it says where the numbers are and holds none.

struct Factors;

/// A stack of low-rank matrices B·A, or of their transposes. Matrix e takes the rows of A from
/// e * rank on, and the columns e, e + matrices, e + 2 * matrices and so on of B; or, if they are
/// `grouped`, its columns from e * rank on.
struct Product {
  const StoredTensor* a = nullptr;
  const StoredTensor* b = nullptr;  ///< Null for a bias, whose product is `a` itself, as one row.
  u64 rank = 1;
  u64 matrices = 1;
  u64 rows = 1;  ///< Of each matrix, after any transposing.
  u64 columns = 0;
  bool transposed = false;
  const StoredTensor* magnitude = nullptr;  ///< DoRA's norm for each output feature.
  bool grouped = false;
  /// A transposed product may be narrower than `columns`, and zero elsewhere.
  u64 first_column = 0;

  /// The stored values, for as long as some worker uses them.
  struct Cache {
    std::mutex mutex;
    std::weak_ptr<Factors> factors;
  };
  std::unique_ptr<Cache> cache = std::make_unique<Cache>();
};

/// W + scale * product, in F32.
struct Update {
  std::shared_ptr<const Product> product;
  float scale = 1;
  u64 first_row = 0;  ///< Its first row in the stack; not 0 for a separately stored expert.
  /// Set if the product is for only some rows of the tensor, such as one expert's: the first.
  std::optional<u64> at_row{};
  bool rescales = product->magnitude != nullptr;  ///< Whether DoRA rescales the sum.
};

/// Calls `visit(name, value)` for everything that decides an update's values, as for a recipe.
void for_each_field(const Update& update, const auto& visit) {
  const Product& product = *update.product;
  for (const StoredTensor* tensor : {product.a, product.b, product.magnitude}) {
    if (tensor) visit("factor", *tensor);
  }
  for (const u64 number :
       {product.rank, product.matrices, product.rows, product.columns, u64{product.transposed},
        u64{product.grouped}, update.first_row, update.at_row.value_or(UINT64_MAX),
        product.first_column, u64{std::bit_cast<u32>(update.scale)}})
    visit("update", number);
}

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

  // The remaining fields record what adapters have done to the tensor.
  std::vector<Update> updates;  ///< Made in order, to the segments' values.
  /// The base's tensor, if an adapter has replaced it. That still decides the type and the format.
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

  /// Like `can_be_copied_as`, but ignores any updates.
  bool is_stored_as(DType dtype) const;

  /// The tensor belongs to the shard of these codes.
  const StoredTensor& first_codes() const { return segments.front().recipe.codes(); }
  Location location() const { return {first_codes().file->path(), name}; }

  std::vector<const StoredTensor*> parts() const;
  u64 stored_bytes() const;
};

inline bool holds_floats(const OutputTensor& tensor) {
  return tensor.quantized() || is_dense_float(tensor.stored_dtype());
}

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

// Making tensors from other tensors. These only edit lists of segments: no value is read or held.

/// The range of a one-segment tensor that starts at unit `first` and fills `shape`.
OutputTensor slice_of(OutputTensor tensor, u64 first, Shape shape);

/// A whole one-segment tensor of floats, with its last two axes swapped.
OutputTensor transpose(OutputTensor tensor);

/// The tensors' values one after another, which joins rows or stacks matrices.
OutputTensor concatenate(std::vector<OutputTensor> tensors, std::string name, Shape shape);

/// One-segment tensors of one size, which take turns to give `run` values each. With a run of a
/// whole row they stand side by side, and with a run of 1 their columns alternate.
OutputTensor interleave(std::vector<OutputTensor> tensors, u64 run, std::string name, Shape shape);

}  // namespace unquant
