// Which stored bytes a part of a weight needs, and how a worker gets at them.
#pragma once

#include "base/buffer.h"
#include "storage/batch.h"
#include "tensor/recipe.h"

namespace unquant {

/// A rectangle of codes whose output is contiguous: whole dense rows of a matrix, or part of a row.
struct Region {
  u64 matrix = 0;
  Rect rect;  ///< In stored orientation.
};

/// The first region of units [begin, end), with at most `limit` of them.
Region first_region(const Recipe& recipe, u64 begin, u64 end, u64 limit);

/// Whether a slice has its own copy of its codes, or points at them in a batch.
enum class Codes : u8 { copied, in_place };

/// An estimate of the memory that loading `rect` takes, temporaries included.
u64 footprint(const Recipe& recipe, const Rect& rect, Codes codes);

/// The largest first region of [begin, end) whose footprint is within `budget`, or else the
/// smallest.
Region fitting_region(const Recipe& recipe, u64 begin, u64 end, u64 budget, Codes codes);

inline u64 dense_row_length(const Recipe& recipe) {
  return recipe.transposed ? recipe.rows : recipe.columns;
}

/// Whether a few dense rows need bytes from all over a stored tensor.
bool has_scattered_rows(const Recipe& recipe);

/// Transposing fewer rows than this at a time wastes most of each cache line that it reads.
inline constexpr u64 strip_rows = 32;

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

/// `bytes` of a stored tensor.
ByteRange tensor_bytes(const StoredTensor& tensor, Interval bytes);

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

/// Reads stored bytes for one worker: from its task's batch, or from their file where memory is too
/// short for a batch to hold them.
class RangeReader {
 public:
  void use(const Batch* batch) { batch_ = batch; }
  bool has_batch() const { return batch_ && !batch_->empty(); }

  /// Where `range` lies in the batch; null if it does not.
  Window find(const ByteRange& range) const;

  /// Puts the stripes of `range`, back to back, at `out`.
  void copy(const ByteRange& range, u8* out) const;

  /// The stripes of `range`, back to back. They are valid until the next call.
  std::span<const u8> read(const ByteRange& range);

 private:
  const Batch* batch_ = nullptr;
  Buffer scratch_;
};

}  // namespace unquant
