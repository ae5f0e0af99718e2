// The kernel of a merge: values += scale * (left · right).
//
// An element of the product starts at +0 and takes one fused multiply-add for each step of the
// rank, in order. It is then multiplied by the scale and added, with a rounding each. So the bytes
// are the same however a matrix is cut up, and on every processor.
#pragma once

#include <string_view>

#include "kernels/slice.h"

namespace unquant {

/// The right factor is kept in panels of this many columns, each with all its `rank` rows back to
/// back. Whole rows are often a power of two apart, and would then evict each other from the cache.
inline constexpr u64 panel_columns = 32;

/// The fast kernels do best on a multiple of this many rows.
inline constexpr u64 low_rank_rows = 12;

struct LowRank {
  const float* left;   ///< `rank` values for each row.
  const float* right;  ///< In panels; the last one is padded.
  u64 rank;
  float scale;
};

constexpr u64 panel_index(u64 rank, u64 step, u64 column) {
  return (column / panel_columns * rank + step) * panel_columns + column % panel_columns;
}

/// `values` are those of `rect` alone, row after row.
using LowRankKernel = void (*)(const LowRank& product, const Rect& rect, float* values);

/// The definition, which the others must match.
void add_low_rank_reference(const LowRank& product, const Rect& rect, float* values);

/// The kernel for a `SimdTarget` of this name, or else the reference.
LowRankKernel low_rank_kernel(std::string_view isa);

}  // namespace unquant
