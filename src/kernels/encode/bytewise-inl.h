// The two commonest jobs, from BF16 to E4M3 and to MXFP4, on a whole vector of byte codes at once.
//
// Signs are set aside: x and y become magnitudes, and r is negative where its sign is not that of
// x. The sums of the tally are the same. r comes from the decoders' tables.
//
// An unchanged element gets its code again by rounding, unless it is a zero of the other sign. So
// nothing else is compared with r.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_ENCODE_BYTEWISE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_ENCODE_BYTEWISE_INL_H
#undef UNQUANT_KERNELS_ENCODE_BYTEWISE_INL_H
#else
#define UNQUANT_KERNELS_ENCODE_BYTEWISE_INL_H
#endif

#include <hwy/highway.h>
#include <array>
#include <bit>
#include <optional>

#include "kernels/cpu/lookup-inl.h"
#include "kernels/encode/elements-inl.h"
#include "kernels/encode/moves-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::encode::HWY_NAMESPACE::bytewise {

// The decoders' vectors, which stop at 256 bits.
namespace decoders = unquant::HWY_NAMESPACE;
using decoders::Floats;
using decoders::floats;
using decoders::Pair;
using decoders::Shorts;
using decoders::shorts;
using decoders::Words;
using decoders::words;
constexpr hn::Repartition<u8, decoders::FloatTag> bytes;
using Bytes = hn::Vec<decltype(bytes)>;

constexpr u64 step = hn::MaxLanes(bytes);

HWY_INLINE Bytes each_byte(u32 bits) { return hn::Set(bytes, static_cast<u8>(bits)); }
HWY_INLINE Shorts each_short(u32 bits) { return hn::Set(shorts, static_cast<u16>(bits)); }
HWY_INLINE Words each_word(u32 bits) { return hn::Set(words, bits); }

/// Sixteen bits for each element of a step. Of every sixteen elements, `first` has eight and
/// `second` the next eight, since x86 narrows and interleaves within 128-bit blocks.
struct Halves {
  Shorts first;
  Shorts second;
};

HWY_INLINE Halves load_halves(const u8* values) {
  return {hn::BitCast(shorts, decoders::load_pieces(bytes, values, 32)),
          hn::BitCast(shorts, decoders::load_pieces(bytes, values + 16, 32))};
}

HWY_INLINE Halves join(Bytes low, Bytes high) {
  return {hn::BitCast(shorts, hn::InterleaveLower(bytes, low, high)),
          hn::BitCast(shorts, hn::InterleaveUpper(bytes, low, high))};
}

/// Of signed numbers, with saturation. Highway's own would also reorder the blocks.
HWY_INLINE Bytes narrow(Shorts first, Shorts second) {
#if HWY_ARCH_X86
  return Bytes{_mm256_packs_epi16(first.raw, second.raw)};
#else
  constexpr hn::Full64<i8> half;
  return hn::BitCast(bytes,
                     hn::Combine(hn::Full128<i8>(),
                                 hn::DemoteTo(half, hn::BitCast(decoders::signed_shorts, second)),
                                 hn::DemoteTo(half, hn::BitCast(decoders::signed_shorts, first))));
#endif
}

/// The even elements, and the odd ones.
HWY_INLINE Pair widen(Shorts bf16) {
  const Words both = hn::BitCast(words, bf16);
  return {hn::BitCast(floats, hn::ShiftLeft<16>(both)),
          hn::BitCast(floats, hn::And(both, each_word(0xFFFF'0000)))};
}

using StepSums = SumsOf<decoders::FloatTag>;

// Each of these two classes has `load` and `store` for a step's codes; `enter`, which moves it to a
// group; `encode`, which gives the codes of magnitudes and adds to the sums; and `succeeded`.

class ToE4m3 {
 public:
  static constexpr int bits = 8;
  static constexpr bool has_long_groups = true;

  /// From here up, an x that overflows the rounder also overflows the sums, where it is noticed.
  static constexpr float least_scale = 0x1p-40F;

  HWY_INLINE ToE4m3() : old_(Slice()), largest_(hn::Zero(bytes)) {}

  static HWY_INLINE Bytes load(const u8* from) { return hn::LoadU(bytes, from); }
  static HWY_INLINE void store(Bytes codes, u8* to) { hn::StoreU(codes, bytes, to); }

  HWY_INLINE void enter(const float& old_scale, const float& new_scale) {
    old_.enter(old_scale);
    scale_ = &new_scale;
  }

  HWY_INLINE Bytes encode(const Halves& magnitudes, Bytes old_codes, StepSums& sums) {
    const auto [low, high] = old_.results(old_codes);
    const Halves r = join(low, high);
    const Bytes codes = narrow(encode_half(magnitudes.first, r.first, sums),
                               encode_half(magnitudes.second, r.second, sums));
    largest_ = hn::Max(largest_, codes);
    return codes;
  }

  /// A quotient that is outside rounds to the code of NaN, or saturates there.
  HWY_INLINE bool succeeded(u8 /*treatment*/) const {
    return old_.succeeded() && hn::AllTrue(bytes, hn::Lt(largest_, each_byte(0x7F)));
  }

 private:
  HWY_INLINE Shorts encode_half(Shorts magnitudes, Shorts old_values, StepSums& sums) const {
    const Pair x = widen(magnitudes);
    const Pair r = widen(old_values);
    const Words even = encode_vector(x.low, r.low, sums);
    const Words odd = encode_vector(x.high, r.high, sums);
    return hn::OddEven(hn::BitCast(shorts, hn::ShiftLeft<16>(odd)), hn::BitCast(shorts, even));
  }

  /// Rounds as `FloatCodes::nearest` does. The code is in the low 16 bits.
  HWY_INLINE Words encode_vector(Floats x, Floats r, StepSums& sums) const {
    constexpr u32 smallest_normal = (127 - 6) << 23;
    constexpr u32 to_rounder = (20 << 23) + (-(smallest_normal >> 20) & 0xFFFF);
    const Floats scale = hn::Set(floats, *scale_);
    const Floats quotient = hn::Div(x, scale);
    const Words exponent = hn::Max(hn::And(hn::BitCast(words, quotient), each_word(infinity_bits)),
                                   each_word(smallest_normal));
    const Floats rounder = hn::BitCast(floats, hn::Add(exponent, each_word(to_rounder)));
    const Floats sum = hn::Add(quotient, rounder);
    sums.add_differences(x, hn::MulSub(hn::Sub(sum, rounder), scale, x), hn::Sub(x, r));
    return hn::Add(hn::BitCast(words, sum), hn::ShiftRight<20>(exponent));
  }

  decoders::E4m3ToBf16Lookup old_;
  const float* scale_ = nullptr;
  Bytes largest_;
};

/// Dividing by a power of two only subtracts from a value's bits, and BF16 holds every y.
class ToMxfp4 {
 public:
  static constexpr int bits = 4;
  static constexpr bool has_long_groups = false;

  HWY_INLINE ToMxfp4() : groups_(all_groups().data()), farthest_(hn::Zero(bytes)) {}

  static HWY_INLINE Bytes load(const u8* from) { return unpack_step(from, Packing::stream); }
  static HWY_INLINE void store(Bytes codes, u8* to) { pack_step(codes, to, Packing::stream); }

  HWY_INLINE void enter(const float& old_scale, const float& new_scale) {
    old_ = groups_ + (load_unaligned<u32>(&old_scale) >> 23);
    new_ = groups_ + (load_unaligned<u32>(&new_scale) >> 23);
  }

  HWY_INLINE Bytes encode(const Halves& magnitudes, Bytes old_codes, StepSums& sums) {
    // The codes of the rungs from 5 up. The rungs 1 to 4 have code 1.
    alignas(16) static constexpr u8 by_rung[16] = {1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7, 7};
    const Bytes rungs = narrow(rung_of(magnitudes.first), rung_of(magnitudes.second));
    farthest_ = hn::Max(farthest_, rungs);
    const Bytes index = hn::Min(hn::SaturatedSub(rungs, each_byte(5)), each_byte(15));
    const Bytes codes = hn::Min(hn::TableLookupBytes(hn::LoadDup128(bytes, by_rung), index), rungs);

    const Halves r = look_up(old_->values, old_codes);
    const Halves y = look_up(new_->values, codes);
    add(widen(magnitudes.first), widen(r.first), widen(y.first), sums);
    add(widen(magnitudes.second), widen(r.second), widen(y.second), sums);
    return codes;
  }

  HWY_INLINE bool succeeded(u8 treatment) const {
    constexpr u32 rung_of_seven = 20;
    return (treatment & ignore_clipping) ||
           hn::AllTrue(bytes, hn::Lt(farthest_, each_byte(rung_of_seven)));
  }

 private:
  /// What goes with one scale.
  struct alignas(64) Group {
    decoders::LookupTable values;
    u16 floor[16];  ///< In each lane, 31 less than the bits of a quarter of the scale.
  };

  /// By the exponent of the scale.
  static HWY_NOINLINE const std::array<Group, 256>& all_groups() {
    static const auto groups = []() HWY_ATTR {
      std::array<Group, 256> made{};
      const decoders::E2m1Builder<Bf16> builder;
      for (u32 exponent = 0; exponent < made.size(); ++exponent) {
        builder.fill(made[exponent].values, float_of(exponent << 23));
        std::ranges::fill(made[exponent].floor, static_cast<u16>(128 * (exponent - 2) - 31));
      }
      return made;
    }();
    return groups;
  }

  static HWY_INLINE Halves look_up(const decoders::LookupTable& table, Bytes codes) {
    return join(hn::TableLookupBytes(hn::LoadDup128(bytes, table.low), codes),
                hn::TableLookupBytes(hn::LoadDup128(bytes, table.high), codes));
  }

  static HWY_INLINE void add(const Pair& x, const Pair& r, const Pair& y, StepSums& sums) {
    sums.add(x.low, r.low, y.low);
    sums.add(x.high, r.high, y.high);
  }

  /// The bits of every midpoint between two codes lie a multiple of 32 above those of 0.25, the
  /// first. So the rungs are 32 apart. A tie goes up just where the top mantissa bit is set.
  HWY_INLINE Shorts rung_of(Shorts magnitudes) const {
    const Shorts above = hn::SaturatedSub(magnitudes, hn::Load(shorts, new_->floor));
    const Shorts tie_goes_up = hn::And(hn::ShiftRight<6>(magnitudes), each_short(1));
    return hn::ShiftRight<5>(hn::Add(above, tie_goes_up));
  }

  const Group* groups_;
  const Group* old_ = nullptr;
  const Group* new_ = nullptr;
  Bytes farthest_;
};

/// `never_kept` is zero unless all elements are to be encoded.
template <class Encoder>
HWY_INLINE Bytes encode_step(Encoder& encoder, const u8* values, Bytes old_codes, Bytes never_kept,
                             StepSums& sums) {
  const Bytes sign = each_byte(1 << (Encoder::bits - 1));
  const Halves x = load_halves(values);
  const Halves magnitudes{hn::And(x.first, each_short(0x7FFF)),
                          hn::And(x.second, each_short(0x7FFF))};
  const Shorts signs_on_top = hn::BitCast(shorts, narrow(x.first, x.second));
  const Bytes signs =
      hn::And(hn::BitCast(bytes, hn::ShiftRight<8 - Encoder::bits>(signs_on_top)), sign);
  const Bytes nearest = hn::Or(encoder.encode(magnitudes, hn::Xor(old_codes, signs), sums), signs);

  const Bytes not_zeros =
      hn::Or3(narrow(magnitudes.first, magnitudes.second), hn::AndNot(sign, old_codes), never_kept);
  return hn::IfThenElse(hn::Eq(not_zeros, hn::Zero(bytes)), old_codes, nearest);
}

/// Groups are whole steps, and scales are positive. Nothing if the tile turns out not to be usual.
template <class Encoder>
HWY_FLATTEN std::optional<Tally> encode(const Tile tile, const NewCodes target, u8 treatment) {
  const Bytes never_kept = each_byte(treatment & encode_all);
  const int cell_shift = std::countr_zero(tile.block_columns);
  const u64 rows_per_sum = std::max<u64>(256 * step / tile.columns, 1);
  Encoder encoder;
  Tally tally;
  u64 same_codes = 0;

  for (u64 top = 0; top < tile.rows; top += rows_per_sum) {
    StepSums sums;
    for (u64 row = top; row < std::min(top + rows_per_sum, tile.rows); ++row) {
      const u8* values = tile.values[row];
      const u8* codes = tile.codes[row];
      u8* out = target.codes[row];
      const auto take_step = [&](u64 column) HWY_ATTR {
        prefetch_values(values + 2 * column, 2 * step);
        const u64 at = column / (8 / Encoder::bits);
        __builtin_prefetch(codes + at + 2 * KiB);
        const Bytes old_codes = Encoder::load(codes + at);
        const Bytes new_codes =
            encode_step(encoder, values + 2 * column, old_codes, never_kept, sums);
        Encoder::store(new_codes, out + at);
        same_codes += hn::CountTrue(bytes, hn::Eq(new_codes, old_codes));
      };
      if constexpr (Encoder::has_long_groups) {
        for_each_run(tile, row, [&](const Run& run, u64 cell) HWY_ATTR {
          encoder.enter(tile.scales[cell], target.scales[cell]);
          for (u64 column = run.begin; column < run.end; column += step) take_step(column);
        });
      } else {
        const u64 first = tile.first_cell_of(row);
        for (u64 column = 0; column < tile.columns; column += step) {
          const u64 cell = first + ((tile.column_phase + column) >> cell_shift);
          encoder.enter(tile.scales[cell], target.scales[cell]);
          take_step(column);
        }
      }
    }
    sums.hand_over(tally);
  }
  tally.codes = tile.rows * tile.columns;
  tally.codes_changed = tally.codes - same_codes;
  return encoder.succeeded(treatment) ? std::optional(tally) : std::nullopt;
}

}  // namespace unquant::encode::HWY_NAMESPACE::bytewise
HWY_AFTER_NAMESPACE();
#endif
#endif
