// Reading the small tensors that go with codes: scales, zero points and tables.
#pragma once

#include <span>
#include <vector>

#include "core/json.h"
#include "formats/recipe.h"

namespace unquant {

/// Whether `read_floats` can read it as a scale.
bool is_scale_type(DType dtype);

/// A side tensor seen as a stack of matrices.
struct GridTensor {
  const StoredTensor* tensor = nullptr;
  u64 rows = 1;
  u64 columns = 1;
  DType dtype = tensor ? tensor->dtype : DType::F32;  ///< For bytes that are labelled U8.

  /// The stored bytes of a window.
  std::vector<u8> read_bytes(u64 matrix, const Rect& window) const;

  /// A window as F32. Integers are taken as numbers.
  void read(u64 matrix, const Rect& window, std::span<float> out) const;
  void read_scales(const Grids& grids) const { read(grids.matrix, grids.cells, grids.scales); }

  /// The same, from ComfyUI's tiles of 128 by 4 cells.
  void read_tiled_scales(const Grids& grids) const;
};

/// A scale tensor whose U8 bytes, if it has such, are exponents.
GridTensor scale_grid(const StoredTensor& tensor, u64 rows, u64 columns);

/// The shape in which a grid of `rows` by `columns` is stored as tiles.
Shape tiled_shape(u64 rows, u64 columns);

void read_floats(const StoredTensor& tensor, u64 first, std::span<float> out);
float read_float(const StoredTensor& tensor, u64 index = 0);
std::vector<i64> read_integers(const StoredTensor& tensor, u64 first, u64 count);

/// Reads part of a table of group numbers, and checks each against `groups`.
void read_groups(const StoredTensor& table, u64 groups, u64 first, std::span<u32> out);

/// A U8 tensor that holds JSON text.
Json read_json(const StoredTensor& tensor);

/// Whether `test` holds for every piece of a tensor's bytes. It reads little if it fails early.
bool all_pieces(const StoredTensor& tensor, const std::function<bool(std::span<const u8>)>& test);

/// Whether every element is zero, of either sign.
bool all_zero(DType dtype, std::span<const u8> bytes);
bool all_zero(const StoredTensor& tensor);

/// Unpacks `window.columns` fields from each row of a tensor whose rows are bit streams.
/// `adjust` may change the raw rows first; they start on a 32-bit boundary and are whole words.
void read_packed_rows(const StoredTensor& tensor, const Coding& coding, const Rect& window,
                      std::span<float> out, const std::function<void(std::span<u8>)>& adjust = {});

}  // namespace unquant
