// Encoding the usual tile, in two thirds of the general kernel's time: one whose groups are
// all treated alike, fill whole vectors and have ordinary scales, and in which nothing is clipped.
//
// From a value to its tally is a chain of some 70 cycles, and a processor looks hardly further
// ahead than one such chain. So four vectors go through each stage together. Whatever need not be
// known of each element is found out for the tile as a whole. Two kinds of such a tile have a
// quicker kernel still, in bytewise-inl.h.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_ENCODE_UNIFORM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_ENCODE_UNIFORM_INL_H
#undef UNQUANT_KERNELS_ENCODE_UNIFORM_INL_H
#else
#define UNQUANT_KERNELS_ENCODE_UNIFORM_INL_H
#endif

#include <hwy/highway.h>
#include <bit>
#include <optional>

#include "kernels/encode/bytewise-inl.h"
#include "kernels/encode/elements-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::encode::HWY_NAMESPACE {

constexpr u64 ways = 4;
constexpr u64 uniform_step = ways * lanes;

HWY_INLINE void each_way(const auto& stage) {
  stage(0);
  stage(1);
  stage(2);
  stage(3);
}

/// What all the cells of a tile have in common.
struct Uniformity {
  bool holds = false;
  u8 treatment = 0;       ///< The flags that all have.
  bool positive = false;  ///< Of all scales, old and new.
  bool powers = false;    ///< They are positive powers of two.
  float least_scale = 0;
};

inline Uniformity find_uniformity(const Tile& tile, const NewCodes& target) {
  if (tile.columns % uniform_step != 0 || !std::has_single_bit(tile.block_columns) ||
      tile.block_columns < lanes || tile.column_phase % lanes != 0)
    return {};
  const u64 cells = tile.first_cell_of(tile.rows - 1) +
                    ceil_div(tile.column_phase + tile.columns, tile.block_columns);
  u32 least = UINT32_MAX;
  u32 most = 0;
  u32 bits = 0;
  for (const float* scales :
       {tile.scales, target.scales == tile.scales ? nullptr : target.scales}) {
    for (u64 i = 0; scales && i < cells; ++i) {
      const u32 magnitude = magnitude_of(scales[i]);
      least = std::min(least, magnitude);
      most = std::max(most, magnitude);
      bits |= bits_of(scales[i]);
    }
  }
  u8 all = UINT8_MAX;
  u8 any = 0;
  for (u64 i = 0; i < cells; ++i) {
    all &= target.treatments[i];
    any |= target.treatments[i];
  }
  return {
      least >= bits_of(0x1p-100F) && most <= bits_of(0x1p100F) && ((all ^ any) & encode_all) == 0,
      all, (bits & sign_bit) == 0, (bits & ~infinity_bits) == 0, float_of(least)};
}

/// Whether each group starts with 16 codes that are not all zero. Each takes `bits`, 4 or 8.
template <u64 bits>
bool every_group_has_codes(const Tile& tile) {
  constexpr u64 each_code = UINT64_MAX / ((1U << bits) - 1);
  const Alphabet& alphabet = tile.alphabet;
  const u64 zeros = alphabet.nearest(0) * each_code;
  const u64 magnitudes =
      ((1U << (alphabet.is_integer() ? bits : alphabet.sign_position)) - 1) * each_code;
  if (tile.block_columns < 16 || tile.row_phase != 0 || tile.column_phase != 0) return false;
  for (u64 row = 0; row < tile.rows; row += tile.block_rows) {
    const u8* codes = tile.codes[row];
    for (u64 column = 0; column < tile.columns; column += tile.block_columns) {
      u64 seen = 0;
      for (u64 at = 0; at < 2 * bits; at += 8)
        seen |= load_unaligned<u64>(codes + column * bits / 8 + at) ^ zeros;
      if ((seen & magnitudes) == 0) return false;
    }
  }
  return true;
}

/// With `powers`, a scale's reciprocal is exact, so multiplying by it is true division; and BF16
/// holds every r as it is. Nothing if the tile turns out not to be
/// usual.
template <class Type, class Codes, bool powers>
HWY_FLATTEN std::optional<Tally> encode_uniform_as(const Tile tile, const NewCodes target,
                                                   u8 treatment) {
  using Rounding = std::conditional_t<powers && std::is_same_v<Type, Bf16>, F32, Type>;
  constexpr hn::Repartition<u8, FloatTag> bytes;
  constexpr hn::Repartition<u16, FloatTag> shorts;
  const Codes alphabet(tile.alphabet);
  const Mask keeps_unchanged = hn::FirstN(floats, treatment & encode_all ? 0 : lanes);
  const int cell_shift = std::countr_zero(tile.block_columns);
  const u64 rows_per_sum = std::max<u64>(1024 * lanes / tile.columns, 1);
  Floats reach = hn::Zero(floats);
  auto largest_code = hn::Zero(bytes);
  Tally tally;
  tally.codes = tally.codes_changed = tile.rows * tile.columns;

  for (u64 top = 0; top < tile.rows; top += rows_per_sum) {
    Sums sums;
    for (u64 row = top; row < std::min(top + rows_per_sum, tile.rows); ++row) {
      const u8* values = tile.values[row];
      const u8* codes = tile.codes[row];
      u8* out = target.codes[row];
      const u64 first = tile.first_cell_of(row);
      for (u64 column = 0; column < tile.columns; column += uniform_step) {
        Floats x[ways], quotient[ways], old_value[ways], r[ways], y[ways];
        Floats new_value[ways];
        Ints code[ways];
        prefetch_values(values + column * sizeof(typename Type::Bits),
                        uniform_step * sizeof(typename Type::Bits));
        const auto scale = [&](const float* scales, u64 way) HWY_ATTR {
          return hn::Set(
              floats, scales[first + ((tile.column_phase + column + way * lanes) >> cell_shift)]);
        };
        each_way([&](u64 i) HWY_ATTR {
          x[i] = load_values<Type>(values, column + i * lanes);
          const Floats divisor = scale(target.scales, i);
          quotient[i] = powers
                            ? hn::Mul(x[i], as_floats(hn::Sub(splat(254U << 23), as_ints(divisor))))
                            : hn::Div(x[i], divisor);
        });
        each_way([&](u64 i) HWY_ATTR {
          old_value[i] = alphabet.finite_value(codes, column + i * lanes);
          r[i] = rounded_to<Rounding>(hn::Mul(old_value[i], scale(tile.scales, i)));
        });
        each_way([&](u64 i) HWY_ATTR {
          const Nearest nearest = alphabet.nearest(quotient[i]);
          code[i] = nearest.code;
          new_value[i] = nearest.value;
          reach = hn::Max(reach, alphabet.reach(quotient[i]));
        });
        each_way([&](u64 i) HWY_ATTR {
          const Mask kept = hn::And(hn::Eq(x[i], r[i]), keeps_unchanged);
          code[i] = hn::IfThenElse(for_ints(kept), load_codes(codes, column + i * lanes), code[i]);
          const Floats value = Codes::looks_up ? alphabet.value(code[i])
                                               : hn::IfThenElse(kept, old_value[i], new_value[i]);
          y[i] = hn::Mul(value, scale(target.scales, i));
        });
        const auto narrow = [&](u64 i) HWY_ATTR {
          return hn::BitCast(bytes, hn::ConcatEven(shorts, hn::BitCast(shorts, code[i + 1]),
                                                   hn::BitCast(shorts, code[i])));
        };
        const auto new_codes = hn::ConcatEven(bytes, narrow(2), narrow(0));
        const auto old_codes = hn::LoadU(bytes, codes + column);
        hn::StoreU(new_codes, bytes, out + column);
        tally.codes_changed -= hn::CountTrue(bytes, hn::Eq(new_codes, old_codes));
        if (Codes::has_special_codes)
          largest_code = hn::Max(largest_code, hn::Add(old_codes, old_codes));
        each_way([&](u64 i) HWY_ATTR { sums.add(x[i], r[i], y[i]); });
      }
    }
    sums.hand_over(tally);
  }

  const auto finite = hn::Set(bytes, static_cast<u8>(2 * tile.alphabet.largest_code));
  const bool all_finite = hn::AllTrue(bytes, hn::Eq(hn::Max(largest_code, finite), finite));
  const bool inside =
      hn::AllTrue(floats, hn::Lt(reach, alphabet.reach(hn::Set(floats, tile.alphabet.high))));
  if (!all_finite || !(inside || (treatment & ignore_clipping))) return std::nullopt;
  return tally;
}

template <class Type, u64 bits>
std::optional<Outcome> outcome_of(const std::optional<Tally>& tally, const Tile& tile,
                                  const Uniformity& uniformity) {
  if (!tally) return std::nullopt;
  const Alphabet& alphabet = tile.alphabet;
  const float least_r = uniformity.least_scale * (alphabet.is_integer() ? 1 : alphabet.value(1));
  const bool surely_filled = !(uniformity.treatment & encode_all) && Type::round(least_r) != 0 &&
                             every_group_has_codes<bits>(tile);
  return Outcome{.tally = *tally, .may_be_blank = !surely_filled};
}

inline bool suits_bytewise(const Tile& tile, Element element) {
  return tile.dtype == DType::BF16 && tile.alphabet.element == element &&
         (tile.block_columns | tile.column_phase) % bytewise::step == 0;
}

template <class Type, class Codes>
std::optional<Outcome> encode_uniform(const Tile& tile, const NewCodes& target) {
  const Uniformity uniformity = find_uniformity(tile, target);
  if (!uniformity.holds) return std::nullopt;

  auto encode = uniformity.powers ? encode_uniform_as<Type, Codes, true>
                                  : encode_uniform_as<Type, Codes, false>;
  if (suits_bytewise(tile, Element::e4m3) && uniformity.positive &&
      uniformity.least_scale >= bytewise::ToE4m3::least_scale)
    encode = bytewise::encode<bytewise::ToE4m3>;
  return outcome_of<Type, 8>(encode(tile, target, uniformity.treatment), tile, uniformity);
}

inline std::optional<Outcome> encode_uniform_nibbles(const Tile& tile, const NewCodes& target) {
  if (!suits_bytewise(tile, Element::e2m1)) return std::nullopt;
  const Uniformity uniformity = find_uniformity(tile, target);
  if (!uniformity.holds || !uniformity.powers) return std::nullopt;
  return outcome_of<Bf16, 4>(
      bytewise::encode<bytewise::ToMxfp4>(tile, target, uniformity.treatment), tile, uniformity);
}

}  // namespace unquant::encode::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
