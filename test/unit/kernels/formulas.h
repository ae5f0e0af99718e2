// The number formats as their specifications give them: in doubles, with no bit tricks.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/integers.h"

namespace unquant::test {

struct FloatFormat {
  enum Specials : u8 {
    ieee,               ///< The top exponent holds the infinities and NaNs.
    nan_at_top,         ///< Only the largest magnitude is a NaN.
    nan_at_minus_zero,  ///< The one NaN has the code of -0.
    all_finite,
  };

  int exponent_bits;
  int mantissa_bits;
  int bias;
  Specials specials;

  u32 sign() const { return 1U << (exponent_bits + mantissa_bits); }
  u32 code_count() const { return 2 * sign(); }
  u32 infinity() const { return sign() - (1U << mantissa_bits); }

  double value(u32 code) const {
    const u32 magnitude = code % sign();
    const bool nan = (specials == ieee && magnitude > infinity()) ||
                     (specials == nan_at_top && magnitude == sign() - 1) ||
                     (specials == nan_at_minus_zero && code == sign());
    if (nan) return std::numeric_limits<double>::quiet_NaN();
    const double size = specials == ieee && magnitude == infinity()
                            ? std::numeric_limits<double>::infinity()
                            : unbounded_value(magnitude);
    return code >= sign() ? -size : size;
  }

  /// The value of a magnitude if the exponents went on for ever.
  double unbounded_value(u32 magnitude) const {
    const auto exponent = static_cast<int>(magnitude >> mantissa_bits);
    const double fraction = std::ldexp(magnitude % (1U << mantissa_bits), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  /// For IEEE formats: the code nearest to `number`, found by search; the even one on a tie.
  u32 nearest(double number) const {
    const double size = std::fabs(number);
    u32 below = 0;
    u32 above = infinity();
    while (above - below > 1) {
      const u32 middle = (below + above) / 2;
      (unbounded_value(middle) <= size ? below : above) = middle;
    }
    const double tie = (unbounded_value(below) + unbounded_value(above)) / 2;
    const bool down = size < tie || (size == tie && below % 2 == 0);
    return (down ? below : above) + (std::signbit(number) ? sign() : 0);
  }
};

inline constexpr FloatFormat bfloat16{8, 7, 127, FloatFormat::ieee};
inline constexpr FloatFormat binary16{5, 10, 15, FloatFormat::ieee};
inline constexpr FloatFormat ocp_e5m2{5, 2, 15, FloatFormat::ieee};
inline constexpr FloatFormat ocp_e4m3{4, 3, 7, FloatFormat::nan_at_top};
inline constexpr FloatFormat ocp_e2m1{2, 1, 1, FloatFormat::all_finite};
inline constexpr FloatFormat fnuz_e4m3{4, 3, 8, FloatFormat::nan_at_minus_zero};
inline constexpr FloatFormat fnuz_e5m2{5, 2, 16, FloatFormat::nan_at_minus_zero};

/// Of the Kronecker powers of the 4 by 4 matrix that has -1 on its anti-diagonal.
inline int hadamard_entry(u64 row, u64 column) {
  int entry = 1;
  for (; row > 0 || column > 0; row /= 4, column /= 4) entry *= row % 4 + column % 4 == 3 ? -1 : 1;
  return entry;
}

/// Equal to the sign of a zero, or both NaN.
inline bool same_number(double left, double right) {
  if (std::isnan(left) || std::isnan(right)) return std::isnan(left) && std::isnan(right);
  return left == right && std::signbit(left) == std::signbit(right);
}

/// Calls `visit` on each finite value of an IEEE format, on each tie, and on the floats beside
/// them.
void for_each_rounding_edge(const FloatFormat& format, const auto& visit) {
  for (u32 code = 0; code < format.infinity(); ++code) {
    const double value = format.unbounded_value(code);
    const auto tie = static_cast<float>((value + format.unbounded_value(code + 1)) / 2);
    for (const float edge : {static_cast<float>(value), std::nextafter(tie, 0.0F), tie,
                             std::nextafter(tie, std::numeric_limits<float>::max())}) {
      visit(edge);
      visit(-edge);
    }
  }
}

}  // namespace unquant::test
