// The kernels for a weight that has no reference, on vectors.

// Highway's include guard, which lets the file in once for each instruction set.
#if defined(UNQUANT_KERNELS_ENCODE_ROUNDING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef UNQUANT_KERNELS_ENCODE_ROUNDING_INL_H
#undef UNQUANT_KERNELS_ENCODE_ROUNDING_INL_H
#else
#define UNQUANT_KERNELS_ENCODE_ROUNDING_INL_H
#endif

#include <hwy/highway.h>

#include <bit>

#include "kernels/encode/elements-inl.h"
#include "kernels/encode/moves-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::encode::HWY_NAMESPACE {

/// For a search, so many groups are transposed at a time, which puts each in a lane of its own.
/// Their peaks, scales and errors then need no step across lanes.
constexpr u64 groups_at_once = 64;

/// Scales of one group in each lane.
struct LaneScales {
  Floats value;
  Ints code;  ///< Of an E4M3 or E8M0 scale.
};

template <class Type, u64 pitch = groups_at_once>
class GroupLanes {
 public:
  HWY_INLINE GroupLanes(const u8* values, u64 length) : values_(values), length_(length) {}

  HWY_INLINE Floats operator[](u64 index) const {
    return load_values<Type>(values_, index * pitch);
  }

  /// For many passes, it is quicker to widen the elements once.
  HWY_INLINE GroupLanes<F32, lanes> widen_into(float* room, bool drops_signs) const {
    for (u64 i = 0; i < length_; ++i)
      hn::Store(drops_signs ? hn::Abs((*this)[i]) : (*this)[i], floats, room + i * lanes);
    return {reinterpret_cast<const u8*>(room), length_};
  }

  /// The bits of the largest magnitude, or of a NaN.
  HWY_INLINE Ints peak() const {
    Ints even = hn::Zero(ints);
    Ints odd = even;
    for (u64 i = 0; i < length_; i += 2) {
      even = hn::Max(even, magnitudes((*this)[i]));
      odd = hn::Max(odd, magnitudes((*this)[i + 1]));
    }
    return hn::Max(even, odd);
  }

  /// The element of largest magnitude, and the positive one on a tie.
  HWY_INLINE Floats extreme(Floats peak) const {
    Floats most = hn::Zero(floats);
    for (u64 i = 0; i < length_; ++i) most = hn::Max(most, (*this)[i]);
    return hn::IfThenElse(hn::Eq(most, peak), peak, hn::Neg(peak));
  }

  /// The fourth powers of what `miss` gives for the elements, summed in the order of the plain
  /// kernel.
  HWY_INLINE Floats error(const auto& miss) const {
    const u64 eighth = length_ / 8;
    const auto one = [&](u64 index) HWY_ATTR {
      const Floats off = miss((*this)[index]);
      const Floats square = hn::Mul(off, off);
      return hn::Mul(square, square);
    };
    const auto two = [&](u64 i) HWY_ATTR { return hn::Add(one(i), one(i + 4 * eighth)); };
    const auto four = [&](u64 i) HWY_ATTR { return hn::Add(two(i), two(i + 2 * eighth)); };
    Floats sums[longest_short_group / 8];
    u64 done = 0;
    do sums[done] = hn::Add(four(done), four(done + eighth));
    while (++done < eighth);
    for (u64 count = eighth / 2; count > 0; count /= 2) {
      for (u64 i = 0; i < count; ++i) sums[i] = hn::Add(sums[i], sums[i + count]);
    }
    return sums[0];
  }

 private:
  const u8* values_;
  u64 length_;
};

/// Rounds to the scales' type, but never to zero.
HWY_INLINE Floats as_scale(DType dtype, Floats value) {
  const Floats size = hn::Abs(value);
  const Floats rounded = dtype == DType::F32   ? size
                         : dtype == DType::F16 ? rounded_to<F16>(size)
                                               : rounded_to<Bf16>(size);
  return hn::CopySignToAbs(hn::Max(rounded, hn::Set(floats, least_scale(dtype))), value);
}

template <class Type, class Codes>
class ScaleChooser {
 public:
  HWY_INLINE explicit ScaleChooser(const NewScales& target)
      : target_(target), alphabet_(target.scheme.alphabet), e4m3_(float_alphabet(Element::e4m3)) {}

  /// The scales that follow from the peaks alone.
  HWY_INLINE LaneScales fit(Floats peak) const {
    const Scheme& scheme = target_.scheme;
    if (scheme.fit == Fit::two_level) return under_global(hn::Max(nearest_code(peak), splat(1)));
    if (scheme.fit == Fit::ratio)
      return unless_blank(peak, {as_scale(target_.dtype, ratio(peak)), hn::Zero(ints)});
    const Ints distance = hn::Sub(as_ints(peak), splat(bits_of(scheme.bound)));
    const Ints code = hn::Max(hn::Add(hn::ShiftRight<23>(distance), splat(128)), hn::Zero(ints));
    return unless_blank(peak, {as_floats(hn::Max(hn::ShiftLeft<23>(code), splat(1U << 22))), code});
  }

  HWY_INLINE LaneScales choose(const GroupLanes<Type>& groups, Floats peak) const {
    if (!target_.scheme.searches) return fit(peak);
    if constexpr (is_integer) {
      const Floats opposite = hn::Neg(groups.extreme(peak));
      return unless_blank(peak, search(groups, [&](size_t i) HWY_ATTR {
                            const Floats scale =
                                hn::Div(opposite, hn::Set(floats, searched_tops[i]));
                            return LaneScales{as_scale(target_.dtype, scale), hn::Zero(ints)};
                          }));
    } else {
      const Ints nearest = nearest_code(peak);
      return search(groups, [&](size_t i) HWY_ATTR {
        const Ints code = hn::Add(nearest, hn::Set(ints, searched_steps[i]));
        return under_global(hn::Min(hn::Max(code, splat(least_searched_code)), splat(0x7E)));
      });
    }
  }

 private:
  /// Integers are searched under one level of scales. Floats are searched under two, which are
  /// positive, so the signs of their values make no difference.
  static constexpr bool is_integer = std::is_same_v<Codes, IntegerCodes>;

  HWY_INLINE Floats ratio(Floats peak) const {
    return hn::Div(peak, hn::Set(floats, target_.scheme.alphabet.top));
  }

  HWY_INLINE Ints nearest_code(Floats peak) const {
    return e4m3_.nearest(hn::Mul(hn::Set(floats, target_.global), ratio(peak))).code;
  }

  HWY_INLINE LaneScales under_global(Ints code) const {
    return {hn::Div(e4m3_.value(code), hn::Set(floats, target_.global)), code};
  }

  static HWY_INLINE LaneScales unless_blank(Floats peak, const LaneScales& scales) {
    const Mask is_blank = is_zero(peak);
    return {hn::IfThenElse(is_blank, hn::Set(floats, blank_scale), scales.value),
            hn::IfThenElse(for_ints(is_blank), splat(bits_of(blank_scale) >> 23), scales.code)};
  }

  HWY_INLINE Floats error(const GroupLanes<F32, lanes>& groups, Floats scale) const {
    // A quotient of two floats of at most 16 bits is either a tie, where both codes miss by as
    // much, or so far from one that a reciprocal finds the same code. A code times such a scale is
    // exact, too. The global scale of a search is a power of two, which changes neither fact.
    if (!std::is_same_v<Type, F32> && target_.dtype != DType::F32) {
      const Floats size = hn::Max(hn::Abs(scale), hn::Set(floats, 0x1p-126F));
      const Floats inverse = hn::CopySignToAbs(hn::Div(hn::Set(floats, 1), size), scale);
      return groups.error([&](Floats x) HWY_ATTR {
        return hn::NegMulAdd(alphabet_.nearest_to_product(x, inverse), scale, x);
      });
    }
    return groups.error([&](Floats x) HWY_ATTR {
      return hn::Sub(x, hn::Mul(alphabet_.nearest(hn::Div(x, scale)).value, scale));
    });
  }

  HWY_INLINE LaneScales search(const GroupLanes<Type>& narrow, const auto& candidate) const {
    alignas(64) float room[longest_short_group * lanes];
    const auto groups = narrow.widen_into(room, !is_integer);
    LaneScales best = candidate(0);
    Floats least = error(groups, best.value);
    for (size_t i = 1; i < searched_tops.size(); ++i) {
      const LaneScales next = candidate(i);
      const Floats loss = error(groups, next.value);
      const Mask wins = hn::Lt(loss, least);
      best = {hn::IfThenElse(wins, next.value, best.value),
              hn::IfThenElse(for_ints(wins), next.code, best.code)};
      least = hn::IfThenElse(wins, loss, least);
    }
    return best;
  }

  const NewScales& target_;
  Codes alphabet_;
  FloatCodes<true> e4m3_;
};

HWY_INLINE void store_scales(const LaneScales& scales, const NewScales& target, u64 cell) {
  constexpr hn::Rebind<u16, FloatTag> shorts;
  hn::StoreU(scales.value, floats, target.values + cell);
  u8* to = target.stored + cell * dtype_width(target.dtype);
  if (target.dtype == DType::F32) {
    hn::StoreU(scales.value, floats, reinterpret_cast<float*>(to));
  } else if (target.dtype == DType::F16) {
    hn::StoreU(hn::BitCast(shorts, hn::DemoteTo(halves, scales.value)), shorts,
               reinterpret_cast<u16*>(to));
  } else if (target.dtype == DType::BF16) {
    hn::StoreU(hn::TruncateTo(shorts, hn::ShiftRight<16>(hn::BitCast(words, scales.value))), shorts,
               reinterpret_cast<u16*>(to));
  } else {
    store_codes(scales.code, to);
  }
}

/// The bits of the peak of a group of 16-bit values in each lane, without transposing them.
template <class Type>
HWY_INLINE Ints peaks_in_place(const u8* values, u64 length) {
  return widened_peaks<Type>(length == 16   ? folded_peaks<8>(values)
                             : length == 32 ? folded_peaks<16>(values)
                                            : folded_peaks<longest_short_group / 2>(values));
}

template <class Type, class Codes>
HWY_FLATTEN bool try_scales_as(const Tile tile, const NewScales target) {
  constexpr u64 width = sizeof(typename Type::Bits);
  const u64 length = tile.block_columns;
  const ScaleChooser<Type, Codes> chooser(target);
  const Ints limit = splat(bits_of(most_for_scales(target)));
  const bool needs_only_peaks = width == 2 && !target.scheme.searches &&
                                (length == 16 || length == 32 || length == longest_short_group);
  const u64 in_row = tile.columns / length;
  alignas(64) u8 transposed[longest_short_group * groups_at_once * width];
  for (u64 row = 0; row < tile.rows; ++row) {
    u64 first = 0;
    for (; needs_only_peaks && first + lanes <= in_row; first += lanes) {
      const Ints peak = peaks_in_place<Type>(tile.values[row] + first * length * width, length);
      if (!hn::AllFalse(ints, hn::Gt(peak, limit))) return false;
      store_scales(chooser.fit(as_floats(peak)), target, row * in_row + first);
    }
    for (; first < in_row; first += groups_at_once) {
      const u64 count = std::min(groups_at_once, in_row - first);
      if (count < groups_at_once) std::memset(transposed, 0, length * groups_at_once * width);
      const u8* values = tile.values[row] + first * length * width;
      prefetch_values(values, count * length * width);
      transpose(width, {values, length * width}, count, length,
                {transposed, groups_at_once * width});
      for (u64 lane = 0; lane < count; lane += lanes) {
        const GroupLanes<Type> groups(transposed + lane * width, length);
        const Ints peak = groups.peak();
        if (!hn::AllFalse(ints, hn::Gt(peak, limit))) return false;
        store_scales(chooser.choose(groups, as_floats(peak)), target, row * in_row + first + lane);
      }
    }
  }
  return true;
}

/// Two vectors of values, as neighbours that share a word.
struct Neighbours {
  Floats even;
  Floats odd;
};

template <class Type, bool drops_signs>
HWY_INLINE Neighbours load_neighbours(const u8* values, u64 column) {
  if constexpr (std::is_same_v<Type, Bf16>) {
    const Ints both = drops_signs ? hn::BitCast(ints, narrow_magnitudes(values, column))
                                  : unquant::HWY_NAMESPACE::load_bytes(ints, values + 2 * column);
    return {as_floats(hn::ShiftLeft<16>(both)), as_floats(hn::And(both, splat(0xFFFF'0000)))};
  } else {
    const Floats low = load_values<Type>(values, column);
    const Floats high = load_values<Type>(values, column + lanes);
    const Neighbours x{hn::ConcatEven(floats, high, low), hn::ConcatOdd(floats, high, low)};
    return drops_signs ? Neighbours{hn::Abs(x.even), hn::Abs(x.odd)} : x;
  }
}

/// The top 16 bits of each value, which hold its sign.
template <class Type>
HWY_INLINE ValueBits load_tops(const u8* values, u64 column) {
  using unquant::HWY_NAMESPACE::load_bytes;
  if constexpr (!std::is_same_v<Type, F32>) return load_bytes(value_bits, values + 2 * column);
  return hn::ConcatOdd(value_bits, load_bytes(value_bits, values + 4 * (column + lanes)),
                       load_bytes(value_bits, values + 4 * column));
}

template <int bits>
HWY_INLINE void store_narrow_codes(ValueBits codes, u8* row, u64 column) {
  if constexpr (bits == 8) {
    constexpr hn::Rebind<u8, decltype(value_bits)> bytes;
    hn::StoreU(hn::DemoteTo(bytes, codes), bytes, row + column);
  } else {
    const Ints both = hn::BitCast(ints, codes);
    store_codes(hn::Or(both, hn::ShiftRight<12>(both)), row + column / 2);
  }
}

/// The tile's rows are pairs of vectors. Its groups begin at multiples of 16 columns, and their
/// length is a power of two unless they span its rows.
template <class Type, class Codes, int bits>
HWY_FLATTEN Tally round_as(const Tile tile, const Rows<u8> codes) {
  const Codes alphabet(tile.alphabet);
  const int shift = static_cast<int>(std::bit_width(tile.block_columns - 1));
  Tally tally{tile.rows * tile.columns};
  for (u64 row = 0; row < tile.rows; ++row) {
    const u8* values = tile.values[row];
    const float* scales = tile.scales + tile.first_cell_of(row);
    u8* out = codes[row];
    const auto scale_at = [&](u64 column) HWY_ATTR {
      return hn::Set(floats, scales[(column + tile.column_phase) >> shift]);
    };
    const auto part_of = [&](Floats x, Floats scale, Floats& squares, Floats& errors) HWY_ATTR {
      const Nearest nearest = alphabet.round(hn::Div(x, scale));
      const Floats off = hn::MulSub(nearest.value, scale, x);
      squares = hn::MulAdd(x, x, squares);
      errors = hn::MulAdd(off, off, errors);
      return nearest.code;
    };
    // With two of each sum, a vector need not wait for the one before it.
    const Floats zero = hn::Zero(floats);
    Floats squares[]{zero, zero};
    Floats errors[]{zero, zero};
    for (u64 column = 0; column < tile.columns; column += narrow_lanes) {
      Floats scale = scale_at(column);
      if (narrow_lanes > 16) scale = hn::ConcatUpperLower(floats, scale_at(column + lanes), scale);
      const auto [even, odd] = load_neighbours<Type, Codes::rounds_magnitudes>(values, column);
      const Ints low = part_of(even, scale, squares[0], errors[0]);
      const Ints high = hn::ShiftLeft<16>(part_of(odd, scale, squares[1], errors[1]));
      const ValueBits parts =
          hn::OddEven(hn::BitCast(value_bits, high), hn::BitCast(value_bits, low));
      store_narrow_codes<bits>(alphabet.complete(parts, load_tops<Type>(values, column)), out,
                               column);
    }
    tally.value_squares += hn::GetLane(hn::SumOfLanes(floats, hn::Add(squares[0], squares[1])));
    tally.error_squares += hn::GetLane(hn::SumOfLanes(floats, hn::Add(errors[0], errors[1])));
  }
  return tally;
}

}  // namespace unquant::encode::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
#endif
