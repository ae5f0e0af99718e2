// The CUDA kernels, and the choice among them. The tests compile this same file for the host.
//
// A block of threads decodes one tile. The fast kernels want whole, aligned vectors; `decode_any`
// takes the rest.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cuda/divisor.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/vec8.cuh"

namespace unquant::cuda {

inline constexpr u32 block_threads = 256;
inline constexpr u32 rows_per_thread = 4;

struct Tiling {
  u32 tiles_across = 1;
  u32 width_log2 = 0;  ///< `decode_rows` lays its threads out 2^this wide.
  Divisor block_rows;
  Divisor block_columns;
};

/// Applies the grids to a vector that lies in one cell, or that has a cell for each column.
UNQUANT_SHARED void apply_grids(const Slice& slice, u64 cell, Vec8& values) {
  if (!slice.scales) return;
  if (slice.block_columns == 1) {
    const auto scales = load_aligned<Vec8>(slice.scales + cell);
    const auto zeros = slice.zeros ? load_aligned<Vec8>(slice.zeros + cell) : Vec8{};
    UNQUANT_UNROLL
    for (u32 i = 0; i < 8; ++i) values.at[i] = (values.at[i] - zeros.at[i]) * scales.at[i];
  } else if (slice.zeros || slice.biases) {
    UNQUANT_UNROLL
    for (float& value : values.at) value = apply_cell(slice, cell, value);
  } else {
    const float scale = slice.scales[cell];
    UNQUANT_UNROLL
    for (float& value : values.at) value *= scale;
  }
}

UNQUANT_SHARED u64 cell_at(const Slice& slice, const Tiling& tiling, u64 row, u64 column) {
  return tiling.block_rows.divide(row + slice.row_phase) * slice.grid_pitch +
         tiling.block_columns.divide(column + slice.column_phase);
}

/// Each thread takes one vector from each of a few rows, beside its neighbours' vectors.
template <class Reader, class Out>
__global__ void __launch_bounds__(block_threads)
    decode_rows(const Launch job, const Tiling tiling) {
  const Slice& slice = job.slice;
  const Rect& rect = job.rect;
  const u32 width = 1U << tiling.width_log2;
  const u32 height = block_threads >> tiling.width_log2;
  const u64 c = (u64{blockIdx.x % tiling.tiles_across} * width + threadIdx.x % width) * 8;
  const u64 first_row = u64{blockIdx.x / tiling.tiles_across} * height * rows_per_thread +
                        (threadIdx.x >> tiling.width_log2);
  if (c >= rect.columns) return;

  typename Reader::Raw raw[rows_per_thread]{};
  UNQUANT_UNROLL
  for (u32 i = 0; i < rows_per_thread; ++i) {
    const u64 r = first_row + u64{i} * height;
    if (r < rect.rows) raw[i] = Reader::fetch(slice, rect.row + r, rect.column + c);
  }
  bool finite = true;
  UNQUANT_UNROLL
  for (u32 i = 0; i < rows_per_thread; ++i) {
    const u64 r = first_row + u64{i} * height;
    if (r >= rect.rows) break;
    Vec8 values = Reader::unpack(slice, raw[i]);
    apply_grids(slice, cell_at(slice, tiling, rect.row + r, rect.column + c), values);
    static_cast<Rounded<Out>*>(job.out)[(r * rect.columns + c) / 8] =
        round_vec8<Out>(values, finite);
  }
  if (!finite) *job.non_finite = 1;
}

/// What a thread contributes to one output row of a transposed tile.
using Cell = Pack<u32, 2>;

inline constexpr u32 tile_side = 128;
inline constexpr u32 cells_across = 16;

template <class Out>
inline constexpr u32 per_cell = sizeof(Cell) / sizeof(typename Out::Bits);

/// Stored rows in a transposed tile: as many as fill a cache line of an output row.
template <class Out>
inline constexpr u32 tile_depth = cells_across* per_cell<Out>;

/// The shared memory through which a block transposes. Each output row's cells are permuted, so
/// that neither writing nor reading meets a bank conflict. Neighbouring threads write `spread` rows
/// apart.
template <u32 spread>
struct Tile {
  Cell cells[tile_side][cells_across];

  UNQUANT_SHARED Cell& at(u32 row, u32 cell) {
    return cells[row][cell ^ (row / spread % cells_across)];
  }

  /// Writes the tile to `job.out`, in which it starts at (`row`, `column`).
  template <class Out>
  UNQUANT_SHARED void write(u32 thread, const Launch& job, u64 row, u64 column) {
    const u32 cell = thread % cells_across;
    const u64 c = column + u64{cell} * per_cell<Out>;
    if (c >= job.rect.rows) return;
    UNQUANT_UNROLL
    for (u32 done = 0; done < tile_side; done += block_threads / cells_across) {
      const u32 r = done + thread / cells_across;
      if (row + r >= job.rect.columns) return;
      static_cast<Cell*>(job.out)[((row + r) * job.rect.rows + c) / per_cell<Out>] = at(r, cell);
    }
  }
};

// The four blocks that fill a Turing multiprocessor share its 64 KiB.
static_assert(sizeof(Tile<1>) <= 16 * KiB);

/// Keeps the compiler within the registers that let this many transposing blocks run together.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr u32 resident_blocks = 3;  // Rounding to BF16 in software takes more of them.
#else
inline constexpr u32 resident_blocks = 4;
#endif

/// One cell of output from the values that one column has in consecutive stored rows.
template <class Out, class Values>
UNQUANT_SHARED Cell round_column(const Values* rows, u32 column, bool& finite) {
  Cell cell;
  UNQUANT_UNROLL
  for (size_t i = 0; i < per_cell<Out>; ++i) {
    finite &= fabsf(rows[i].at[column]) < float_of(Out::overflow);
    if constexpr (std::is_same_v<Out, F32>) {
      cell.at[i] = bits_of(rows[i].at[column]);
    } else if (i % 2 == 0) {
      cell.at[i / 2] = round_pair<Out>(rows[i].at[column], rows[i + 1].at[column]);
    }
  }
  return cell;
}

/// Each thread takes a vector from as many stored rows as fill a cell, and turns them over in
/// its registers.
template <class Reader, class Out>
__global__ void __launch_bounds__(block_threads, resident_blocks)
    decode_transposed(const Launch job, const Tiling tiling) {
  __shared__ Tile<8> tile;
  const Slice& slice = job.slice;
  const Rect& rect = job.rect;
  const u64 tile_column = u64{blockIdx.x % tiling.tiles_across} * tile_side;
  const u64 tile_row = u64{blockIdx.x / tiling.tiles_across} * tile_depth<Out>;
  const u32 vector = threadIdx.x % (tile_side / 8);
  const u32 cell = threadIdx.x / (tile_side / 8);
  const u64 c = tile_column + u64{vector} * 8;
  const u64 r = tile_row + u64{cell} * per_cell<Out>;

  if (r < rect.rows && c < rect.columns) {
    typename Reader::Raw raw[per_cell<Out>];
    UNQUANT_UNROLL
    for (u32 i = 0; i < per_cell<Out>; ++i)
      raw[i] = Reader::fetch(slice, rect.row + r + i, rect.column + c);
    Vec8 rows[per_cell<Out>];
    UNQUANT_UNROLL
    for (u32 i = 0; i < per_cell<Out>; ++i) {
      rows[i] = Reader::unpack(slice, raw[i]);
      apply_grids(slice, cell_at(slice, tiling, rect.row + r + i, rect.column + c), rows[i]);
    }
    bool finite = true;
    UNQUANT_UNROLL
    for (u32 i = 0; i < 8; ++i) tile.at(vector * 8 + i, cell) = round_column<Out>(rows, i, finite);
    if (!finite) *job.non_finite = 1;
  }
  __syncthreads();
  tile.write<Out>(threadIdx.x, job, tile_column, tile_row);
}

/// Codes packed down columns. Each thread takes four columns of words, so that a warp reads 512
/// bytes in a row.
template <class Out>
__global__ void __launch_bounds__(block_threads, resident_blocks)
    decode_word_rows(const Launch job, const Tiling tiling) {
  using Words = Pack<u32, 4>;
  using Quad = Pack<float, 4>;
  __shared__ Tile<4> tile;
  const Slice& slice = job.slice;
  const Rect& rect = job.rect;
  // Blocks that run together share columns, so that the rows that they gather stay in the cache.
  const u64 tile_row = u64{blockIdx.x % tiling.tiles_across} * tile_depth<Out>;
  const u64 tile_column = u64{blockIdx.x / tiling.tiles_across} * tile_side;
  const u32 quad = threadIdx.x % 32;
  const u64 c = tile_column + u64{quad} * 4;

  bool finite = true;
  for (u32 cell = threadIdx.x / 32; cell < cells_across; cell += block_threads / 32) {
    const u64 r = tile_row + u64{cell} * per_cell<Out>;
    if (r >= rect.rows || c >= rect.columns) break;
    Quad rows[per_cell<Out>];
    UNQUANT_UNROLL
    for (u32 i = 0; i < per_cell<Out>; ++i) {
      const RowAddress address = slice.row_addresses[rect.row + r + i];
      const u8* from = slice.codes + address.word_row * slice.pitch + 4 * (rect.column + c);
      const auto upper = load_aligned<Words>(from);
      const auto lower =
          address.shift + address.bits > 32 ? load_aligned<Words>(from + slice.pitch) : upper;
      const u64 first_cell = address.group * slice.grid_pitch + rect.column + c;
      const auto zeros = load_aligned<Quad>(slice.zeros + first_cell);
      const auto scales = load_aligned<Quad>(slice.scales + first_cell);
      UNQUANT_UNROLL
      for (u32 j = 0; j < 4; ++j) {
        const auto field =
            static_cast<u32>((u64{lower.at[j]} << 32 | upper.at[j]) >> (address.shift % 32));
        rows[i].at[j] =
            (whole_number(field & ((1U << address.bits) - 1), 0) - zeros.at[j]) * scales.at[j];
      }
    }
    UNQUANT_UNROLL
    for (u32 j = 0; j < 4; ++j) tile.at(quad * 4 + j, cell) = round_column<Out>(rows, j, finite);
  }
  if (!finite) *job.non_finite = 1;
  __syncthreads();
  tile.write<Out>(threadIdx.x, job, tile_column, tile_row);
}

/// Any slice and any rectangle, one element to a thread.
template <class Out>
__global__ void __launch_bounds__(block_threads)
    decode_any(const Launch job, const Tiling /*tiling*/) {
  const Rect& rect = job.rect;
  const u64 index = u64{blockIdx.x} * block_threads + threadIdx.x;
  if (index >= rect.rows * rect.columns) return;
  const u64 r = job.slice.transposed ? index % rect.rows : index / rect.columns;
  const u64 c = job.slice.transposed ? index / rect.rows : index % rect.columns;
  const float value = element_value(job.slice, rect.row + r, rect.column + c);
  static_cast<typename Out::Bits*>(job.out)[index] = Out::round(value);
  if (magnitude_of(value) >= Out::overflow) *job.non_finite = 1;
}

using Kernel = void (*)(Launch, Tiling);

struct Dispatch {
  Kernel kernel;
  u32 blocks;
  Tiling tiling;
};

/// Whether the rectangle consists of whole vectors whose codes and cells the fast kernels can load.
inline bool has_aligned_vectors(const Slice& slice, const Rect& rect) {
  if (slice.column_groups || slice.column_factors || slice.row_divisors) return false;
  if (rect.row + rect.rows + slice.row_phase > position_limit) return false;
  if (rect.column + rect.columns + slice.column_phase > position_limit) return false;
  if (rect.column % 8 != 0 || rect.columns % 8 != 0) return false;
  if (slice.transposed && rect.rows % 8 != 0) return false;
  const u64 vector_bytes = packed_bytes(slice.coding, 8);
  if (std::has_single_bit(vector_bytes) && slice.pitch % std::min<u64>(vector_bytes, 16) != 0)
    return false;
  if (slice.block_columns == 1) return slice.grid_pitch % 4 == 0 && !slice.biases;
  return slice.block_columns % 8 == 0 && slice.column_phase % 8 == 0;
}

template <class Out>
Kernel row_kernel(const Coding& coding) {
  if (coding.packing != Packing::stream && coding.packing != Packing::high_first) return nullptr;
  switch (coding.element) {
    case Element::f32: return decode_rows<F32Reader, Out>;
    case Element::f16: return decode_rows<HalfReader<Element::f16>, Out>;
    case Element::bf16: return decode_rows<HalfReader<Element::bf16>, Out>;
    case Element::e4m3: return decode_rows<Fp8Reader<Element::e4m3>, Out>;
    case Element::e5m2: return decode_rows<Fp8Reader<Element::e5m2>, Out>;
    case Element::e2m1: return decode_rows<E2m1Reader, Out>;
    case Element::table: return decode_rows<TableReader, Out>;
    case Element::signed_byte: return decode_rows<FieldReader, Out>;
    case Element::integer:
      return coding.bits == 4 ? decode_rows<Int4Reader<Packing::stream>, Out>
                              : decode_rows<FieldReader, Out>;
    default: return nullptr;
  }
}

template <class Out>
Kernel transposing_kernel(const Slice& slice) {
  if (slice.coding.element == Element::e2m1) return decode_transposed<E2m1Reader, Out>;
  if (slice.coding.packing == Packing::interleaved)
    return decode_transposed<Int4Reader<Packing::interleaved>, Out>;
  const bool word_rows = slice.coding.packing == Packing::down_columns && slice.block_columns == 1;
  return word_rows && slice.zeros ? decode_word_rows<Out> : nullptr;
}

template <class Out>
Dispatch dispatch_as(const Slice& slice, const Rect& rect) {
  Tiling tiling{1, 0, Divisor::of(slice.block_rows), Divisor::of(slice.block_columns)};
  const auto with_grid = [&](Kernel kernel, u64 across, u64 down) {
    if (across * down > INT32_MAX) throw Failure("a chunk is too large for one launch");
    tiling.tiles_across = static_cast<u32>(across);
    return Dispatch{kernel, static_cast<u32>(across * down), tiling};
  };

  const Kernel fast =
      slice.transposed ? transposing_kernel<Out>(slice) : row_kernel<Out>(slice.coding);
  if (!fast || !has_aligned_vectors(slice, rect)) {
    return with_grid(decode_any<Out>, ceil_div(rect.size(), block_threads), 1);
  }
  if (slice.transposed) {
    const u64 across = ceil_div(rect.columns, tile_side);
    const u64 down = ceil_div(rect.rows, tile_depth<Out>);
    return slice.row_addresses ? with_grid(fast, down, across) : with_grid(fast, across, down);
  }
  // A warp wide, unless the rows are too short for that or too few to fill the block.
  const u64 vectors = rect.columns / 8;
  const u64 width = std::min<u64>(std::bit_ceil(vectors), rect.rows < 32 ? block_threads : 32);
  tiling.width_log2 = static_cast<u32>(std::countr_zero(width));
  return with_grid(fast, ceil_div(vectors, width),
                   ceil_div(rect.rows, block_threads / width * rows_per_thread));
}

inline Dispatch dispatch(const Launch& job) {
  return with_output_type(job.dtype,
                          [&]<class Out>(Out) { return dispatch_as<Out>(job.slice, job.rect); });
}

}  // namespace unquant::cuda
