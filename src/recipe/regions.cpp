#include "recipe/regions.h"

#include <algorithm>

namespace unquant {
namespace {

/// Regions of a row start on a multiple of this where they can, which suits every kernel.
constexpr u64 column_step = 256;

}  // namespace

Region first_region(const Recipe& recipe, u64 begin, u64 end, u64 limit) {
  const u64 width = dense_row_length(recipe);
  const u64 height = recipe.transposed ? recipe.columns : recipe.rows;
  const u64 wanted = std::min(end - begin, limit);
  Rect rect{begin / width % height, begin % width, 1, 0};
  if (rect.column != 0 || wanted < width) {
    const u64 rest = std::min(width - rect.column, end - begin);
    rect.columns = limit >= rest         ? rest
                   : limit > column_step ? round_down(limit, column_step)
                                         : limit;
  } else {
    const u64 rest = std::min(height - rect.row, (end - begin) / width);
    const u64 rows = limit / width;
    rect.rows = rows >= rest                             ? rest
                : recipe.transposed && rows > strip_rows ? round_down(rows, strip_rows)
                                                         : rows;
    rect.columns = width;
  }
  return {begin / width / height, recipe.transposed ? rect.transposed() : rect};
}

bool has_scattered_rows(const Recipe& recipe) {
  return recipe.transposed ||
         std::ranges::count(recipe.parameters, Layout::columns, &Parameter::layout) > 0;
}

u64 footprint(const Recipe& recipe, const Rect& rect, Codes codes) {
  const bool word_rows = recipe.coding.packing == Packing::down_columns;
  const bool mapped_columns = recipe.has(Role::column_groups);
  const u64 columns = std::min(rect.columns + packing_period(recipe.coding) - 1, recipe.columns);
  const u64 rows = recipe.has(Role::row_order) ? recipe.rows : rect.rows;
  u64 bytes = word_rows ? (ceil_div(rows * recipe.coding.bits, 32) + 1) * 4 * columns
                        : rows * packed_bytes(recipe.coding, columns);
  if (recipe.word_bytes != 4) bytes *= 2;
  if (codes == Codes::in_place) bytes = 0;
  if (const Parameter* scales = recipe.find(Role::scale)) {
    const u64 grid_rows = word_rows ? scales->rows : (rows - 1) / recipe.block_rows + 1;
    const u64 grid_columns =
        mapped_columns ? scales->columns : (columns - 1) / recipe.block_columns + 1;
    // Floats for each grid, and the stored form of one.
    const u64 per_cell =
        4 + (recipe.has_zero_points() ? 4 : 0) + (recipe.has(Role::bias) ? 4 : 0) + 2;
    // Groups that are mapped may lie anywhere, but a part of a row seldom touches them all.
    bytes += std::min(grid_rows, rows) * std::min(grid_columns, columns) * per_cell;
  }
  // A table's entry as a 64-bit integer, checked, and as the kernels take it.
  constexpr u64 per_table_entry = 32;
  if (word_rows || recipe.has(Role::row_divisor)) bytes += rows * per_table_entry;
  if (mapped_columns || recipe.has_column_factors()) bytes += columns * per_table_entry;
  return bytes;
}

Region fitting_region(const Recipe& recipe, u64 begin, u64 end, u64 budget, Codes codes) {
  const auto fits = [&](u64 limit) {
    return footprint(recipe, first_region(recipe, begin, end, limit).rect, codes) <= budget;
  };
  // A permuted row needs all its tables however little of it is wanted.
  u64 low =
      std::min(end - begin, recipe.has(Role::row_order) ? dense_row_length(recipe) : column_step);
  u64 high = end - begin;
  if (fits(high)) low = high;
  while (low + 1 < high) {
    const u64 middle = low + (high - low) / 2;
    (fits(middle) ? low : high) = middle;
  }
  return first_region(recipe, begin, end, low);
}

}  // namespace unquant
