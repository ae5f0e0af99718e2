// Reading the tables that say where rows lie and which group each belongs to. Kernels index memory
// with these, so every entry is checked; a bad one throws `Error`.
#pragma once

#include <tuple>

#include "recipe/grids.h"

namespace unquant {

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
  std::vector<RowAddress> addresses;       ///< Counted from the starts of these two:
  Interval word_rows;                      ///< The rows of words in use.
  Interval groups;                         ///< The grid rows in use.

 private:
  std::tuple<const Recipe*, u64, u64, u64> known_{};
};

}  // namespace unquant
