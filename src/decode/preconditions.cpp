#include "decode/preconditions.h"

#include <algorithm>
#include <bit>
#include <span>

namespace unquant {
namespace {

bool has_valid_width(const Coding& coding) {
  switch (coding.element) {
    case Element::f64: return coding.bits == 64;
    case Element::f32: return coding.bits == 32;
    case Element::f16:
    case Element::bf16: return coding.bits == 16;
    case Element::e2m1:
    case Element::signed_nibble:
    case Element::table: return coding.bits == 4;
    case Element::integer: return coding.bits >= 1 && coding.bits <= 8;
    default: return coding.bits == 8;
  }
}

bool has_valid_packing(const Coding& coding) {
  switch (coding.packing) {
    case Packing::stream: return true;
    case Packing::high_first:
    case Packing::interleaved: return coding.bits == 4;
    case Packing::rotated:
      return (coding.element == Element::signed_byte || coding.element == Element::signed_nibble) &&
             coding.block_values >= 4 && coding.block_values <= largest_rotated_group &&
             std::has_single_bit(coding.block_values) &&
             std::countr_zero(coding.block_values) % 2 == 0;
    default: return coding.element == Element::integer;
  }
}

bool has_valid_addresses(const Slice& slice, const Rect& rect) {
  if (slice.coding.packing != Packing::down_columns) return !slice.row_addresses;
  if (!slice.row_addresses) return false;
  return std::ranges::all_of(
      std::span(slice.row_addresses + rect.row, rect.rows), [&](const RowAddress& address) {
        const u64 last_word = address.word_row + (address.shift + address.bits > 32 ? 1 : 0);
        return address.shift < 32 && address.bits >= 1 && address.bits <= 8 &&
               last_word < slice.word_rows && (!slice.scales || address.group < slice.groups);
      });
}

bool has_valid_grids(const Slice& slice, const Rect& rect) {
  if (slice.row_phase >= slice.block_rows || slice.column_phase >= slice.block_columns)
    return false;
  if (!slice.scales) return !slice.zeros && !slice.biases;
  if (slice.column_groups) {
    return std::ranges::all_of(std::span(slice.column_groups + rect.column, rect.columns),
                               [&](u32 group) { return group < slice.grid_pitch; });
  }
  const u64 last_column = rect.column + rect.columns - 1;
  return (last_column + slice.column_phase) / slice.block_columns < slice.grid_pitch;
}

/// Rotated rows have one scale each at most, and every group that `rect` touches is whole.
bool suits_rotation(const Slice& slice, const Rect& rect) {
  if (slice.coding.packing != Packing::rotated) return true;
  const u64 end = round_up(rect.column + rect.columns, slice.coding.block_values);
  return packed_bytes(slice.coding, end) <= slice.pitch && slice.block_columns == whole_axis &&
         !slice.zeros && !slice.biases && !slice.column_groups && !slice.row_divisors;
}

}  // namespace

bool meets_preconditions(const Slice& slice, const Rect& rect) {
  if (rect.size() == 0) return true;
  if (!slice.codes || !has_valid_width(slice.coding) || !has_valid_packing(slice.coding))
    return false;
  // A slice of one row needs no pitch.
  const bool within_rows = (slice.pitch == 0 && rect.row + rect.rows == 1) ||
                           packed_bytes(slice.coding, rect.column + rect.columns) <= slice.pitch;
  return within_rows && (slice.coding.element != Element::table || slice.table) &&
         has_valid_addresses(slice, rect) && has_valid_grids(slice, rect) &&
         suits_rotation(slice, rect);
}

}  // namespace unquant
