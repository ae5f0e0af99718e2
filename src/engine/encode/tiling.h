// Cutting a weight up for encoding. No cut changes an output byte.
//
// A *piece* is some stored rows. Its codes are one run of bytes in their tensor, and so are its
// scales, so pieces that are written in turn write each tensor in order. A *strip* is the part of a
// piece whose new values are read at once. That is all of it, unless the weight is stored
// transposed: then it is some of its columns, which are rows of the dense tensor. A *tile* is some
// rows of a strip, for one kernel call.
//
// Where memory allows, every tile holds whole groups, and one visit settles their scales and codes.
// Larger groups *span* pieces, and are surveyed in a pass of their own first.
#pragma once

#include "base/tuning.h"
#include "tensor/byte_ranges.h"
#include "tensor/encoding.h"

namespace unquant::encode {

struct Piece {
  u64 matrix = 0;
  Rect rect;        ///< In stored orientation, without padding; so it may be empty.
  Interval codes;   ///< Bytes of their tensor, with the padding.
  Interval scales;  ///< Likewise. Empty if there are none, or if groups span pieces.
};

struct Strip {
  Piece piece;
  Rect rect;  ///< In stored orientation.
};

class Tiling {
 public:
  /// For a weight that has elements, and an encoder with `memory` bytes. Unless `forced_rows` is 0,
  /// a piece has about so many.
  Tiling(const Encoding& weight, u64 memory, u64 forced_rows = 0,
         u64 ideal_units = ideal_strip_units);

  /// The memory that each value of a strip takes.
  static u64 bytes_per_value(const Encoding& weight);

  /// The memory beyond which an encoder would gain nothing for this weight.
  static u64 wanted_bytes(const Encoding& weight);

  bool groups_span_pieces() const { return spanning_; }

  u64 strips_per_piece() const { return ceil_div(piece_columns_, strip_columns_); }
  u64 strips_per_matrix() const { return pieces_down() * pieces_across() * strips_per_piece(); }
  u64 strips() const { return recipe_->matrices * strips_per_matrix(); }
  /// The values of a full strip.
  u64 strip_units() const { return piece_rows_ * std::min(strip_columns_, recipe_->columns); }
  u64 tile_rows() const { return tile_rows_; }

  Piece piece(u64 index) const;
  Strip strip(u64 index) const;

 private:
  u64 pieces_down() const { return ceil_div(stored_rows_, piece_rows_); }
  u64 pieces_across() const { return ceil_div(recipe_->columns, piece_columns_); }

  /// With its byte ranges begun but not ended.
  Piece start_of(u64 index) const;

  const Recipe* recipe_;
  const Parameter* scales_;
  u64 stored_rows_;
  bool spanning_ = false;
  u64 piece_rows_ = 0;
  u64 piece_columns_ = 0;
  u64 strip_columns_ = 0;
  u64 tile_rows_ = 0;
};

}  // namespace unquant::encode
