// The value of one element of a slice. This is the definition that every kernel must match.
#pragma once

#include "kernels/floats.h"
#include "kernels/slice.h"

namespace unquant {

/// Field `index` of a little-endian bit stream, for widths up to 8.
UNQUANT_SHARED u32 stream_field(const u8* bytes, u64 index, u32 bits) {
  const u64 position = index * bits;
  const u32 shift = position % 8;
  u32 window = bytes[position / 8];
  if (shift + bits > 8) window |= static_cast<u32>(bytes[position / 8 + 1]) << 8;
  return window >> shift & ((1U << bits) - 1);
}

/// Under `Packing::interleaved`, which nibble of a row holds `column`.
UNQUANT_SHARED u64 interleaved_nibble(u64 column) {
  return column / 8 * 8 + column % 2 * 4 + column % 8 / 2;
}

/// The code at a position, for widths up to 8.
UNQUANT_SHARED u32 code_at(const Slice& slice, u64 row, u64 column) {
  const u32 bits = slice.coding.bits;
  if (slice.coding.packing == Packing::down_columns) {
    const RowAddress address = slice.row_addresses[row];
    const u8* word = slice.codes + address.word_row * slice.pitch + 4 * column;
    u32 field = load_unaligned<u32>(word) >> address.shift;
    if (address.shift + address.bits > 32) {
      field |= load_unaligned<u32>(word + slice.pitch) << (32 - address.shift);
    }
    return field & ((1U << address.bits) - 1);
  }
  const u8* codes = slice.codes + row * slice.pitch;
  switch (slice.coding.packing) {
    case Packing::high_first: return stream_field(codes, column ^ 1, 4);
    case Packing::interleaved: return stream_field(codes, interleaved_nibble(column), 4);
    case Packing::whole_words:
      return stream_field(codes + column / (32 / bits) * 4, column % (32 / bits), bits);
    default: return stream_field(codes, column, bits);
  }
}

template <class T>
UNQUANT_SHARED T wide_code_at(const Slice& slice, u64 row, u64 column) {
  return load_unaligned<T>(slice.codes + row * slice.pitch + column * sizeof(T));
}

/// What the code at a position stands for, before any scale.
UNQUANT_SHARED float code_value(const Slice& slice, u64 row, u64 column) {
  switch (slice.coding.element) {
    case Element::f64: return static_cast<float>(wide_code_at<double>(slice, row, column));
    case Element::f32: return wide_code_at<float>(slice, row, column);
    case Element::f16: return f16_value(wide_code_at<u16>(slice, row, column));
    case Element::bf16: return bf16_value(wide_code_at<u16>(slice, row, column));
    default: break;
  }
  const u32 code = code_at(slice, row, column);
  switch (slice.coding.element) {
    case Element::e4m3: return e4m3_value(code);
    case Element::e5m2: return e5m2_value(code);
    case Element::e4m3fnuz: return e4m3fnuz_value(code);
    case Element::e5m2fnuz: return e5m2fnuz_value(code);
    case Element::e2m1: return e2m1_value(code);
    case Element::table: return slice.table[code];
    case Element::signed_byte: return static_cast<float>(static_cast<i8>(code));
    case Element::signed_nibble: return static_cast<float>(static_cast<i32>(code ^ 8) - 8);
    default: return static_cast<float>(static_cast<i32>(code) - slice.coding.offset);
  }
}

/// Where a row's cells start in the grids.
UNQUANT_SHARED u64 first_cell_of(const Slice& slice, u64 row) {
  const u64 group = slice.row_addresses ? slice.row_addresses[row].group
                                        : (row + slice.row_phase) / slice.block_rows;
  return group * slice.grid_pitch;
}

UNQUANT_SHARED u64 group_of_column(const Slice& slice, u64 column) {
  return slice.column_groups ? slice.column_groups[column]
                             : (column + slice.column_phase) / slice.block_columns;
}

/// An absent step is skipped, not replaced by a neutral value: adding 0 would turn -0 into +0.
UNQUANT_SHARED float apply_cell(const Slice& slice, u64 cell, float value) {
  if (slice.zeros) value -= slice.zeros[cell];
  if (slice.scales) value *= slice.scales[cell];
  if (slice.biases) value += slice.biases[cell];
  return value;
}

UNQUANT_SHARED float apply_factors(const Slice& slice, u64 row, u64 column, float value) {
  if (slice.column_factors) value *= slice.column_factors[column];
  if (slice.row_divisors) value /= slice.row_divisors[row];
  return value;
}

/// What the grids and factors at a position make of `value`.
UNQUANT_SHARED float scaled_value(const Slice& slice, u64 row, u64 column, float value) {
  const u64 cell = first_cell_of(slice, row) + group_of_column(slice, column);
  return apply_factors(slice, row, column, apply_cell(slice, cell, value));
}

/// Under `Packing::rotated` one of `rotated_sums` takes the place of the code's value.
UNQUANT_SHARED float element_value(const Slice& slice, u64 row, u64 column) {
  return scaled_value(slice, row, column, code_value(slice, row, column));
}

}  // namespace unquant
