// Parameters that no kernel applies as it unpacks are applied in a pass of their own, to a few rows
// of floats that stay in the first-level cache.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_CPU_STAGED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_CPU_STAGED_INL_H
#undef UNQUANT_KERNELS_CPU_STAGED_INL_H
#else
#define UNQUANT_KERNELS_CPU_STAGED_INL_H
#endif

#include <vector>

#include "kernels/cpu/rows-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {

constexpr u64 stage_rows = 4;
constexpr u64 stage_columns = 512;

struct Stage {
  Rect rect;  ///< Its place in the slice. The columns are whole steps.
  HWY_ALIGN float values[stage_rows][stage_columns];
};

/// For grids with a cell for each column, or for each run of columns.
inline void apply_grids(const Slice& slice, Stage& stage) {
  const auto [top, column, rows, count] = stage.rect;
  for (u64 r = 0; r < rows; ++r) {
    float* HWY_RESTRICT values = stage.values[r];
    const u64 first_cell = first_cell_of(slice, top + r);
    if (slice.block_columns == 1) {
      const u64 cell = first_cell + column;
      for (u64 i = 0; i < count; ++i) values[i] = apply_cell(slice, cell + i, values[i]);
      continue;
    }
    u64 group = group_of_column(slice, column);
    for (u64 i = 0; i < count; ++group) {
      const u64 stop =
          std::min((group + 1) * slice.block_columns - slice.column_phase - column, count);
      for (; i < stop; ++i) values[i] = apply_cell(slice, first_cell + group, values[i]);
    }
  }
}

/// A grid whose columns a table maps. Gathering each value's cell would be slow, so the cells of
/// the stage's four rows are laid side by side: one load then fetches a column's for all four.
class MappedGrid {
 public:
  void enter(const Slice& slice, const float* grid, u64 top, u64 rows) {
    if (!grid) return;
    quads_.resize(stage_rows * slice.grid_pitch);
    for (u64 r = 0; r < rows; ++r) {
      const float* cells = grid + first_cell_of(slice, top + r);
      for (u64 group = 0; group < slice.grid_pitch; ++group)
        quads_[stage_rows * group + r] = cells[group];
    }
  }

  template <class Operation>
  HWY_INLINE void apply(const Slice& slice, Stage& stage, const Operation& operation) const {
    const u32* groups = slice.column_groups + stage.rect.column;
    const float* quads = quads_.data();
    for (u64 c = 0, count = stage.rect.columns; c < count; c += lanes) {
      const auto quad = [&](u64 i) HWY_ATTR {
        constexpr hn::Full128<float> four;
        const auto low = hn::LoadU(four, quads + stage_rows * groups[c + i]);
#if HWY_MAX_BYTES > 16
        return hn::Combine(floats, hn::LoadU(four, quads + stage_rows * groups[c + i + 4]), low);
#else
        return low;
#endif
      };
      const auto mix = [](Floats a, Floats b) HWY_ATTR {
        return Pair{hn::InterleaveLower(floats, a, b), hn::InterleaveUpper(floats, a, b)};
      };
      const auto update = [&](u64 row, Floats cells) HWY_ATTR {
        float* values = stage.values[row] + c;
        hn::Store(operation(hn::Load(floats, values), cells), floats, values);
      };
      const Pair even = mix(quad(0), quad(2));
      const Pair odd = mix(quad(1), quad(3));
      const Pair upper = mix(even.low, odd.low);
      const Pair lower = mix(even.high, odd.high);
      update(0, upper.low);
      update(1, upper.high);
      update(2, lower.low);
      update(3, lower.high);
    }
  }

 private:
  std::vector<float> quads_;
};

struct MappedGrids {
  MappedGrid zeros;
  MappedGrid scales;
  MappedGrid biases;

  void enter(const Slice& slice, u64 top, u64 rows) {
    zeros.enter(slice, slice.zeros, top, rows);
    scales.enter(slice, slice.scales, top, rows);
    biases.enter(slice, slice.biases, top, rows);
  }

  void apply(const Slice& slice, Stage& stage) const {
    if (slice.zeros)
      zeros.apply(slice, stage, [](Floats a, Floats b) HWY_ATTR { return hn::Sub(a, b); });
    scales.apply(slice, stage, [](Floats a, Floats b) HWY_ATTR { return hn::Mul(a, b); });
    if (slice.biases)
      biases.apply(slice, stage, [](Floats a, Floats b) HWY_ATTR { return hn::Add(a, b); });
  }
};

/// Applies the factors, and rounds. `out` is the place of the stage's first value.
template <class Out>
bool finish_stage(const Slice& slice, const Stage& stage, typename Out::Bits* out, u64 pitch) {
  const auto [top, column, rows, count] = stage.rect;
  const float* factors = slice.column_factors ? slice.column_factors + column : nullptr;
  const bool divides = slice.row_divisors != nullptr;
  Rounder<Out> rounder;
  for (u64 r = 0; r < rows; ++r, out += pitch) {
    const Floats divisor = hn::Set(floats, divides ? slice.row_divisors[top + r] : 1);
    const auto value = [&, values = stage.values[r]](u64 c) HWY_ATTR {
      Floats result = hn::Load(floats, values + c);
      if (factors) result = hn::Mul(result, hn::LoadU(floats, factors + c));
      return divides ? hn::Div(result, divisor) : result;
    };
    for (u64 c = 0; c < count; c += step) rounder.store({value(c), value(c + lanes)}, out + c);
  }
  return rounder.all_finite();
}

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
