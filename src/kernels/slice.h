// A slice is what a kernel works on: a rectangle of codes in memory, with the scales and tables
// that give them their values. Scales, zero points and biases are grids, with one cell for each
// block of codes.
//
// Every format is  ((value(code) - zero) * scale + bias) * column_factor / row_divisor,  in F32,
// where all but the code are optional. Rows and columns here are the stored ones.
#pragma once

#include "base/dtype.h"
#include "base/integers.h"

namespace unquant {

/// What a code means.
enum class Element : u8 {
  f64,
  f32,
  f16,
  bf16,
  e4m3,
  e5m2,
  e4m3fnuz,
  e5m2fnuz,
  e2m1,
  table,          ///< Four bits that index `Slice::table`.
  signed_byte,    ///< Two's complement.
  integer,        ///< Unsigned, less `Coding::offset`.
  signed_nibble,  ///< Two's complement.
};

/// Where the codes of a row lie. In a stream, field i is bits [i * bits, (i + 1) * bits) of the
/// little-endian bytes.
enum class Packing : u8 {
  stream,        ///< A stream along the row.
  high_first,    ///< Nibbles, the high one of each byte first.
  interleaved,   ///< Nibbles; each word holds columns 0, 2, 4, 6, 1, 3, 5, 7.
  whole_words,   ///< As many fields as fit in each 32-bit word, with its top bits unused.
  down_columns,  ///< A stream down each column of 32-bit words; see `RowAddress`.
  blocks,        ///< Blocks along the row, each with its own scales; `bits` is a block's size.
  rotated,       ///< A stream of signed codes, mixed in groups; see `rotated_sums`.
};

struct Coding {
  Element element = Element::f32;
  Packing packing = Packing::stream;
  u32 bits = 32;
  i32 offset = 0;
  u32 block_type = 0;    ///< For `Packing::blocks`: ggml's number for their layout,
  u32 block_values = 0;  ///< and how many values each holds. Also a rotated group's size.
};

/// Where one row's codes lie under `Packing::down_columns`, and which grid row they use.
/// A field that passes the top of its word goes on in the word below.
struct RowAddress {
  u32 word_row;
  u32 group;
  u16 shift;
  u16 bits;
};

struct Rect {
  u64 row = 0;
  u64 column = 0;
  u64 rows = 0;
  u64 columns = 0;

  constexpr u64 size() const { return rows * columns; }
  constexpr Rect transposed() const { return {column, row, columns, rows}; }
};

/// Kernels may read this far past the last code.
inline constexpr u64 code_padding = 16;

/// A group is mixed whole, however little of it is wanted, so its size bounds a kernel's memory.
inline constexpr u64 largest_rotated_group = 65'536;

/// A block size that spans any slice.
inline constexpr u64 whole_axis = u64{1} << 62;

struct Slice {
  Coding coding;
  bool transposed = false;  ///< Whether stored columns are the output's rows.

  const u8* codes = nullptr;
  u64 pitch = 0;  ///< Bytes from one row of codes, or of words, to the next.
  const float* table = nullptr;
  const RowAddress* row_addresses = nullptr;
  u64 word_rows = 0;  ///< With `row_addresses`: how many rows of words there are.
  u64 groups = 0;     ///< And how many rows the grids have.

  // Three grids of one shape. A code's cell is at ((row + row_phase) / block_rows,
  // (column + column_phase) / block_columns), unless `row_addresses` or `column_groups` says.
  const float* scales = nullptr;
  const float* zeros = nullptr;
  const float* biases = nullptr;
  u64 grid_pitch = 0;
  u64 block_rows = whole_axis;
  u64 block_columns = whole_axis;
  u64 row_phase = 0;
  u64 column_phase = 0;
  const u32* column_groups = nullptr;

  const float* column_factors = nullptr;
  const float* row_divisors = nullptr;
};

/// A rectangle of a slice, as it lies in the output.
constexpr Rect output_rect(const Slice& slice, const Rect& rect) {
  return slice.transposed ? rect.transposed() : rect;
}

/// Whether the CUDA kernels can decode it. The CPU decodes the others, under any --device.
constexpr bool has_gpu_kernel(const Slice& slice) {
  return slice.coding.packing != Packing::blocks && slice.coding.packing != Packing::rotated;
}

/// Calls `visit` on each of a slice's pointers.
void for_each_array(Slice& slice, const auto& visit) {
  visit(slice.codes);
  visit(slice.table);
  visit(slice.row_addresses);
  visit(slice.scales);
  visit(slice.zeros);
  visit(slice.biases);
  visit(slice.column_groups);
  visit(slice.column_factors);
  visit(slice.row_divisors);
}

struct Output {
  DType dtype = DType::F32;  ///< BF16, F16 or F32.
  bool saturate = false;     ///< Overflow gives the largest finite value, not infinity.
};

/// Counts of the values that must be reported.
struct Anomalies {
  u64 nans = 0;
  u64 infinities = 0;     ///< Stored as such.
  u64 overflows = 0;      ///< Finite inputs that the output type cannot hold.
  u64 f32_overflows = 0;  ///< Those of `overflows` that not even F32 holds.
  u64 zero_scales = 0;    ///< In formats that forbid them.

  Anomalies& operator+=(const Anomalies& other) {
    nans += other.nans;
    infinities += other.infinities;
    overflows += other.overflows;
    f32_overflows += other.f32_overflows;
    zero_scales += other.zero_scales;
    return *this;
  }
  bool any() const { return (nans | infinities | overflows | zero_scales) != 0; }
};

/// How the elements of a float tensor are coded.
constexpr Coding coding_of(DType dtype) {
  switch (dtype) {
    case DType::F64: return {Element::f64, Packing::stream, 64};
    case DType::F16: return {Element::f16, Packing::stream, 16};
    case DType::BF16: return {Element::bf16, Packing::stream, 16};
    case DType::F8_E4M3: return {Element::e4m3, Packing::stream, 8};
    case DType::F8_E5M2: return {Element::e5m2, Packing::stream, 8};
    case DType::F8_E4M3FNUZ: return {Element::e4m3fnuz, Packing::stream, 8};
    case DType::F8_E5M2FNUZ: return {Element::e5m2fnuz, Packing::stream, 8};
    default: return {};
  }
}

/// The fewest codes after which a row's packing starts afresh on a word boundary.
constexpr u64 packing_period(const Coding& coding) {
  if (coding.packing == Packing::down_columns) return 1;
  if (coding.packing == Packing::blocks) return coding.block_values;
  if (coding.packing == Packing::rotated && coding.block_values > 32) return coding.block_values;
  return coding.packing == Packing::whole_words ? 32 / coding.bits : 32;
}

/// The bytes that hold the first `columns` codes of a row.
constexpr u64 packed_bytes(const Coding& coding, u64 columns) {
  switch (coding.packing) {
    case Packing::down_columns: return 4 * columns;
    case Packing::whole_words: return 4 * ceil_div(columns, 32 / coding.bits);
    case Packing::blocks: return ceil_div(columns, coding.block_values) * (coding.bits / 8);
    case Packing::interleaved: return 4 * ceil_div(columns, 8);
    default: return ceil_div(columns * coding.bits, 8);
  }
}

}  // namespace unquant
