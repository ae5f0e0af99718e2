// Undoing the rotation of `Packing::rotated`, in integers, so that the sums are exact.
//
// The matrix is a Kronecker power, so it is applied one base-4 digit of the index at a time, and
// each digit mixes the values in fours. The two lowest digits lie within sixteen neighbours and are
// mixed by shuffles as the codes are loaded. Each higher one mixes four whole vectors.
//
// A row of the 256-point matrix has 136 ones and 120 minus ones, so a sum of bytes stays within
// 32,648 and the first four digits fit in 16 bits. Only larger groups are widened to go on.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_CPU_ROTATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_CPU_ROTATION_INL_H
#undef UNQUANT_KERNELS_CPU_ROTATION_INL_H
#else
#define UNQUANT_KERNELS_CPU_ROTATION_INL_H
#endif

#include <algorithm>

#include "base/buffer.h"
#include "kernels/cpu/vectors-inl.h"
#include "kernels/element.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {

using SignedShorts = hn::Vec<decltype(signed_shorts)>;

/// The largest group whose sums fit in 16 bits.
constexpr u64 largest_short_group = 256;

/// Codes are mixed this many at a time, or a group if that is more: 2 KiB of sums.
constexpr u64 rotation_span = 1024;

template <u32 bits>
HWY_INLINE SignedShorts load_signed(const u8* row, u64 column) {
  if constexpr (bits == 8) {
    return hn::PromoteTo(signed_shorts,
                         load_bytes(hn::Rebind<i8, decltype(shorts)>(), row + column));
  } else {
    const Words bytes =
        hn::PromoteTo(words, hn::LoadU(hn::Rebind<u8, FloatTag>(), row + column / 2));
    const Words tops = hn::Or(hn::ShiftLeft<12>(bytes), hn::ShiftLeft<24>(bytes));
    return hn::ShiftRight<12>(hn::BitCast(signed_shorts, tops));
  }
}

/// Of four values, the new x[i] is x[i] - x[3 - i] plus the other two. Their sum is what
/// x[i] + x[3 - i] gives two places away.
HWY_INLINE SignedShorts mix_first_digit(SignedShorts x) {
  alignas(16) static constexpr u8 reverse[16] = {6,  7,  4,  5,  2,  3,  0, 1,
                                                 14, 15, 12, 13, 10, 11, 8, 9};
  const auto order = hn::LoadDup128(hn::Repartition<u8, FloatTag>(), reverse);
  const SignedShorts opposite = hn::TableLookupBytes(x, hn::BitCast(signed_shorts, order));
  const Words others = hn::Shuffle2301(hn::BitCast(words, hn::Add(x, opposite)));
  return hn::Add(hn::Sub(x, opposite), hn::BitCast(signed_shorts, others));
}

/// Swaps neighbouring runs of four values.
HWY_INLINE SignedShorts swap_fours(SignedShorts x) {
  return hn::BitCast(signed_shorts, hn::Shuffle1032(hn::BitCast(words, x)));
}

/// `mirror` has the other eight of each sixteen values in the place of those of `x`.
HWY_INLINE SignedShorts mix_second_digit(SignedShorts x, SignedShorts mirror) {
  const SignedShorts opposite = swap_fours(mirror);
  return hn::Add(hn::Sub(x, opposite), hn::Add(swap_fours(x), mirror));
}

/// Loads `count` codes, a multiple of 16, with as many as two digits mixed.
template <u32 bits>
void load_mixed(const u8* row, u64 column, u64 count, u64 group, i16* HWY_RESTRICT sums) {
  const auto load = [&](u64 i)
                        HWY_ATTR { return mix_first_digit(load_signed<bits>(row, column + i)); };
  if (group == 4) {
    for (u64 i = 0; i < count; i += step) hn::Store(load(i), signed_shorts, sums + i);
    return;
  }
  for (u64 i = 0; i < count; i += 16) {
    const SignedShorts x = load(i);
#if HWY_MAX_BYTES > 16
    const SignedShorts mirror = hn::ConcatLowerUpper(signed_shorts, x, x);
#else
    const SignedShorts mirror = load(i + step);
    hn::Store(mix_second_digit(mirror, x), signed_shorts, sums + i + step);
#endif
    hn::Store(mix_second_digit(x, mirror), signed_shorts, sums + i);
  }
}

/// Mixes the values that lie `stride` apart, which is a whole number of vectors.
template <class T>
HWY_INLINE void mix_digit(T* sums, u64 count, u64 stride) {
  constexpr hn::Repartition<T, FloatTag> tag;
  for (T* four = sums; four < sums + count; four += 4 * stride) {
    for (T* x = four; x < four + stride; x += hn::MaxLanes(tag)) {
      const auto x0 = hn::Load(tag, x);
      const auto x1 = hn::Load(tag, x + stride);
      const auto x2 = hn::Load(tag, x + 2 * stride);
      const auto x3 = hn::Load(tag, x + 3 * stride);
      hn::Store(hn::Add(hn::Add(x0, x1), hn::Sub(x2, x3)), tag, x);
      hn::Store(hn::Sub(hn::Add(x0, x1), hn::Sub(x2, x3)), tag, x + stride);
      hn::Store(hn::Add(hn::Add(x2, x3), hn::Sub(x0, x1)), tag, x + 2 * stride);
      hn::Store(hn::Sub(hn::Add(x2, x3), hn::Sub(x0, x1)), tag, x + 3 * stride);
    }
  }
}

HWY_INLINE hn::Vec<decltype(ints)> load_sums(const i32* sums) { return hn::LoadU(ints, sums); }
HWY_INLINE hn::Vec<decltype(ints)> load_sums(const i16* sums) {
  return hn::PromoteTo(ints, hn::LoadU(hn::Rebind<i16, FloatTag>(), sums));
}

/// Scales and rounds the sums of `part`, which lies in one row.
template <class Out, class T>
bool finish_sums(const Slice& slice, const Rect& part, const T* sums, typename Out::Bits* out) {
  const Floats scale = hn::Set(floats, slice.scales[first_cell_of(slice, part.row)]);
  const float* factors = slice.column_factors ? slice.column_factors + part.column : nullptr;
  const auto value = [&](u64 c) HWY_ATTR {
    const Floats scaled = hn::Mul(hn::ConvertTo(floats, load_sums(sums + c)), scale);
    return factors ? hn::Mul(scaled, hn::LoadU(floats, factors + c)) : scaled;
  };
  Rounder<Out> rounder;
  const u64 body = round_down(part.columns, step);
  for (u64 c = 0; c < body; c += step) rounder.store({value(c), value(c + lanes)}, out + c);
  bool finite = rounder.all_finite();
  for (u64 c = body; c < part.columns; ++c) {
    const float last = scaled_value(slice, part.row, part.column + c, static_cast<float>(sums[c]));
    finite &= magnitude_of(last) < Out::overflow;
    out[c] = Out::round(last);
  }
  return finite;
}

/// The sums of `count` codes of a row, from the start of a group, for as far as 16 bits hold them.
inline void mix_in_shorts(const Slice& slice, u64 row, u64 column, u64 count, i16* sums) {
  const u64 group = slice.coding.block_values;
  const auto load = slice.coding.bits == 8 ? load_mixed<8> : load_mixed<4>;
  load(slice.codes + row * slice.pitch, column, count, group, sums);
  if (group > 16) mix_digit(sums, count, 16);
  if (group > 64) mix_digit(sums, count, 64);
}

/// Goes on from there, for one large group.
inline void mix_in_words(const i16* begun, u64 group, i32* sums) {
  for (u64 i = 0; i < group; i += lanes) hn::Store(load_sums(begun + i), ints, sums + i);
  for (u64 stride = largest_short_group; stride < group; stride *= 4)
    mix_digit(sums, group, stride);
}

/// Any rectangle. It mixes all of each group that it touches.
template <class Out>
bool decode_rotated(const Slice& slice, const Rect& rect, typename Out::Bits* out, u64 pitch) {
  const u64 group = slice.coding.block_values;
  const u64 unit = std::max<u64>(group, 16);
  const u64 span = std::max(group, rotation_span);
  const u64 end = rect.column + rect.columns;
  const u64 start = round_down(rect.column, unit);
  const u64 stop = round_up(end, unit);
  thread_local Buffer scratch;
  auto* short_sums = reinterpret_cast<i16*>(scratch.reserve(span * (sizeof(i16) + sizeof(i32))));
  auto* wide_sums = reinterpret_cast<i32*>(short_sums + span);

  bool finite = true;
  for (u64 row = rect.row; row < rect.row + rect.rows; ++row, out += pitch) {
    for (u64 first = start; first < end; first += span) {
      mix_in_shorts(slice, row, first, std::min(span, stop - first), short_sums);
      const u64 column = std::max(first, rect.column);
      const Rect part{row, column, 1, std::min(first + span, end) - column};
      typename Out::Bits* to = out + (column - rect.column);
      if (group <= largest_short_group) {
        finite &= finish_sums<Out>(slice, part, short_sums + (column - first), to);
      } else {
        mix_in_words(short_sums, group, wide_sums);
        finite &= finish_sums<Out>(slice, part, wide_sums + (column - first), to);
      }
    }
  }
  return finite;
}

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
