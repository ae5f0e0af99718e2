// Reading the tables that say where rows lie and which group each belongs to. Kernels index memory
// with these, so every entry is checked; a bad one throws `Error`.
#pragma once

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

/// Empty unless the recipe has `Role::group_widths`.
std::vector<PackedGroup> read_packed_groups(GridReader& reader, const Recipe& recipe);

/// For `Packing::down_columns`: where each of `rows` lies in the whole matrix.
std::vector<RowAddress> read_row_addresses(GridReader& reader, const Recipe& recipe,
                                           std::span<const PackedGroup> groups, Interval rows);

}  // namespace unquant
