// A reader turns one step of a row's codes into scaled floats. There is one for each element type.
//
//   enter(slice, cell)   loads the scale (and zero point and bias) that the next codes share
//   load(row, column)    the values of one step; `column` is a multiple of `step`
//   saw_nan()            whether it has read a NaN code, which its bit tricks turn into a number

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_CPU_READERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_CPU_READERS_INL_H
#undef UNQUANT_KERNELS_CPU_READERS_INL_H
#else
#define UNQUANT_KERNELS_CPU_READERS_INL_H
#endif

#include <array>

#include "kernels/cpu/vectors-inl.h"
#include "kernels/element.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {

/// The part of a reader that only multiplies. `unit` is a power of two that its unpacking leaves
/// out; folding it into the scale is exact, short of an overflow that the rounder then reports.
template <int unit = 1>
struct Scaling {
  Floats scale;

  HWY_INLINE Scaling() : scale(hn::Set(floats, unit)) {}
  HWY_INLINE void enter(const Slice& slice, u64 cell) {
    scale = hn::Set(floats, slice.scales[cell]);
    if constexpr (unit != 1) scale = hn::Mul(scale, hn::Set(floats, unit));
  }
  HWY_INLINE bool saw_nan() const { return false; }
};

struct F64Reader : Scaling<> {
  HWY_INLINE explicit F64Reader(const Slice&) {}
  HWY_INLINE Pair load(const u8* row, u64 column) const {
    return Pair{narrow(row + 8 * column), narrow(row + 8 * (column + lanes))} * scale;
  }
  static HWY_INLINE Floats narrow(const u8* from) {
    constexpr hn::Repartition<double, FloatTag> doubles;
    constexpr hn::Half<FloatTag> half;
    return hn::Combine(floats, hn::DemoteTo(half, load_bytes(doubles, from + 4 * lanes)),
                       hn::DemoteTo(half, load_bytes(doubles, from)));
  }
};

struct F32Reader : Scaling<> {
  HWY_INLINE explicit F32Reader(const Slice&) {}
  HWY_INLINE Pair load(const u8* row, u64 column) const {
    const u8* from = row + 4 * column;
    return Pair{load_bytes(floats, from), load_bytes(floats, from + 4 * lanes)} * scale;
  }
};

struct F16Reader : Scaling<> {
  HWY_INLINE explicit F16Reader(const Slice&) {}
  HWY_INLINE Pair load(const u8* row, u64 column) const {
    return widen_f16(load_bytes(shorts, row + 2 * column)) * scale;
  }
};

struct Bf16Reader : Scaling<> {
  HWY_INLINE explicit Bf16Reader(const Slice&) {}
  HWY_INLINE Pair load(const u8* row, u64 column) const {
    return Pair{widen(row + 2 * column), widen(row + 2 * (column + lanes))} * scale;
  }
  static HWY_INLINE Floats widen(const u8* from) {
    return hn::BitCast(floats,
                       hn::ShiftLeft<16>(hn::PromoteTo(words, load_bytes(narrow_shorts, from))));
  }
};

/// E5M2 is the top byte of an F16.
struct E5m2Reader : Scaling<> {
  HWY_INLINE explicit E5m2Reader(const Slice&) {}
  HWY_INLINE Pair load(const u8* row, u64 column) const {
    const auto bytes = hn::LoadU(hn::Rebind<u8, decltype(shorts)>(), row + column);
    return widen_f16(hn::ShiftLeft<8>(hn::PromoteTo(shorts, bytes))) * scale;
  }
};

/// With its fields moved to an F16's places, an E4M3 reads as its value / 2^8, subnormals too.
HWY_INLINE Shorts e4m3_as_f16(const u8* codes) {
  const auto bytes = load_bytes(hn::Rebind<i8, decltype(shorts)>(), codes);
  const Shorts moved = hn::BitCast(shorts, hn::ShiftLeft<7>(hn::PromoteTo(signed_shorts, bytes)));
  return hn::And(moved, hn::Set(shorts, 0xBF80));
}

/// E4M3FNUZ differs from E4M3 in two ways: its exponent bias is 8, and code 0x80 is its NaN.
struct E4m3fnuzReader : Scaling<128> {
  Shorts nearest;

  HWY_INLINE explicit E4m3fnuzReader(const Slice&) : nearest(hn::Set(shorts, 1)) {}
  HWY_INLINE Pair load(const u8* row, u64 column) {
    const Shorts bits = e4m3_as_f16(row + column);
    nearest = hn::Min(nearest, hn::Xor(bits, hn::Set(shorts, 0x8000)));
    return widen_f16(bits) * scale;
  }
  HWY_INLINE bool saw_nan() const {
    return !hn::AllFalse(shorts, hn::Eq(nearest, hn::Zero(shorts)));
  }
};

/// E5M2FNUZ has half the value of the same E5M2 code, no infinities, and 0x80 as its NaN.
struct E5m2fnuzReader : Scaling<> {
  Shorts nearest;

  HWY_INLINE explicit E5m2fnuzReader(const Slice&) : nearest(hn::Set(shorts, 1)) {}
  HWY_INLINE Pair load(const u8* row, u64 column) {
    const auto bytes = hn::LoadU(hn::Rebind<u8, decltype(shorts)>(), row + column);
    const Shorts bits = hn::ShiftLeft<8>(hn::PromoteTo(shorts, bytes));
    const Shorts sign = hn::Set(shorts, 0x8000);
    nearest = hn::Min(nearest, hn::Xor(bits, sign));
    // Halving lowers an F16's exponent, or, once the result is subnormal, shifts its bits.
    const Shorts magnitude = hn::AndNot(sign, bits);
    const Shorts half =
        hn::Max(hn::SaturatedSub(magnitude, hn::Set(shorts, 0x400)), hn::ShiftRight<1>(magnitude));
    return widen_f16(hn::OrAnd(half, bits, sign)) * scale;
  }
  HWY_INLINE bool saw_nan() const {
    return !hn::AllFalse(shorts, hn::Eq(nearest, hn::Zero(shorts)));
  }
};

struct E4m3Reader : Scaling<256> {
  Shorts peak;

  HWY_INLINE explicit E4m3Reader(const Slice&) : peak(hn::Zero(shorts)) {}
  HWY_INLINE Pair load(const u8* row, u64 column) {
    const Shorts bits = e4m3_as_f16(row + column);
    peak = hn::Max(peak, hn::Add(bits, bits));
    return widen_f16(bits) * scale;
  }
  HWY_INLINE bool saw_nan() const {
    return !hn::AllFalse(shorts, hn::Eq(peak, hn::Set(shorts, 0x7F << 8)));
  }
};

/// With its fields moved to an F16's places, an E2M1 reads as its value / 2^14.
struct E2m1Reader : Scaling<1 << 14> {
  // These put a byte's two nibbles at the tops of a word's two halves.
  Words first_shift;
  Words second_shift;

  HWY_INLINE explicit E2m1Reader(const Slice& slice)
      : first_shift(hn::Set(words, slice.coding.packing == Packing::high_first ? 8 : 12)),
        second_shift(hn::Set(words, slice.coding.packing == Packing::high_first ? 28 : 24)) {}
  HWY_INLINE Pair load(const u8* row, u64 column) const {
    const Words bytes =
        hn::PromoteTo(words, hn::LoadU(hn::Rebind<u8, FloatTag>(), row + column / 2));
    const Words tops = hn::Or(hn::Shl(bytes, first_shift), hn::Shl(bytes, second_shift));
    const auto moved = hn::ShiftRight<3>(hn::BitCast(signed_shorts, tops));
    return widen_f16(hn::And(hn::BitCast(shorts, moved), hn::Set(shorts, 0x8E00))) * scale;
  }
};

/// Spreads nibbles over lanes, in any of their three orders.
class Nibbles {
 public:
  HWY_INLINE explicit Nibbles(const Coding& coding) {
    std::array<u32, 8> shifts{};
    for (u32 i = 0; i < 8; ++i) {
      u64 nibble = i;
      if (coding.packing == Packing::high_first) nibble = i ^ 1;
      if (coding.packing == Packing::interleaved) nibble = interleaved_nibble(i);
      shifts[i] = static_cast<u32>(4 * nibble);
    }
    shifts_[0] = hn::LoadU(words, shifts.data());
    shifts_[1] = hn::LoadU(words, shifts.data() + lanes % 8);
  }

  /// `half` says which vector of the step.
  HWY_INLINE Words at(const u8* row, u64 column, u64 half) const {
    const Words word = hn::Set(words, load_unaligned<u32>(row + column / 2 + half * lanes / 8 * 4));
    return hn::And(hn::Shr(word, shifts_[half]), hn::Set(words, 15));
  }

 private:
  Words shifts_[2];
};

/// Spreads the fields of a stream over lanes. Eight fields take `bits` bytes.
class Fields {
 public:
  HWY_INLINE explicit Fields(const Coding& coding)
      : bits_(coding.bits),
        shifts_(hn::Mul(hn::And(hn::Iota(words, 0), hn::Set(words, 3)), hn::Set(words, bits_))),
        mask_(hn::Set(words, (1U << bits_) - 1)) {}

  HWY_INLINE Words at(const u8* row, u64 column, u64 half) const {
    const u64 first = column + half * lanes;
    const u64 eight = load_unaligned<u64>(row + first / 8 * bits_) >> (first % 8 * bits_);
    const Words fours =
        hn::IfThenElse(hn::FirstN(words, 4), hn::Set(words, static_cast<u32>(eight)),
                       hn::Set(words, static_cast<u32>(eight >> 4 * bits_)));
    return hn::And(hn::Shr(fours, shifts_), mask_);
  }

 private:
  u32 bits_;
  Words shifts_;
  Words mask_;
};

/// Spreads fields over lanes where each word holds a whole number of them.
class WordFields {
 public:
  HWY_INLINE explicit WordFields(const Coding& coding)
      : per_word_(32 / coding.bits),
        reciprocal_(UINT64_MAX / per_word_ + 1),
        places_(places_for(coding.bits)),
        mask_(hn::Set(words, (1U << coding.bits) - 1)) {}

  HWY_INLINE Words at(const u8* row, u64 column, u64 half) const {
    const u64 first = column + half * lanes;
    const auto word = static_cast<u64>(static_cast<__uint128_t>(first) * reciprocal_ >> 64);
    const u64 field = first - word * per_word_;
    const auto four_words = hn::LoadDup128(hn::Repartition<u8, FloatTag>(), row + 4 * word);
    const Words spread =
        hn::TableLookupBytes(four_words, hn::LoadU(words, places_.bytes.data() + field));
    return hn::And(hn::Shr(spread, hn::LoadU(words, places_.shifts.data() + field)), mask_);
  }

 private:
  /// For each field, counted from the start of a word: its word's bytes, and its place there.
  struct Places {
    std::array<u32, 40> bytes;
    std::array<u32, 40> shifts;
  };

  static const Places& places_for(u32 bits) {
    static constexpr auto all = [] {
      std::array<Places, 9> table{};
      for (u32 width = 1; width < table.size(); ++width) {
        for (u32 field = 0; field < table[width].bytes.size(); ++field) {
          table[width].bytes[field] = 0x0302'0100 + field / (32 / width) * 0x0404'0404;
          table[width].shifts[field] = field % (32 / width) * width;
        }
      }
      return table;
    }();
    return all[bits];
  }

  u64 per_word_;
  u64 reciprocal_;  // A division for each vector would take longer than all the rest.
  const Places& places_;
  Words mask_;
};

struct SignedBytes {
  HWY_INLINE explicit SignedBytes(const Coding&) {}
  HWY_INLINE Words at(const u8* row, u64 column, u64 half) const {
    const auto bytes = load_bytes(hn::Rebind<i8, FloatTag>(), row + column + half * lanes);
    return hn::BitCast(words, hn::PromoteTo(ints, bytes));
  }
};

/// Bytes with only a scale, which save a quarter of `IntegerReader`'s instructions.
struct SymmetricByteReader : Scaling<> {
  SignedBytes bytes;

  HWY_INLINE explicit SymmetricByteReader(const Slice& slice) : bytes(slice.coding) {}
  HWY_INLINE Pair load(const u8* row, u64 column) const {
    return Pair{hn::ConvertTo(floats, hn::BitCast(ints, bytes.at(row, column, 0))),
                hn::ConvertTo(floats, hn::BitCast(ints, bytes.at(row, column, 1)))} *
           scale;
  }
};

struct SignedNibbles : Nibbles {
  HWY_INLINE explicit SignedNibbles(const Coding& coding) : Nibbles(coding) {}
  HWY_INLINE Words at(const u8* row, u64 column, u64 half) const {
    const Words sign = hn::Set(words, 8);
    return hn::Sub(hn::Xor(Nibbles::at(row, column, half), sign), sign);
  }
};

struct TableReader : Scaling<> {
  Nibbles nibbles;
  const float* table;
  Pair entries;

  HWY_INLINE explicit TableReader(const Slice& slice)
      : nibbles(slice.coding),
        table(slice.table),
        entries{hn::LoadU(floats, table), hn::LoadU(floats, table + lanes)} {}
  HWY_INLINE Pair load(const u8* row, u64 column) const {
    return Pair{look_up(nibbles.at(row, column, 0)), look_up(nibbles.at(row, column, 1))} * scale;
  }
  HWY_INLINE Floats look_up(Words codes) const {
    if constexpr (lanes < 8) return hn::GatherIndex(floats, table, hn::BitCast(ints, codes));
    const auto lane = hn::IndicesFromVec(floats, hn::And(codes, hn::Set(words, lanes - 1)));
    return hn::IfNegativeThenElse(hn::BitCast(floats, hn::ShiftLeft<28>(codes)),
                                  hn::TableLookupLanes(entries.high, lane),
                                  hn::TableLookupLanes(entries.low, lane));
  }
};

template <class Unpacker>
struct IntegerReader : Scaling<> {
  Unpacker unpacker;
  hn::Vec<decltype(ints)> offset;
  // Subtracting +0 and adding -0 change no value, not even a zero's sign.
  Floats zero;
  Floats bias;

  HWY_INLINE explicit IntegerReader(const Slice& slice)
      : unpacker(slice.coding),
        offset(hn::Set(ints, slice.coding.offset)),
        zero(hn::Zero(floats)),
        bias(hn::Set(floats, -0.0F)) {}
  HWY_INLINE void enter(const Slice& slice, u64 cell) {
    Scaling::enter(slice, cell);
    if (slice.zeros) zero = hn::Set(floats, slice.zeros[cell]);
    if (slice.biases) bias = hn::Set(floats, slice.biases[cell]);
  }
  HWY_INLINE Pair load(const u8* row, u64 column) const {
    return {value(unpacker.at(row, column, 0)), value(unpacker.at(row, column, 1))};
  }
  HWY_INLINE Floats value(Words codes) const {
    const Floats whole = hn::ConvertTo(floats, hn::Sub(hn::BitCast(ints, codes), offset));
    return hn::Add(hn::Mul(hn::Sub(whole, zero), scale), bias);
  }
};

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
