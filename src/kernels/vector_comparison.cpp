#include "kernels/comparison.h"

#include <algorithm>

#include "kernels/cpu/builds.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector_comparison.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/cpu/vectors-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {
namespace {

template <class Type>
HWY_INLINE Floats load_as_floats(const u8* values, u64 i) {
  if constexpr (std::is_same_v<Type, F32>) {
    return load_bytes(floats, values + 4 * i);
  } else if constexpr (std::is_same_v<Type, F16>) {
    return hn::PromoteTo(floats, hn::BitCast(halves, load_bytes(narrow_shorts, values + 2 * i)));
  } else {
    const Words bits = hn::PromoteTo(words, load_bytes(narrow_shorts, values + 2 * i));
    return hn::BitCast(floats, hn::ShiftLeft<16>(bits));
  }
}

/// Whether one value is the other, rounded to its type. Equal values are.
template <class A, class B>
HWY_INLINE auto match_when_rounded(Floats x, Floats y) {
  if constexpr (std::is_same_v<A, B>) return hn::Eq(x, y);
  if constexpr (std::is_same_v<A, F32>) return hn::Eq(rounded_to<B>(x), y);
  if constexpr (std::is_same_v<B, F32>) return hn::Eq(rounded_to<A>(y), x);
  return hn::Or(hn::Eq(rounded_to<B>(x), y), hn::Eq(rounded_to<A>(y), x));
}

HWY_INLINE double sum_of(Floats values) { return hn::GetLane(hn::SumOfLanes(floats, values)); }

/// Whether the squares of values up to `peak` neither overflow F32 nor vanish in it.
HWY_INLINE bool has_safe_square(float peak) { return peak == 0 || (peak > 1e-15F && peak < 1e15F); }

/// The same of a sum of squares. A NaN or an infinity makes a sum one, and fails this too.
HWY_INLINE bool is_safe(double squares) { return squares > 1e-28 && squares < 1e30; }

/// The pairs that do not match, with the tolerance stretched by `slack`.
template <class A, class B>
u64 count_differing(const Side& a, const Side& b, u64 count, const Tolerance& tolerance,
                    double slack) {
  const auto stretched = [&](double bound) HWY_ATTR {
    return hn::Set(floats, static_cast<float>(std::min(bound * slack, 1e30)));
  };
  const Floats absolute = stretched(tolerance.absolute);
  const Floats relative = stretched(tolerance.relative);
  u64 matching = 0;
  for (u64 i = 0; i < count; i += lanes) {
    const Floats x = load_as_floats<A>(a.values, i);
    const Floats y = load_as_floats<B>(b.values, i);
    const auto near = hn::Le(hn::AbsDiff(x, y), hn::MulAdd(relative, hn::Abs(y), absolute));
    matching += hn::CountTrue(
        floats, tolerance.exact ? near : hn::Or(near, match_when_rounded<A, B>(x, y)));
  }
  return count - matching;
}

/// What one half of each step adds up to. Two of these keep the additions from waiting.
struct Sums {
  Floats errors;
  Floats xx;
  Floats yy;
};

/// Equal values still count towards the norms of a tensor that differs elsewhere. Returns the sum
/// of their squares, or -1 unless all bytes are equal.
template <class Type>
double squares_if_equal(const u8* xs, const u8* ys, u64 count) {
  constexpr u64 width = sizeof(typename Type::Bits);
  if (count % (2 * step) != 0 || load_unaligned<u64>(xs) != load_unaligned<u64>(ys)) return -1;
  Floats sums[4]{hn::Zero(floats), hn::Zero(floats), hn::Zero(floats), hn::Zero(floats)};
  Words differences = hn::Zero(words);
  for (u64 i = 0; i < count; i += 2 * step) {
    for (u64 at = i * width; at < (i + 2 * step) * width; at += 4 * lanes)
      differences =
          hn::Or(differences, hn::Xor(load_bytes(words, xs + at), load_bytes(words, ys + at)));
    HWY_UNROLL(4)
    for (u64 k = 0; k < 4; ++k) {
      Floats x;
      if constexpr (std::is_same_v<Type, Bf16>) {
        // A sum needs no order, so the halves of each word are widened where they lie.
        const Words pairs = load_bytes(words, xs + (i + k / 2 * step) * width);
        x = hn::BitCast(floats, k % 2 == 0 ? hn::ShiftLeft<16>(pairs)
                                           : hn::And(pairs, hn::Set(words, 0xFFFF'0000)));
      } else {
        x = load_as_floats<Type>(xs, i + k * lanes);
      }
      sums[k] = hn::MulAdd(x, x, sums[k]);
    }
  }
  if (!hn::AllTrue(words, hn::Eq(differences, hn::Zero(words)))) return -1;
  return sum_of(hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])));
}

template <class A, class B>
bool compare_typed(const Side& a, const Side& b, u64 count, const Tolerance& tolerance,
                   Distance& result) {
  if constexpr (std::is_same_v<A, B>) {
    if (const double squares = squares_if_equal<A>(a.values, b.values, count); is_safe(squares)) {
      result = {.squared_a = squares, .squared_b = squares, .product = squares};
      return true;
    }
  }
  const Floats zero = hn::Zero(floats);
  Sums low{zero, zero, zero};
  Sums high = low;
  Floats largest = zero;
  auto matches = hn::Zero(ints);
  const auto add = [&, xs = a.values, ys = b.values](u64 i, Sums& sums) HWY_ATTR {
    const Floats x = load_as_floats<A>(xs, i);
    const Floats y = load_as_floats<B>(ys, i);
    const Floats error = hn::AbsDiff(x, y);
    largest = hn::Max(largest, error);
    sums = {hn::MulAdd(error, error, sums.errors), hn::MulAdd(x, x, sums.xx),
            hn::MulAdd(y, y, sums.yy)};
    matches = hn::Sub(matches,
                      hn::BitCast(ints, hn::VecFromMask(floats, match_when_rounded<A, B>(x, y))));
  };
  for (u64 i = 0; i < count; i += step) {
    add(i, low);
    add(i + lanes, high);
  }

  const float largest_error = hn::GetLane(hn::MaxOfLanes(floats, largest));
  const double errors = sum_of(hn::Add(low.errors, high.errors));
  const double xx = sum_of(hn::Add(low.xx, high.xx));
  const double yy = sum_of(hn::Add(low.yy, high.yy));
  if (!is_safe(xx) || !is_safe(yy) || !has_safe_square(largest_error)) return false;

  u64 differing = count - static_cast<u64>(hn::GetLane(hn::SumOfLanes(ints, matches)));
  const bool tolerant = tolerance.absolute > 0 || tolerance.relative > 0;
  if (tolerance.exact ? largest_error > 0 : tolerant && differing > 0) {
    differing = count_differing<A, B>(a, b, count, tolerance, 1 - 1e-6);
    if (tolerant && differing > 0 &&
        differing != count_differing<A, B>(a, b, count, tolerance, 1 + 1e-6))
      return false;
  }
  result = {differing, largest_error, errors, xx, yy, (xx + yy - errors) / 2};
  return true;
}

template <class A>
bool compare_with(const Side& a, const Side& b, u64 count, const Tolerance& tolerance,
                  Distance& result) {
  if (b.dtype == DType::BF16) return compare_typed<A, Bf16>(a, b, count, tolerance, result);
  if (b.dtype == DType::F16) return compare_typed<A, F16>(a, b, count, tolerance, result);
  return compare_typed<A, F32>(a, b, count, tolerance, result);
}

}  // namespace

bool compare_vectors(const Side& a, const Side& b, u64 count, const Tolerance& tolerance,
                     Distance& result) {
  if (a.dtype == DType::BF16) return compare_with<Bf16>(a, b, count, tolerance, result);
  if (a.dtype == DType::F16) return compare_with<F16>(a, b, count, tolerance, result);
  return compare_with<F32>(a, b, count, tolerance, result);
}

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace unquant {

VectorComparison vector_comparison(std::string_view isa) {
  return choose_build<VectorComparison>(isa, UNQUANT_BUILDS(compare_vectors));
}

}  // namespace unquant
#endif
