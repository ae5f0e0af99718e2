// The loops that decode a rectangle in stored orientation.
//
// Each kernel writes `rect` to `out`, whose rows are `pitch` elements apart, and returns whether
// all that it wrote is finite. Except in `decode_singly`, the columns are whole steps.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_CPU_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_CPU_ROWS_INL_H
#undef UNQUANT_KERNELS_CPU_ROWS_INL_H
#else
#define UNQUANT_KERNELS_CPU_ROWS_INL_H
#endif

#include <algorithm>
#include <cassert>
#include <span>

#include "kernels/cpu/readers-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {

template <class Out>
using Kernel = bool (*)(const Slice& slice, const Rect& rect, typename Out::Bits* out, u64 pitch);

template <class Out>
bool decode_singly(const Slice& slice, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  bool finite = true;
  for (u64 r = 0; r < rect.rows; ++r) {
    for (u64 c = 0; c < rect.columns; ++c) {
      const float value = element_value(slice, rect.row + r, rect.column + c);
      finite &= magnitude_of(value) < Out::overflow;
      out[r * pitch + c] = Out::round(value);
    }
  }
  return finite;
}

/// Narrow rectangles take a little from each of many rows, which no hardware prefetcher follows.
constexpr u64 rows_ahead = 16;
constexpr u64 cache_line = 64;

HWY_INLINE void prefetch(const void* start, u64 bytes) {
  const auto* first = static_cast<const u8*>(start);
  for (u64 done = 0; done < bytes; done += cache_line) __builtin_prefetch(first + done);
  __builtin_prefetch(first + bytes - 1);
}

/// A `Step` writes the results of `width` codes at a time. This one computes and rounds them; the
/// others look them up.
template <class Reader, class Out>
struct ComputingStep : Reader {
  using Bits = typename Out::Bits;
  static constexpr u64 width = step;
  Rounder<Out> rounder;

  HWY_INLINE explicit ComputingStep(const Slice& slice) : Reader(slice) {}
  HWY_INLINE void decode(const u8* row, u64 column, Bits* out) {
    rounder.store(this->load(row, column), out);
  }
  HWY_INLINE bool succeeded() const { return rounder.all_finite() && !this->saw_nan(); }
};

/// The common case: along a row, runs of whole steps share a grid cell.
template <class Step>
bool run_steps(const Slice& original, const Rect& rect, typename Step::Bits* out, u64 pitch) {
  assert((rect.column | rect.columns | original.block_columns | original.column_phase) %
             Step::width ==
         0);
  assert(original.scales && !original.row_addresses && !original.column_groups);
  const Slice slice = original;  // A local copy, which the stores below cannot alias.
  Step stepper(slice);
  const u64 first = rect.column;
  const u64 end = first + rect.columns;
  const u64 first_group = (first + slice.column_phase) / slice.block_columns;
  const u64 groups = (end - 1 + slice.column_phase) / slice.block_columns + 1 - first_group;
  const u64 first_run_end = (first_group + 1) * slice.block_columns - slice.column_phase;
  const u64 first_byte = first * slice.coding.bits / 8;
  const u64 row_bytes = rect.columns * slice.coding.bits / 8;
  u64 first_cell = first_cell_of(slice, rect.row) + first_group;
  u64 rows_in_block = slice.block_rows - (rect.row + slice.row_phase) % slice.block_rows;
  const u8* row = slice.codes + rect.row * slice.pitch;

  for (u64 rows = rect.rows; rows > 0; --rows, row += slice.pitch, out += pitch) {
    if (slice.transposed) {
      prefetch(row + rows_ahead * slice.pitch + first_byte, row_bytes);
      prefetch(slice.scales + first_cell + rows_ahead * slice.grid_pitch, groups * sizeof(float));
    }
    u64 cell = first_cell;
    u64 column = first;
    typename Step::Bits* to = out;
    const auto advance = [&]() HWY_ATTR {
      stepper.decode(row, column, to);
      to += Step::width;
      column += Step::width;
    };
    if (slice.block_columns == Step::width) {
      while (column < end) {
        stepper.enter(slice, cell++);
        advance();
      }
    }
    for (u64 run_end = first_run_end; column < end; run_end += slice.block_columns) {
      stepper.enter(slice, cell++);
      for (const u64 stop = std::min(run_end, end); column < stop;) advance();
    }
    if (--rows_in_block == 0) {
      first_cell += slice.grid_pitch;
      rows_in_block = slice.block_rows;
    }
  }
  return stepper.succeeded();
}

template <class Reader, class Out>
constexpr Kernel<Out> decode_runs = run_steps<ComputingStep<Reader, Out>>;

/// For a vector of columns that each have a cell.
HWY_INLINE Floats apply_cells(Words codes, const float* zeros, const float* scales) {
  const Floats whole = hn::ConvertTo(floats, hn::BitCast(ints, codes));
  return hn::Mul(hn::Sub(whole, hn::LoadU(floats, zeros)), hn::LoadU(floats, scales));
}

/// Interleaved nibbles along the row, with a scale and a zero point for each column.
template <class Out>
bool decode_interleaved(const Slice& original, const Rect& rect, typename Out::Bits* out,
                        u64 pitch) {
  assert((rect.column | rect.columns) % step == 0 && original.zeros && original.block_columns == 1);
  const Slice slice = original;
  const Nibbles nibbles(slice.coding);
  Rounder<Out> rounder;
  for (u64 r = rect.row, columns = rect.columns; r < rect.row + rect.rows; ++r, out += pitch) {
    const u8* row = slice.codes + r * slice.pitch + rect.column / 2;
    prefetch(row + rows_ahead * slice.pitch, columns / 2);
    const float* zeros = slice.zeros + first_cell_of(slice, r) + rect.column;
    const float* scales = slice.scales + (zeros - slice.zeros);
    for (u64 c = 0; c < columns; c += step) {
      rounder.store({apply_cells(nibbles.at(row, c, 0), zeros + c, scales + c),
                     apply_cells(nibbles.at(row, c, 1), zeros + c + lanes, scales + c + lanes)},
                    out + c);
    }
  }
  return rounder.all_finite();
}

/// Codes packed down columns: a row is one field of each word in a row of words, and each column
/// has its own scale and zero point.
/// With a `fixed_width`, which must be that of `rect`, the inner loop unrolls.
template <class Out, u64 fixed_width = 0>
bool decode_word_rows(const Slice& original, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  assert(rect.columns % step == 0 && (fixed_width == 0 || fixed_width == rect.columns));
  assert(original.zeros && original.block_columns == 1);
  const Slice slice = original;
  const u64 columns = fixed_width > 0 ? fixed_width : rect.columns;
  const u8* codes = slice.codes + 4 * rect.column;
  const float* scales = slice.scales + rect.column;
  const float* zeros = slice.zeros + rect.column;
  Rounder<Out> rounder;
  for (const RowAddress address : std::span(slice.row_addresses + rect.row, rect.rows)) {
    const u8* upper = codes + address.word_row * slice.pitch;
    const u64 first_cell = address.group * slice.grid_pitch;
    const Words shift = hn::Set(words, address.shift);
    const Words mask = hn::Set(words, (1U << address.bits) - 1);
    const auto decode_row = [&](const auto& fields_at) HWY_ATTR {
      const auto values_at = [&](u64 c) HWY_ATTR {
        return apply_cells(hn::And(fields_at(c), mask), zeros + first_cell + c,
                           scales + first_cell + c);
      };
      for (u64 c = 0; c < columns; c += step)
        rounder.store({values_at(c), values_at(c + lanes)}, out + c);
    };
    const auto low_bits = [&](u64 c)
                              HWY_ATTR { return hn::Shr(load_bytes(words, upper + 4 * c), shift); };
    if (address.shift + address.bits <= 32) {
      decode_row(low_bits);
    } else {
      const Words rest = hn::Sub(hn::Set(words, 32), shift);
      decode_row([&](u64 c) HWY_ATTR {
        return hn::Or(low_bits(c), hn::Shl(load_bytes(words, upper + slice.pitch + 4 * c), rest));
      });
    }
    out += pitch;
  }
  return rounder.all_finite();
}

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
