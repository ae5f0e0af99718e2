// The value at one place of a block, for each type. This is the definition that the kernels match.
//
// Each case lists a block's fields with their bytes. `d` is the block's scale and `m` its minimum,
// both F16. Most types of 256 values multiply `d` by a small integer for each 16 or 32 of them.
// Defined by ggml-org/llama.cpp, ggml/src/ggml-common.h and ggml-quants.c.
#pragma once

#include <bit>
#include <optional>

#include "base/dtype.h"
#include "kernels/blocks/codebooks.h"
#include "kernels/floats.h"

namespace unquant::blocks {

struct Terms {
  float code;
  float scale;
  std::optional<float> bias{};
};

/// What the four bits of IQ4_NL and IQ4_XS stand for.
alignas(16) inline constexpr i8 iq4_values[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                  1,    13,   25,  38,  53,  69,  89,  113};

inline u32 short_at(const u8* bytes, u32 index = 0) {
  return load_unaligned<u16>(bytes + 2 * index);
}
inline u32 word_at(const u8* bytes, u32 index = 0) {
  return load_unaligned<u32>(bytes + 4 * index);
}

/// Field `i` of an array in which `run` bytes give their lowest fields, then their next ones, and
/// so on, before the next `run` bytes do.
inline i32 field_at(const u8* bytes, u32 bits, u32 run, u32 i) {
  const u32 per_byte = 8 / bits;
  return bytes[i / (per_byte * run) * run + i % run] >> (i / run % per_byte * bits) &
         ((1 << bits) - 1);
}

/// Seven stored signs, and an eighth that makes the number of negative ones even.
constexpr u32 with_parity(u32 signs) {
  return (signs & 127) | static_cast<u32>(std::popcount(signs & 127) & 1) << 7;
}

/// IQ1_M has no room for `d` but in the top nibbles of its four words of scales.
inline u32 iq1_m_scale_bits(const u8* block) {
  const u8* words = block + 48;
  return short_at(words, 0) >> 12 | (short_at(words, 1) >> 12) << 4 |
         (short_at(words, 2) >> 12) << 8 | (short_at(words, 3) >> 12) << 12;
}

/// NVFP4's scales are never negative, and ggml does not look at their top bit.
inline float nvfp4_scale(u8 code) { return e4m3_value(code & 0x7F); }

inline Terms scaled(i32 code, const u8* d, i32 scale = 1) {
  return {static_cast<float>(code), f16_value(short_at(d)) * static_cast<float>(scale)};
}

inline Terms with_minimum(Terms terms, const u8* m, i32 multiple) {
  terms.bias = -(f16_value(short_at(m)) * static_cast<float>(multiple));
  return terms;
}

/// Q4_K and Q5_K, whose twelve bytes hold six bits of scale and six of minimum for each 32 values.
inline Terms with_six_bit_scales(i32 code, const u8* block, u32 g) {
  const u8* s = block + 4;
  const i32 scale = g < 4 ? s[g] & 63 : (s[g + 4] & 15) | (s[g - 4] >> 6) << 4;
  const i32 minimum = g < 4 ? s[g + 4] & 63 : s[g + 4] >> 4 | (s[g] >> 6) << 4;
  return with_minimum(scaled(code, block, scale), block + 2, minimum);
}

/// The IQ types below four bits scale by an odd number over `divisor`.
inline Terms with_odd_scale(i32 code, u32 d, u32 scale, float divisor) {
  return {static_cast<float>(code), f16_value(d) * (static_cast<float>(2 * scale + 1) / divisor)};
}

inline i32 signed_entry(u64 row, u32 column, u32 negative) {
  return static_cast<i32>(row >> 8 * column & 255) * ((negative & 1) != 0 ? -1 : 1);
}

/// -1, 0 or 1, moved by an eighth; in eighths.
inline i32 iq1_entry(u32 row, u32 column, u32 down) {
  return 8 * (signed_entry(iq1_codebook[row], column, 0) - 1) + (down != 0 ? -1 : 1);
}

/// A byte is five digits of a fraction in base 3. Multiplying by 3 drops the first.
inline i32 tq1_digit(const u8* block, u32 i) {
  const u32 first = i < 160 ? 0 : i < 240 ? 160 : 240;
  const u32 run = i < 160 ? 32 : i < 240 ? 16 : 4;
  u32 fraction = block[first / 5 + i % run];
  for (u32 n = 0; n < (i - first) / run; ++n) fraction = fraction * 3 % 256;
  return static_cast<i32>(fraction * 3 / 256);
}

/// Of value `i` of the block at `b`.
inline Terms terms_of(BlockKind kind, const u8* b, u32 i) {
  const u32 g = i / 32;
  const u32 u = i / 16;
  const u32 j = i / 8;
  const u32 k = i % 8;
  const auto bit = [&](u32 offset, u32 at) { return field_at(b + offset, 1, 1, at); };
  const auto nibble = [&](u32 offset, u32 at) { return field_at(b + offset, 4, 1, at); };
  switch (kind) {
    case BlockKind::Q4_0:  // d, codes 16
      return scaled(field_at(b + 2, 4, 16, i) - 8, b);
    case BlockKind::Q4_1:  // d, m, codes 16
      return with_minimum(scaled(field_at(b + 4, 4, 16, i), b), b + 2, -1);
    case BlockKind::Q5_0:  // d, high bits 4, codes 16
      return scaled(field_at(b + 6, 4, 16, i) + 16 * bit(2, i) - 16, b);
    case BlockKind::Q5_1:  // d, m, high bits 4, codes 16
      return with_minimum(scaled(field_at(b + 8, 4, 16, i) + 16 * bit(4, i), b), b + 2, -1);
    case BlockKind::Q8_0:  // d, codes 32
      return scaled(static_cast<i8>(b[2 + i]), b);
    case BlockKind::Q1_0:  // d, codes 16
      return scaled(2 * bit(2, i) - 1, b);
    case BlockKind::Q2_0:  // d, codes 16
      return scaled(field_at(b + 2, 2, 1, i) - 1, b);

    case BlockKind::Q2_K:  // scales and minimums 16, codes 64, d, m
      return with_minimum(scaled(field_at(b + 16, 2, 32, i), b + 80, b[u] & 15), b + 82, b[u] >> 4);
    case BlockKind::Q3_K:  // high bits 32, codes 64, scales 8, their high bits 4, d
      return scaled(field_at(b + 32, 2, 32, i) + 4 * field_at(b, 1, 32, i) - 4, b + 108,
                    field_at(b + 96, 4, 8, u) + 16 * field_at(b + 104, 2, 4, u) - 32);
    case BlockKind::Q4_K:  // d, m, scales and minimums 12, codes 128
      return with_six_bit_scales(field_at(b + 16, 4, 32, i), b, g);
    case BlockKind::Q5_K:  // d, m, scales and minimums 12, high bits 32, codes 128
      return with_six_bit_scales(field_at(b + 48, 4, 32, i) + 16 * field_at(b + 16, 1, 32, i), b,
                                 g);
    case BlockKind::Q6_K:  // codes 128, high bits 64, scales 16, d
      return scaled(field_at(b, 4, 64, i) + 16 * field_at(b + 128, 2, 32, i) - 32, b + 208,
                    static_cast<i8>(b[192 + u]));

    case BlockKind::TQ1_0:  // codes 52, d
      return scaled(tq1_digit(b, i) - 1, b + 52);
    case BlockKind::TQ2_0:  // codes 64, d
      return scaled(field_at(b, 2, 32, i) - 1, b + 64);

    case BlockKind::IQ4_NL:  // d, codes 16
      return scaled(iq4_values[field_at(b + 2, 4, 16, i)], b);
    case BlockKind::IQ4_XS:  // d, high bits of scales 2, scales 4, codes 128
      return scaled(iq4_values[field_at(b + 8, 4, 16, i)], b,
                    nibble(4, g) + 16 * field_at(b + 2, 2, 1, g) - 32);
    case BlockKind::IQ2_XXS: {  // d, and for each 32: rows 4, a word of 4 x 7 signs and the scale
      const u32 word = word_at(b + 2, 2 * g + 1);
      const i32 code = signed_entry(iq2_xxs_codebook[b[2 + 8 * g + j % 4]], k,
                                    with_parity(word >> 7 * (j % 4)) >> k);
      return with_odd_scale(code, short_at(b), word >> 28, 8);
    }
    case BlockKind::IQ2_XS: {  // d, 32 words of a 9-bit row and 7 signs, scales 8
      const u32 word = short_at(b + 2, j);
      const i32 code = signed_entry(iq2_xs_codebook[word & 511], k, with_parity(word >> 9) >> k);
      return with_odd_scale(code, short_at(b), nibble(66, u), 8);
    }
    case BlockKind::IQ2_S: {  // d, rows 32, signs 32, high bits of rows 8, scales 8
      const u64 row = iq2_s_codebook[b[2 + j] + 256 * field_at(b + 66, 2, 1, j)];
      return with_odd_scale(signed_entry(row, k, bit(34, i)), short_at(b), nibble(74, u), 8);
    }
    case BlockKind::IQ3_XXS: {  // d, rows 64, 8 words of 4 x 7 signs and the scale
      const u32 word = word_at(b + 66, g);
      const i32 code = signed_entry(iq3_xxs_codebook[b[2 + i / 4]], i % 4,
                                    with_parity(word >> 7 * (j % 4)) >> k);
      return with_odd_scale(code, short_at(b), word >> 28, 4);
    }
    case BlockKind::IQ3_S: {  // d, rows 64, their high bits 8, signs 32, scales 4
      const u32 row = iq3_s_codebook[b[2 + i / 4] + 256 * bit(66, i / 4)];
      return with_odd_scale(signed_entry(row, i % 4, bit(74, i)), short_at(b), nibble(106, g), 1);
    }
    case BlockKind::IQ1_S: {  // d, rows 32, 8 words of 4 x 3 high bits, 3 of scale and a shift
      const u32 word = short_at(b + 34, g);
      const i32 code = iq1_entry(b[2 + j] + 256 * (word >> 3 * (j % 4) & 7), k, word >> 15);
      return with_odd_scale(code, short_at(b), word >> 12 & 7, 8);
    }
    case BlockKind::IQ1_M: {  // rows 32, nibbles of 3 high bits and a shift 16, 4 words of scales
      const u32 high = nibble(32, j);
      return with_odd_scale(iq1_entry(b[j] + 256 * (high & 7), k, high >> 3), iq1_m_scale_bits(b),
                            short_at(b + 48, i / 64) >> 3 * (u % 4) & 7, 8);
    }

    case BlockKind::MXFP4:  // an E8M0 scale, codes 16
      return {e2m1_value(field_at(b + 1, 4, 16, i)), e8m0_value(b[0])};
    case BlockKind::NVFP4:  // E4M3 scales 4, codes 32
      return {e2m1_value(field_at(b + 4, 4, 8, i)), nvfp4_scale(b[u])};
  }
  __builtin_unreachable();
}

}  // namespace unquant::blocks
