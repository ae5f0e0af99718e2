// The first step of the block kernels: from any type of block to one byte for each code, and an
// F32 scale and bias for each sixteen. `layouts.h` defines the fields that are read here.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_BLOCKS_UNPACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_BLOCKS_UNPACK_INL_H
#undef UNQUANT_KERNELS_BLOCKS_UNPACK_INL_H
#else
#define UNQUANT_KERNELS_BLOCKS_UNPACK_INL_H
#endif

#include <array>
#include <cstring>

#include "kernels/blocks/layouts.h"
#include "kernels/cpu/vectors-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE::unpack {

using blocks::short_at;
using blocks::word_at;

/// The values that share a scale once they are unpacked.
constexpr u64 group = 16;

/// Where one block goes. Up to a vector of floats past its scales and biases may be overwritten.
struct Place {
  u8* codes;
  float* scales;
  float* biases;
};

constexpr hn::Full128<u8> narrow;
constexpr hn::CappedTag<u8, 32> wide;
using Narrow = hn::Vec<decltype(narrow)>;

/// `blocks::field_at` for a vector of places from `i` on, which must lie in one run.
template <u32 bits, u32 run, class Tag>
HWY_INLINE hn::Vec<Tag> fields(Tag tag, const u8* bytes, u32 i) {
  constexpr u32 per_byte = 8 / bits;
  const auto pairs =
      load_bytes(hn::Repartition<u16, Tag>(), bytes + i / (per_byte * run) * run + i % run);
  const auto shifted = hn::ShiftRightSame(pairs, static_cast<int>(i / run % per_byte * bits));
  return hn::And(hn::BitCast(tag, shifted), hn::Set(tag, (1 << bits) - 1));
}

/// low + (high << shift) - offset, for fields that stay within their bytes.
template <int shift, class Vector>
HWY_INLINE Vector joined(Vector low, Vector high, u8 offset) {
  constexpr hn::DFromV<Vector> tag;
  const auto raised =
      hn::ShiftLeft<shift>(hn::BitCast(hn::Repartition<u16, decltype(tag)>(), high));
  return hn::Sub(hn::Or(low, hn::BitCast(tag, raised)), hn::Set(tag, offset));
}

/// `value` in the lanes whose bit is set, of those from bit `i` on.
template <class Tag>
HWY_INLINE hn::Vec<Tag> where_set(Tag tag, const u8* bits, u32 i, u8 value) {
  return hn::IfThenElseZero(hn::LoadMaskBits(tag, bits + i / 8), hn::Set(tag, value));
}

/// Stores `codes(i)` for each vector of `count` places. Unrolled, the fields' positions are known.
template <u32 count, class Tag, class Codes>
HWY_INLINE void store_codes(Tag tag, u8* to, const Codes& codes) {
  HWY_UNROLL(16)
  for (u32 i = 0; i < count; i += hn::MaxLanes(tag)) hn::StoreU(codes(i), tag, to + i);
}

HWY_INLINE Floats half(u32 bits) {
  return hn::PromoteTo(floats, hn::BitCast(halves, hn::Set(narrow_shorts, static_cast<u16>(bits))));
}

/// One F16 for all `count` values of a block.
template <u32 count>
HWY_INLINE void store_half(const u8* value, float* to) {
  for (u32 i = 0; i < count / group; i += lanes) hn::StoreU(half(short_at(value)), floats, to + i);
}

/// Sixteen multiples of `unit`, from signed bytes.
HWY_INLINE void store_multiples(Narrow multiples, Floats unit, float* to) {
  alignas(16) u8 bytes[16];
  hn::Store(multiples, narrow, bytes);
  for (u32 i = 0; i < 16; i += lanes) {
    const auto whole = hn::PromoteTo(ints, load_bytes(hn::Rebind<i8, FloatTag>(), bytes + i));
    hn::StoreU(hn::Mul(unit, hn::ConvertTo(floats, whole)), floats, to + i);
  }
}

/// The bytes of a word in the lower half of a vector.
HWY_INLINE Narrow bytes_of(u64 word) {
  return hn::BitCast(narrow, hn::Set(hn::Full128<u64>(), word));
}

/// Each of the first eight twice, since a scale for 32 values serves two groups.
HWY_INLINE Narrow doubled(Narrow bytes) { return hn::InterleaveLower(narrow, bytes, bytes); }

/// The first sixteen nibbles, the low one of each byte first.
HWY_INLINE Narrow nibbles(Narrow bytes) {
  return hn::InterleaveLower(narrow, hn::And(bytes, hn::Set(narrow, 15)), hn::ShiftRight<4>(bytes));
}

/// The sixteen 2-bit fields of a word.
HWY_INLINE Narrow bit_pairs(u32 word) {
  const Narrow fours = nibbles(bytes_of(word));
  return hn::InterleaveLower(narrow, hn::And(fours, hn::Set(narrow, 3)), hn::ShiftRight<2>(fours));
}

HWY_INLINE Narrow look_up(const void* table, Narrow indexes) {
  return hn::TableLookupBytes(hn::LoadU(narrow, static_cast<const u8*>(table)), indexes);
}

// The types of few values.

HWY_INLINE void q4_0(const u8* b, Place to) {
  store_half<32>(b, to.scales);
  store_codes<32>(narrow, to.codes, [&](u32 i) HWY_ATTR {
    return hn::Sub(fields<4, 16>(narrow, b + 2, i), hn::Set(narrow, 8));
  });
}

HWY_INLINE void q4_1(const u8* b, Place to) {
  store_half<32>(b, to.scales);
  store_half<32>(b + 2, to.biases);
  store_codes<32>(narrow, to.codes,
                  [&](u32 i) HWY_ATTR { return fields<4, 16>(narrow, b + 4, i); });
}

HWY_INLINE void q5_0(const u8* b, Place to) {
  store_half<32>(b, to.scales);
  store_codes<32>(narrow, to.codes, [&](u32 i) HWY_ATTR {
    return hn::Sub(hn::Or(fields<4, 16>(narrow, b + 6, i), where_set(narrow, b + 2, i, 16)),
                   hn::Set(narrow, 16));
  });
}

HWY_INLINE void q5_1(const u8* b, Place to) {
  store_half<32>(b, to.scales);
  store_half<32>(b + 2, to.biases);
  store_codes<32>(narrow, to.codes, [&](u32 i) HWY_ATTR {
    return hn::Or(fields<4, 16>(narrow, b + 8, i), where_set(narrow, b + 4, i, 16));
  });
}

HWY_INLINE void q8_0(const u8* b, Place to) {
  store_half<32>(b, to.scales);
  store_codes<32>(wide, to.codes, [&](u32 i) HWY_ATTR { return hn::LoadU(wide, b + 2 + i); });
}

HWY_INLINE void q1_0(const u8* b, Place to) {
  store_half<128>(b, to.scales);
  store_codes<128>(wide, to.codes, [&](u32 i) HWY_ATTR {
    return hn::Sub(where_set(wide, b + 2, i, 2), hn::Set(wide, 1));
  });
}

HWY_INLINE void q2_0(const u8* b, Place to) {
  store_half<64>(b, to.scales);
  store_codes<64>(narrow, to.codes, [&](u32 i) HWY_ATTR {
    return hn::Sub(bit_pairs(word_at(b + 2, i / 16)), hn::Set(narrow, 1));
  });
}

// K-quants.

HWY_INLINE void q2_k(const u8* b, Place to) {
  store_multiples(fields<4, 16>(narrow, b, 0), half(short_at(b + 80)), to.scales);
  store_multiples(fields<4, 16>(narrow, b, 16), hn::Neg(half(short_at(b + 82))), to.biases);
  store_codes<256>(wide, to.codes, [&](u32 i) HWY_ATTR { return fields<2, 32>(wide, b + 16, i); });
}

HWY_INLINE void q3_k(const u8* b, Place to) {
  const u64 low = load_unaligned<u64>(b + 96);
  const u64 high = word_at(b + 104) | u64{word_at(b + 104) >> 2} << 32;
  const auto both = [](u64 word, u8 mask) HWY_ATTR {
    constexpr hn::Full128<u64> pair;
    const auto halves_of = hn::InterleaveLower(pair, hn::Set(pair, word), hn::Set(pair, word >> 4));
    return hn::And(hn::BitCast(narrow, halves_of), hn::Set(narrow, mask));
  };
  store_multiples(joined<4>(both(low, 15), both(high, 3), 32), half(short_at(b + 108)), to.scales);
  store_codes<256>(wide, to.codes, [&](u32 i) HWY_ATTR {
    return joined<2>(fields<2, 32>(wide, b + 32, i), fields<1, 32>(wide, b, i), 4);
  });
}

HWY_INLINE void store_six_bit_scales(const u8* b, Place to) {
  const auto eight = [](u32 first_four, u32 nibbles_of_rest) {
    const u32 rest = (nibbles_of_rest & 0x0F0F'0F0F) | (first_four >> 2 & 0x3030'3030);
    return (first_four & 0x3F3F'3F3F) | u64{rest} << 32;
  };
  const u64 scales = eight(word_at(b + 4), word_at(b + 12));
  const u64 minimums = eight(word_at(b + 8), word_at(b + 12) >> 4);
  store_multiples(doubled(bytes_of(scales)), half(short_at(b)), to.scales);
  store_multiples(doubled(bytes_of(minimums)), hn::Neg(half(short_at(b + 2))), to.biases);
}

HWY_INLINE void q4_k(const u8* b, Place to) {
  store_six_bit_scales(b, to);
  store_codes<256>(wide, to.codes, [&](u32 i) HWY_ATTR { return fields<4, 32>(wide, b + 16, i); });
}

HWY_INLINE void q5_k(const u8* b, Place to) {
  store_six_bit_scales(b, to);
  store_codes<256>(wide, to.codes, [&](u32 i) HWY_ATTR {
    return joined<4>(fields<4, 32>(wide, b + 48, i), fields<1, 32>(wide, b + 16, i), 0);
  });
}

HWY_INLINE void q6_k(const u8* b, Place to) {
  store_multiples(hn::LoadU(narrow, b + 192), half(short_at(b + 208)), to.scales);
  store_codes<256>(wide, to.codes, [&](u32 i) HWY_ATTR {
    return joined<4>(fields<4, 64>(wide, b, i), fields<2, 32>(wide, b + 128, i), 32);
  });
}

// Ternary types.

HWY_INLINE Narrow tripled(Narrow bytes) { return hn::Add(hn::Add(bytes, bytes), bytes); }

/// The first digit of each fraction, less one.
HWY_INLINE Narrow first_digits(Narrow fractions) {
  constexpr hn::Full128<i8> signed_bytes;
  const auto centred = hn::BitCast(signed_bytes, hn::Xor(fractions, hn::Set(narrow, 128)));
  const auto below = [&](int third) HWY_ATTR {
    const auto bound = hn::Set(signed_bytes, static_cast<i8>(third - 128));
    return hn::BitCast(narrow, hn::VecFromMask(signed_bytes, hn::Lt(centred, bound)));
  };
  return hn::Add(hn::Add(below(86), below(171)), hn::Set(narrow, 1));
}

HWY_INLINE void tq1_0(const u8* b, Place to) {
  store_half<256>(b + 52, to.scales);
  const auto store_digits = [](const u8* from, u8* codes, u32 run) HWY_ATTR {
    Narrow fractions = hn::LoadU(narrow, from);
    for (u32 digit = 0; digit < 5; ++digit, fractions = tripled(fractions))
      hn::StoreU(first_digits(fractions), narrow, codes + digit * run);
  };
  store_digits(b, to.codes, 32);
  store_digits(b + 16, to.codes + 16, 32);
  store_digits(b + 32, to.codes + 160, 16);

  // The last four bytes have four digits each, which make one vector.
  Narrow last = hn::BitCast(narrow, hn::Set(hn::Full128<u32>(), word_at(b + 48)));
  for (u32 digit = 1; digit < 4; ++digit)
    last = hn::IfThenElse(hn::FirstN(narrow, 4 * digit), last, tripled(last));
  hn::StoreU(first_digits(last), narrow, to.codes + 240);
}

HWY_INLINE void tq2_0(const u8* b, Place to) {
  store_half<256>(b + 64, to.scales);
  store_codes<256>(wide, to.codes, [&](u32 i) HWY_ATTR {
    return hn::Sub(fields<2, 32>(wide, b, i), hn::Set(wide, 1));
  });
}

// Types with a table of sixteen values.

HWY_INLINE void iq4_nl(const u8* b, Place to) {
  store_half<32>(b, to.scales);
  store_codes<32>(narrow, to.codes, [&](u32 i) HWY_ATTR {
    return look_up(blocks::iq4_values, fields<4, 16>(narrow, b + 2, i));
  });
}

HWY_INLINE void iq4_xs(const u8* b, Place to) {
  const Narrow scales =
      joined<4>(nibbles(bytes_of(word_at(b + 4))), bit_pairs(short_at(b + 2)), 32);
  store_multiples(doubled(scales), half(short_at(b)), to.scales);
  store_codes<256>(narrow, to.codes, [&](u32 i) HWY_ATTR {
    return look_up(blocks::iq4_values, fields<4, 16>(narrow, b + 8, i));
  });
}

/// The E2M1 values as the high bytes of F16s, whose low bytes are zero. Integers would lose -0.
alignas(16) constexpr u8 e2m1_high_bytes[16] = {0x00, 0x38, 0x3C, 0x3E, 0x40, 0x42, 0x44, 0x46,
                                                0x80, 0xB8, 0xBC, 0xBE, 0xC0, 0xC2, 0xC4, 0xC6};

HWY_INLINE void mxfp4(const u8* b, Place to) {
  to.scales[0] = to.scales[1] = e8m0_value(b[0]);
  store_codes<32>(narrow, to.codes, [&](u32 i) HWY_ATTR {
    return look_up(e2m1_high_bytes, fields<4, 16>(narrow, b + 1, i));
  });
}

HWY_INLINE void nvfp4(const u8* b, Place to) {
  // Moved into an F16, an E4M3's bits stand for 1/256 of its value, subnormal or not.
  const auto stored = hn::PromoteTo(narrow_shorts, hn::LoadU(hn::Rebind<u8, FloatTag>(), b));
  const auto moved = hn::ShiftLeft<7>(hn::And(stored, hn::Set(narrow_shorts, 0x7F)));
  hn::StoreU(hn::Mul(hn::PromoteTo(floats, hn::BitCast(halves, moved)), hn::Set(floats, 256)),
             floats, to.scales);

  constexpr hn::Full128<u64> runs;
  for (u32 i = 0; i < 64; i += 32) {
    const auto low = hn::BitCast(runs, look_up(e2m1_high_bytes, fields<4, 16>(narrow, b + 4, i)));
    const auto high =
        hn::BitCast(runs, look_up(e2m1_high_bytes, fields<4, 16>(narrow, b + 4, i + 16)));
    hn::StoreU(hn::BitCast(narrow, hn::InterleaveLower(runs, low, high)), narrow, to.codes + i);
    hn::StoreU(hn::BitCast(narrow, hn::InterleaveUpper(runs, low, high)), narrow,
               to.codes + i + 16);
  }
}

// Types with a codebook. A row's eight bytes are one word, and gathering words into vectors would
// cost more than working on them as they are.

constexpr u64 byte_ones = 0x0101'0101'0101'0101;

/// For each pattern of signs, a word with 0xFF in the bytes that are negative.
template <size_t count>
constexpr std::array<u64, count> sign_masks = [] {
  std::array<u64, count> masks{};
  for (u32 stored = 0; stored < count; ++stored) {
    const u32 signs = count == 128 ? blocks::with_parity(stored) : stored;
    for (u32 k = 0; k < 8; ++k) masks[stored] |= u64{signs >> k & 1} * 0xFF << 8 * k;
  }
  return masks;
}();

HWY_INLINE void store_word(u64 word, u8* to) { std::memcpy(to, &word, sizeof word); }

/// No entry is zero, so negating one never carries into the next.
HWY_INLINE void store_signed(u64 row, u64 mask, u8* to) {
  store_word((row ^ mask) + (mask & byte_ones), to);
}

/// d * (2 * scale + 1) / divisor. Dividing an F16 by a power of two is exact, so that comes first.
HWY_INLINE void store_odd_scales(Narrow scales, u32 d, float divisor, float* to) {
  store_multiples(hn::Add(hn::Add(scales, scales), hn::Set(narrow, 1)),
                  hn::Mul(half(d), hn::Set(floats, 1 / divisor)), to);
}

HWY_INLINE void iq2_xxs(const u8* b, Place to) {
  u64 scales = 0;
  HWY_UNROLL(8)
  for (u32 g = 0; g < 8; ++g) {
    const u32 word = word_at(b + 2, 2 * g + 1);
    scales |= u64{word >> 28} << 8 * g;
    HWY_UNROLL(4)
    for (u32 j = 0; j < 4; ++j) {
      store_signed(iq2_xxs_codebook[b[2 + 8 * g + j]], sign_masks<128>[word >> 7 * j & 127],
                   to.codes + 32 * g + 8 * j);
    }
  }
  store_odd_scales(doubled(bytes_of(scales)), short_at(b), 8, to.scales);
}

HWY_INLINE void iq2_xs(const u8* b, Place to) {
  store_odd_scales(nibbles(bytes_of(load_unaligned<u64>(b + 66))), short_at(b), 8, to.scales);
  HWY_UNROLL(8)
  for (u32 j = 0; j < 32; ++j) {
    const u32 word = short_at(b + 2, j);
    store_signed(iq2_xs_codebook[word & 511], sign_masks<128>[word >> 9], to.codes + 8 * j);
  }
}

HWY_INLINE void iq2_s(const u8* b, Place to) {
  store_odd_scales(nibbles(bytes_of(load_unaligned<u64>(b + 74))), short_at(b), 8, to.scales);
  for (u32 g = 0; g < 8; ++g) {
    const u32 high = b[66 + g];
    HWY_UNROLL(4)
    for (u32 j = 0; j < 4; ++j) {
      store_signed(iq2_s_codebook[b[2 + 4 * g + j] | (high << (8 - 2 * j) & 0x300)],
                   sign_masks<256>[b[34 + 4 * g + j]], to.codes + 32 * g + 8 * j);
    }
  }
}

HWY_INLINE void iq3_xxs(const u8* b, Place to) {
  u64 scales = 0;
  HWY_UNROLL(8)
  for (u32 g = 0; g < 8; ++g) {
    const u32 word = word_at(b + 66, g);
    scales |= u64{word >> 28} << 8 * g;
    HWY_UNROLL(4)
    for (u32 j = 0; j < 4; ++j) {
      const u8* rows = b + 2 + 8 * g + 2 * j;
      store_signed(iq3_xxs_codebook[rows[0]] | u64{iq3_xxs_codebook[rows[1]]} << 32,
                   sign_masks<128>[word >> 7 * j & 127], to.codes + 32 * g + 8 * j);
    }
  }
  store_odd_scales(doubled(bytes_of(scales)), short_at(b), 4, to.scales);
}

HWY_INLINE void iq3_s(const u8* b, Place to) {
  store_odd_scales(doubled(nibbles(bytes_of(word_at(b + 106)))), short_at(b), 1, to.scales);
  for (u32 g = 0; g < 8; ++g) {
    const u32 high = b[66 + g];
    const auto row = [&](u32 n) {
      return iq3_s_codebook[b[2 + 8 * g + n] | (high << (8 - n) & 256)];
    };
    HWY_UNROLL(4)
    for (u32 j = 0; j < 4; ++j) {
      store_signed(row(2 * j) | u64{row(2 * j + 1)} << 32, sign_masks<256>[b[74 + 4 * g + j]],
                   to.codes + 32 * g + 8 * j);
    }
  }
}

/// `blocks::iq1_entry` for a row. The sums are taken plus 128, so that none borrows from the next.
HWY_INLINE void store_iq1_row(u32 row, u32 down, u8* to) {
  const u64 shift = (128 - 8 + 1 - 2 * down) * byte_ones;
  store_word((8 * iq1_codebook[row] + shift) ^ (128 * byte_ones), to);
}

HWY_INLINE void iq1_s(const u8* b, Place to) {
  const auto tops = hn::ShiftRight<12>(load_bytes(hn::Full128<u16>(), b + 34));
  const auto twice = hn::BitCast(narrow, hn::Or(tops, hn::ShiftLeft<8>(tops)));
  store_odd_scales(hn::And(twice, hn::Set(narrow, 7)), short_at(b), 8, to.scales);
  for (u32 g = 0; g < 8; ++g) {
    const u32 word = short_at(b + 34, g);
    HWY_UNROLL(4)
    for (u32 j = 0; j < 4; ++j) {
      store_iq1_row(b[2 + 4 * g + j] | (word >> 3 * j & 7) << 8, word >> 15,
                    to.codes + 32 * g + 8 * j);
    }
  }
}

HWY_INLINE void iq1_m(const u8* b, Place to) {
  // Each word's four scales of 3 bits are spread to its four nibbles.
  const u64 packed = load_unaligned<u64>(b + 48);
  u64 spread = 0;
  for (u32 n = 0; n < 4; ++n) spread |= (packed & u64{0x0007'0007'0007'0007} << 3 * n) << n;
  store_odd_scales(nibbles(bytes_of(spread)), blocks::iq1_m_scale_bits(b), 8, to.scales);
  HWY_UNROLL(4)
  for (u32 u = 0; u < 16; ++u) {
    const u32 high = b[32 + u];
    store_iq1_row(b[2 * u] | (high & 7) << 8, high >> 3 & 1, to.codes + 16 * u);
    store_iq1_row(b[2 * u + 1] | (high & 0x70) << 4, high >> 7, to.codes + 16 * u + 8);
  }
}

}  // namespace unquant::HWY_NAMESPACE::unpack
HWY_AFTER_NAMESPACE();
#endif
#endif
