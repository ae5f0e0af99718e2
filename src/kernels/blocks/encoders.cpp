// The encoders of GGUF's block types. `layouts.h` says where each field of a block lies.
//
// The types of 32 values take their scale from their peak. The others search for a scale in each
// sub-block, round those scales to small multiples of one F16, and round the values under what that
// leaves. Defined by ggml-org/llama.cpp, ggml/src/ggml-quants.c.
#include "kernels/blocks/encoders.h"

#include <array>
#include <cmath>

#include "kernels/cpu/builds.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/blocks/encoders.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/blocks/search-inl.h"

HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE::search {
namespace {

using enum BlockKind;

constexpr hn::RebindToSigned<Tag> ints;

/// The inverse of `blocks::field_at`. It takes `bits` bits of each code, from bit `shift` up.
template <u32 bits, u32 run, u32 count>
HWY_INLINE void put_fields(const u8* HWY_RESTRICT codes, u32 shift, u8* HWY_RESTRICT to) {
  constexpr u32 per_byte = 8 / bits;
  for (u32 first = 0; first < count; first += per_byte * run, to += run) {
    for (u32 i = 0; i < run; ++i) {
      u8 byte = 0;
      for (u32 field = 0; field < per_byte; ++field)
        byte |= (codes[first + field * run + i] >> shift & ((1 << bits) - 1)) << field * bits;
      to[i] = byte;
    }
  }
}

/// Returns the value that is stored.
HWY_INLINE float put_f16(float value, u8* to) {
  const u16 bits = F16::round(value);
  std::memcpy(to, &bits, sizeof bits);
  return f16_value(bits);
}

/// A scale too small to have a reciprocal is stored as zero in any case.
HWY_INLINE float reciprocal(float scale) { return std::abs(scale) > 0x1p-126F ? 1 / scale : 0; }

HWY_INLINE int whole_within(float value, float low, float high) {
  return static_cast<int>(hn::GetLane(round_within(all(value), low, high)));
}

/// Cuts the fractions off `numbers`, which must then fit in `Byte`, and stores them.
template <class Byte = u8>
HWY_INLINE void store_codes(Vector numbers, u8* to) {
  constexpr hn::Rebind<Byte, Tag> bytes;
  hn::StoreU(hn::DemoteTo(bytes, hn::ConvertTo(ints, numbers)), bytes, reinterpret_cast<Byte*>(to));
}

// The types that need no search.

constexpr u64 short_block = 32;

HWY_INLINE float largest_magnitude(const float* x) {
  Vector peak = hn::Abs(hn::LoadU(tag, x));
  for (u64 i = width; i < short_block; i += width)
    peak = hn::Max(peak, hn::Abs(hn::LoadU(tag, x + i)));
  return hn::GetLane(hn::MaxOfLanes(tag, peak));
}

struct Range {
  float low;
  float high;
};

HWY_INLINE Range range_of(const float* x) {
  Vector low = hn::LoadU(tag, x);
  Vector high = low;
  for (u64 i = width; i < short_block; i += width) {
    low = hn::Min(low, hn::LoadU(tag, x + i));
    high = hn::Max(high, hn::LoadU(tag, x + i));
  }
  Range range{hn::GetLane(hn::MinOfLanes(tag, low)), hn::GetLane(hn::MaxOfLanes(tag, high))};
  // Processors disagree on which of two zeros is the lesser, and ggml takes the first.
  if (range.low == 0) range.low = *std::find(x, x + short_block, 0.0F);
  if (range.high == 0) range.high = *std::find(x, x + short_block, 0.0F);
  return range;
}

HWY_INLINE void encode_q8_0(const float* x, u8* block) {
  const float scale = largest_magnitude(x) / 127;
  put_f16(scale, block);
  const Vector multiplier = all(reciprocal(scale));
  for (u64 i = 0; i < short_block; i += width) {
    const Vector number = hn::LoadU(tag, x + i) * multiplier;
    // Adding the largest F32 under a half, and cutting the fraction off, takes ties away from zero.
    store_codes<i8>(number + hn::CopySignToAbs(all(0x1.fffffep-2F), number), block + 2 + i);
  }
}

/// Q4_0, Q4_1, Q5_0 and Q5_1.
template <u32 bits, bool has_minimum>
HWY_INLINE void encode_linear(const float* x, u8* block) {
  constexpr float top = (1 << bits) - 1;
  constexpr float half = 1 << (bits - 1);
  const auto [low, high] = range_of(x);
  float peak = high > -low ? high : low;
  if (!has_minimum && high == -low)
    peak = high == 0
               ? 0
               : *std::find_if(x, x + short_block, [&](float v) { return std::abs(v) == -peak; });
  const float scale = has_minimum ? (high - low) / top : peak / -half;
  put_f16(scale, block);
  if (has_minimum) put_f16(low, block + 2);

  u8 codes[short_block];
  for (u64 i = 0; i < short_block; i += width) {
    const Vector number =
        (hn::LoadU(tag, x + i) - all(has_minimum ? low : 0)) * all(reciprocal(scale));
    store_codes(hn::Min(number + all(has_minimum ? 0.5F : half + 0.5F), all(top)), codes + i);
  }
  u8* rest = block + (has_minimum ? 4 : 2);
  if (bits == 5) put_fields<1, 1, short_block>(codes, 4, std::exchange(rest, rest + 4));
  put_fields<4, 16, short_block>(codes, 0, rest);
}

HWY_INLINE void encode_mxfp4(const float* x, u8* block) {
  // The scale puts the peak between 4 and 8.
  const u32 exponent = std::max<u32>(bits_of(largest_magnitude(x)) >> 23, 2) - 2;
  block[0] = static_cast<u8>(exponent);
  const Vector multiplier = all(e8m0_value(254 - exponent));
  u8 codes[short_block];
  for (u64 i = 0; i < short_block; i += width) {
    const Vector number = hn::LoadU(tag, x + i) * multiplier;
    Vector code = hn::IfThenElseZero(number < all(-0.25F), all(8));
    for (const float middle : {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F})
      code = code + hn::IfThenElseZero(hn::Abs(number) > all(middle), all(1));
    store_codes(code, codes + i);
  }
  put_fields<4, 16, short_block>(codes, 0, block + 1);
}

template <BlockKind kind, void (*encode_block)(const float*, u8*)>
void encode_each(const float* HWY_RESTRICT values, u64 count, u8* HWY_RESTRICT blocks) {
  constexpr u64 bytes = find_block_type(static_cast<u32>(kind))->bytes;
  for (u64 at = 0; at < count; at += short_block, blocks += bytes)
    encode_block(values + at, blocks);
}

// The types with a search.

constexpr u64 long_block = 256;

/// One block among the sub-blocks of a batch.
template <u64 n>
struct Searched {
  static constexpr u64 sub_blocks = long_block / n;

  const float* values;
  const Fits<n>& fits;
  u64 first;  ///< Its first sub-block.

  const float* scales() const { return fits.scales + first; }
  const float* offsets() const { return fits.offsets + first; }

  /// The first scale of the largest magnitude, with its sign.
  float signed_peak() const {
    float peak = 0;
    for (u64 j = 0; j < sub_blocks; ++j)
      peak = std::abs(scales()[j]) > std::abs(peak) ? scales()[j] : peak;
    return peak;
  }

  /// Rounds sub-block `j` to codes from `low` to `high`, which are stored less `low`.
  HWY_INLINE void put_codes(u64 j, float step, float offset, float low, float high,
                            u8* codes) const {
    // Under a step of zero the codes mean nothing, and ggml leaves those of the search.
    if (step == 0) {
      for (u64 i = 0; i < n; ++i) codes[j * n + i] = static_cast<u8>(fits.codes[i][first + j]);
      return;
    }
    for (u64 i = j * n; i < (j + 1) * n; i += width) {
      const Vector number = (hn::LoadU(tag, values + i) + all(offset)) / all(step);
      store_codes(round_within(number, low, high) - all(low), codes + i);
    }
  }
};

/// Stores the F16 of which `numbers` become multiples from 0 to `top`, and returns it.
template <u64 count>
HWY_INLINE float put_unit(const float* numbers, float top, u8* multiples, u8* to) {
  float largest = 0;
  for (u64 j = 0; j < count; ++j) largest = numbers[j] > largest ? numbers[j] : largest;
  const float multiplier = largest > 0 ? top / largest : 0;
  for (u64 j = 0; j < count; ++j)
    multiples[j] = static_cast<u8>(whole_within(multiplier * numbers[j], 0, top));
  return put_f16(largest / top, to);
}

/// Q2_K, Q4_K and Q5_K.
template <u64 n, int top>
void finish_with_offsets(const Searched<n>& from, u8* block) {
  constexpr u64 count = Searched<n>::sub_blocks;
  constexpr float top_scale = top == 3 ? 15 : 63;
  u8* units = block + (top == 3 ? 80 : 0);
  u8 scales[count];
  u8 offsets[count];
  const float scale_unit = put_unit<count>(from.scales(), top_scale, scales, units);
  const float offset_unit = put_unit<count>(from.offsets(), top_scale, offsets, units + 2);
  u8 codes[long_block];
  for (u64 j = 0; j < count; ++j) {
    from.put_codes(j, scale_unit * static_cast<float>(scales[j]),
                   offset_unit * static_cast<float>(offsets[j]), 0, top, codes);
  }

  if constexpr (top == 3) {
    for (u64 j = 0; j < count; ++j) block[j] = static_cast<u8>(scales[j] | offsets[j] << 4);
    put_fields<2, 32, long_block>(codes, 0, block + 16);
  } else {
    for (u64 j = 0; j < 4; ++j) {
      block[4 + j] = static_cast<u8>(scales[j] | scales[j + 4] >> 4 << 6);
      block[8 + j] = static_cast<u8>(offsets[j] | offsets[j + 4] >> 4 << 6);
      block[12 + j] = static_cast<u8>((scales[j + 4] & 15) | offsets[j + 4] << 4);
    }
    if (top == 31) put_fields<1, 32, long_block>(codes, 4, block + 16);
    put_fields<4, 32, long_block>(codes, 0, block + (top == 31 ? 48 : 16));
  }
}

void finish_q3_k(const Searched<16>& from, u8* block) {
  const float peak = from.signed_peak();
  const float multiplier = -32 / peak;
  const float unit = put_f16(peak == 0 ? 0 : 1 / multiplier, block + 108);
  u8 scales[16];
  u8 codes[long_block];
  for (u64 j = 0; j < 16; ++j) {
    const int scale = whole_within(multiplier * from.scales()[j], -32, 31);
    scales[j] = static_cast<u8>(scale + 32);
    from.put_codes(j, unit * static_cast<float>(scale), 0, -4, 3, codes);
  }
  put_fields<1, 32, long_block>(codes, 2, block);
  put_fields<2, 32, long_block>(codes, 0, block + 32);
  put_fields<4, 8, 16>(scales, 0, block + 96);
  put_fields<2, 4, 16>(scales, 4, block + 104);
}

void finish_q6_k(const Searched<16>& from, u8* block) {
  const float peak = from.signed_peak();
  if (std::abs(peak) < least_peak) {
    std::fill_n(block, 210, 0);
    return;
  }
  const float multiplier = -128 / peak;
  const float unit = put_f16(1 / multiplier, block + 208);
  u8 codes[long_block];
  for (u64 j = 0; j < 16; ++j) {
    const int scale = whole_within(multiplier * from.scales()[j], -128, 127);
    block[192 + j] = static_cast<u8>(scale);
    from.put_codes(j, unit * static_cast<float>(scale), 0, -32, 31, codes);
  }
  put_fields<4, 64, long_block>(codes, 0, block);
  put_fields<2, 32, long_block>(codes, 4, block + 128);
}

HWY_INLINE void put_iq4_codes(const float* x, float step, u8* to) {
  u8 codes[short_block];
  for (u64 i = 0; i < short_block; i += width)
    store_codes(nearest_iq4<true>(all(reciprocal(step)) * hn::LoadU(tag, x + i)), codes + i);
  put_fields<4, 16, short_block>(codes, 0, to);
}

void finish_iq4_nl(const Searched<32>& from, u8* block) {
  put_f16(from.scales()[0], block);
  put_iq4_codes(from.values, from.scales()[0], block + 2);
}

void finish_iq4_xs(const Searched<32>& from, u8* block) {
  const float unit = -from.signed_peak() / 32;
  put_f16(unit, block);
  u8 scales[8];
  for (u64 j = 0; j < 8; ++j) {
    const int scale = whole_within(reciprocal(unit) * from.scales()[j], -32, 31);
    scales[j] = static_cast<u8>(scale + 32);
    put_iq4_codes(from.values + j * short_block, unit * static_cast<float>(scale),
                  block + 8 + 16 * j);
  }
  put_fields<2, 1, 8>(scales, 4, block + 2);
  put_fields<4, 1, 8>(scales, 0, block + 4);
}

template <BlockKind kind, class Search, void (*finish)(const Searched<Search::n>&, u8*)>
void encode_searched(const float* values, u64 count, u8* blocks) {
  constexpr BlockType type = *find_block_type(static_cast<u32>(kind));
  constexpr u64 batch_values = batch * Search::n;
  Fits<Search::n> fits;
  std::array<float, batch_values> padded;
  for (u64 done = 0; done < count; done += batch_values) {
    const u64 length = std::min(batch_values, count - done);
    const float* x = values + done;
    if (length < batch_values) {
      std::fill(std::copy_n(x, length, padded.begin()), padded.end(), 0.0F);
      x = padded.data();
    }
    fit_batch<Search>(x, fits);
    for (u64 at = 0; at < length; at += type.values, blocks += type.bytes)
      finish({x + at, fits, at / Search::n}, blocks);
  }
}

auto encoder_for(BlockKind kind) {
  switch (kind) {
    case Q4_0: return encode_each<Q4_0, encode_linear<4, false>>;
    case Q4_1: return encode_each<Q4_1, encode_linear<4, true>>;
    case Q5_0: return encode_each<Q5_0, encode_linear<5, false>>;
    case Q5_1: return encode_each<Q5_1, encode_linear<5, true>>;
    case Q8_0: return encode_each<Q8_0, encode_q8_0>;
    case MXFP4: return encode_each<MXFP4, encode_mxfp4>;
    case Q2_K: return encode_searched<Q2_K, WithOffset<16, 3>, finish_with_offsets<16, 3>>;
    case Q3_K: return encode_searched<Q3_K, ThreeBits, finish_q3_k>;
    case Q4_K: return encode_searched<Q4_K, WithOffset<32, 15>, finish_with_offsets<32, 15>>;
    case Q5_K: return encode_searched<Q5_K, WithOffset<32, 31>, finish_with_offsets<32, 31>>;
    case Q6_K: return encode_searched<Q6_K, SixBits, finish_q6_k>;
    case IQ4_NL: return encode_searched<IQ4_NL, FromTable, finish_iq4_nl>;
    case IQ4_XS: return encode_searched<IQ4_XS, FromTable, finish_iq4_xs>;
    default: __builtin_unreachable();
  }
}

void encode(BlockKind kind, const float* values, u64 count, u8* blocks) {
  encoder_for(kind)(values, count, blocks);
}

/// `add_terms(i, squares, products)` adds the terms of the vector at `i`.
HWY_INLINE RunSums sum_up(u64 count, const auto& add_terms) {
  // Two of each sum, so that no addition waits for the one before.
  Vector squares[2]{hn::Zero(tag), hn::Zero(tag)};
  Vector products[2]{hn::Zero(tag), hn::Zero(tag)};
  for (u64 i = 0; i < count; i += 2 * width) {
    add_terms(i, squares[0], products[0]);
    add_terms(i + width, squares[1], products[1]);
  }
  return {hn::GetLane(hn::SumOfLanes(tag, squares[0] + squares[1])),
          hn::GetLane(hn::SumOfLanes(tag, products[0] + products[1]))};
}

RunSums measure_error(const float* x, const float* y, u64 count) {
  return sum_up(count, [&](u64 i, Vector& squares, Vector& products) HWY_ATTR {
    const Vector value = hn::LoadU(tag, x + i);
    const Vector error = hn::LoadU(tag, y + i) - value;
    squares = hn::MulAdd(value, value, squares);
    products = hn::MulAdd(error, error, products);
  });
}

RunSums measure_update(const float* x, const float* r, const float* y, u64 count) {
  return sum_up(count, [&](u64 i, Vector& squares, Vector& products) HWY_ATTR {
    const Vector old = hn::LoadU(tag, r + i);
    const Vector update = hn::LoadU(tag, x + i) - old;
    squares = hn::MulAdd(update, update, squares);
    products = hn::MulAdd(hn::LoadU(tag, y + i) - old, update, products);
  });
}

}  // namespace

const BlockEncoders* encoders() {
  static constexpr BlockEncoders all_of_them{encode, measure_error, measure_update};
  return &all_of_them;
}

}  // namespace unquant::HWY_NAMESPACE::search
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace unquant {

const BlockEncoders& block_encoders(std::string_view isa) {
  using Build = const BlockEncoders* (*)();
  const auto build = choose_build<Build>(isa, UNQUANT_BUILDS(search::encoders));
  return *(build ? build() : HWY_STATIC_DISPATCH(search::encoders)());
}

}  // namespace unquant
#endif
