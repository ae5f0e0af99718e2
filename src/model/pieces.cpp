#include "model/pieces.h"

#include <algorithm>

namespace unquant {
namespace {

/// Pieces of a row start on a multiple of this where they can, which suits every kernel.
constexpr u64 column_step = 256;

}  // namespace

Piece first_piece(const Recipe& recipe, u64 begin, u64 end, u64 limit) {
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

u64 footprint(const Recipe& recipe, const Rect& rect) {
  const u64 columns = std::min(rect.columns + packing_period(recipe.coding) - 1, recipe.columns);
  const u64 rows = recipe.permuted ? recipe.rows : rect.rows;
  u64 bytes = recipe.load_addresses ? (ceil_div(rows * recipe.coding.bits, 32) + 1) * 4 * columns
                                    : rows * packed_bytes(recipe.coding, columns);
  if (recipe.word_bytes != 4) bytes *= 2;
  if (recipe.load_grids) {
    const u64 grid_rows =
        recipe.load_addresses ? recipe.mapped_groups : (rows - 1) / recipe.block_rows + 1;
    const u64 grid_columns =
        recipe.load_column_groups ? recipe.mapped_groups : (columns - 1) / recipe.block_columns + 1;
    // Floats for each grid, and the stored form of one.
    const u64 per_cell = 4 + (recipe.has_zeros ? 4 : 0) + (recipe.has_biases ? 4 : 0) + 2;
    // Groups that are mapped may lie anywhere, but a part of a row seldom touches them all.
    bytes += std::min(grid_rows, rows) * std::min(grid_columns, columns) * per_cell;
  }
  constexpr u64 per_mapped_line = 48;
  if (recipe.load_addresses || recipe.load_row_divisors) bytes += rows * per_mapped_line;
  if (recipe.load_column_groups || recipe.load_column_factors) bytes += columns * per_mapped_line;
  return bytes;
}

Piece fitting_piece(const Recipe& recipe, u64 begin, u64 end, u64 budget) {
  const auto fits = [&](u64 limit) {
    return footprint(recipe, first_piece(recipe, begin, end, limit).rect) <= budget;
  };
  // A permuted row needs all its tables however little of it is wanted.
  u64 low = std::min(end - begin, recipe.permuted ? dense_row_length(recipe) : column_step);
  u64 high = end - begin;
  if (fits(high)) low = high;
  while (low + 1 < high) {
    const u64 middle = low + (high - low) / 2;
    (fits(middle) ? low : high) = middle;
  }
  return first_piece(recipe, begin, end, low);
}

}  // namespace unquant
