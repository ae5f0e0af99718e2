#include "engine/encode/tiling.h"

#include <numeric>

#include "tensor/grids.h"

namespace unquant::encode {
namespace {

/// Enough stored columns to use whole cache lines of nibbles.
constexpr u64 least_strip_columns = 256;

/// A survey of groups smaller than this would take more memory than a larger piece does.
constexpr u64 least_spanning_units = 1024;

u64 at_least_one_step(u64 wanted, u64 step) { return std::max(round_down(wanted, step), step); }

}  // namespace

Tiling::Tiling(const Encoding& weight, u64 memory, u64 forced_rows, u64 ideal_units)
    : recipe_(&weight.recipe()),
      scales_(weight.scales()),
      stored_rows_(recipe_->codes().bytes / recipe_->matrices / recipe_->pitch) {
  const Recipe& recipe = *recipe_;
  const u64 columns = recipe.columns;
  const u64 most_units = memory / bytes_per_value(weight);
  const u64 most_code_bytes = memory / 4 * 3;
  ideal_units = std::min(ideal_units, most_units);
  const u64 stored_columns =
      weight.is_in_blocks() ? columns : recipe.pitch * 8 / recipe.coding.bits;
  const u64 period = packing_period(recipe.coding);

  // The steps in which cuts leave groups, and the bytes of codes and scales, whole.
  u64 group_rows = 1;
  u64 row_step = 1;
  u64 column_step = std::min(period, columns);
  if (scales_) {
    const u64 block_rows = std::min(recipe.block_rows, stored_rows_);
    const u64 block_columns = std::min(recipe.block_columns, columns);
    const u64 step = std::min(std::lcm(block_columns, period), columns);
    const bool swizzled = scales_->layout == Layout::swizzled;
    const bool large = !swizzled && block_rows * block_columns >= least_spanning_units;
    // A transposed strip has many rows, and any other all columns, unless it has but one row.
    const u64 least_strip = std::max(recipe.transposed ? recipe.rows * step : step,
                                     block_rows > 1 ? block_rows * stored_columns : 0);
    spanning_ = scales_->matrices < recipe.matrices || (large && least_strip > most_units);
    if (!spanning_) {
      group_rows = block_rows;
      row_step = swizzled ? swizzle_rows : block_rows;
      column_step = step;
    }
  }

  piece_columns_ = strip_columns_ = columns;
  u64 rows = ideal_units / stored_columns;
  if (recipe.transposed) {
    // The more stored rows a piece has, the longer the runs that are read of DENSE's rows.
    rows = std::min({stored_rows_, most_code_bytes / recipe.pitch, most_units / column_step});
    const u64 wanted = std::max(least_strip_columns, ideal_units / std::max<u64>(rows, 1));
    strip_columns_ =
        at_least_one_step(std::min(wanted, most_units / std::max<u64>(rows, 1)), column_step);
  } else if (row_step == 1 && rows == 0) {
    piece_columns_ = strip_columns_ = at_least_one_step(ideal_units, column_step);
  }
  if (forced_rows > 0 && piece_columns_ >= columns) rows = forced_rows;
  piece_rows_ = rows >= stored_rows_ ? stored_rows_ : at_least_one_step(rows, row_step);
  // A transposed tile takes whole cache lines of DENSE's rows.
  const u64 tile_step = recipe.transposed && group_rows == 1 ? 32 : group_rows;
  tile_rows_ = at_least_one_step(ideal_tile_units / std::min(strip_columns_, columns), tile_step);
}

/// A value is there itself, with its old and its new code.
/// The codes of a transposed weight are held for a whole piece, and leave a quarter for the strip.
u64 Tiling::bytes_per_value(const Encoding& weight) {
  const u64 width = dtype_width(weight.dtype);
  const Recipe& recipe = weight.recipe();
  const u64 code_bytes = weight.is_in_blocks() ? 2 : ceil_div(recipe.coding.bits, 8);
  return recipe.transposed ? 4 * width : width + code_bytes + 1;
}

u64 Tiling::wanted_bytes(const Encoding& weight) {
  const Recipe& recipe = weight.recipe();
  const Tiling ample(weight, recipe.transposed ? most_far_encoder_bytes : most_encoder_bytes);
  const u64 piece_bytes = recipe.transposed ? ample.piece_rows_ * recipe.pitch : 0;
  // Padding at the ends of rows counts towards a strip, hence the margin.
  const u64 strip_units =
      std::max(ample.strip_units() + ample.strip_units() / 8, ideal_strip_units);
  return std::max(strip_units * bytes_per_value(weight), (piece_bytes / 3 + 1) * 4);
}

Piece Tiling::start_of(u64 index) const {
  const Recipe& recipe = *recipe_;
  Piece piece;
  piece.matrix = index / pieces_across() / pieces_down();
  Rect& rect = piece.rect;
  rect.row = index / pieces_across() % pieces_down() * piece_rows_;
  rect.column = index % pieces_across() * piece_columns_;
  rect.rows = std::min(piece_rows_, recipe.rows - std::min(rect.row, recipe.rows));
  rect.columns = std::min(piece_columns_, recipe.columns - rect.column);
  piece.codes.begin = (piece.matrix * stored_rows_ + rect.row) * recipe.pitch +
                      packed_bytes(recipe.coding, rect.column);
  if (scales_ && !spanning_)
    piece.scales.begin = cell_offset(*scales_, piece.matrix, rect.row / recipe.block_rows,
                                     rect.column / recipe.block_columns);
  return piece;
}

Piece Tiling::piece(u64 index) const {
  Piece piece = start_of(index);
  if ((index + 1) * strips_per_piece() < strips()) {
    const Piece next = start_of(index + 1);
    piece.codes.end = next.codes.begin;
    piece.scales.end = next.scales.begin;
  } else {
    piece.codes.end = recipe_->codes().bytes;
    piece.scales.end = scales_ && !spanning_ ? scales_->tensor->bytes : 0;
  }
  return piece;
}

Strip Tiling::strip(u64 index) const {
  Strip strip{piece(index / strips_per_piece()), {}};
  const Rect& whole = strip.piece.rect;
  const u64 column = index % strips_per_piece() * strip_columns_;
  strip.rect = {whole.row, whole.column + column, whole.rows,
                std::min(strip_columns_, whole.columns - column)};
  return strip;
}

}  // namespace unquant::encode
