#include "commands/quantize/tiling.h"

#include <numeric>

#include "tensor/grids.h"

namespace unquant::encode {
namespace {

/// A patch of this size, with all that is made from it, stays in the second-level cache.
constexpr u64 patch_units = 32 * KiB;

/// Enough stored columns to use whole cache lines of nibbles.
constexpr u64 strip_columns = 256;

/// A survey of groups smaller than this would take more memory than a larger tile does.
constexpr u64 least_spanning_units = 1024;

u64 at_least_one_step(u64 wanted, u64 step) { return std::max(round_down(wanted, step), step); }

}  // namespace

Tiling::Tiling(const Weight& weight, const TileLimits& limits)
    : recipe_(&weight.recipe()),
      scales_(weight.scales()),
      stored_rows_(recipe_->codes().bytes / recipe_->matrices / recipe_->pitch) {
  const Recipe& recipe = *recipe_;
  const u64 columns = recipe.columns;
  const u64 stored_columns = recipe.pitch * 8 / recipe.coding.bits;
  const u64 period = recipe.coding.bits >= 8 ? 32 : packing_period(recipe.coding);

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
    // A transposed slab has many rows, and any other all columns, unless it has but one row.
    const u64 least_slab = std::max(recipe.transposed ? recipe.rows * step : step,
                                    block_rows > 1 ? block_rows * stored_columns : 0);
    spanning_ = scales_->matrices < recipe.matrices || (large && least_slab > limits.most_units);
    if (!spanning_) {
      group_rows = block_rows;
      row_step = swizzled ? swizzle_rows : block_rows;
      column_step = step;
    }
  }

  tile_columns_ = slab_columns_ = columns;
  u64 rows = limits.ideal_units / stored_columns;
  if (recipe.transposed) {
    // The more stored rows a tile has, the longer the runs that are read of DENSE's rows.
    rows = std::min(
        {stored_rows_, limits.most_code_bytes / recipe.pitch, limits.most_units / column_step});
    const u64 strip = std::max(strip_columns, limits.ideal_units / std::max<u64>(rows, 1));
    slab_columns_ =
        at_least_one_step(std::min(strip, limits.most_units / std::max<u64>(rows, 1)), column_step);
  } else if (row_step == 1 && rows == 0) {
    tile_columns_ = slab_columns_ = at_least_one_step(limits.ideal_units, column_step);
  }
  if (limits.forced_rows > 0 && tile_columns_ >= columns) rows = limits.forced_rows;
  tile_rows_ = rows >= stored_rows_ ? stored_rows_ : at_least_one_step(rows, row_step);
  // A transposed patch takes whole cache lines of DENSE's rows.
  const u64 patch_step = recipe.transposed && group_rows == 1 ? 32 : group_rows;
  patch_rows_ = at_least_one_step(patch_units / std::min(slab_columns_, columns), patch_step);
}

Tile Tiling::start_of(u64 index) const {
  const Recipe& recipe = *recipe_;
  Tile tile;
  tile.matrix = index / tiles_across() / tiles_down();
  Rect& rect = tile.rect;
  rect.row = index / tiles_across() % tiles_down() * tile_rows_;
  rect.column = index % tiles_across() * tile_columns_;
  rect.rows = std::min(tile_rows_, recipe.rows - std::min(rect.row, recipe.rows));
  rect.columns = std::min(tile_columns_, recipe.columns - rect.column);
  tile.codes.begin = (tile.matrix * stored_rows_ + rect.row) * recipe.pitch +
                     packed_bytes(recipe.coding, rect.column);
  if (scales_ && !spanning_)
    tile.scales.begin = cell_offset(*scales_, tile.matrix, rect.row / recipe.block_rows,
                                    rect.column / recipe.block_columns);
  return tile;
}

Tile Tiling::tile(u64 index) const {
  Tile tile = start_of(index);
  if (index + 1 < count()) {
    const Tile next = start_of(index + 1);
    tile.codes.end = next.codes.begin;
    tile.scales.end = next.scales.begin;
  } else {
    tile.codes.end = recipe_->codes().bytes;
    tile.scales.end = scales_ && !spanning_ ? scales_->tensor->bytes : 0;
  }
  return tile;
}

}  // namespace unquant::encode
