// Decoding by table lookup, for the commonest formats.
//
// A 4-bit code has sixteen values, so under one scale it has sixteen possible results. They are
// computed and rounded once, and kept as two 16-byte tables: the results' low bytes and their high
// bytes. A byte shuffle then looks up a whole vector of codes in each, in a third of the
// instructions that widening, multiplying and rounding take.
//
// Building a table costs as much as decoding sixteen codes. So it pays where groups are long, or
// where scales repeat: MXFP4 and NVFP4 scales are bytes, and a block scale serves 128 rows. For
// those, each thread keeps its recent tables. A scale that a table cannot serve sends the chunk to
// the computing kernel.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_CPU_LOOKUP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_CPU_LOOKUP_INL_H
#undef UNQUANT_KERNELS_CPU_LOOKUP_INL_H
#else
#define UNQUANT_KERNELS_CPU_LOOKUP_INL_H
#endif

#include <cmath>
#include <memory>

#include "kernels/cpu/vectors-inl.h"
#include "kernels/slice.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::HWY_NAMESPACE {

/// The values of sixteen codes, before any scale.
struct CodeValues {
  float values[16];

  CodeValues(float (*value_of)(u32), u32 first_code) {
    for (u32 i = 0; i < 16; ++i) values[i] = value_of(first_code + i);
  }
};

/// Sixteen 16-bit results, split into the two byte tables that a shuffle can use.
struct LookupTable {
  alignas(16) u8 low[16];
  alignas(16) u8 high[16];

  /// Returns whether all are finite.
  template <class Out>
  HWY_INLINE bool fill(const CodeValues& codes, Floats scale) {
    HWY_ALIGN u16 results[16];
    Rounder<Out> rounder;
    for (u64 i = 0; i < 16; i += step) {
      const float* values = codes.values + i;
      rounder.store(Pair{hn::LoadU(floats, values), hn::LoadU(floats, values + lanes)} * scale,
                    results + i);
    }
    split(results);
    return rounder.all_finite();
  }

  HWY_INLINE void split(const u16* results) {
    constexpr hn::Full128<u8> table;
    const auto* both = reinterpret_cast<const u8*>(results);
    const auto first = hn::Load(table, both);
    const auto second = hn::Load(table, both + 16);
    hn::Store(hn::ConcatEven(table, second, first), table, low);
    hn::Store(hn::ConcatOdd(table, second, first), table, high);
  }
};

/// A thread's recent tables, by scale. Formats with small groups have few distinct scales, and
/// those with blocks repeat them row after row.
template <class Builder>
class TableCache {
 public:
  using Tables = typename Builder::Tables;

  static TableCache& of_this_thread() {
    thread_local const auto cache = std::make_unique<TableCache>();
    return *cache;
  }

  /// Clears `usable` if `scale` has no tables.
  HWY_INLINE const Tables& find(const float& scale, bool& usable) {
    const u64 key = load_unaligned<u32>(&scale);
    const u64 slot = key * 0x9E37'79B9'7F4A'7C15 >> (64 - slot_bits);
    if (HWY_UNLIKELY(keys_[slot] != key + 1)) {
      const bool filled = builder_.fill(tables_[slot], scale);
      keys_[slot] = filled ? key + 1 : 0;
      usable &= filled;
    }
    return tables_[slot];
  }

 private:
  // Twice the 256 values of a one-byte scale, and at most 32 KiB, to stay in the first-level cache.
  static constexpr u32 slot_bits = 9;

  u64 keys_[1 << slot_bits]{};  // A scale's bits plus one, or 0.
  Tables tables_[1 << slot_bits]{};
  Builder builder_;
};

/// What the steps below share. They take `most` codes at a time, or a vector's worth if less.
template <u64 most>
class LookupStep {
 public:
  using Bits = u16;
  static constexpr hn::CappedTag<u8, most> bytes{};
  static constexpr u64 width = hn::MaxLanes(bytes);

  using Bytes = hn::Vec<hn::CappedTag<u8, most>>;

 protected:
  static HWY_INLINE Bytes look_up(const u8* table, Bytes indexes) {
    return hn::TableLookupBytes(hn::LoadDup128(bytes, table), indexes);
  }
  static HWY_INLINE void store(Bytes low, Bytes high, u16* out) {
    hn::StoreInterleaved2(low, high, bytes, reinterpret_cast<u8*>(out));
  }

  static HWY_INLINE void store_results(Bytes codes, const LookupTable& table, u16* out) {
    store(look_up(table.low, codes), look_up(table.high, codes), out);
  }
};

/// For nibbles whose groups are long, and have scales that seldom repeat. On entering a group it
/// has `Computing`, the step for their format, decode one of each code.
template <class Computing>
class GroupLookup : public LookupStep<32> {
 public:
  HWY_INLINE explicit GroupLookup(const Slice& slice)
      : computing_(slice), is_high_first_(slice.coding.packing == Packing::high_first) {}

  HWY_INLINE void enter(const Slice& slice, u64 cell) {
    const u64 all_codes = is_high_first_ ? 0xEFCD'AB89'6745'2301 : 0xFEDC'BA98'7654'3210;
    HWY_ALIGN u16 results[16];
    computing_.enter(slice, cell);
    for (u64 i = 0; i < 16; i += step)
      computing_.decode(reinterpret_cast<const u8*>(&all_codes), i, results + i);
    table_.split(results);
  }
  HWY_INLINE void decode(const u8* row, u64 column, u16* out) const {
    store_results(load_nibbles(bytes, row + column / 2, is_high_first_), table_, out);
  }
  /// For codes that each take the low or the high half of a byte of their own.
  HWY_INLINE void decode_halves(const u8* from, bool are_high, u16* out) const {
    const Bytes both = hn::LoadU(bytes, from);
    store_results(are_high ? hn::ShiftRight<4>(both) : hn::And(both, hn::Set(bytes, 15)), table_,
                  out);
  }
  HWY_INLINE bool succeeded() const { return computing_.succeeded(); }

 private:
  Computing computing_;
  bool is_high_first_;
  LookupTable table_{};
};

/// A step that finds its tables in the thread's cache.
template <class Builder, u64 most>
class CachedLookup : public LookupStep<most> {
 public:
  HWY_INLINE void enter(const float& scale) { tables_ = &cache_.find(scale, usable_); }
  HWY_INLINE void enter(const Slice& slice, u64 cell) { enter(slice.scales[cell]); }

 protected:
  TableCache<Builder>& cache_ = TableCache<Builder>::of_this_thread();
  const typename Builder::Tables* tables_ = nullptr;
  bool usable_ = true;
};

template <class Out>
struct E2m1Builder {
  using Tables = LookupTable;
  CodeValues codes{e2m1_value, 0};

  HWY_INLINE bool fill(Tables& tables, float scale) const {
    return tables.fill<Out>(codes, hn::Set(floats, scale));
  }
};

/// For codes that have the low nibble first.
template <class Out, u64 most>
struct E2m1Lookup : CachedLookup<E2m1Builder<Out>, most> {
  HWY_INLINE explicit E2m1Lookup(const Slice&) {}
  HWY_INLINE void decode(const u8* row, u64 column, u16* out) const {
    this->store_results(load_nibbles(this->bytes, row + column / 2, false), *this->tables_, out);
  }
  HWY_INLINE bool succeeded() const { return this->usable_; }
};

/// E4M3 has 128 magnitudes, but two tables suffice. From code 16 up, adding 16 to a code multiplies
/// its value by four, and that adds one to the high byte of the rounded BF16 result.
struct E4m3Builder {
  struct Tables {
    LookupTable smallest;
    LookupTable next;
  };
  CodeValues smallest{e4m3_value, 0};
  CodeValues next{e4m3_value, 16};

  HWY_INLINE bool fill(Tables& tables, float scale) const {
    tables.smallest.fill<Bf16>(smallest, hn::Set(floats, scale));
    tables.next.fill<Bf16>(next, hn::Set(floats, scale));
    // Within this range no product is subnormal or overflows, so all round alike.
    return std::abs(scale) > 0x1p-100F && std::abs(scale) < 0x1p100F;
  }
};

class E4m3ToBf16Lookup : public CachedLookup<E4m3Builder, 32> {
 public:
  HWY_INLINE explicit E4m3ToBf16Lookup(const Slice&) : peak_(hn::Zero(bytes)) {}

  struct Results {
    Bytes low;
    Bytes high;
  };

  HWY_INLINE Results results(Bytes codes) {
    // What a code's top four bits add to the high byte.
    alignas(16) static constexpr u8 rises[16] = {0,    0,    1,    2,    3,    4,    5,    6,
                                                 0x80, 0x80, 0x81, 0x82, 0x83, 0x84, 0x85, 0x86};
    const Bytes magnitudes = hn::And(codes, hn::Set(bytes, 0x7F));
    peak_ = hn::Max(peak_, magnitudes);
    const Bytes index = hn::And(codes, hn::Set(bytes, 15));
    const auto small = hn::Eq(magnitudes, index);
    const auto& [smallest, next] = *tables_;
    const Bytes low = hn::IfThenElse(small, look_up(smallest.low, index), look_up(next.low, index));
    const Bytes high =
        hn::IfThenElse(small, look_up(smallest.high, index), look_up(next.high, index));
    return {low, hn::Add(high, look_up(rises, hn::ShiftRight<4>(codes)))};
  }

  HWY_INLINE void decode(const u8* row, u64 column, u16* out) {
    const auto [low, high] = results(hn::LoadU(bytes, row + column));
    store(low, high, out);
  }

  HWY_INLINE bool succeeded() const {
    constexpr u8 nan_code = 0x7F;
    return usable_ && hn::AllFalse(bytes, hn::Eq(peak_, hn::Set(bytes, nan_code)));
  }

 private:
  Bytes peak_;
};

}  // namespace unquant::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
