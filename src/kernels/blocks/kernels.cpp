// The SIMD kernels for blocks, in two steps that meet in the first-level cache.
//
// The 25 types differ only in where their bits lie. So each has a short function that unpacks a
// run of blocks to bytes and F32 scales, and one loop for each output type does the arithmetic.
#include <algorithm>
#include <cassert>

#include "kernels/blocks/blocks.h"
#include "kernels/cpu/builds.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/blocks/kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/blocks/unpack-inl.h"
#include "kernels/cpu/transpose-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {
namespace {

using unpack::group;

/// Long enough that the first stores have reached the cache when they are loaded in another width.
constexpr u64 run_values = 1024;

/// What is written at a time: the shortest block.
constexpr u64 stretch = 32;

struct Unpacked {
  alignas(64) u8 codes[run_values];
  alignas(64) float scales[run_values / group + lanes];
  alignas(64) float biases[run_values / group + lanes];
};

/// What the unpacked bytes are.
enum class Form : u8 { integers, integers_and_biases, high_bytes_of_f16 };

struct Unpacker {
  void (*run)(const u8* blocks, u64 count, Unpacked& to);
  Form form = Form::integers;
};

template <BlockKind kind, void (*unpack_block)(const u8*, unpack::Place)>
void unpack_run(const u8* HWY_RESTRICT blocks, u64 count, Unpacked& to) {
  constexpr BlockType type = *find_block_type(static_cast<u32>(kind));
  for (u64 i = 0; i < count; ++i) {
    const u64 at = i * type.values;
    unpack_block(blocks + i * type.bytes,
                 {to.codes + at, to.scales + at / group, to.biases + at / group});
  }
}

Unpacker unpacker_for(BlockKind kind) {
  using enum BlockKind;
  constexpr Form biased = Form::integers_and_biases;
  switch (kind) {
    case Q4_0: return {unpack_run<Q4_0, unpack::q4_0>};
    case Q4_1: return {unpack_run<Q4_1, unpack::q4_1>, biased};
    case Q5_0: return {unpack_run<Q5_0, unpack::q5_0>};
    case Q5_1: return {unpack_run<Q5_1, unpack::q5_1>, biased};
    case Q8_0: return {unpack_run<Q8_0, unpack::q8_0>};
    case Q1_0: return {unpack_run<Q1_0, unpack::q1_0>};
    case Q2_0: return {unpack_run<Q2_0, unpack::q2_0>};
    case Q2_K: return {unpack_run<Q2_K, unpack::q2_k>, biased};
    case Q3_K: return {unpack_run<Q3_K, unpack::q3_k>};
    case Q4_K: return {unpack_run<Q4_K, unpack::q4_k>, biased};
    case Q5_K: return {unpack_run<Q5_K, unpack::q5_k>, biased};
    case Q6_K: return {unpack_run<Q6_K, unpack::q6_k>};
    case TQ1_0: return {unpack_run<TQ1_0, unpack::tq1_0>};
    case TQ2_0: return {unpack_run<TQ2_0, unpack::tq2_0>};
    case IQ1_S: return {unpack_run<IQ1_S, unpack::iq1_s>};
    case IQ1_M: return {unpack_run<IQ1_M, unpack::iq1_m>};
    case IQ2_XXS: return {unpack_run<IQ2_XXS, unpack::iq2_xxs>};
    case IQ2_XS: return {unpack_run<IQ2_XS, unpack::iq2_xs>};
    case IQ2_S: return {unpack_run<IQ2_S, unpack::iq2_s>};
    case IQ3_XXS: return {unpack_run<IQ3_XXS, unpack::iq3_xxs>};
    case IQ3_S: return {unpack_run<IQ3_S, unpack::iq3_s>};
    case IQ4_NL: return {unpack_run<IQ4_NL, unpack::iq4_nl>};
    case IQ4_XS: return {unpack_run<IQ4_XS, unpack::iq4_xs>};
    case MXFP4: return {unpack_run<MXFP4, unpack::mxfp4>, Form::high_bytes_of_f16};
    case NVFP4: return {unpack_run<NVFP4, unpack::nvfp4>, Form::high_bytes_of_f16};
  }
  __builtin_unreachable();
}

/// One vector of values from `at` on, which lie in one group.
template <Form form, class Tag>
HWY_INLINE hn::Vec<Tag> values_at(Tag tag, const Unpacked& from, u64 at) {
  const auto bytes = hn::LoadU(hn::Rebind<u8, Tag>(), from.codes + at);
  const auto scale = hn::Set(tag, from.scales[at / group]);
  if constexpr (form == Form::high_bytes_of_f16) {
    const auto bits = hn::ShiftLeft<8>(hn::PromoteTo(hn::Rebind<u16, Tag>(), bytes));
    return hn::Mul(hn::PromoteTo(tag, hn::BitCast(hn::Rebind<hwy::float16_t, Tag>(), bits)), scale);
  } else {
    const auto codes =
        hn::PromoteTo(hn::RebindToSigned<Tag>(), hn::BitCast(hn::Rebind<i8, Tag>(), bytes));
    const auto scaled = hn::Mul(hn::ConvertTo(tag, codes), scale);
    if constexpr (form == Form::integers) return scaled;
    return hn::Add(scaled, hn::Set(tag, from.biases[at / group]));
  }
}

/// Rounds to BF16 or F32 and stores, for values that cannot overflow.
template <class Out, class Tag>
HWY_INLINE void store_finite(Tag tag, hn::Vec<Tag> low, hn::Vec<Tag> high,
                             typename Out::Bits* out) {
  constexpr hn::Repartition<typename Out::Bits, Tag> bits;
  const auto first = hn::BitCast(bits, low);
  const auto second = hn::BitCast(bits, high);
  if constexpr (std::is_same_v<Out, F32>) {
    hn::StoreU(first, bits, out);
    hn::StoreU(second, bits, out + hn::MaxLanes(tag));
  } else {
    // Rounding to even adds 0x7FFF, and 1 if odd, to the bits that go. An average adds the 1 that
    // is missing here, and has the carry in its top bit.
    const auto kept = hn::ConcatOdd(bits, second, first);
    const auto addend = hn::OrAnd(hn::Set(bits, 0x7FFE), kept, hn::Set(bits, 1));
    const auto halved = hn::AverageRound(hn::ConcatEven(bits, second, first), addend);
    hn::StoreU(hn::Add(kept, hn::ShiftRight<15>(halved)), bits, out);
  }
}

/// Writes the stretches from `first` up to `end`. Returns whether all their values are finite.
template <class Out, Form form>
bool write_stretches(const Unpacked& from, u64 first, u64 end, typename Out::Bits* out) {
  if constexpr (std::is_same_v<Out, F16> || form == Form::high_bytes_of_f16) {
    Rounder<Out> rounder;
    for (u64 n = first; n < end; ++n, out += stretch) {
      HWY_UNROLL(4)
      for (u64 i = 0; i < stretch; i += step) {
        rounder.store({values_at<form>(floats, from, n * stretch + i),
                       values_at<form>(floats, from, n * stretch + i + lanes)},
                      out + i);
      }
    }
    return rounder.all_finite();
  } else {
    // A byte times an F16 times a byte is far within the range of BF16. Not watching for overflow
    // saves a third of the instructions, and vectors of a whole group half of the rest.
    constexpr hn::CappedTag<float, group> widest;
    constexpr u64 width = hn::MaxLanes(widest);
    for (u64 n = first; n < end; ++n, out += stretch) {
      HWY_UNROLL(4)
      for (u64 i = 0; i < stretch; i += 2 * width) {
        store_finite<Out>(widest, values_at<form>(widest, from, n * stretch + i),
                          values_at<form>(widest, from, n * stretch + i + width), out + i);
      }
    }
    return true;
  }
}

template <class Out>
class BlockDecoder {
 public:
  using Bits = typename Out::Bits;

  explicit BlockDecoder(const Slice& slice)
      : slice_(slice), unpacker_(unpacker_for(static_cast<BlockKind>(slice.coding.block_type))) {}

  bool decode(const Rect& rect, Bits* out) {
    if (slice_.transposed) {
      decode_transposed(rect, out);
    } else if (rect.column == 0 && rect.columns % slice_.coding.block_values == 0 &&
               packed_bytes(slice_.coding, rect.columns) == slice_.pitch) {
      decode_row(rect.row, 0, rect.size(), out);  // Rows that follow each other are as good as one.
    } else {
      decode_rows(rect, out, rect.columns);
    }
    return finite_;
  }

 private:
  void decode_transposed(const Rect& rect, Bits* out) {
    HWY_ALIGN Bits tile[tile_rows * tile_columns];
    for (u64 c = 0; c < rect.columns; c += tile_columns) {
      for (u64 r = 0; r < rect.rows; r += tile_rows) {
        const Rect part{rect.row + r, rect.column + c, std::min(tile_rows, rect.rows - r),
                        std::min(tile_columns, rect.columns - c)};
        decode_rows(part, tile, tile_columns);
        transpose_tile(tile, part.rows, part.columns, out + c * rect.rows + r, rect.rows);
      }
    }
  }

  void decode_rows(const Rect& rect, Bits* out, u64 pitch) {
    for (u64 r = 0; r < rect.rows; ++r)
      decode_row(rect.row + r, rect.column, rect.column + rect.columns, out + r * pitch);
  }

  void decode_row(u64 row, u64 begin, u64 end, Bits* out) {
    // Every block's length is a power of two, and dividing would take as long as a short row.
    const int shift = std::countr_zero(slice_.coding.block_values);
    const u8* blocks = slice_.codes + row * slice_.pitch;
    for (u64 at = begin >> shift << shift; at < end; at += run_values) {
      const u64 first = std::max(at, begin) - at;
      const u64 stop = std::min(end - at, run_values);
      unpacker_.run(blocks + (at >> shift) * (slice_.coding.bits / 8), ((stop - 1) >> shift) + 1,
                    unpacked_);
      write(first, stop, out + (at + first - begin));
    }
  }

  /// Values [first, stop) of those that are unpacked.
  void write(u64 first, u64 stop, Bits* out) {
    const u64 end = ceil_div(stop, stretch);
    if (slice_.scales) {
      for (u64 g = 0; g < end * stretch / group; ++g) unpacked_.scales[g] *= *slice_.scales;
    }
    const bool ragged = (first | stop) % stretch != 0;
    finite_ &= writer()(unpacked_, first / stretch, end, ragged ? whole_stretches_ : out);
    if (ragged) std::copy_n(whole_stretches_ + first % stretch, stop - first, out);
  }

  auto writer() const {
    switch (unpacker_.form) {
      case Form::integers: return write_stretches<Out, Form::integers>;
      case Form::integers_and_biases: return write_stretches<Out, Form::integers_and_biases>;
      default: return write_stretches<Out, Form::high_bytes_of_f16>;
    }
  }

  Unpacked unpacked_;
  Bits whole_stretches_[run_values];
  const Slice& slice_;
  Unpacker unpacker_;
  bool finite_ = true;
};

}  // namespace

bool decode_block_slice(const Slice& slice, const Rect& rect, DType dtype, void* out) {
  assert(slice.coding.packing == Packing::blocks && !slice.biases && !slice.zeros);
  assert(!slice.scales || slice.coding.block_type == static_cast<u32>(BlockKind::NVFP4));
  assert(!find_bad_block_scale(slice, rect));
  if (rect.size() == 0) return true;
  if (dtype == DType::BF16) return BlockDecoder<Bf16>(slice).decode(rect, static_cast<u16*>(out));
  if (dtype == DType::F16) return BlockDecoder<F16>(slice).decode(rect, static_cast<u16*>(out));
  return BlockDecoder<F32>(slice).decode(rect, static_cast<u32*>(out));
}

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace unquant {

BlockKernel block_kernel(std::string_view isa) {
  return choose_build<BlockKernel>(isa, UNQUANT_BUILDS(decode_block_slice));
}

}  // namespace unquant
#endif
