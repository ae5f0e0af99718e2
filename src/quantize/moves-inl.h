// The kernels that only move bits: packing, unpacking and transposing.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_QUANTIZE_MOVES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_QUANTIZE_MOVES_INL_H
#undef UNQUANT_QUANTIZE_MOVES_INL_H
#else
#define UNQUANT_QUANTIZE_MOVES_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "decode/cpu/vectors-inl.h"
#include "quantize/kernels.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::encode::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// A pair of codes is a byte when packed, and 16 bits when not.
constexpr hn::CappedTag<u16, 16> pairs;
constexpr hn::Rebind<u8, decltype(pairs)> packed_pairs;
constexpr hn::Repartition<u8, decltype(pairs)> unpacked_pairs;
constexpr u64 codes_per_step = 2 * hn::MaxLanes(pairs);

/// How many of a row's first codes are nibbles that fill vectors.
inline u64 vector_columns(const Coding& coding, u64 columns) {
  return coding.bits == 4 ? round_down(columns, codes_per_step) : 0;
}

inline void unpack(const Coding& coding, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to) {
  const u64 done = vector_columns(coding, columns);
  const bool high_first = coding.packing == Packing::high_first;
  for (u64 r = 0; r < rows; ++r) {
    // The rows of a strip lie too far apart for the processor to foresee them.
    const u8* ahead = from[std::min(r + 16, rows - 1)];
    for (u64 at = 0; at <= std::min<u64>(done / 2, 128); at += 64) hwy::Prefetch(ahead + at);
    for (u64 c = 0; c < done; c += codes_per_step) {
      const auto both = hn::PromoteTo(pairs, hn::LoadU(packed_pairs, from[r] + c / 2));
      const auto spread = high_first ? hn::Or(hn::ShiftRight<4>(both), hn::ShiftLeft<8>(both))
                                     : hn::Or(both, hn::ShiftLeft<4>(both));
      hn::StoreU(hn::BitCast(unpacked_pairs, hn::And(spread, hn::Set(pairs, 0x0F0F))),
                 unpacked_pairs, to[r] + c);
    }
  }
  if (done == columns) return;
  plain::kernels.unpack(coding, {from.data + done / 2, from.pitch}, rows, columns - done,
                        {to.data + done, to.pitch});
}

inline void pack(const Coding& coding, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to) {
  const u64 done = vector_columns(coding, columns);
  const bool high_first = coding.packing == Packing::high_first;
  for (u64 r = 0; r < rows; ++r) {
    for (u64 c = 0; c < done; c += codes_per_step) {
      const auto spread = hn::BitCast(pairs, hn::LoadU(unpacked_pairs, from[r] + c));
      const auto both = high_first ? hn::Or(hn::ShiftLeft<4>(spread), hn::ShiftRight<8>(spread))
                                   : hn::Or(spread, hn::ShiftRight<4>(spread));
      hn::StoreU(hn::TruncateTo(packed_pairs, both), packed_pairs, to[r] + c / 2);
    }
  }
  if (done == columns) return;
  plain::kernels.pack(coding, {from.data + done, from.pitch}, rows, columns - done,
                      {to.data + done / 2, to.pitch});
}

/// A square with sides of 128 bits. Each round is a perfect shuffle of its rows.
template <class Word>
HWY_INLINE void transpose_square(Rows<const u8> from, Rows<u8> to) {
  constexpr hn::Full128<Word> line;
  constexpr hn::Full128<u8> bytes;
  constexpr u64 side = hn::MaxLanes(line);
  // Not `std::array`, whose constructor would be built for no instruction set.
  hn::Vec<decltype(line)> lines[side], before[side];
  for (u64 i = 0; i < side; ++i) lines[i] = hn::BitCast(line, hn::LoadU(bytes, from[i]));
  for (u64 round = 1; round < side; round *= 2) {
    for (u64 i = 0; i < side; ++i) before[i] = lines[i];
    for (u64 i = 0; i < side / 2; ++i) {
      lines[2 * i] = hn::InterleaveLower(line, before[i], before[i + side / 2]);
      lines[2 * i + 1] = hn::InterleaveUpper(line, before[i], before[i + side / 2]);
    }
  }
  for (u64 i = 0; i < side; ++i) hn::StoreU(hn::BitCast(bytes, lines[i]), bytes, to[i]);
}

inline void transpose(u64 width, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to) {
  const u64 side = 16 / width;
  const u64 done_rows = width <= 4 ? round_down(rows, side) : 0;
  const u64 done_columns = round_down(columns, side);
  for (u64 r = 0; r < done_rows; r += side) {
    for (u64 c = 0; c < done_columns; c += side) {
      const Rows<const u8> square{from[r] + c * width, from.pitch};
      const Rows<u8> place{to[c] + r * width, to.pitch};
      width == 2 ? transpose_square<u16>(square, place) : transpose_square<u32>(square, place);
    }
  }
  const auto rest = plain::kernels.transpose;
  if (done_columns < columns)
    rest(width, {from.data + done_columns * width, from.pitch}, done_rows, columns - done_columns,
         {to[done_columns], to.pitch});
  if (done_rows < rows)
    rest(width, {from[done_rows], from.pitch}, rows - done_rows, columns,
         {to.data + done_rows * width, to.pitch});
}

}  // namespace unquant::encode::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
