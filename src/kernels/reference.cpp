#include "kernels/reference.h"

#include <algorithm>
#include <bit>
#include <cassert>
#include <cmath>
#include <span>

#include "kernels/element.h"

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

namespace {

/// For a value that is not finite in the output type: counts it, and says what to write.
template <class Out>
float settle(const Slice& slice, u64 row, u64 column, float value, bool saturate, Anomalies& seen) {
  const float stored = code_value(slice, row, column);
  if (is_nan(stored)) {
    ++seen.nans;
    return stored;
  }
  // Processors disagree on the sign of a NaN that arithmetic makes.
  if (is_nan(value)) value = float_of(quiet_nan_bits);

  const bool stored_finite = slice.coding.element == Element::f64
                                 ? std::isfinite(wide_code_at<double>(slice, row, column))
                                 : is_finite(stored);
  if (!stored_finite) {
    ++seen.infinities;
    return value;
  }
  ++seen.overflows;
  if (!is_finite(value)) ++seen.f32_overflows;
  return saturate ? std::copysign(float_of(Out::largest), value) : value;
}

/// The values of a rotated slice, from the sums of the latest group that was asked about.
class RotatedValues {
 public:
  explicit RotatedValues(const Slice& slice) : slice_(slice) {}

  float at(u64 row, u64 column) {
    if (row != row_ || column - first_ >= sums_.size()) {
      row_ = row;
      first_ = round_down(column, slice_.coding.block_values);
      sums_ = rotated_sums(slice_, row, first_);
    }
    return scaled_value(slice_, row, column, static_cast<float>(sums_[column - first_]));
  }

 private:
  const Slice& slice_;
  u64 row_ = 0;
  u64 first_ = 0;
  std::vector<i32> sums_;
};

}  // namespace

std::vector<i32> rotated_sums(const Slice& slice, u64 row, u64 column) {
  std::vector<i32> sums(slice.coding.block_values);
  for (u64 i = 0; i < sums.size(); ++i)
    sums[i] = static_cast<i32>(code_value(slice, row, column + i));
  // A Kronecker power applies its factor along each base-4 digit of the index in turn.
  for (u64 stride = 1; stride < sums.size(); stride *= 4) {
    for (u64 four = 0; four < sums.size(); four += 4 * stride) {
      for (u64 i = four; i < four + stride; ++i) {
        const i32 x[4]{sums[i], sums[i + stride], sums[i + 2 * stride], sums[i + 3 * stride]};
        for (u64 k = 0; k < 4; ++k) sums[i + k * stride] = x[0] + x[1] + x[2] + x[3] - 2 * x[3 - k];
      }
    }
  }
  return sums;
}

Anomalies decode_reference(const Slice& slice, const Rect& rect, const Output& output, void* out) {
  assert(meets_preconditions(slice, rect));
  const u64 row_step = slice.transposed ? 1 : rect.columns;
  const u64 column_step = slice.transposed ? rect.rows : 1;
  const bool rotated = slice.coding.packing == Packing::rotated;
  RotatedValues rotated_values(slice);
  return with_output_type(output.dtype, [&]<class Out>(Out) {
    Anomalies seen;
    auto* values = static_cast<typename Out::Bits*>(out);
    for (u64 r = 0; r < rect.rows; ++r) {
      for (u64 c = 0; c < rect.columns; ++c) {
        float value = rotated ? rotated_values.at(rect.row + r, rect.column + c)
                              : element_value(slice, rect.row + r, rect.column + c);
        if (magnitude_of(value) >= Out::overflow) {
          value = settle<Out>(slice, rect.row + r, rect.column + c, value, output.saturate, seen);
        }
        values[r * row_step + c * column_step] = Out::round(value);
      }
    }
    return seen;
  });
}

}  // namespace unquant
