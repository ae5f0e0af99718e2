// The value of one element of a slab. This is the definition that every kernel must match.
#pragma once

#include "decode/floats.h"
#include "decode/slab.h"

namespace unquant {

/// Field `index` of a little-endian bit stream, for widths up to 8.
UNQUANT_SHARED u32 stream_field(const u8* bytes, u64 index, u32 bits) {
  const u64 position = index * bits;
  const u32 shift = position % 8;
  u32 window = bytes[position / 8];
  if (shift + bits > 8) window |= static_cast<u32>(bytes[position / 8 + 1]) << 8;
  return window >> shift & ((1U << bits) - 1);
}

/// The nibble of an AWQ word that holds its column `column`.
UNQUANT_SHARED u64 awq_nibble(u64 column) {
  return column / 8 * 8 + column % 2 * 4 + column % 8 / 2;
}

/// The code at a position, for widths up to 8.
UNQUANT_SHARED u32 code_at(const Slab& slab, u64 row, u64 column) {
  const u32 bits = slab.coding.bits;
  if (slab.coding.packing == Packing::down_columns) {
    const RowPlace place = slab.row_places[row];
    const u8* word = slab.codes + place.word_row * slab.pitch + 4 * column;
    u32 field = load_unaligned<u32>(word) >> place.shift;
    if (place.shift + place.bits > 32) {
      field |= load_unaligned<u32>(word + slab.pitch) << (32 - place.shift);
    }
    return field & ((1U << place.bits) - 1);
  }
  const u8* codes = slab.codes + row * slab.pitch;
  switch (slab.coding.packing) {
    case Packing::high_first: return stream_field(codes, column ^ 1, 4);
    case Packing::awq: return stream_field(codes, awq_nibble(column), 4);
    case Packing::whole_words:
      return stream_field(codes + column / (32 / bits) * 4, column % (32 / bits), bits);
    default: return stream_field(codes, column, bits);
  }
}

template <class T>
UNQUANT_SHARED T wide_code_at(const Slab& slab, u64 row, u64 column) {
  return load_unaligned<T>(slab.codes + row * slab.pitch + column * sizeof(T));
}

/// What the code at a position stands for, before any scale.
UNQUANT_SHARED float code_value(const Slab& slab, u64 row, u64 column) {
  switch (slab.coding.element) {
    case Element::f64: return static_cast<float>(wide_code_at<double>(slab, row, column));
    case Element::f32: return wide_code_at<float>(slab, row, column);
    case Element::f16: return f16_value(wide_code_at<u16>(slab, row, column));
    case Element::bf16: return bf16_value(wide_code_at<u16>(slab, row, column));
    default: break;
  }
  const u32 code = code_at(slab, row, column);
  switch (slab.coding.element) {
    case Element::e4m3: return e4m3_value(code);
    case Element::e5m2: return e5m2_value(code);
    case Element::e4m3fnuz: return e4m3fnuz_value(code);
    case Element::e5m2fnuz: return e5m2fnuz_value(code);
    case Element::e2m1: return e2m1_value(code);
    case Element::table: return slab.table[code];
    case Element::signed_byte: return static_cast<float>(static_cast<i8>(code));
    default: return static_cast<float>(static_cast<i32>(code) - slab.coding.offset);
  }
}

/// Where a row's cells start in the grids.
UNQUANT_SHARED u64 first_cell_of(const Slab& slab, u64 row) {
  const u64 group =
      slab.row_places ? slab.row_places[row].group : (row + slab.row_phase) / slab.block_rows;
  return group * slab.grid_pitch;
}

UNQUANT_SHARED u64 group_of_column(const Slab& slab, u64 column) {
  return slab.column_groups ? slab.column_groups[column]
                            : (column + slab.column_phase) / slab.block_columns;
}

/// An absent step is skipped, not replaced by a neutral value: adding 0 would turn -0 into +0.
UNQUANT_SHARED float apply_cell(const Slab& slab, u64 cell, float value) {
  if (slab.zeros) value -= slab.zeros[cell];
  if (slab.scales) value *= slab.scales[cell];
  if (slab.biases) value += slab.biases[cell];
  return value;
}

UNQUANT_SHARED float apply_factors(const Slab& slab, u64 row, u64 column, float value) {
  if (slab.column_factors) value *= slab.column_factors[column];
  if (slab.row_divisors) value /= slab.row_divisors[row];
  return value;
}

UNQUANT_SHARED float element_value(const Slab& slab, u64 row, u64 column) {
  const u64 cell = first_cell_of(slab, row) + group_of_column(slab, column);
  return apply_factors(slab, row, column, apply_cell(slab, cell, code_value(slab, row, column)));
}

}  // namespace unquant
