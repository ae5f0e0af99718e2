// Turning stored parameters into F32. Every oddity of a format's scales ends here, on the host.
#pragma once

#include "recipe/range_reader.h"

namespace unquant {

/// `values.size()` stored numbers of any type that a parameter may have, as F32.
void widen(DType dtype, const u8* bytes, std::span<float> values);

/// Where a cell of a plain or a swizzled grid starts in its tensor.
u64 cell_offset(const Parameter& grid, u64 matrix, u64 row, u64 column);

/// Reads the parameters of one matrix of a recipe.
class GridReader {
 public:
  GridReader(const Recipe& recipe, u64 matrix, RangeReader& reader)
      : recipe_(recipe), matrix_(matrix), reader_(reader) {}

  u64 matrix() const { return matrix_; }

  /// `cells` of a grid, row after row.
  void read(const Parameter& grid, const Rect& cells, std::span<float> out);

  /// The scales, with all that the recipe does to them.
  void read_scales(const Rect& cells, std::span<float> out);

  /// This matrix's value of a parameter that has one for each.
  float read_matrix_value(const Parameter& parameter);

  void read_vector(const Parameter& vector, u64 first, std::span<float> out);
  std::vector<i64> read_integers(const Parameter& vector, u64 first, u64 count);

 private:
  std::span<const u8> bytes_of(const Parameter& parameter, const Rect& cells);

  /// A run of stored values, the first of which is number `first` in its tensor.
  void read_run(const Parameter& grid, const Rect& cells, u64 first, std::span<float> out);

  void read_columns(const Parameter& grid, const Rect& cells, std::span<float> out);
  void read_swizzled(const Parameter& grid, const Rect& cells, std::span<float> out);
  void read_packed_rows(const Parameter& grid, const Rect& cells, std::span<float> out);
  void read_packed_columns(const Parameter& grid, const Rect& cells, std::span<float> out);
  void read_flat_blocks(const Parameter& grid, const Rect& cells, std::span<float> out);
  void apply_group_steps(const Parameter& steps, const Rect& cells, std::span<float> scales);

  const Recipe& recipe_;
  u64 matrix_;
  RangeReader& reader_;
};

}  // namespace unquant
