// Exact conversions between F32 and the narrower types, for the host and the GPU alike.
#pragma once

#include <cstring>

#include "base/dtype.h"
#include "base/integers.h"

#ifdef __CUDACC__
#define UNQUANT_SHARED __host__ __device__ __forceinline__
#else
#define UNQUANT_SHARED inline
#endif

namespace unquant {

inline constexpr u32 sign_bit = 0x8000'0000;
inline constexpr u32 infinity_bits = 0x7F80'0000;
inline constexpr u32 quiet_nan_bits = 0x7FC0'0000;

template <class T>
UNQUANT_SHARED T load_unaligned(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

UNQUANT_SHARED u32 bits_of(float value) { return load_unaligned<u32>(&value); }
UNQUANT_SHARED float float_of(u32 bits) { return load_unaligned<float>(&bits); }
UNQUANT_SHARED u32 magnitude_of(float value) { return bits_of(value) & ~sign_bit; }
UNQUANT_SHARED bool is_nan(float value) { return magnitude_of(value) > infinity_bits; }
UNQUANT_SHARED bool is_finite(float value) { return magnitude_of(value) < infinity_bits; }

/// The value of a sign, exponent and mantissa, taking every code as finite.
template <u32 exponent_bits, u32 mantissa_bits, u32 bias>
UNQUANT_SHARED float minifloat_value(u32 code) {
  const u32 sign = (code >> (exponent_bits + mantissa_bits) & 1) << 31;
  const u32 magnitude = code & ((1U << (exponent_bits + mantissa_bits)) - 1);
  if (magnitude >> mantissa_bits != 0) {
    return float_of(sign | ((magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23)));
  }
  const float smallest = float_of((128 - bias - mantissa_bits) << 23);
  return float_of(sign | bits_of(static_cast<float>(magnitude) * smallest));
}

UNQUANT_SHARED float f16_value(u32 code) {
  if ((code & 0x7C00) != 0x7C00) return minifloat_value<5, 10, 15>(code);
  return float_of((code & 0x8000) << 16 | infinity_bits | (code & 0x3FF) << 13);
}

UNQUANT_SHARED float bf16_value(u32 code) { return float_of(code << 16); }

UNQUANT_SHARED float e4m3_value(u32 code) {
  if ((code & 0x7F) == 0x7F) return float_of((code & 0x80) << 24 | quiet_nan_bits);
  return minifloat_value<4, 3, 7>(code);
}

UNQUANT_SHARED float e5m2_value(u32 code) { return f16_value(code << 8); }

UNQUANT_SHARED float e4m3fnuz_value(u32 code) {
  return code == 0x80 ? float_of(quiet_nan_bits) : minifloat_value<4, 3, 8>(code);
}

UNQUANT_SHARED float e5m2fnuz_value(u32 code) {
  return code == 0x80 ? float_of(quiet_nan_bits) : minifloat_value<5, 2, 16>(code);
}

UNQUANT_SHARED float e2m1_value(u32 code) { return minifloat_value<2, 1, 1>(code); }

/// 2^(code - 127). The smallest is an F32 subnormal, and 255 is NaN.
UNQUANT_SHARED float e8m0_value(u32 code) {
  if (code == 0) return float_of(0x0040'0000);
  return float_of(code == 255 ? quiet_nan_bits : code << 23);
}

/// `bits >> shift`, rounded to nearest-even.
UNQUANT_SHARED u32 shift_rounding(u32 bits, u32 shift) {
  return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

// The output types. `overflow` is the smallest F32 magnitude that rounds to infinity, `largest`
// the largest finite value, and `round` keeps a NaN's sign and top bits but makes it quiet.

struct Bf16 {
  using Bits = u16;
  static constexpr u32 overflow = 0x7F7F'8000;
  static constexpr u32 largest = 0x7F7F'0000;

  UNQUANT_SHARED static u16 round(float value) {
    const u32 bits = bits_of(value);
    return static_cast<u16>(is_nan(value) ? bits >> 16 | 0x40 : shift_rounding(bits, 16));
  }
};

struct F16 {
  using Bits = u16;
  static constexpr u32 overflow = 0x477F'F000;
  static constexpr u32 largest = 0x477F'E000;

  UNQUANT_SHARED static u16 round(float value) {
    constexpr u32 smallest_normal = 0x3880'0000;
    const u32 magnitude = magnitude_of(value);
    u32 result = 0x7C00;
    if (is_nan(value)) {
      result = 0x7E00 | (magnitude >> 13 & 0x3FF);
    } else if (magnitude < smallest_normal) {
      // In [0.5, 1) an F32 steps by 2^-24, as a subnormal F16 does, so the addition rounds for us.
      result = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
    } else if (magnitude < overflow) {
      result = shift_rounding(magnitude - ((127 - 15) << 23), 13);
    }
    return static_cast<u16>((bits_of(value) >> 16 & 0x8000) | result);
  }
};

struct F32 {
  using Bits = u32;
  static constexpr u32 overflow = infinity_bits;
  static constexpr u32 largest = 0x7F7F'FFFF;

  UNQUANT_SHARED static u32 round(float value) {
    return bits_of(value) | (is_nan(value) ? quiet_nan_bits : 0);
  }
};

/// Calls `visit` with the one of the three structs above that stands for `dtype`.
template <class Visitor>
auto with_output_type(DType dtype, const Visitor& visit) {
  if (dtype == DType::BF16) return visit(Bf16{});
  if (dtype == DType::F16) return visit(F16{});
  return visit(F32{});
}

}  // namespace unquant
