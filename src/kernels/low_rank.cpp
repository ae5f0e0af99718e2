#include "kernels/low_rank.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/builds.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/low_rank.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/cpu/vectors-inl.h"

// On the other targets, Highway's MulAdd may round twice.
#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {
namespace {

// Unlike decoding, this is bound by arithmetic and has no groups, so it takes the widest vectors.
constexpr hn::ScalableTag<float> wide;
using Wide = hn::Vec<decltype(wide)>;
constexpr u64 wide_lanes = hn::MaxLanes(wide);

/// A tile's sums stay in registers, of which AVX2 has half as many as the others. It takes ten to
/// keep two multipliers busy.
constexpr u64 tile_columns = 2 * wide_lanes;
constexpr u64 tile_rows = HWY_TARGET == HWY_AVX2 ? low_rank_rows / 2 : low_rank_rows;
static_assert(panel_columns % tile_columns == 0);

/// Adds to `rows` rows of `tile_columns` values, which are `pitch` apart.
template <u64 rows>
HWY_INLINE void add_tile(const float* left, const float* right, u64 rank, Wide scale, float* values,
                         u64 pitch) {
  Wide sums[rows][2];
#pragma GCC unroll 12
  for (u64 r = 0; r < rows; ++r) sums[r][0] = sums[r][1] = hn::Zero(wide);
  for (u64 j = 0; j < rank; ++j, right += panel_columns) {
    const Wide low = hn::LoadU(wide, right);
    const Wide high = hn::LoadU(wide, right + wide_lanes);
#pragma GCC unroll 12
    for (u64 r = 0; r < rows; ++r) {
      const Wide factor = hn::Set(wide, left[r * rank + j]);
      sums[r][0] = hn::MulAdd(factor, low, sums[r][0]);
      sums[r][1] = hn::MulAdd(factor, high, sums[r][1]);
    }
  }
#pragma GCC unroll 24
  for (u64 i = 0; i < 2 * rows; ++i) {
    float* at = values + i / 2 * pitch + i % 2 * wide_lanes;
    hn::StoreU(hn::Add(hn::LoadU(wide, at), hn::Mul(scale, sums[i / 2][i % 2])), wide, at);
  }
}

/// They begin on a tile, which may be before the rectangle.
struct Columns {
  u64 begin;
  u64 end;
};

/// Adds to `rows` rows of `rect`, from its row `row` on.
template <u64 rows>
void add_rows(const LowRank& product, const Rect& rect, u64 row, Columns columns, float* values) {
  const u64 rank = product.rank;
  const u64 pitch = rect.columns;
  const u64 end = columns.end;
  const float* left = product.left + (rect.row + row) * rank;
  const Wide scale = hn::Set(wide, product.scale);
  for (u64 tile = std::max(columns.begin, round_down(rect.column, tile_columns)); tile < end;
       tile += tile_columns) {
    const float* right = product.right + panel_index(rank, 0, tile);
    const u64 first = std::max(tile, rect.column);
    const u64 count = std::min(tile + tile_columns, end) - first;
    float* at = values + row * pitch + (first - rect.column);
    if (count == tile_columns) {
      add_tile<rows>(left, right, rank, scale, at, pitch);
      continue;
    }
    // A tile that sticks out of the rectangle is done on a copy.
    float copy[rows * tile_columns] = {};
    float* inside = copy + (first - tile);
    for (u64 r = 0; r < rows; ++r) std::copy_n(at + r * pitch, count, inside + r * tile_columns);
    add_tile<rows>(left, right, rank, scale, copy, tile_columns);
    for (u64 r = 0; r < rows; ++r) std::copy_n(inside + r * tile_columns, count, at + r * pitch);
  }
}

}  // namespace

/// All rows pass over a few columns of the right factor while those are in the first-level cache.
void add_low_rank(const LowRank& product, const Rect& rect, float* values) {
  const u64 width =
      round_up(ceil_div(16 * KiB, std::max<u64>(product.rank, 1) * sizeof(float)), panel_columns);
  const u64 end = rect.column + rect.columns;
  for (u64 begin = round_down(rect.column, panel_columns); begin < end; begin += width) {
    const Columns columns{begin, std::min(begin + width, end)};
    u64 row = 0;
    for (; row + tile_rows <= rect.rows; row += tile_rows)
      add_rows<tile_rows>(product, rect, row, columns, values);
    for (; row + 4 <= rect.rows; row += 4) add_rows<4>(product, rect, row, columns, values);
    for (; row < rect.rows; ++row) add_rows<1>(product, rect, row, columns, values);
  }
}

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace unquant {

void add_low_rank_reference(const LowRank& product, const Rect& rect, float* values) {
  const u64 rank = product.rank;
  for (u64 row = rect.row; row < rect.row + rect.rows; ++row) {
    for (u64 column = rect.column; column < rect.column + rect.columns; ++column) {
      float sum = 0;
      for (u64 j = 0; j < rank; ++j)
        sum = std::fma(product.left[row * rank + j], product.right[panel_index(rank, j, column)],
                       sum);
      *values++ += product.scale * sum;
    }
  }
}

LowRankKernel low_rank_kernel(std::string_view isa) {
  const auto build = choose_build<LowRankKernel>(isa, UNQUANT_BUILDS(add_low_rank));
  return build ? build : add_low_rank_reference;
}

}  // namespace unquant
#endif
