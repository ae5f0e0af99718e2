// Reading the parameters of a weight: its grids of scales, and its tables of groups.
#pragma once

#include <tuple>

#include "tensor/byte_ranges.h"

namespace unquant {

// Parameters are converted to F32 on the host, so kernels never see how a format stores its scales.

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

  /// This matrix's value of a parameter that has one value for each matrix.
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

// Reading the tables that say where rows lie and which group each belongs to. Kernels index memory
// with these, so every entry is checked; a bad one throws `Error`.

/// Part of a table of group numbers, each of which must be below `groups`.
std::vector<u32> read_groups(GridReader& reader, const Parameter& table, u64 groups,
                             Interval range);

/// A run of packed rows that share a width and a grid row.
struct PackedGroup {
  u32 bits;
  u64 first_word_row;
  u64 rows;
};

/// For `Packing::down_columns`: where some rows of a matrix lie. All strips of the matrix need the
/// same, so a worker keeps it from one to the next.
class RowMap {
 public:
  void update(GridReader& reader, const Recipe& recipe, Interval rows);

  std::vector<PackedGroup> packed_groups;  ///< Empty unless the recipe has `Role::group_widths`.
  std::vector<RowAddress> addresses;       ///< Relative to `word_rows` and `groups`.
  Interval word_rows;                      ///< The rows of words in use.
  Interval groups;                         ///< The grid rows in use.

 private:
  std::tuple<const Recipe*, u64, u64, u64> known_{};
};

}  // namespace unquant
