// How to make one dense tensor from stored ones. All that tells formats apart ends here.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "decode/slice.h"
#include "safetensors/header.h"

namespace unquant {

/// A window of one matrix's grids, for a format to fill, row after row.
struct Grids {
  u64 matrix = 0;
  Rect cells;
  std::span<float> scales;
  std::span<float> zeros;
  std::span<float> biases;
};

/// The codes are `matrices` matrices of `rows` by `columns`, in stored orientation.
struct Recipe {
  std::string format;  ///< Every choice that affects the values, in words; empty if stored dense.
  std::vector<const StoredTensor*> parts;  ///< The codes come first.

  Coding coding;
  u64 matrices = 1;
  u64 rows = 0;
  u64 columns = 0;
  u64 pitch = 0;       ///< Bytes from one stored row to the next.
  u32 word_bytes = 4;  ///< For `Packing::down_columns`; other sizes are regrouped when read.
  bool transposed = false;

  u64 block_rows = whole_axis;
  u64 block_columns = whole_axis;
  u64 mapped_groups =
      0;  ///< How many groups `load_addresses` or `load_column_groups` chooses among.
  bool permuted = false;  ///< Neighbouring rows can lie anywhere in the codes.
  bool has_zeros = false;
  bool has_biases = false;
  bool positive_scales = false;
  bool prefers_f16 = false;  ///< The format is defined in F16, so `--dtype auto` picks that.

  // Each is empty where the format has no such thing. They throw `Error` on bad data.
  std::function<void(const Grids&)> load_grids;
  std::function<void(std::span<float>)> load_table;
  std::function<void(u64 first_row, std::span<RowAddress>)> load_addresses;
  std::function<void(u64 first_column, std::span<u32>)> load_column_groups;
  std::function<void(u64 first_column, std::span<float>)> load_column_factors;
  std::function<void(u64 first_row, std::span<float>)> load_row_divisors;

  const StoredTensor& codes() const { return *parts.front(); }
  bool quantized() const { return !format.empty(); }
};

struct DenseTensor {
  std::string name;
  Shape shape;
  Recipe recipe;

  /// What streaming counts: elements, or bytes for the types narrower than a byte.
  u64 units() const { return recipe.matrices * recipe.rows * recipe.columns; }
  DType stored_dtype() const { return recipe.codes().dtype; }
  Location location() const { return {recipe.codes().file->path(), name}; }
  u64 stored_bytes() const {
    u64 bytes = 0;
    for (const StoredTensor* part : recipe.parts) bytes += part->bytes;
    return bytes;
  }
};

/// The recipe of a tensor that needs no parameters: one long row.
inline Recipe plain_recipe(const StoredTensor& tensor) {
  Recipe recipe;
  recipe.parts = {&tensor};
  recipe.coding = coding_of(tensor.dtype);
  recipe.rows = 1;
  recipe.columns = tensor.bytes / dtype_width(tensor.dtype);
  recipe.pitch = tensor.bytes;
  return recipe;
}

}  // namespace unquant
