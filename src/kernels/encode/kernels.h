// The loops over a weight's elements. They see no files or names.
//
// x is an element of DENSE, r what REF's code decodes to, rounded to the type of x, and y what the
// new code decodes to. An element is changed if x is not r.
#pragma once

#include <cmath>
#include <limits>
#include <optional>
#include <string_view>
#include <vector>

#include "base/integers.h"
#include "kernels/encode/rounding.h"

namespace unquant::encode {

// What encoding did to some elements. x is DENSE's value, r is REF's, and y is the output's.

struct Tally {
  u64 codes = 0;
  u64 codes_changed = 0;
  u64 groups_refitted = 0;
  u64 clipped = 0;

  double value_squares = 0;    ///< The sum of x^2,
  double error_squares = 0;    ///< of (y - x)^2,
  double update_squares = 0;   ///< of (x - r)^2,
  double update_products = 0;  ///< and of (y - r)(x - r).

  double relative_error() const {
    return error_squares == 0 ? 0 : std::sqrt(error_squares / value_squares);
  }

  /// How much of the way from r to x the output goes. NaN if no element is changed.
  double update_kept() const {
    return update_squares > 0 ? update_products / update_squares
                              : std::numeric_limits<double>::quiet_NaN();
  }

  Tally& operator+=(const Tally& other) {
    codes += other.codes;
    codes_changed += other.codes_changed;
    groups_refitted += other.groups_refitted;
    clipped += other.clipped;
    value_squares += other.value_squares;
    error_squares += other.error_squares;
    update_squares += other.update_squares;
    update_products += other.update_products;
    return *this;
  }
};

/// What rounding does to the changed elements among a few, in the terms of `Tally`.
struct UpdateSample {
  double value_squares = 0;  ///< Of all the elements, changed or not.
  double update_squares = 0;
  double update_products = 0;

  /// The squared rounding errors, and what they would be if x lay anywhere between two codes.
  /// Neither counts an element whose r is zero, since weights crowd around zero in any case.
  double error_squares = 0;
  double even_error_squares = 0;

  /// Adds a sample that stands for `times` as many elements as it has.
  void add(const UpdateSample& other, double times) {
    value_squares += times * other.value_squares;
    update_squares += times * other.update_squares;
    update_products += times * other.update_products;
    error_squares += times * other.error_squares;
    even_error_squares += times * other.even_error_squares;
  }
};

struct Rounded {
  float exact;
  float rounded;
};

template <class Byte>
struct Rows {
  Byte* data = nullptr;
  u64 pitch = 0;

  Byte* operator[](u64 row) const { return data + row * pitch; }
};

/// A rectangle of a weight in stored orientation. Every array of cells is laid out as `scales` is.
struct Tile {
  Alphabet alphabet;
  DType dtype = DType::F32;  ///< Of `values`: BF16, F16 or F32.
  u64 rows = 0;
  u64 columns = 0;
  Rows<const u8> values;
  Rows<const u8> codes;  ///< REF's, one to a byte but for `try_nibbles`. Peaks need none.

  const float* scales = nullptr;  ///< REF's.
  u64 grid_pitch = 0;
  u64 block_rows = whole_axis;
  u64 block_columns = whole_axis;
  u64 row_phase = 0;  ///< How much of the first block comes before the tile.
  u64 column_phase = 0;

  u64 first_cell_of(u64 row) const {
    return (block_rows == 1 ? row : (row + row_phase) / block_rows) * grid_pitch;
  }
};

/// Part of one row of a tile.
struct Run {
  u64 row;
  u64 begin;
  u64 end;
};

/// A survey only adds to these, so one group can be surveyed in several tiles.
struct Surveys {
  u32* peaks;  ///< The bits of the largest |x|, or of a NaN.

  // Both are null if only the peaks are wanted.
  u32* old_peaks = nullptr;  ///< The bits of the largest |r|; those of infinity for a NaN.
  u32* outsiders = nullptr;  ///< 1 if a changed element is outside under REF's scale.
};

// How a group is encoded. With neither, its changed elements are, and may count as clipped.
inline constexpr u8 encode_all = 1;
inline constexpr u8 ignore_clipping = 2;

struct NewCodes {
  const float* scales;  ///< As they will be stored: REF's, except under `encode_all`.
  const u8* treatments;
  Rows<u8> codes;
};

struct Outcome {
  Tally tally;
  bool may_be_blank = false;  ///< Unless set, every group has an r that is not zero.
  bool not_finite = false;    ///< Of some x. Then the codes mean nothing.
  bool overflows = false;     ///< Of some y.
};

/// One build of the kernels. All builds give the same codes and counts, and nearly the same sums.
struct Kernels {
  void (*survey)(const Tile&, const Surveys&);
  Outcome (*encode)(const Tile&, const NewCodes&);

  /// The same for old and new codes that are two to a byte, the low nibble first, if there is a
  /// quick way for this tile. If there is none, the new codes mean nothing.
  std::optional<Outcome> (*try_nibbles)(const Tile&, const NewCodes&);

  /// For a weight with no reference, whose groups are parts of rows, no longer than
  /// `longest_short_group`. It fails if a value is not finite or above `most_for_scales`. The plain
  /// one only searches, since other scales follow from a survey.
  bool (*try_scales)(const Tile&, const NewScales&);
  /// Gives each element of a tile that has no old codes the nearest code under its scales. A code
  /// has 8 `bits` or 4, and the low nibble comes first.
  Outcome (*round)(const Tile&, float overflow, u32 bits, Rows<u8> codes);

  /// Between packed rows, which start on a byte, and a code to a byte. Packing keeps spare bits.
  void (*unpack)(const Coding&, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to);
  void (*pack)(const Coding&, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to);

  /// `rows` by `columns` elements of `width` bytes become `columns` by `rows`.
  void (*transpose)(u64 width, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to);
};

/// Those for an instruction set, as `simd_name` calls it; for any other name, the plain ones.
const Kernels& kernels_for(std::string_view isa);

/// The plain versions define the results. The others leave to them whatever is ragged or odd.
namespace plain {

void survey_run(const Tile& tile, const Run& run, u64 cell, const Surveys& surveys);
void encode_run(const Tile& tile, const Run& run, u64 cell, const NewCodes& target,
                Outcome& outcome);

/// A weight that went through one or both of the 16-bit types was not tuned by that. `r` may have
/// been rounded to F16 itself, which can move it onto a tie of BF16, or by F16's least step.
bool is_only_rounded(float x, float r);

/// Adds the elements of a tile as they would be encoded under REF's scales.
void sample_update(const Tile& tile, UpdateSample& sample);

/// Adds the elements of a tile as they would be rounded under its scales.
void preview(const Tile& tile, std::vector<Rounded>& found);

extern const Kernels kernels;

}  // namespace plain

/// Calls `visit(run, cell)` for each part of a row that lies in one group.
[[gnu::always_inline]] inline void for_each_run(const Tile& tile, u64 row, const auto& visit) {
  u64 cell = tile.first_cell_of(row);
  const u64 columns = tile.columns;
  const u64 block = tile.block_columns;
  for (u64 begin = 0, end = block - tile.column_phase; begin < columns; begin = end, end += block)
    visit(Run{row, begin, std::min(end, columns)}, cell++);
}

}  // namespace unquant::encode
