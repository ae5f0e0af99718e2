// Which stored bytes a part of a weight needs. Nothing here reads any.
#pragma once

#include "recipe/regions.h"

namespace unquant {

struct ByteRange {
  const StoredTensor* tensor;
  Stripes stripes;  ///< From the start of the tensor's file.
};

/// A row or column range, half-open.
struct Interval {
  u64 begin = 0;
  u64 end = 0;

  u64 size() const { return end - begin; }
};

/// `rect`, grown sideways to where its packing starts and ends on whole words.
Rect aligned_to_packing(const Recipe& recipe, Rect rect);

/// The rows of codes, or of 32-bit words, that `rect` can lie in.
Interval code_rows_of(const Recipe& recipe, const Rect& rect);

/// The grid cells that `rect` can use. Along an axis that a table maps, that is all of them.
Rect cells_of(const Recipe& recipe, const Rect& rect);

/// Those of `cells` that the scale tensor holds, in its own rows: all but a
/// `Role::first_scale_row`.
Rect stored_scale_cells(const Recipe& recipe, Rect cells);

/// The codes of an aligned rectangle's columns, in `rows` of `code_rows_of`.
ByteRange code_bytes(const Recipe& recipe, u64 matrix, Interval rows, const Rect& rect);

/// `units` of a tensor that is copied as it is.
ByteRange plain_bytes(const StoredTensor& tensor, Interval units);

/// Where the field of grid row `row` starts in a column of a `Layout::packed_columns` grid.
u64 field_position(const Coding& coding, u64 row);

/// Streams of fields are read from a multiple of this many, which fill whole words of any size.
inline constexpr u64 field_period = 64;

inline constexpr u64 swizzle_rows = 128;
inline constexpr u64 swizzle_columns = 4;

/// For a `Layout::flat_blocks` grid: which stored value a cell has.
u64 flat_index(const Recipe& recipe, const Parameter& grid, u64 row, u64 column);

/// The bytes that hold `cells` of a parameter.
ByteRange cell_bytes(const Recipe& recipe, const Parameter& parameter, u64 matrix,
                     const Rect& cells);

/// Everything that decoding `region` can read: the codes, then each parameter.
void list_byte_ranges(const Recipe& recipe, const Region& region, std::vector<ByteRange>& ranges);

/// Throws `std::logic_error` if a recipe would read outside its tensors. Formats check shapes for
/// themselves, so that would be a bug in one.
void check_recipe(const Recipe& recipe);

}  // namespace unquant
