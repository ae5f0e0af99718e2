// Vectors of values and of codes, and the way from each to the other, as `Alphabet` defines it.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_ENCODE_ELEMENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_ENCODE_ELEMENTS_INL_H
#undef UNQUANT_KERNELS_ENCODE_ELEMENTS_INL_H
#else
#define UNQUANT_KERNELS_ENCODE_ELEMENTS_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/cpu/vectors-inl.h"
#include "kernels/encode/kernels.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::encode::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::CappedTag<float, 16>;
constexpr FloatTag floats;
constexpr hn::RebindToSigned<FloatTag> ints;
constexpr hn::RebindToUnsigned<FloatTag> words;
constexpr hn::Rebind<u8, FloatTag> code_bytes;
constexpr hn::Rebind<i16, FloatTag> narrow_ints;
constexpr hn::Rebind<hwy::float16_t, FloatTag> halves;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<decltype(ints)>;
using Mask = hn::Mask<FloatTag>;
constexpr u64 lanes = hn::MaxLanes(floats);

HWY_INLINE Ints splat(u32 bits) { return hn::Set(ints, static_cast<i32>(bits)); }
HWY_INLINE Ints as_ints(Floats values) { return hn::BitCast(ints, values); }
HWY_INLINE Floats as_floats(Ints bits) { return hn::BitCast(floats, bits); }
HWY_INLINE Ints magnitudes(Floats values) { return as_ints(hn::Abs(values)); }
HWY_INLINE Mask is_zero(Floats values) { return hn::Eq(values, hn::Zero(floats)); }
HWY_INLINE auto for_ints(Mask mask) { return hn::RebindMask(ints, mask); }

HWY_INLINE Ints load_words(const u32* from) { return hn::BitCast(ints, hn::LoadU(words, from)); }
HWY_INLINE void store_words(Ints bits, u32* to) { hn::StoreU(hn::BitCast(words, bits), words, to); }

HWY_INLINE Ints load_codes(const u8* codes, u64 column) {
  return hn::PromoteTo(ints, hn::LoadU(code_bytes, codes + column));
}

HWY_INLINE void store_codes(Ints codes, u8* to) {
  hn::StoreU(hn::TruncateTo(code_bytes, hn::BitCast(words, codes)), code_bytes, to);
}

template <class Type>
HWY_INLINE Floats load_values(const u8* values, u64 column) {
  using unquant::HWY_NAMESPACE::load_bytes;
  constexpr hn::Rebind<u16, FloatTag> shorts;
  if constexpr (std::is_same_v<Type, F32>) {
    return load_bytes(floats, values + 4 * column);
  } else if constexpr (std::is_same_v<Type, F16>) {
    return hn::PromoteTo(floats, hn::BitCast(halves, load_bytes(shorts, values + 2 * column)));
  } else {
    return as_floats(
        hn::ShiftLeft<16>(hn::PromoteTo(ints, load_bytes(shorts, values + 2 * column))));
  }
}

/// The values may be a file's own pages, at whose edges the processor stops looking ahead.
HWY_INLINE void prefetch_values(const u8* values, u64 bytes) {
  for (u64 at = 0; at < bytes; at += 64) __builtin_prefetch(values + at + 4 * KiB, 0, 2);
}

/// The magnitudes of 16-bit floats are in the order of their bits, so they need not be widened.
constexpr hn::Repartition<i16, FloatTag> value_bits;
using ValueBits = hn::Vec<decltype(value_bits)>;
constexpr u64 narrow_lanes = hn::MaxLanes(value_bits);

HWY_INLINE ValueBits narrow_magnitudes(const u8* values, u64 column) {
  return hn::And(unquant::HWY_NAMESPACE::load_bytes(value_bits, values + 2 * column),
                 hn::Set(value_bits, 0x7FFF));
}

/// For groups of 2 * `vectors` values: a word for each group, with its peak in one of the halves.
/// Each level joins neighbouring words, so no group needs a reduction across lanes of its own.
template <u64 vectors>
HWY_INLINE Ints folded_peaks(const u8* values) {
  if constexpr (vectors == 1) {
    return hn::BitCast(ints, narrow_magnitudes(values, 0));
  } else {
    const Ints low = folded_peaks<vectors / 2>(values);
    const Ints high = folded_peaks<vectors / 2>(values + vectors * narrow_lanes);
    return hn::BitCast(ints, hn::Max(hn::BitCast(value_bits, hn::ConcatEven(ints, high, low)),
                                     hn::BitCast(value_bits, hn::ConcatOdd(ints, high, low))));
  }
}

/// The bits in F32 of the larger half of each word.
template <class Type>
HWY_INLINE Ints widened_peaks(Ints pairs) {
  const Ints larger = hn::Max(hn::And(pairs, splat(0xFFFF)), hn::ShiftRight<16>(pairs));
  if constexpr (std::is_same_v<Type, Bf16>) return hn::ShiftLeft<16>(larger);
  return as_ints(hn::PromoteTo(floats, hn::BitCast(halves, hn::DemoteTo(narrow_ints, larger))));
}

using unquant::HWY_NAMESPACE::rounded_to;

/// The sums of a tally, in registers. They lose precision as they grow, so they are handed over
/// after about a thousand additions.
template <class Tag>
class SumsOf {
 public:
  using Vector = hn::Vec<Tag>;

  HWY_INLINE SumsOf()
      : values_(hn::Zero(Tag())), errors_(values_), updates_(values_), products_(values_) {}

  HWY_INLINE void add(Vector x, Vector r, Vector y) {
    add_differences(x, hn::Sub(y, x), hn::Sub(x, r));
  }

  HWY_INLINE void add_differences(Vector x, Vector error, Vector update) {
    values_ = hn::MulAdd(x, x, values_);
    errors_ = hn::MulAdd(error, error, errors_);
    updates_ = hn::MulAdd(update, update, updates_);
    products_ = hn::MulAdd(error, update, products_);
  }

  HWY_INLINE void hand_over(Tally& tally) {
    tally.value_squares += total(values_);
    tally.error_squares += total(errors_);
    tally.update_squares += total(updates_);
    // y - r is the error plus the update.
    tally.update_products += total(hn::Add(products_, updates_));
    *this = SumsOf();
  }

 private:
  static HWY_INLINE double total(Vector sums) { return hn::GetLane(hn::SumOfLanes(Tag(), sums)); }

  Vector values_, errors_, updates_, products_;
};

using Sums = SumsOf<FloatTag>;

struct Nearest {
  Ints code;
  Floats value;
};

// Each of these classes has `value`, `is_outside` and `nearest`; `finite_value`, which may be
// faster and is right for finite codes; and `reach`, which is less than that of `high` only inside
// the range. `nearest` is also offered in two halves, so that the second can run on twice as many
// lanes: `round` leaves a part of the code in the low 16 bits of each word, and `complete` makes
// codes of such parts, given the top 16 bits of each number.

class IntegerCodes {
 public:
  static constexpr bool looks_up = false;
  static constexpr bool has_special_codes = false;
  static constexpr bool rounds_magnitudes = false;

  HWY_INLINE explicit IntegerCodes(const Alphabet& alphabet)
      : flip_(splat(alphabet.flip)),
        offset_(hn::Set(ints, alphabet.offset)),
        low_(hn::Set(floats, alphabet.low)),
        high_(hn::Set(floats, alphabet.high)),
        least_(hn::Set(floats, alphabet.least)),
        most_(hn::Set(floats, alphabet.most)),
        narrow_offset_(hn::Set(value_bits, static_cast<i16>(alphabet.offset))),
        narrow_flip_(hn::Set(value_bits, static_cast<i16>(alphabet.flip))) {}

  HWY_INLINE Floats value(Ints codes) const {
    return hn::ConvertTo(floats, hn::Sub(hn::Xor(codes, flip_), offset_));
  }

  HWY_INLINE Floats finite_value(const u8* codes, u64 column) const {
    return value(load_codes(codes, column));
  }

  HWY_INLINE Floats reach(Floats numbers) const {
    return hn::Abs(hn::Add(numbers, hn::Set(floats, 0.5F)));
  }

  HWY_INLINE Mask is_outside(Floats numbers) const {
    return hn::Or(hn::Lt(numbers, low_), hn::Gt(numbers, high_));
  }

  /// Near 1.5 * 2^23 an F32 steps by one, so adding that rounds, and leaves the integer in its
  /// bits.
  HWY_INLINE Nearest round(Floats numbers) const {
    const Floats rounder = hn::Set(floats, 0x1.8p23F);
    const Floats sum = hn::Add(hn::Min(hn::Max(numbers, least_), most_), rounder);
    return {as_ints(sum), hn::Sub(sum, rounder)};
  }

  HWY_INLINE ValueBits complete(ValueBits parts, ValueBits /*tops*/) const {
    return hn::Xor(hn::Add(parts, narrow_offset_), narrow_flip_);
  }

  HWY_INLINE Nearest nearest(Floats numbers) const {
    const auto [sum, value] = round(numbers);
    return {hn::Xor(hn::Add(hn::Sub(sum, splat(bits_of(0x1.8p23F))), offset_), flip_), value};
  }

  /// The value of the nearest code, or of either one at a tie.
  HWY_INLINE Floats nearest_to_product(Floats a, Floats b) const {
    const Floats rounder = hn::Set(floats, 0x1.8p23F);
    return hn::Min(hn::Max(hn::Sub(hn::MulAdd(a, b, rounder), rounder), least_), most_);
  }

 private:
  Ints flip_, offset_;
  Floats low_, high_, least_, most_;
  ValueBits narrow_offset_, narrow_flip_;
};

template <bool has_negative_zero>
class FloatCodes {
 public:
  static constexpr bool looks_up = false;
  static constexpr bool has_special_codes = true;
  static constexpr bool rounds_magnitudes = true;

  HWY_INLINE explicit FloatCodes(const Alphabet& alphabet)
      : sign_(splat(1U << alphabet.sign_position)),
        sign_shift_(splat(31 - alphabet.sign_position)),
        shift_(splat(23 - alphabet.mantissa_bits)),
        rebias_(splat((127 - alphabet.bias) << 23)),
        largest_code_(splat(alphabet.largest_code)),
        smallest_normal_(splat(alphabet.smallest_normal_bits())),
        to_rounder_(
            as_floats(splat(((150 - alphabet.mantissa_bits) << 23) +
                            (-((128 - alphabet.bias) << alphabet.mantissa_bits) & 0xFFFF)))),
        high_(hn::Set(floats, alphabet.high)),
        most_(hn::Set(floats, alphabet.most)),
        from_half_(hn::Set(floats, float_of((127 + 15 - alphabet.bias) << 23))),
        half_place_(hn::Set(narrow_ints, static_cast<i16>(1 << (10 - alphabet.mantissa_bits)))),
        half_mask_(
            hn::Set(narrow_ints, static_cast<i16>(0x8000 | 0x7F << (10 - alphabet.mantissa_bits)))),
        narrow_sign_(hn::Set(value_bits, static_cast<i16>(1 << alphabet.sign_position))) {}

  /// An E4M3 or E5M2 code, moved into place, is an F16 of its value times a power of two.
  HWY_INLINE Floats finite_value(const u8* codes, u64 column) const {
    const auto bytes = hn::BitCast(hn::RebindToSigned<decltype(code_bytes)>(),
                                   hn::LoadU(code_bytes, codes + column));
    const auto bits = hn::And(hn::Mul(hn::PromoteTo(narrow_ints, bytes), half_place_), half_mask_);
    return hn::Mul(hn::PromoteTo(floats, hn::BitCast(halves, bits)), from_half_);
  }

  HWY_INLINE Floats reach(Floats numbers) const { return hn::Abs(numbers); }

  /// Infinities come out as NaN, which sends the tile to the plain kernel just the same.
  HWY_INLINE Floats value(Ints codes) const {
    const Ints magnitude = hn::AndNot(sign_, codes);
    // Read as if it were normal, a subnormal code gives the mean of its value and the smallest
    // normal one. Undoing that would only make a normal code's value larger.
    const Floats normal = as_floats(hn::Add(magnitude << shift_, rebias_));
    const Floats subnormal = hn::MulSub(normal, hn::Set(floats, 2), as_floats(smallest_normal_));
    const Floats finite =
        hn::CopySignToAbs(hn::Min(normal, subnormal), as_floats(codes << sign_shift_));
    const auto not_finite =
        has_negative_zero ? hn::Gt(magnitude, largest_code_) : hn::Eq(codes, sign_);
    return as_floats(hn::IfThenElse(not_finite, splat(quiet_nan_bits), as_ints(finite)));
  }

  HWY_INLINE Mask is_outside(Floats numbers) const { return hn::Gt(hn::Abs(numbers), high_); }

  /// Adds a number so large that an F32 near it steps as the codes do around the magnitude. That
  /// rounds, and the sum's low bits count the steps. The rounder's own low bits, with the exponent,
  /// make the rest of the code.
  HWY_INLINE Nearest round(Floats magnitudes) const {
    const Floats clamped = hn::Min(magnitudes, most_);
    const Ints exponent =
        hn::Max(hn::And(as_ints(clamped), splat(infinity_bits)), smallest_normal_);
    const Floats sum = hn::MulAdd(as_floats(exponent), to_rounder_, clamped);
    return {hn::Add(as_ints(sum), logical_shift(exponent, shift_)),
            hn::NegMulAdd(as_floats(exponent), to_rounder_, sum)};
  }

  HWY_INLINE ValueBits complete(ValueBits parts, ValueBits tops) const requires has_negative_zero {
    return hn::OrAnd(parts, hn::BroadcastSignBit(tops), narrow_sign_);
  }

  HWY_INLINE Nearest nearest(Floats numbers) const {
    const auto [part, rounded] = round(hn::Abs(numbers));
    Ints sign = hn::BroadcastSignBit(as_ints(numbers));
    if (!has_negative_zero) sign = hn::IfThenZeroElse(for_ints(is_zero(rounded)), sign);
    return {hn::OrAnd(hn::And(part, splat(0xFF)), sign, sign_),
            hn::CopySignToAbs(rounded, numbers)};
  }

  /// The value of the nearest code, or of either one at a tie. Neither factor is negative.
  HWY_INLINE Floats nearest_to_product(Floats a, Floats b) const {
    return round(hn::Mul(a, b)).value;
  }

 private:
  static HWY_INLINE Ints logical_shift(Ints bits, Ints by) {
    return hn::BitCast(ints, hn::BitCast(words, bits) >> hn::BitCast(words, by));
  }

  Ints sign_, sign_shift_, shift_, rebias_, largest_code_, smallest_normal_;
  Floats to_rounder_, high_, most_, from_half_;
  hn::Vec<decltype(narrow_ints)> half_place_, half_mask_;
  ValueBits narrow_sign_;
};

/// E2M1. Where one vector holds all sixteen values, decoding is one lookup.
class NibbleCodes : public FloatCodes<true> {
 public:
  static constexpr bool looks_up = lanes == 16;
  static constexpr bool has_special_codes = false;

  HWY_INLINE explicit NibbleCodes(const Alphabet& alphabet)
      : FloatCodes(alphabet), table_(FloatCodes::value(hn::Iota(ints, 0))) {}

  HWY_INLINE Floats value(Ints codes) const {
    if (!looks_up) return FloatCodes::value(codes);
    return hn::TableLookupLanes(table_, hn::IndicesFromVec(floats, codes));
  }

  HWY_INLINE Floats finite_value(const u8* codes, u64 column) const {
    return value(load_codes(codes, column));
  }

 private:
  Floats table_;
};

}  // namespace unquant::encode::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
