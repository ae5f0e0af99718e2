// The codes that a weight can have, and which of them is nearest to a number.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/floats.h"
#include "kernels/slice.h"

namespace unquant::encode {

struct Alphabet {
  Element element = Element::e4m3;

  float top = 0;  ///< What a new scale makes of a group's largest magnitude.
  float low = 0;  ///< A quotient beyond these two is outside: it would be clipped.
  float high = 0;
  float least = 0;  ///< The values of the extreme codes.
  float most = 0;

  // Of floats.
  u32 mantissa_bits = 0;
  u32 sign_position = 0;
  u32 bias = 0;
  u32 largest_code = 0;  ///< Those of greater magnitude are not finite.

  // Of integers, whose value is (code ^ flip) - offset.
  u32 flip = 0;
  i32 offset = 0;

  bool is_integer() const { return element == Element::integer; }

  /// The FNUZ types spend the code of -0 on NaN.
  bool lacks_negative_zero() const {
    return element == Element::e4m3fnuz || element == Element::e5m2fnuz;
  }

  u32 smallest_normal_bits() const { return (128 - bias) << 23; }

  float value(u32 code) const {
    switch (element) {
      case Element::e4m3: return e4m3_value(code);
      case Element::e5m2: return e5m2_value(code);
      case Element::e4m3fnuz: return e4m3fnuz_value(code);
      case Element::e5m2fnuz: return e5m2fnuz_value(code);
      case Element::e2m1: return e2m1_value(code);
      default: return static_cast<float>(static_cast<i32>(code ^ flip) - offset);
    }
  }

  /// The distance between the two codes that `number` lies between.
  float step_at(float number) const {
    if (is_integer()) return 1;
    const u32 exponent = std::max(magnitude_of(number) & infinity_bits, smallest_normal_bits());
    return float_of(exponent - (mantissa_bits << 23));
  }

  /// Ties go to the even code, and what is too large to the largest.
  u32 nearest(float number) const {
    number = std::clamp(number, least, most);
    if (is_integer()) return static_cast<u32>(static_cast<i32>(std::rint(number)) + offset) ^ flip;

    const u32 magnitude = magnitude_of(number);
    u32 code = 0;
    if (magnitude < smallest_normal_bits()) {
      const float steps_in_one = float_of((126 + bias + mantissa_bits) << 23);
      code = static_cast<u32>(std::rint(float_of(magnitude) * steps_in_one));
    } else {
      code = shift_rounding(magnitude - ((127 - bias) << 23), 23 - mantissa_bits);
    }
    const bool negative = std::signbit(number) && (code != 0 || !lacks_negative_zero());
    return code | (negative ? 1U << sign_position : 0);
  }
};

/// `element` is an FP8 type or E2M1.
inline Alphabet float_alphabet(Element element) {
  const auto make = [&](float top, float limit, u32 mantissa_bits, u32 bias, u32 largest_code) {
    const u32 sign_position = element == Element::e2m1 ? 3 : 7;
    return Alphabet{element, top,           -limit,        limit, -top,
                    top,     mantissa_bits, sign_position, bias,  largest_code};
  };
  switch (element) {
    case Element::e4m3: return make(448, 464, 3, 7, 0x7E);
    case Element::e4m3fnuz: return make(240, 248, 3, 8, 0x7F);
    case Element::e5m2: return make(57344, 61440, 2, 15, 0x7B);
    case Element::e5m2fnuz: return make(57344, 61440, 2, 16, 0x7F);
    default: return make(6, 7, 1, 1, 7);
  }
}

/// Signed integers of `bits`. A signed byte may hold narrower ones than its coding says.
inline Alphabet integer_alphabet(const Coding& coding, u32 bits) {
  const auto half = static_cast<float>(1U << (bits - 1));
  const bool twos_complement = coding.element == Element::signed_byte;
  return {.element = Element::integer,
          .top = half - 0.5F,
          .low = -half - 0.5F,
          .high = half - 0.5F,
          .least = -half,
          .most = half - 1,
          .flip = twos_complement ? 0x80U : 0,
          .offset = twos_complement ? 128 : coding.offset};
}

}  // namespace unquant::encode
