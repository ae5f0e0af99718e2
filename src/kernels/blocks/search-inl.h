// The searches for the scale of a sub-block, which are nearly all the work of the K-quants and IQ4.
//
// Each tries some twenty multipliers, rounds the values under each, fits a scale to those codes by
// weighted least squares, and keeps the best. ggml does that for one sub-block at a time. Here each
// SIMD lane has a sub-block of its own, so every sum adds its terms in ggml's order, and rounds as
// ggml's does. For the same reason no multiplication may be fused with an addition.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_BLOCKS_SEARCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_BLOCKS_SEARCH_INL_H
#undef UNQUANT_KERNELS_BLOCKS_SEARCH_INL_H
#else
#define UNQUANT_KERNELS_BLOCKS_SEARCH_INL_H
#endif

#include <hwy/highway.h>
#include <utility>

#include "kernels/blocks/layouts.h"

HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE::search {

namespace hn = hwy::HWY_NAMESPACE;

/// The sub-blocks that are searched together. They fill the widest vector, and are whole blocks.
constexpr u64 batch = 16;

using Tag = hn::CappedTag<float, batch>;
using Vector = hn::Vec<Tag>;
constexpr Tag tag;
constexpr u64 width = hn::MaxLanes(tag);

/// A sub-block whose values are all smaller than this counts as zeros.
constexpr float least_peak = 1e-15F;

/// What the search finds for a batch: value = scale * code - offset.
template <u64 n>
struct Fits {
  HWY_ALIGN float scales[batch];
  HWY_ALIGN float offsets[batch];
  HWY_ALIGN float codes[n][batch];  ///< By position, then by sub-block.
};

/// One vector for each position in a sub-block.
template <u64 n>
struct Lanes {
  Vector at[n];

  // A default constructor would be built for no instruction set, which fails for NEON.
  HWY_INLINE Lanes() {}  // NOLINT(modernize-use-equals-default)

  HWY_INLINE Vector& operator[](u64 i) { return at[i]; }
  HWY_INLINE const Vector& operator[](u64 i) const { return at[i]; }
};

HWY_INLINE Vector all(float value) { return hn::Set(tag, value); }

/// The nearest whole number from `low` to `high`. A NaN gives `low` on every processor.
HWY_INLINE Vector round_within(Vector values, float low, float high) {
  return hn::Round(hn::Min(hn::Max(values, all(low)), all(high)));
}

/// The nearest of IQ4's values, with ties upwards, or else its index.
template <bool as_index>
HWY_INLINE Vector nearest_iq4(Vector values) {
  Vector nearest = all(as_index ? 0.0F : blocks::iq4_values[0]);
  HWY_UNROLL(15)
  for (int i = 1; i < 16; ++i) {
    const auto middle = static_cast<float>(blocks::iq4_values[i - 1] + blocks::iq4_values[i]) / 2;
    nearest =
        hn::IfThenElse(values >= all(middle),
                       all(static_cast<float>(as_index ? i : blocks::iq4_values[i])), nearest);
  }
  return nearest;
}

/// Gives each lane one of the sub-blocks that follow each other at `values`.
template <u64 n>
HWY_INLINE void deal_to_lanes(const float* HWY_RESTRICT values, Lanes<n>& x) {
#if HWY_TARGET == HWY_SCALAR
  for (u64 i = 0; i < n; ++i) x[i] = all(values[i]);
#else
  // Parting the even elements from the odd ones, once for each bit of the width, transposes.
  for (u64 first = 0; first < n; first += width) {
    Vector rows[width];
    for (u64 lane = 0; lane < width; ++lane) rows[lane] = hn::LoadU(tag, values + lane * n + first);
    HWY_UNROLL(4)
    for (u64 round = 1; round < width; round *= 2) {
      Vector next[width];
      HWY_UNROLL(8)
      for (u64 i = 0; i < width / 2; ++i) {
        next[i] = hn::ConcatEven(tag, rows[2 * i + 1], rows[2 * i]);
        next[i + width / 2] = hn::ConcatOdd(tag, rows[2 * i + 1], rows[2 * i]);
      }
      for (u64 i = 0; i < width; ++i) rows[i] = next[i];
    }
    for (u64 i = 0; i < width; ++i) x[first + i] = rows[i];
  }
#endif
}

/// The first value of the largest magnitude, with its sign.
template <u64 n>
HWY_INLINE Vector signed_peak(const Lanes<n>& x) {
  Vector peak = x[0];
  for (u64 i = 1; i < n; ++i) peak = hn::IfThenElse(hn::Abs(x[i]) > hn::Abs(peak), x[i], peak);
  return peak;
}

/// The search of Q2_K, Q4_K and Q5_K, whose codes run from 0 to `top` above an offset.
template <u64 length, int top>
struct WithOffset {
  static constexpr u64 n = length;
  static constexpr bool is_coarse = top == 3;  ///< Q2_K weighs and measures by magnitudes.
  static constexpr float first_try = top == 15 ? -1 : -0.5F;
  static constexpr int last_try = top == 15 ? 20 : 15;

  static HWY_INLINE Vector error_of(const Lanes<n>& x, const Lanes<n>& w, const Lanes<n>& codes,
                                    Vector scale, Vector base) {
    Vector sum = hn::Zero(tag);
    for (u64 i = 0; i < n; ++i) {
      const Vector error = scale * codes[i] + base - x[i];
      sum = sum + w[i] * (is_coarse ? hn::Abs(error) : error * error);
    }
    return sum;
  }

  static void fit(const Lanes<n>& x, Fits<n>& fits, u64 lane) {
    const Vector zero = hn::Zero(tag);
    Vector squares = zero;
    Vector base = zero;
    Vector high = x[0];
    for (u64 i = 0; i < n; ++i) {
      squares = squares + x[i] * x[i];
      base = hn::IfThenElse(x[i] < base, x[i], base);
      high = hn::Max(high, x[i]);
    }
    const Vector mean = is_coarse ? zero : hn::Sqrt(squares / all(n));
    Lanes<n> w;
    Vector sum_w = zero;
    Vector sum_x = zero;
    for (u64 i = 0; i < n; ++i) {
      w[i] = mean + hn::Abs(x[i]);
      sum_w = sum_w + w[i];
      sum_x = sum_x + w[i] * x[i];
    }

    // The best codes are not kept, since these two give them again.
    Vector best_multiplier = all(top) / (high - base);
    Vector best_origin = base;
    Vector scale = all(1) / best_multiplier;
    Lanes<n> codes;
    for (u64 i = 0; i < n; ++i) codes[i] = round_within(best_multiplier * (x[i] - base), 0, top);
    // Nothing can beat an error of zero, so a sub-block of equal values stays as it begins.
    Vector least_error = hn::IfThenZeroElse(high == base, error_of(x, w, codes, scale, base));

    for (int t = 0; t <= last_try; ++t) {
      const Vector multiplier = all(first_try + 0.1F * static_cast<float>(t) + top) / (high - base);
      Vector sum_l = zero;
      Vector sum_ll = zero;
      Vector sum_lx = zero;
      for (u64 i = 0; i < n; ++i) {
        codes[i] = round_within(multiplier * (x[i] - base), 0, top);
        const Vector weighted = w[i] * codes[i];
        sum_l = sum_l + weighted;
        sum_ll = sum_ll + weighted * codes[i];
        sum_lx = sum_lx + weighted * x[i];
      }
      const Vector determinant = sum_w * sum_ll - sum_l * sum_l;
      const Vector free_base = (sum_ll * sum_x - sum_l * sum_lx) / determinant;
      const auto is_above_zero = free_base > zero;
      const Vector new_base = hn::IfThenZeroElse(is_above_zero, free_base);
      const Vector new_scale =
          hn::IfThenElse(is_above_zero, sum_lx, sum_w * sum_lx - sum_x * sum_l) /
          hn::IfThenElse(is_above_zero, sum_ll, determinant);
      const Vector error = error_of(x, w, codes, new_scale, new_base);
      const auto wins = hn::And(determinant > zero, error < least_error);
      best_multiplier = hn::IfThenElse(wins, multiplier, best_multiplier);
      best_origin = hn::IfThenElse(wins, base, best_origin);
      least_error = hn::IfThenElse(wins, error, least_error);
      scale = hn::IfThenElse(wins, new_scale, scale);
      base = hn::IfThenElse(wins, new_base, base);
    }
    hn::Store(scale, tag, fits.scales + lane);
    hn::Store(hn::Neg(base), tag, fits.offsets + lane);
    for (u64 i = 0; i < n; ++i) {
      hn::Store(round_within(best_multiplier * (x[i] - best_origin), 0, top), tag,
                fits.codes[i] + lane);
    }
  }
};

/// The best of several tries at value = scale * code, with each value weighted by its square.
class BestScale {
 public:
  /// The sums are those of w * code * x and of w * code * code.
  HWY_INLINE BestScale(Vector sum_lx, Vector sum_ll)
      : scale(hn::IfThenElseZero(sum_ll > hn::Zero(tag), sum_lx / sum_ll)), gain_(scale * sum_lx) {}

  /// Returns the lanes in which this try is the best so far.
  HWY_INLINE hn::Mask<Tag> offer(Vector sum_lx, Vector sum_ll) {
    const auto wins = hn::And(sum_ll > hn::Zero(tag), sum_lx * sum_lx > gain_ * sum_ll);
    scale = hn::IfThenElse(wins, sum_lx / sum_ll, scale);
    gain_ = hn::IfThenElse(wins, scale * sum_lx, gain_);
    return wins;
  }

  Vector scale;

 private:
  Vector gain_;
};

/// The values, with the weights of Q3_K and Q6_K.
struct Weighted {
  static constexpr u64 n = 16;

  explicit HWY_INLINE Weighted(const Lanes<n>& values) : x(values) {
    for (u64 i = 0; i < n; ++i) {
      w[i] = x[i] * x[i];
      wx[i] = w[i] * x[i];
    }
  }

  /// Sums for the codes from -`half` to `half` - 1 under one multiplier.
  HWY_INLINE void add_up(Vector multiplier, float half, Vector& sum_lx, Vector& sum_ll) const {
    sum_lx = sum_ll = hn::Zero(tag);
    for (u64 i = 0; i < n; ++i) {
      const Vector code = round_within(multiplier * x[i], -half, half - 1);
      sum_lx = sum_lx + wx[i] * code;
      sum_ll = sum_ll + w[i] * code * code;
    }
  }

  /// Stores the codes as they are packed, counted from zero.
  static HWY_INLINE void store(Vector peak, Vector scale, const Lanes<n>& codes, float half,
                               Fits<n>& fits, u64 lane) {
    const auto is_blank = hn::Abs(peak) < all(least_peak);
    hn::Store(hn::IfThenZeroElse(is_blank, scale), tag, fits.scales + lane);
    for (u64 i = 0; i < n; ++i)
      hn::Store(hn::IfThenZeroElse(is_blank, codes[i] + all(half)), tag, fits.codes[i] + lane);
  }

  const Lanes<n>& x;
  Lanes<n> w;
  Lanes<n> wx;
};

/// The search of Q6_K.
struct SixBits {
  static constexpr u64 n = 16;

  static void fit(const Lanes<n>& x, Fits<n>& fits, u64 lane) {
    const Weighted weighted(x);
    const Vector peak = signed_peak(x);
    Vector best_multiplier = all(-32) / peak;
    Vector sum_lx;
    Vector sum_ll;
    weighted.add_up(best_multiplier, 32, sum_lx, sum_ll);
    BestScale best(sum_lx, sum_ll);
    for (int t = -9; t <= 9; ++t) {
      if (t == 0) continue;
      const Vector multiplier = all(-(32 + 0.1F * static_cast<float>(t))) / peak;
      weighted.add_up(multiplier, 32, sum_lx, sum_ll);
      best_multiplier = hn::IfThenElse(best.offer(sum_lx, sum_ll), multiplier, best_multiplier);
    }
    Lanes<n> codes;
    for (u64 i = 0; i < n; ++i) codes[i] = round_within(best_multiplier * x[i], -32, 31);
    Weighted::store(peak, best.scale, codes, 32, fits, lane);
  }
};

/// The search of Q3_K, which has one multiplier and then moves single codes.
struct ThreeBits {
  static constexpr u64 n = 16;

  static void fit(const Lanes<n>& x, Fits<n>& fits, u64 lane) {
    const Vector zero = hn::Zero(tag);
    const Weighted weighted(x);
    const auto& [unused, w, wx] = weighted;
    const Vector peak = signed_peak(x);
    const Vector multiplier = all(-4) / peak;
    Vector sum_lx;
    Vector sum_ll;
    weighted.add_up(multiplier, 4, sum_lx, sum_ll);
    Lanes<n> codes;
    for (u64 i = 0; i < n; ++i) codes[i] = round_within(multiplier * x[i], -4, 3);

    bool has_moved = true;
    for (int pass = 0; pass < 5 && std::exchange(has_moved, false); ++pass) {
      for (u64 i = 0; i < n; ++i) {
        const Vector other_lx = sum_lx - wx[i] * codes[i];
        const Vector other_ll = sum_ll - w[i] * codes[i] * codes[i];
        const Vector code = round_within(x[i] * other_ll / other_lx, -4, 3);
        const Vector new_lx = other_lx + wx[i] * code;
        const Vector new_ll = other_ll + w[i] * code * code;
        const auto wins =
            hn::And(hn::AndNot(code == codes[i], hn::And(other_lx > zero, new_ll > zero)),
                    new_lx * new_lx * sum_ll > sum_lx * sum_lx * new_ll);
        // Few codes move, and a branch lets the next value begin before this one has ended.
        if (hn::AllFalse(tag, wins)) continue;
        codes[i] = hn::IfThenElse(wins, code, codes[i]);
        sum_lx = hn::IfThenElse(wins, new_lx, sum_lx);
        sum_ll = hn::IfThenElse(wins, new_ll, sum_ll);
        has_moved = true;
      }
    }
    Weighted::store(peak, BestScale(sum_lx, sum_ll).scale, codes, 4, fits, lane);
  }
};

/// The search of IQ4_NL and IQ4_XS. It gives only the scales.
struct FromTable {
  static constexpr u64 n = 32;

  static HWY_INLINE void add_up(const Lanes<n>& x, Vector multiplier, Vector& sum_lx,
                                Vector& sum_ll) {
    sum_lx = sum_ll = hn::Zero(tag);
    for (u64 i = 0; i < n; ++i) {
      const Vector code = nearest_iq4<false>(multiplier * x[i]);
      const Vector weighted = x[i] * x[i] * code;
      sum_lx = sum_lx + weighted * x[i];
      sum_ll = sum_ll + weighted * code;
    }
  }

  static void fit(const Lanes<n>& x, Fits<n>& fits, u64 lane) {
    const Vector peak = signed_peak(x);
    Vector sum_lx;
    Vector sum_ll;
    add_up(x, all(1) / (peak / all(127)), sum_lx, sum_ll);
    BestScale best(sum_lx, sum_ll);
    for (int t = -7; t <= 7; ++t) {
      add_up(x, all(static_cast<float>(t - 127)) / peak, sum_lx, sum_ll);
      best.offer(sum_lx, sum_ll);
    }
    hn::Store(hn::IfThenZeroElse(hn::Abs(peak) < all(least_peak), best.scale), tag,
              fits.scales + lane);
  }
};

/// Searches a batch of sub-blocks that follow each other.
template <class Search>
void fit_batch(const float* values, Fits<Search::n>& fits) {
  for (u64 lane = 0; lane < batch; lane += width) {
    Lanes<Search::n> x;
    deal_to_lanes(values + lane * Search::n, x);
    Search::fit(x, fits, lane);
  }
}

}  // namespace unquant::HWY_NAMESPACE::search
HWY_AFTER_NAMESPACE();

#endif
