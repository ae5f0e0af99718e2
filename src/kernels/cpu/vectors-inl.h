// The vector types that the kernels share, and the last step of each: rounding and storing.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_CPU_VECTORS_INL_H
#undef UNQUANT_KERNELS_CPU_VECTORS_INL_H
#else
#define UNQUANT_KERNELS_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>
#include <type_traits>

#include "kernels/floats.h"

// Only these targets convert F16 in hardware; Highway's emulation of it is not exact.
#ifndef UNQUANT_TARGET_HAS_KERNELS
#define UNQUANT_TARGET_HAS_KERNELS \
  (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || (HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64))
#endif

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Vectors stop at 256 bits, so that a step never straddles a group of 16, the smallest in use.
using FloatTag = hn::CappedTag<float, 8>;
using Floats = hn::Vec<FloatTag>;
constexpr FloatTag floats;
constexpr hn::RebindToUnsigned<FloatTag> words;
constexpr hn::RebindToSigned<FloatTag> ints;
constexpr hn::Repartition<u16, FloatTag> shorts;
constexpr hn::Repartition<i16, FloatTag> signed_shorts;
constexpr hn::Rebind<u16, FloatTag> narrow_shorts;
constexpr hn::Rebind<hwy::float16_t, FloatTag> halves;
using Words = hn::Vec<decltype(words)>;
using Shorts = hn::Vec<decltype(shorts)>;

constexpr u64 lanes = hn::MaxLanes(floats);

/// Kernels advance by two vectors of floats, which narrow into one vector of 16-bit values.
constexpr u64 step = 2 * lanes;

struct Pair {
  Floats low;
  Floats high;
};

template <class Tag>
HWY_INLINE hn::Vec<Tag> load_bytes(Tag tag, const u8* from) {
  return hn::BitCast(tag, hn::LoadU(hn::Repartition<u8, Tag>(), from));
}

/// 16 bytes from each of as many rows as fill a vector, `pitch` elements apart.
template <class Tag, class T>
HWY_INLINE hn::Vec<Tag> load_pieces(Tag tag, const T* from, u64 pitch) {
  constexpr u64 pieces = hn::MaxLanes(Tag()) * sizeof(T) / 16;
  if constexpr (pieces == 1) {
    return hn::LoadU(tag, from);
  } else {
    constexpr hn::Half<Tag> half;
    return hn::Combine(tag, load_pieces(half, from + pieces / 2 * pitch, pitch),
                       load_pieces(half, from, pitch));
  }
}

/// Transposes as many columns as fit in 16 bytes, and as many rows as the widest vector has lanes.
/// The pitches are in bytes. Interleaving row i with row i + n/2, log2(n) times over, transposes
/// each n-by-n square.
template <class T>
HWY_INLINE void transpose_block(const void* from, u64 from_pitch, void* to, u64 to_pitch) {
  constexpr hn::ScalableTag<T> full;
  constexpr hn::ScalableTag<u8> bytes;
  constexpr u64 n = 16 / sizeof(T);

  // Not `std::array`, whose constructor would be built for no instruction set.
  hn::Vec<decltype(full)> rows[n];
  HWY_UNROLL(16)
  for (u64 i = 0; i < n; ++i) {
    const u8* row = static_cast<const u8*>(from) + i * from_pitch;
    rows[i] = hn::BitCast(full, load_pieces(bytes, row, n * from_pitch));
  }
  HWY_UNROLL(4)
  for (u64 round = 1; round < n; round *= 2) {
    hn::Vec<decltype(full)> mixed[n];
    HWY_UNROLL(8)
    for (u64 i = 0; i < n / 2; ++i) {
      mixed[2 * i] = hn::InterleaveLower(full, rows[i], rows[i + n / 2]);
      mixed[2 * i + 1] = hn::InterleaveUpper(full, rows[i], rows[i + n / 2]);
    }
    HWY_UNROLL(16)
    for (u64 i = 0; i < n; ++i) rows[i] = mixed[i];
  }
  HWY_UNROLL(16)
  for (u64 i = 0; i < n; ++i)
    hn::StoreU(hn::BitCast(bytes, rows[i]), bytes, static_cast<u8*>(to) + i * to_pitch);
}

/// Fills a vector of bytes with codes that are stored two to a byte.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_nibbles(Tag bytes, const u8* from, bool is_high_first) {
  constexpr hn::Repartition<u16, Tag> pairs;
  const auto packed = hn::PromoteTo(pairs, hn::LoadU(hn::Rebind<u8, decltype(pairs)>(), from));
  const auto spread = is_high_first ? hn::Or(hn::ShiftRight<4>(packed), hn::ShiftLeft<8>(packed))
                                    : hn::Or(packed, hn::ShiftLeft<4>(packed));
  return hn::BitCast(bytes, hn::And(spread, hn::Set(pairs, 0x0F0F)));
}

HWY_INLINE Pair widen_f16(Shorts bits) {
  return {hn::PromoteTo(floats, hn::BitCast(halves, hn::LowerHalf(narrow_shorts, bits))),
          hn::PromoteTo(floats, hn::BitCast(halves, hn::UpperHalf(narrow_shorts, bits)))};
}

HWY_INLINE Pair operator*(const Pair& values, Floats factor) {
  return {hn::Mul(values.low, factor), hn::Mul(values.high, factor)};
}

/// For floats of any width. The only NaN that it may be given is the usual quiet one.
template <class Type, class Vector>
HWY_INLINE Vector rounded_to(Vector values) {
  constexpr hn::DFromV<Vector> tag;
  if constexpr (std::is_same_v<Type, F32>) {
    return values;
  } else if constexpr (std::is_same_v<Type, F16>) {
    return hn::PromoteTo(tag, hn::DemoteTo(hn::Rebind<hwy::float16_t, decltype(tag)>(), values));
  } else {
    constexpr hn::RebindToUnsigned<decltype(tag)> bits_tag;
    const auto bits = hn::BitCast(bits_tag, values);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(bits_tag, 1));
    const auto sum = hn::Add(hn::Add(bits, hn::Set(bits_tag, 0x7FFF)), odd);
    return hn::BitCast(tag, hn::And(sum, hn::Set(bits_tag, 0xFFFF'0000)));
  }
}

/// Rounds to `Out` and stores, remembering the largest magnitude.
template <class Out>
class Rounder {
 public:
  using Bits = typename Out::Bits;

  HWY_INLINE Rounder() : peak_(hn::Zero(peaks)) {}

  HWY_INLINE void store(const Pair& values, Bits* out) {
    if constexpr (std::is_same_v<Out, F16>) {
      const Shorts bits =
          hn::Combine(shorts, hn::BitCast(narrow_shorts, hn::DemoteTo(halves, values.high)),
                      hn::BitCast(narrow_shorts, hn::DemoteTo(halves, values.low)));
      peak_ = hn::Max(peak_, doubled(bits));
      hn::StoreU(bits, shorts, out);
    } else {
      const Words low = hn::BitCast(words, values.low);
      const Words high = hn::BitCast(words, values.high);
      peak_ = hn::Max(peak_, hn::Max(doubled(low), doubled(high)));
      if constexpr (std::is_same_v<Out, F32>) {
        hn::StoreU(low, words, out);
        hn::StoreU(high, words, out + lanes);
      } else {
        hn::StoreU(hn::ConcatOdd(shorts, round_to_bf16(high), round_to_bf16(low)), shorts, out);
      }
    }
  }

  HWY_INLINE bool all_finite() const {
    return hn::AllTrue(peaks, hn::Lt(peak_, hn::Set(peaks, 2 * limit)));
  }

 private:
  // F16 is watched after rounding, which is cheaper. BF16 is watched before, since
  // rounding a NaN's bits can carry into the sign and leave a finite value.
  static constexpr bool narrow = std::is_same_v<Out, F16>;
  static constexpr u32 limit = narrow ? 0x7C00 : Out::overflow;
  using PeakTag = hn::Repartition<std::conditional_t<narrow, u16, u32>, FloatTag>;
  static constexpr PeakTag peaks{};

  /// Doubling drops the sign, and an addition can run on more ports than a shift.
  static HWY_INLINE hn::Vec<PeakTag> doubled(hn::Vec<PeakTag> bits) { return hn::Add(bits, bits); }
  /// In the upper half of each word. Highway's own narrowing truncates or flushes on some targets.
  static HWY_INLINE Shorts round_to_bf16(Words bits) {
    const Words odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    return hn::BitCast(shorts, hn::Add(hn::Add(bits, hn::Set(words, 0x7FFF)), odd));
  }

  hn::Vec<PeakTag> peak_;
};

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
