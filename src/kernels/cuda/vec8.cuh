// Reading and writing eight neighbouring values, the unit of a GPU thread's work: eight 16-bit
// outputs are one 16-byte store. Nothing here needs FP8 hardware.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include <type_traits>

#include "kernels/element.h"

#ifdef __CUDA_ARCH__
#define UNQUANT_UNROLL _Pragma("unroll")
#else
#define UNQUANT_UNROLL
#endif

namespace unquant::cuda {

/// An array that moves in the widest accesses that its size allows.
template <class T, u32 count>
struct alignas(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Pack {
  T at[count];
};

using Vec8 = Pack<float, 8>;

template <class T>
UNQUANT_SHARED T load_aligned(const void* from) {
  return *static_cast<const T*>(from);
}

/// The two F16 values in a word, times `unit`.
UNQUANT_SHARED void widen_f16_pair(u32 bits, float unit, float& low, float& high) {
#ifdef __CUDA_ARCH__
  low = __half2float(__ushort_as_half(static_cast<u16>(bits))) * unit;
  high = __half2float(__ushort_as_half(static_cast<u16>(bits >> 16))) * unit;
#else
  low = f16_value(bits & 0xFFFF) * unit;
  high = f16_value(bits >> 16) * unit;
#endif
}

/// Two values rounded to a 16-bit type. The GPU's conversions differ only on NaNs, which are
/// redone.
template <class Out>
UNQUANT_SHARED u32 round_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Out, F16>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return load_unaligned<u32>(&pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return load_unaligned<u32>(&pair);
  }
#else
  return Out::round(low) | static_cast<u32>(Out::round(high)) << 16;
#endif
}

template <class Out>
using Rounded = Pack<u32, 2 * sizeof(typename Out::Bits)>;

template <class Out>
UNQUANT_SHARED Rounded<Out> round_vec8(const Vec8& values, bool& finite) {
  Rounded<Out> result;
  UNQUANT_UNROLL
  for (u32 i = 0; i < 8; ++i) {
    finite &= fabsf(values.at[i]) < float_of(Out::overflow);
    if constexpr (std::is_same_v<Out, F32>) {
      result.at[i] = bits_of(values.at[i]);
    } else if (i % 2 == 0) {
      result.at[i / 2] = round_pair<Out>(values.at[i], values.at[i + 1]);
    }
  }
  return result;
}

/// A whole number below 2^23, less `offset`, with no use of the slow conversion unit.
UNQUANT_SHARED float whole_number(u32 field, i32 offset) {
  return float_of(0x4B00'0000 | field) - (0x1p23F + static_cast<float>(offset));
}

// A reader takes a vector in two steps, `fetch` and then `unpack`, so that a thread can have the
// loads of several rows under way before it needs the first.

template <class RawType>
struct Reader {
  using Raw = RawType;
  UNQUANT_SHARED static Raw fetch(const Slice& slice, u64 row, u64 column) {
    return load_aligned<Raw>(slice.codes + row * slice.pitch + column / 8 * sizeof(Raw));
  }
};

struct F32Reader : Reader<Vec8> {
  UNQUANT_SHARED static Vec8 unpack(const Slice&, const Raw& raw) { return raw; }
};

template <Element element>
struct HalfReader : Reader<Pack<u32, 4>> {
  UNQUANT_SHARED static Vec8 unpack(const Slice&, const Raw& raw) {
    Vec8 values;
    UNQUANT_UNROLL
    for (size_t i = 0; i < 4; ++i) {
      if constexpr (element == Element::f16) {
        widen_f16_pair(raw.at[i], 1, values.at[2 * i], values.at[2 * i + 1]);
      } else {
        values.at[2 * i] = float_of(raw.at[i] << 16);
        values.at[2 * i + 1] = float_of(raw.at[i] & 0xFFFF'0000);
      }
    }
    return values;
  }
};

/// With its fields moved to an F16's places, E5M2 reads as its value and E4M3 as its value / 2^8.
template <Element element>
struct Fp8Reader : Reader<Pack<u32, 2>> {
  UNQUANT_SHARED static Vec8 unpack(const Slice&, const Raw& raw) {
    Vec8 values;
    UNQUANT_UNROLL
    for (u32 i = 0; i < 4; ++i) {
      const u32 tops = raw.at[i / 2] << (i % 2 == 0 ? 8 : 0) & 0xFF00'FF00;
      const u32 first = i / 2 * 4 + i % 2;
      if constexpr (element == Element::e5m2) {
        widen_f16_pair(tops, 1, values.at[first], values.at[first + 2]);
      } else {
        const u32 moved = (tops & 0x8000'8000) | (tops >> 1 & 0x3F80'3F80);
        widen_f16_pair(moved, 256, values.at[first], values.at[first + 2]);
      }
    }
    if constexpr (element == Element::e4m3) {
      // Adding one carries into a byte's top bit only for the NaN code. One NaN redoes the piece.
      const u32 carries =
          ((raw.at[0] & 0x7F7F'7F7F) + 0x0101'0101) | ((raw.at[1] & 0x7F7F'7F7F) + 0x0101'0101);
      if (carries & 0x8080'8080) values.at[0] = float_of(quiet_nan_bits);
    }
    return values;
  }
};

/// Eight nibbles, in the order of their columns unless they are interleaved.
struct NibbleReader : Reader<u32> {
  UNQUANT_SHARED static u32 low_first(const Slice& slice, u32 word) {
    if (slice.coding.packing != Packing::high_first) return word;
    return (word >> 4 & 0x0F0F'0F0F) | (word << 4 & 0xF0F0'F0F0);
  }
};

/// E2M1 reads as its value / 2^14.
struct E2m1Reader : NibbleReader {
  UNQUANT_SHARED static Vec8 unpack(const Slice& slice, Raw raw) {
    const u32 word = low_first(slice, raw);
    Vec8 values;
    UNQUANT_UNROLL
    for (u32 i = 0; i < 4; ++i) {
      const u32 tops = word << (12 - 4 * i);
      const u32 moved = (tops & 0x8000'8000) | (tops >> 3 & 0x0E00'0E00);
      widen_f16_pair(moved, 0x1p14F, values.at[i], values.at[i + 4]);
    }
    return values;
  }
};

struct TableReader : NibbleReader {
  UNQUANT_SHARED static Vec8 unpack(const Slice& slice, Raw raw) {
    const u32 word = low_first(slice, raw);
    Vec8 values;
    UNQUANT_UNROLL
    for (u32 i = 0; i < 8; ++i) values.at[i] = slice.table[word >> 4 * i & 15];
    return values;
  }
};

template <Packing packing>
struct Int4Reader : NibbleReader {
  UNQUANT_SHARED static Vec8 unpack(const Slice& slice, Raw word) {
    Vec8 values;
    UNQUANT_UNROLL
    for (u32 i = 0; i < 8; ++i) {
      const u64 nibble = packing == Packing::interleaved ? interleaved_nibble(i) : i;
      values.at[i] = whole_number(word >> 4 * nibble & 15, slice.coding.offset);
    }
    return values;
  }
};

/// A stream of any width up to 8, and signed bytes, which are unsigned ones with the top bit
/// flipped.
struct FieldReader {
  using Raw = u64;
  UNQUANT_SHARED static Raw fetch(const Slice& slice, u64 row, u64 column) {
    const u64 offset = row * slice.pitch + column / 8 * slice.coding.bits;
    const u8* word = slice.codes + offset / 8 * 8;
    const u64 shift = offset % 8 * 8;
    const u64 low = load_aligned<u64>(word);
    return shift == 0 ? low : low >> shift | load_aligned<u64>(word + 8) << (64 - shift);
  }
  UNQUANT_SHARED static Vec8 unpack(const Slice& slice, Raw raw) {
    const bool is_signed = slice.coding.element == Element::signed_byte;
    if (is_signed) raw ^= 0x8080'8080'8080'8080;
    const u32 bits = slice.coding.bits;
    Vec8 values;
    UNQUANT_UNROLL
    for (u32 i = 0; i < 8; ++i) {
      const auto four = static_cast<u32>(raw >> (i / 4 * 4 * bits));
      values.at[i] = whole_number(four >> (i % 4 * bits) & ((1U << bits) - 1),
                                  is_signed ? 128 : slice.coding.offset);
    }
    return values;
  }
};

}  // namespace unquant::cuda
