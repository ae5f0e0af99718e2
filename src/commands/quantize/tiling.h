// Cutting a weight into pieces of work. No cut changes an output byte.
//
// A *tile* is what a worker takes at a time. Its codes are one run of bytes in their tensor, and so
// are its scales, so tiles that are written in turn write each tensor in order. A *slab* is the
// part of a tile whose values are read at once: all of it, unless the weight is transposed, and
// then some of its columns, which are whole rows of DENSE. A *patch* is some rows of a slab, for
// one kernel call.
//
// Where memory allows, every patch holds whole groups, and one visit settles their scales and
// codes. Larger groups *span* tiles, and are surveyed in a pass of their own first.
#pragma once

#include "commands/quantize/weight.h"
#include "tensor/byte_ranges.h"

namespace unquant::encode {

struct TileLimits {
  u64 ideal_units = 0;  ///< In a tile, as suits the storage.
  u64 most_units = 0;   ///< In a slab.
  u64 most_code_bytes = 0;
  u64 forced_rows = 0;  ///< If not 0, overrides the ideal.
};

struct Tile {
  u64 matrix = 0;
  Rect rect;        ///< In stored orientation, without padding; so it may be empty.
  Interval codes;   ///< Bytes of their tensor, with the padding.
  Interval scales;  ///< Likewise. Empty if there are none, or if groups span tiles.
};

class Tiling {
 public:
  /// For a weight that has elements.
  Tiling(const Weight& weight, const TileLimits& limits);

  bool groups_span_tiles() const { return spanning_; }
  u64 count() const { return recipe_->matrices * tiles_down() * tiles_across(); }
  Tile tile(u64 index) const;

  u64 slab_columns() const { return slab_columns_; }
  u64 patch_rows() const { return patch_rows_; }

 private:
  u64 tiles_down() const { return ceil_div(stored_rows_, tile_rows_); }
  u64 tiles_across() const { return ceil_div(recipe_->columns, tile_columns_); }

  /// With its byte ranges begun but not ended.
  Tile start_of(u64 index) const;

  const Recipe* recipe_;
  const Parameter* scales_;
  u64 stored_rows_;
  bool spanning_ = false;
  u64 tile_rows_ = 0;
  u64 tile_columns_ = 0;
  u64 slab_columns_ = 0;
  u64 patch_rows_ = 0;
};

}  // namespace unquant::encode
