// The kernels that only move bits: packing, unpacking and transposing.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_ENCODE_MOVES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_ENCODE_MOVES_INL_H
#undef UNQUANT_KERNELS_ENCODE_MOVES_INL_H
#else
#define UNQUANT_KERNELS_ENCODE_MOVES_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/cpu/vectors-inl.h"
#include "kernels/encode/kernels.h"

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

using StepCodes = hn::Vec<decltype(unpacked_pairs)>;

HWY_INLINE StepCodes unpack_step(const u8* from, Packing packing) {
  return unquant::HWY_NAMESPACE::load_nibbles(unpacked_pairs, from, packing == Packing::high_first);
}

HWY_INLINE void pack_step(StepCodes codes, u8* to, Packing packing) {
  const auto spread = hn::BitCast(pairs, codes);
  const auto both = packing == Packing::high_first
                        ? hn::Or(hn::ShiftLeft<4>(spread), hn::ShiftRight<8>(spread))
                        : hn::Or(spread, hn::ShiftRight<4>(spread));
  hn::StoreU(hn::TruncateTo(packed_pairs, both), packed_pairs, to);
}

inline void unpack(const Coding& coding, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to) {
  const u64 done = vector_columns(coding, columns);
  const Packing packing = coding.packing;
  for (u64 r = 0; r < rows; ++r) {
    for (u64 c = 0; c < done; c += codes_per_step)
      hn::StoreU(unpack_step(from[r] + c / 2, packing), unpacked_pairs, to[r] + c);
  }
  if (done == columns) return;
  plain::kernels.unpack(coding, {from.data + done / 2, from.pitch}, rows, columns - done,
                        {to.data + done, to.pitch});
}

inline void pack(const Coding& coding, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to) {
  const u64 done = vector_columns(coding, columns);
  const Packing packing = coding.packing;
  for (u64 r = 0; r < rows; ++r) {
    for (u64 c = 0; c < done; c += codes_per_step)
      pack_step(hn::LoadU(unpacked_pairs, from[r] + c), to[r] + c / 2, packing);
  }
  if (done == columns) return;
  plain::kernels.pack(coding, {from.data + done, from.pitch}, rows, columns - done,
                      {to.data + done / 2, to.pitch});
}

inline void transpose(u64 width, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to) {
  using unquant::HWY_NAMESPACE::transpose_block;
  const u64 side = 16 / width;
  const u64 height = hn::MaxLanes(hn::ScalableTag<u8>()) / width;
  const u64 done_rows = width <= 4 ? round_down(rows, height) : 0;
  const u64 done_columns = round_down(columns, side);
  for (u64 r = 0; r < done_rows; r += height) {
    for (u64 next = r + height; next < std::min(r + 2 * height, rows); ++next) {
      for (u64 at = 0; at < columns * width; at += 64) hwy::Prefetch(from[next] + at);
    }
    for (u64 c = 0; c < done_columns; c += side) {
      const u8* block = from[r] + c * width;
      u8* place = to[c] + r * width;
      width == 2 ? transpose_block<u16>(block, from.pitch, place, to.pitch)
                 : transpose_block<u32>(block, from.pitch, place, to.pitch);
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
