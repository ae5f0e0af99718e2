// The kernels of kernels.h, on vectors.
//
// Unlike the decoders these use the widest vectors there are, since arithmetic bounds them and not
// memory. Sixteen lanes still never straddle a group of 16.
#include <utility>

#include "kernels/cpu/builds.h"
#include "kernels/encode/kernels.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/encode/vector_kernels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/encode/elements-inl.h"
#include "kernels/encode/moves-inl.h"
#include "kernels/encode/rounding-inl.h"
#include "kernels/encode/uniform-inl.h"

#if UNQUANT_TARGET_HAS_KERNELS
HWY_BEFORE_NAMESPACE();
namespace unquant::encode::HWY_NAMESPACE {
namespace {

/// Where groups are single columns, each lane has a cell of its own. Calls `on_vector(column,
/// cell)` where it can, and `on_run(run, cell)` for each element of the rest.
HWY_INLINE void for_each_lane_group(const Tile& tile, u64 row, const float* divisors,
                                    const auto& on_vector, const auto& on_run) {
  const u64 first = tile.first_cell_of(row);
  for (u64 column = 0; column < tile.columns;) {
    if (column + lanes <= tile.columns &&
        hn::AllFalse(floats, is_zero(hn::LoadU(floats, divisors + first + column)))) {
      on_vector(column, first + column);
      column += lanes;
    } else {
      on_run(Run{row, column, column + 1}, first + column);
      ++column;
    }
  }
}

HWY_INLINE u32 largest_lane(Ints bits) {
  return static_cast<u32>(hn::GetLane(hn::MaxOfLanes(ints, bits)));
}

/// Takes a row's first groups, a vector of them at a time. Returns how many columns they have.
template <class Type, u64 length>
u64 find_short_peaks(const u8* values, u64 columns, u32* peaks) {
  u64 column = 0;
  for (; column + lanes * length <= columns; column += lanes * length, peaks += lanes) {
    prefetch_values(values + 2 * column, 2 * lanes * length);
    const Ints found = widened_peaks<Type>(folded_peaks<length / 2>(values + 2 * column));
    store_words(hn::Max(load_words(peaks), found), peaks);
  }
  return column;
}

/// A tile whose values and groups both run on from row to row, as one long row. Narrow tiles then
/// still fill a vector with groups.
Tile as_one_row(Tile tile) {
  if (tile.block_rows == 1 && tile.column_phase == 0 && tile.block_columns <= tile.columns &&
      tile.grid_pitch * tile.block_columns == tile.columns &&
      tile.values.pitch == tile.columns * dtype_width(tile.dtype))
    tile.columns *= std::exchange(tile.rows, 1);
  return tile;
}

template <class Type>
void find_peaks(const Tile& tile, const Surveys& surveys) {
  constexpr bool is_narrow = !std::is_same_v<Type, F32>;
  const auto on_run = [&](const Run& run, u64 cell) {
    plain::survey_run(tile, run, cell, surveys);
  };
  for (u64 row = 0; row < tile.rows; ++row) {
    const u8* values = tile.values[row];
    if (tile.block_columns == 1) {
      const auto on_vector = [&](u64 column, u64 cell) HWY_ATTR {
        store_words(hn::Max(load_words(surveys.peaks + cell),
                            magnitudes(load_values<Type>(values, column))),
                    surveys.peaks + cell);
      };
      for_each_lane_group(tile, row, tile.scales, on_vector, on_run);
      continue;
    }
    u64 done = 0;
    if (is_narrow && tile.column_phase == 0 &&
        (tile.block_columns == 16 || tile.block_columns == 32)) {
      done = (tile.block_columns == 16
                  ? find_short_peaks<Type, 16>
                  : find_short_peaks<Type, 32>)(values, tile.columns,
                                                surveys.peaks + tile.first_cell_of(row));
    }
    if (done == tile.columns) continue;
    for_each_run(tile, row, [&](Run run, u64 cell) HWY_ATTR {
      if (run.begin < done) return;
      Ints peak = splat(surveys.peaks[cell]);
      if (is_narrow && run.begin + narrow_lanes <= run.end) {
        ValueBits narrow = hn::Zero(value_bits);
        for (; run.begin + narrow_lanes <= run.end; run.begin += narrow_lanes) {
          prefetch_values(values + 2 * run.begin, 2 * narrow_lanes);
          narrow = hn::Max(narrow, narrow_magnitudes(values, run.begin));
        }
        peak = hn::Max(peak, widened_peaks<Type>(hn::BitCast(ints, narrow)));
      }
      for (; run.begin + lanes <= run.end; run.begin += lanes)
        peak = hn::Max(peak, magnitudes(load_values<Type>(values, run.begin)));
      surveys.peaks[cell] = largest_lane(peak);
      if (run.begin < run.end) on_run(run, cell);
    });
  }
}

template <class Type, class Codes>
void survey_as(const Tile& tile, const Surveys& surveys) {
  const Codes alphabet(tile.alphabet);
  const auto on_run = [&](const Run& run, u64 cell) {
    plain::survey_run(tile, run, cell, surveys);
  };
  for (u64 row = 0; row < tile.rows; ++row) {
    const u8* values = tile.values[row];
    const u8* codes = tile.codes[row];
    const auto look = [&](u64 column, Floats scale, Ints& peak, Ints& old_peak,
                          Ints& outsiders) HWY_ATTR {
      const Floats x = load_values<Type>(values, column);
      const Floats r = rounded_to<Type>(hn::Mul(alphabet.value(load_codes(codes, column)), scale));
      const Mask outsider = hn::AndNot(hn::Eq(x, r), alphabet.is_outside(hn::Div(x, scale)));
      peak = hn::Max(peak, magnitudes(x));
      old_peak = hn::Max(old_peak, hn::Min(magnitudes(r), splat(infinity_bits)));
      outsiders = hn::Or(outsiders, hn::IfThenElseZero(for_ints(outsider), splat(1)));
    };
    if (tile.block_columns == 1) {
      const auto on_vector = [&](u64 column, u64 cell) HWY_ATTR {
        Ints peak = load_words(surveys.peaks + cell);
        Ints old_peak = load_words(surveys.old_peaks + cell);
        Ints outsiders = load_words(surveys.outsiders + cell);
        look(column, hn::LoadU(floats, tile.scales + cell), peak, old_peak, outsiders);
        store_words(peak, surveys.peaks + cell);
        store_words(old_peak, surveys.old_peaks + cell);
        store_words(outsiders, surveys.outsiders + cell);
      };
      for_each_lane_group(tile, row, tile.scales, on_vector, on_run);
      continue;
    }
    for_each_run(tile, row, [&](Run run, u64 cell) HWY_ATTR {
      const float scale = tile.scales[cell];
      Ints peak = splat(surveys.peaks[cell]);
      Ints old_peak = splat(surveys.old_peaks[cell]);
      Ints outsiders = hn::Zero(ints);
      for (; scale != 0 && run.begin + lanes <= run.end; run.begin += lanes)
        look(run.begin, hn::Set(floats, scale), peak, old_peak, outsiders);
      surveys.peaks[cell] = largest_lane(peak);
      surveys.old_peaks[cell] = largest_lane(old_peak);
      surveys.outsiders[cell] |= hn::AllTrue(ints, hn::Eq(outsiders, hn::Zero(ints))) ? 0 : 1;
      if (run.begin < run.end) on_run(run, cell);
    });
  }
}

/// What a group, or the group of each lane, is encoded with.
struct Group {
  Floats old_scale;
  Floats new_scale;
  Mask keeps_unchanged;
  Mask counts_clipping;
};

/// Encodes vectors, and keeps their tally in registers.
template <class Type, class Codes>
class VectorEncoder {
 public:
  HWY_INLINE explicit VectorEncoder(const Alphabet& alphabet) : alphabet_(alphabet) {}

  /// Returns the r.
  HWY_INLINE Floats encode(const u8* values, const u8* codes, u8* out, u64 column,
                           const Group& group) {
    const Floats x = load_values<Type>(values, column);
    const Ints old_code = load_codes(codes, column);
    const Floats old_value = alphabet_.value(old_code);
    const Floats r = rounded_to<Type>(hn::Mul(old_value, group.old_scale));
    const Mask kept = hn::And(hn::Eq(x, r), group.keeps_unchanged);

    const Floats quotient = hn::Div(x, group.new_scale);
    const Nearest nearest = alphabet_.nearest(quotient);
    const Ints code = hn::IfThenElse(for_ints(kept), old_code, nearest.code);
    const Floats y = hn::Mul(hn::IfThenElse(kept, old_value, nearest.value), group.new_scale);
    store_codes(code, out + column);

    const Mask clipped = hn::And(alphabet_.is_outside(quotient), group.counts_clipping);
    clipped_ += hn::CountTrue(floats, hn::AndNot(kept, clipped));
    same_codes_ += hn::CountTrue(ints, hn::Eq(code, old_code));
    codes_ += lanes;
    sums_.add(x, r, y);
    return r;
  }

  HWY_INLINE bool is_full() const { return codes_ >= 1024 * lanes; }

  HWY_INLINE void hand_over(Tally& tally) {
    tally += {codes_, codes_ - same_codes_, 0, clipped_};
    codes_ = same_codes_ = clipped_ = 0;
    sums_.hand_over(tally);
  }

 private:
  Codes alphabet_;
  u64 codes_ = 0;
  u64 same_codes_ = 0;
  u64 clipped_ = 0;
  Sums sums_;
};

HWY_INLINE Group group_of(Floats old_scale, Floats new_scale, Ints treatment) {
  const auto lacks = [&](u32 flag) HWY_ATTR {
    return hn::RebindMask(floats, hn::Eq(hn::And(treatment, splat(flag)), hn::Zero(ints)));
  };
  return {old_scale, new_scale, lacks(encode_all), lacks(ignore_clipping)};
}

/// The arguments are copies, so that the compiler knows that no store of a code changes them.
template <class Type, class Codes>
HWY_FLATTEN Outcome encode_as(const Tile tile, const NewCodes target) {
  VectorEncoder<Type, Codes> encoder(tile.alphabet);
  Outcome outcome;
  bool may_be_blank = false;
  const auto on_run = [&outcome, tile, target](const Run& run, u64 cell) {
    plain::encode_run(tile, run, cell, target, outcome);
  };
  for (u64 row = 0; row < tile.rows; ++row) {
    const u8* values = tile.values[row];
    const u8* codes = tile.codes[row];
    u8* out = target.codes[row];
    if (tile.block_columns == 1) {
      may_be_blank = true;
      const auto on_vector = [&](u64 column, u64 cell) HWY_ATTR {
        encoder.encode(
            values, codes, out, column,
            group_of(hn::LoadU(floats, tile.scales + cell), hn::LoadU(floats, target.scales + cell),
                     load_codes(target.treatments, cell)));
      };
      for_each_lane_group(tile, row, target.scales, on_vector, on_run);
    } else {
      for_each_run(tile, row, [&](Run run, u64 cell) HWY_ATTR {
        const float scale = target.scales[cell];
        if (HWY_LIKELY(magnitude_of(scale) != 0 && run.begin + lanes <= run.end)) {
          const Group group = group_of(hn::Set(floats, tile.scales[cell]), hn::Set(floats, scale),
                                       splat(target.treatments[cell]));
          Floats seen = hn::Zero(floats);
          for (; run.begin + lanes <= run.end; run.begin += lanes)
            seen = hn::Or(seen, encoder.encode(values, codes, out, run.begin, group));
          may_be_blank |= hn::AllTrue(floats, is_zero(seen));
        }
        if (HWY_UNLIKELY(run.begin < run.end)) on_run(run, cell);
      });
    }
    if (encoder.is_full()) encoder.hand_over(outcome.tally);
  }
  encoder.hand_over(outcome.tally);
  outcome.may_be_blank |= may_be_blank;
  return outcome;
}

/// Calls `visit` with the structs that stand for the tile's type of values and its codes.
auto with_types(const Tile& tile, const auto& visit) {
  return with_output_type(tile.dtype, [&](auto type) {
    const Alphabet& alphabet = tile.alphabet;
    if (alphabet.is_integer()) return visit(type, std::type_identity<IntegerCodes>());
    if (alphabet.element == Element::e2m1) return visit(type, std::type_identity<NibbleCodes>());
    if (alphabet.lacks_negative_zero()) return visit(type, std::type_identity<FloatCodes<false>>());
    return visit(type, std::type_identity<FloatCodes<true>>());
  });
}

void survey(const Tile& tile, const Surveys& surveys) {
  with_types(tile, [&]<class Type, class Codes>(Type, std::type_identity<Codes>) {
    if (!surveys.old_peaks) return find_peaks<Type>(as_one_row(tile), surveys);
    return survey_as<Type, Codes>(tile, surveys);
  });
}

bool has_only_zeros(const Tile& tile) {
  const u64 bytes = tile.columns * dtype_width(tile.dtype);
  u8 seen = 0;
  for (u64 row = 0; row < tile.rows; ++row) {
    for (u64 i = 0; i < bytes; ++i) seen |= tile.values[row][i];
  }
  return seen == 0;
}

/// Anything that is not finite shows in the sums, and so do squares that F32 cannot hold.
bool is_sound(const Tally& tally, const Tile& tile) {
  return std::isfinite(tally.value_squares + tally.error_squares + tally.update_squares +
                       tally.update_products) &&
         (tally.value_squares > 1e-15 || has_only_zeros(tile));
}

Outcome encode(const Tile& tile, const NewCodes& target) {
  const Outcome outcome =
      with_types(tile, [&]<class Type, class Codes>(Type, std::type_identity<Codes>) {
        if constexpr (!std::is_same_v<Codes, FloatCodes<false>>) {
          if (const auto usual = encode_uniform<Type, Codes>(tile, target)) return *usual;
        }
        return encode_as<Type, Codes>(tile, target);
      });
  return is_sound(outcome.tally, tile) ? outcome : plain::kernels.encode(tile, target);
}

std::optional<Outcome> try_nibbles(const Tile& tile, const NewCodes& target) {
  const std::optional<Outcome> outcome = encode_uniform_nibbles(tile, target);
  return outcome && is_sound(outcome->tally, tile) ? outcome : std::nullopt;
}

/// As `with_types`, for the two kinds of codes that are written without a reference.
auto with_new_types(const Tile& tile, const auto& visit) {
  return with_output_type(tile.dtype, [&](auto type) {
    if (tile.alphabet.is_integer()) return visit(type, std::type_identity<IntegerCodes>());
    return visit(type, std::type_identity<FloatCodes<true>>());
  });
}

bool try_scales(const Tile& tile, const NewScales& target) {
  return target.scheme.fit != Fit::power_covering &&
         with_new_types(tile, [&]<class Type, class Codes>(Type, std::type_identity<Codes>) {
           return try_scales_as<Type, Codes>(as_one_row(tile), target);
         });
}

Outcome round(const Tile& tile, float overflow, u32 bits, Rows<u8> codes) {
  if (tile.columns % narrow_lanes != 0 || tile.column_phase % 16 != 0)
    return plain::kernels.round(tile, overflow, bits, codes);
  const Tally tally =
      with_new_types(tile, [&]<class Type, class Codes>(Type, std::type_identity<Codes>) {
        return (bits == 4 ? round_as<Type, Codes, 4> : round_as<Type, Codes, 8>)(tile, codes);
      });
  // Rounding never doubles a value, so the sum shows that none comes near to overflowing.
  const bool has_room = 2 * std::sqrt(tally.value_squares) < overflow;
  return is_sound(tally, tile) && has_room ? Outcome{tally}
                                           : plain::kernels.round(tile, overflow, bits, codes);
}

}  // namespace

const Kernels* vector_kernels() {
  static constexpr Kernels kernels{survey, encode, try_nibbles, try_scales,
                                   round,  unpack, pack,        transpose};
  return &kernels;
}

}  // namespace unquant::encode::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace unquant::encode {

const Kernels& kernels_for(std::string_view isa) {
  const auto build = choose_build<const Kernels* (*)()>(isa, UNQUANT_BUILDS(vector_kernels));
  return build ? *build() : plain::kernels;
}

}  // namespace unquant::encode
#endif
