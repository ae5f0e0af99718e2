// Decoding a weight that is stored transposed.
//
// Where groups are regular, the codes are transposed, since they are smaller than the results, and
// then decoded straight into output rows. Otherwise they are decoded along stored rows, because
// there a group lookup or a permutation picks a whole row and the loads are contiguous. A strip of
// stored columns (a few output rows) is then decoded one tile at a time into a buffer on the stack,
// and each tile is transposed in registers on its way out.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_CPU_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_CPU_TRANSPOSE_INL_H
#undef UNQUANT_KERNELS_CPU_TRANSPOSE_INL_H
#else
#define UNQUANT_KERNELS_CPU_TRANSPOSE_INL_H
#endif

#include <cstring>
#include <utility>

#include "base/buffer.h"
#include "kernels/cpu/dispatch-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {

// A tile of 16-bit values takes 16 KiB, and stays in the first-level cache.
constexpr u64 tile_rows = 64;
constexpr u64 tile_columns = 128;

template <class T>
void transpose_tile(const T* tile, u64 rows, u64 columns, T* out, u64 pitch) {
  constexpr u64 block_rows = hn::MaxLanes(hn::ScalableTag<T>());
  constexpr u64 block_columns = 16 / sizeof(T);
  const u64 whole_rows = round_down(rows, block_rows);
  const u64 whole_columns = round_down(columns, block_columns);
  for (u64 c = 0; c < whole_columns; c += block_columns) {
    // Fetches the output lines of the next tile: a store that misses the cache holds up every
    // store behind it.
    for (u64 i = c; i < c + block_columns; ++i) {
      for (u64 r = 0; r < tile_rows; r += cache_line / sizeof(T))
        __builtin_prefetch(out + i * pitch + tile_rows + r, 1, 2);
    }
    // Output rows often share a cache set, so each of their lines is written in one go.
    HWY_ALIGN T lines[block_columns * tile_rows];
    const bool staged = rows == tile_rows && block_rows * sizeof(T) < cache_line;
    for (u64 r = 0; r < whole_rows; r += block_rows) {
      const T* block = tile + r * tile_columns + c;
      if (staged) {
        transpose_block<T>(block, tile_columns * sizeof(T), lines + r, tile_rows * sizeof(T));
      } else {
        transpose_block<T>(block, tile_columns * sizeof(T), out + c * pitch + r, pitch * sizeof(T));
      }
    }
    for (u64 i = 0; staged && i < block_columns; ++i)
      std::memcpy(out + (c + i) * pitch, lines + i * tile_rows, tile_rows * sizeof(T));
  }
  if (whole_rows == rows && whole_columns == columns) return;
  for (u64 c = 0; c < columns; ++c) {
    for (u64 r = c < whole_columns ? whole_rows : 0; r < rows; ++r) {
      out[c * pitch + r] = tile[r * tile_columns + c];
    }
  }
}

/// Narrow enough that all the words and cells of a panel fit the second-level cache.
constexpr u64 panel_columns = 32;

/// Copies a few columns of a `down_columns` slice to where they lie close together. In the slice
/// they are a large power of two apart, so they would evict each other, and permuted rows read each
/// again and again.
inline Slice gather_panel(const Slice& slice, const Rect& rect) {
  constexpr u64 width = 4 * panel_columns;
  thread_local Buffer scratch;
  u8* next = scratch.reserve((slice.word_rows + 2 * slice.groups) * width);
  const auto gather = [&](const void* array, u64 pitch, u64 rows) {
    const u8* from = static_cast<const u8*>(array) + 4 * rect.column;
    for (u64 r = 0; r < rows; ++r) {
      prefetch(from + (r + rows_ahead) * pitch, width);
      std::memcpy(next + r * width, from + r * pitch, width);
    }
    return std::exchange(next, next + rows * width);
  };
  Slice panel = slice;
  panel.codes = gather(slice.codes, slice.pitch, slice.word_rows);
  panel.scales = reinterpret_cast<float*>(gather(slice.scales, 4 * slice.grid_pitch, slice.groups));
  panel.zeros = reinterpret_cast<float*>(gather(slice.zeros, 4 * slice.grid_pitch, slice.groups));
  panel.pitch = width;
  panel.grid_pitch = panel_columns;
  return panel;
}

/// Transposes a strip of at most `tile_columns` columns.
template <class Out>
bool decode_strip(Kernel<Out> kernel, const Slice& slice, const Rect& strip,
                  typename Out::Bits* out, u64 pitch) {
  HWY_ALIGN typename Out::Bits tile[tile_rows * tile_columns];
  bool finite = true;
  for (u64 r = 0; r < strip.rows; r += tile_rows) {
    const Rect part{strip.row + r, strip.column, std::min(tile_rows, strip.rows - r),
                    strip.columns};
    finite &= decode_rows<Out>(kernel, slice, part, tile, tile_columns);
    transpose_tile(tile, part.rows, part.columns, out + r, pitch);
  }
  return finite;
}

constexpr u64 turned_run = 1024;
constexpr u64 turned_pitch = turned_run + cache_line;  // So that rows do not share cache sets.

/// Transposes a rectangle of a slice's bytes or words, into rows that are `turned_pitch` bytes
/// apart and valid until the next call. Its rows fill vectors, and each has a multiple of 16 bytes,
/// up to `tile_columns`.
template <class T>
const u8* turn(const Slice& slice, const Rect& rect) {
  constexpr u64 block_rows = hn::MaxLanes(hn::ScalableTag<T>());
  constexpr u64 block_columns = 16 / sizeof(T);
  constexpr u64 from_pitch = tile_columns / sizeof(T);
  constexpr u64 to_pitch = turned_pitch / sizeof(T);
  thread_local Buffer scratch;
  auto* turned = reinterpret_cast<T*>(scratch.reserve(tile_columns * turned_pitch));
  HWY_ALIGN T tile[tile_rows * from_pitch];
  const u64 columns = rect.columns;
  const u64 pitch = slice.pitch;
  const u8* row = slice.codes + rect.row * pitch + rect.column * sizeof(T);
  for (u64 top = 0; top < rect.rows; top += tile_rows) {
    const u64 rows = std::min(tile_rows, rect.rows - top);
    // Stored rows often share a cache set too, so each is read only once.
    for (u64 i = 0; i < rows; ++i, row += pitch) {
      prefetch(row + rows_ahead * pitch, columns * sizeof(T));
      for (u64 at = 0; at < columns; at += block_columns)
        std::memcpy(tile + i * from_pitch + at, row + at * sizeof(T), 16);
    }
    for (u64 at = 0; at < columns; at += block_columns) {
      for (u64 i = 0; i < rows; i += block_rows)
        transpose_block<T>(tile + i * from_pitch + at, tile_columns,
                           turned + at * to_pitch + top + i, turned_pitch);
    }
  }
  return scratch.data();
}

/// Whether the transposed codes would be a slice that a kernel decodes in one pass.
inline bool can_turn_codes(const Slice& slice, const Rect& rect) {
  return slice.coding.bits == 8 && slice.coding.packing == Packing::stream && !slice.zeros &&
         !slice.biases && !slice.column_groups && !slice.column_factors && !slice.row_divisors &&
         (slice.block_rows | slice.row_phase | rect.row | rect.rows) % tile_rows == 0 &&
         rect.columns % 16 == 0;
}

/// Byte codes are transposed before they are decoded. That moves half the bytes, and the kernel
/// then writes long runs of each output row.
template <class Out>
bool decode_turned(const Slice& slice, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  float scales[tile_columns * (turned_run / tile_rows)];
  bool finite = true;
  for (u64 c = 0; c < rect.columns; c += tile_columns) {
    const u64 columns = std::min(tile_columns, rect.columns - c);
    for (u64 r = 0; r < rect.rows; r += turned_run) {
      const u64 rows = std::min(turned_run, rect.rows - r);
      const u8* codes = turn<u8>(slice, {rect.row + r, rect.column + c, rows, columns});
      const u64 first_row = rect.row + r + slice.row_phase;
      const u64 first_column = rect.column + c + slice.column_phase;
      Slice turned = unscaled(slice.coding, codes, turned_pitch, slice.table);
      turned.scales = scales;
      turned.block_rows = slice.block_columns;
      turned.block_columns = slice.block_rows;
      turned.row_phase = first_column % slice.block_columns;
      turned.column_phase = first_row % slice.block_rows;
      turned.grid_pitch = ceil_div(turned.column_phase + rows, slice.block_rows);
      const float* cells = slice.scales + first_row / slice.block_rows * slice.grid_pitch +
                           first_column / slice.block_columns;
      for (u64 i = 0; i < ceil_div(turned.row_phase + columns, slice.block_columns); ++i) {
        for (u64 j = 0; j < turned.grid_pitch; ++j)
          scales[i * turned.grid_pitch + j] = cells[j * slice.grid_pitch + i];
      }
      finite &= kernel_for<Out>(turned)(turned, {0, 0, columns, rows}, out + c * pitch + r, pitch);
    }
  }
  return finite;
}

/// The rows of a group that `decode_turned_nibbles` looks up at a time.
constexpr u64 lookup_rows = 32;

/// Whether the codes are nibbles, in the order of their rows, and each `lookup_rows` of those share
/// a group.
inline bool can_turn_nibbles(const Slice& slice, const Rect& rect) {
  if ((rect.row | rect.rows) % 128 != 0 || (rect.column | rect.columns) % 32 != 0) return false;
  if (!slice.row_addresses) return (slice.block_rows | slice.row_phase) % lookup_rows == 0;
  for (u64 row = rect.row; row < rect.row + rect.rows; ++row) {
    const auto [word_row, group, shift, bits] = slice.row_addresses[row];
    if (bits != 4 || word_row != row / 8 || shift != row % 8 * 4 ||
        group != slice.row_addresses[round_down(row, lookup_rows)].group)
      return false;
  }
  return true;
}

/// Nibbles are transposed while they are packed. That moves a quarter of the bytes, and lays each
/// group along a row, where one table serves it. A word of codes that are packed down columns
/// becomes eight neighbours there. A byte of interleaved ones holds a code of each of two rows.
template <class Out, bool is_interleaved>
bool decode_turned_nibbles(const Slice& original, const Rect& rect, u16* out, u64 pitch) {
  using Lookup = GroupLookup<ComputingStep<IntegerReader<Nibbles>, Out>>;
  constexpr u64 most_columns = is_interleaved ? tile_columns : tile_columns / 4;
  Slice slice = original;
  slice.coding = {Element::integer, Packing::stream, 4};
  Lookup lookup(slice);
  for (u64 c = 0; c < rect.columns; c += most_columns) {
    const u64 left = rect.column + c;
    const u64 columns = std::min(most_columns, rect.columns - c);
    for (u64 r = 0; r < rect.rows; r += turned_run) {
      const u64 top = rect.row + r;
      const u64 rows = std::min(turned_run, rect.rows - r);
      const u8* codes = is_interleaved ? turn<u8>(slice, {top, left / 2, rows, columns / 2})
                                       : turn<u32>(slice, {top / 8, left, rows / 8, columns});
      for (u64 begin = 0, end = 0; begin < rows; begin = end) {
        const u64 first_cell = first_cell_of(slice, top + begin);
        while (end < rows && first_cell_of(slice, top + end) == first_cell) end += lookup_rows;
        for (u64 column = 0; column < columns; ++column) {
          const u64 nibble = interleaved_nibble(column);
          const u8* from = codes + (is_interleaved ? nibble / 2 : column) * turned_pitch;
          u16* to = out + (c + column) * pitch + r;
          lookup.enter(slice, first_cell + left + column);
          for (u64 at = begin; at < end; at += Lookup::width) {
            is_interleaved ? lookup.decode_halves(from + at, nibble % 2 == 1, to + at)
                           : lookup.decode(from, at, to + at);
          }
        }
      }
    }
  }
  return lookup.succeeded();
}

template <class Out>
bool decode_as(const Slice& given, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  Slice slice = given;
  if (!slice.scales) slice.scales = unscaled({}, nullptr, 0, nullptr).scales;
  const Kernel<Out> kernel = kernel_for<Out>(slice);
  if (!slice.transposed) return decode_rows<Out>(kernel, slice, rect, out, pitch);
  if (can_turn_codes(slice, rect)) return decode_turned<Out>(slice, rect, out, pitch);
  if constexpr (!std::is_same_v<Out, F32>) {
    const bool is_interleaved = kernel == decode_interleaved<Out>;
    const auto by_lookup =
        is_interleaved ? decode_turned_nibbles<Out, true> : decode_turned_nibbles<Out, false>;
    if ((is_interleaved || kernel == decode_word_rows<Out>)&&can_turn_nibbles(slice, rect) &&
        by_lookup(slice, rect, out, pitch))
      return true;
  }

  // A panel holds every row of words, so it pays only if most of those rows are wanted.
  const bool panels =
      kernel == decode_word_rows<Out> && 2 * rect.rows * slice.coding.bits >= 32 * slice.word_rows;
  const u64 width = panels ? panel_columns : tile_columns;
  bool finite = true;
  for (u64 c = 0; c < rect.columns; c += width) {
    const Rect strip{rect.row, rect.column + c, rect.rows, std::min(width, rect.columns - c)};
    typename Out::Bits* to = out + c * pitch;
    if (panels && strip.columns == width) {
      finite &= decode_strip<Out>(decode_word_rows<Out, panel_columns>, gather_panel(slice, strip),
                                  {strip.row, 0, strip.rows, width}, to, pitch);
    } else {
      finite &= decode_strip<Out>(kernel, slice, strip, to, pitch);
    }
  }
  return finite;
}

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
