#include "kernels/encode/kernels.h"

#include <span>
#include <vector>

#include "kernels/element.h"

namespace unquant::encode::plain {
namespace {

/// An element before it is encoded.
struct Before {
  float x;
  u32 code;
  float r;

  bool changed() const { return x != r; }
};

float value_at(const Tile& tile, u64 row, u64 column) {
  if (tile.dtype == DType::F32) return load_unaligned<float>(tile.values[row] + 4 * column);
  const auto bits = load_unaligned<u16>(tile.values[row] + 2 * column);
  return tile.dtype == DType::F16 ? f16_value(bits) : bf16_value(bits);
}

Before look_at(const Tile& tile, u64 row, u64 column, u64 cell) {
  const u32 code = tile.codes[row][column];
  float r = tile.alphabet.value(code) * tile.scales[cell];
  if (tile.dtype == DType::BF16) r = bf16_value(Bf16::round(r));
  if (tile.dtype == DType::F16) r = f16_value(F16::round(r));
  return {value_at(tile, row, column), code, r};
}

float quotient(float x, float scale) { return scale == 0 ? std::copysign(0.0F, x) : x / scale; }

bool is_outside(const Alphabet& alphabet, float x, float scale) {
  return scale == 0 ? x != 0 : x / scale < alphabet.low || x / scale > alphabet.high;
}

void survey(const Tile& tile, const Surveys& surveys) {
  for (u64 row = 0; row < tile.rows; ++row)
    for_each_run(tile, row,
                 [&](const Run& run, u64 cell) { survey_run(tile, run, cell, surveys); });
}

Outcome encode(const Tile& tile, const NewCodes& target) {
  Outcome outcome;
  for (u64 row = 0; row < tile.rows; ++row) {
    for_each_run(tile, row,
                 [&](const Run& run, u64 cell) { encode_run(tile, run, cell, target, outcome); });
  }
  return outcome;
}

/// The fourth powers of a group's errors, which spare its large weights more than squares would.
/// The upper half of them is added to the lower until one is left, so that every processor has one
/// order.
float error_under(const Alphabet& alphabet, std::span<const float> group, float scale) {
  std::array<float, longest_short_group> errors{};
  for (size_t i = 0; i < group.size(); ++i) {
    const float off = group[i] - alphabet.value(alphabet.nearest(group[i] / scale)) * scale;
    errors[i] = (off * off) * (off * off);
  }
  for (size_t count = group.size() / 2; count > 0; count /= 2) {
    for (size_t i = 0; i < count; ++i) errors[i] += errors[i + count];
  }
  return errors[0];
}

struct TriedScale {
  float value;
  u32 stored;
};

TriedScale tried_scale(const NewScales& target, float extreme, size_t turn) {
  if (target.scheme.fit == Fit::two_level) {
    const Alphabet e4m3 = float_alphabet(Element::e4m3);
    const auto nearest = static_cast<i32>(
        e4m3.nearest(target.global * (std::abs(extreme) / target.scheme.alphabet.top)));
    const auto code =
        static_cast<u32>(std::clamp(nearest + searched_steps[turn], least_searched_code, 0x7E));
    return {e4m3.value(code) / target.global, code};
  }
  const float wanted = extreme == 0 ? blank_scale : -extreme / searched_tops[turn];
  const float scale = std::copysign(std::max(std::abs(wanted), least_scale(target.dtype)), wanted);
  if (target.dtype == DType::F16) return {f16_value(F16::round(scale)), F16::round(scale)};
  if (target.dtype == DType::BF16) return {bf16_value(Bf16::round(scale)), Bf16::round(scale)};
  return {scale, bits_of(scale)};
}

bool try_scales(const Tile& tile, const NewScales& target) {
  if (!target.scheme.searches) return false;
  const u64 width = dtype_width(target.dtype);
  std::vector<float> group(tile.block_columns);
  for (u64 cell = 0; cell < tile.rows * tile.grid_pitch; ++cell) {
    float extreme = 0;
    for (u64 i = 0; i < group.size(); ++i) {
      const float x =
          value_at(tile, cell / tile.grid_pitch, cell % tile.grid_pitch * group.size() + i);
      if (!(std::abs(x) <= most_for_scales(target))) return false;
      if (std::pair(std::abs(x), x) > std::pair(std::abs(extreme), extreme)) extreme = x;
      group[i] = x;
    }
    float least = 0;
    for (size_t turn = 0; turn < searched_tops.size(); ++turn) {
      const TriedScale scale = tried_scale(target, extreme, turn);
      const float error = error_under(tile.alphabet, group, scale.value);
      if (turn > 0 && !(error < least)) continue;
      least = error;
      target.values[cell] = scale.value;
      std::memcpy(target.stored + cell * width, &scale.stored, width);
    }
  }
  return true;
}

Outcome round(const Tile& tile, float overflow, u32 bits, Rows<u8> codes) {
  Outcome outcome{{tile.rows * tile.columns}};
  for (u64 row = 0; row < tile.rows; ++row) {
    for_each_run(tile, row, [&](const Run& run, u64 cell) {
      for (u64 column = run.begin; column < run.end; ++column) {
        const float x = value_at(tile, row, column);
        const u32 code = tile.alphabet.nearest(is_finite(x) ? x / tile.scales[cell] : 0);
        const float y = tile.alphabet.value(code) * tile.scales[cell];
        u8& byte = codes[row][column * bits / 8];
        byte = static_cast<u8>(column * bits % 8 == 0 ? code : byte | code << 4);
        outcome.not_finite |= !is_finite(x);
        outcome.overflows |= !(std::abs(y) < overflow);
        outcome.tally.value_squares += double{x} * x;
        outcome.tally.error_squares += (double{y} - x) * (double{y} - x);
      }
    });
  }
  return outcome;
}

/// The bit of its row at which a code starts.
u64 position_of(const Coding& coding, u64 column) {
  const u64 per_word = 32 / coding.bits;
  if (coding.packing == Packing::whole_words)
    return column / per_word * 32 + column % per_word * coding.bits;
  return (coding.packing == Packing::high_first ? column ^ 1 : column) * coding.bits;
}

std::optional<Outcome> try_nibbles(const Tile& /*tile*/, const NewCodes& /*encoding*/) {
  return std::nullopt;
}

void unpack(const Coding& coding, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to) {
  const Slice slice{.coding = coding, .codes = from.data, .pitch = from.pitch};
  for (u64 r = 0; r < rows; ++r) {
    for (u64 c = 0; c < columns; ++c) to[r][c] = static_cast<u8>(code_at(slice, r, c));
  }
}

void pack(const Coding& coding, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to) {
  for (u64 r = 0; r < rows; ++r) {
    for (u64 c = 0; c < columns; ++c) {
      const u64 position = position_of(coding, c);
      const u32 mask = ((1U << coding.bits) - 1) << position % 8;
      const u32 field = u32{from[r][c]} << position % 8;
      u8* byte = to[r] + position / 8;
      byte[0] = static_cast<u8>((byte[0] & ~mask) | field);
      if (mask > 0xFF) byte[1] = static_cast<u8>((byte[1] & ~(mask >> 8)) | field >> 8);
    }
  }
}

void transpose(u64 width, Rows<const u8> from, u64 rows, u64 columns, Rows<u8> to) {
  for (u64 r = 0; r < rows; ++r) {
    for (u64 c = 0; c < columns; ++c) std::memcpy(to[c] + r * width, from[r] + c * width, width);
  }
}

}  // namespace

bool is_only_rounded(float x, float r) {
  const float change = std::abs(x - r);
  const float in_f16 = f16_value(F16::round(r));
  return change <= 0x1p-24F || change == std::abs(bf16_value(Bf16::round(r)) - r) || x == in_f16 ||
         x == bf16_value(Bf16::round(in_f16));
}

void survey_run(const Tile& tile, const Run& run, u64 cell, const Surveys& surveys) {
  for (u64 column = run.begin; column < run.end; ++column) {
    surveys.peaks[cell] =
        std::max(surveys.peaks[cell], magnitude_of(value_at(tile, run.row, column)));
    if (!surveys.old_peaks) continue;
    const Before before = look_at(tile, run.row, column, cell);
    surveys.old_peaks[cell] =
        std::max(surveys.old_peaks[cell], std::min(magnitude_of(before.r), infinity_bits));
    if (before.changed() && is_outside(tile.alphabet, before.x, tile.scales[cell]))
      surveys.outsiders[cell] = 1;
  }
}

void encode_run(const Tile& tile, const Run& run, u64 cell, const NewCodes& target,
                Outcome& outcome) {
  const Alphabet& alphabet = tile.alphabet;
  const float scale = target.scales[cell];
  const u8 treatment = target.treatments[cell];
  Tally& tally = outcome.tally;
  bool blank = true;
  for (u64 column = run.begin; column < run.end; ++column) {
    const Before before = look_at(tile, run.row, column, cell);
    if (!is_finite(before.x)) {
      outcome.not_finite = true;
      return;
    }
    u32 code = before.code;
    if (before.changed() || (treatment & encode_all)) {
      code = alphabet.nearest(quotient(before.x, scale));
      if (!(treatment & ignore_clipping) && is_outside(alphabet, before.x, scale)) ++tally.clipped;
    }
    target.codes[run.row][column] = static_cast<u8>(code);
    const float decoded = alphabet.value(code) * scale;
    outcome.overflows |= !is_finite(decoded);
    blank &= before.r == 0;

    const double x = before.x;
    const double r = before.r;
    const double y = decoded;
    ++tally.codes;
    if (code != before.code) ++tally.codes_changed;
    tally.value_squares += x * x;
    tally.error_squares += (y - x) * (y - x);
    if (!is_finite(before.r)) continue;
    tally.update_squares += (x - r) * (x - r);
    tally.update_products += (y - r) * (x - r);
  }
  outcome.may_be_blank |= blank;
}

void sample_update(const Tile& tile, UpdateSample& sample) {
  const Alphabet& alphabet = tile.alphabet;
  const auto add_element = [&](const Before& before, float scale) {
    const double x = before.x;
    const double r = before.r;
    if (!is_finite(before.x) || !is_finite(before.r)) return;
    sample.value_squares += x * x;

    if (is_only_rounded(before.x, before.r)) return;

    // What is outside gets a new scale, and so follows its update.
    const bool outside = is_outside(alphabet, before.x, scale);
    const float number = quotient(before.x, scale);
    const double y = outside ? x : alphabet.value(alphabet.nearest(number)) * scale;
    sample.update_squares += (x - r) * (x - r);
    sample.update_products += (y - r) * (x - r);
    if (outside || r == 0) return;
    const double step = double{alphabet.step_at(number)} * scale;
    sample.error_squares += (y - x) * (y - x);
    sample.even_error_squares += step * step / 12;
  };
  for (u64 row = 0; row < tile.rows; ++row) {
    for_each_run(tile, row, [&](const Run& run, u64 cell) {
      for (u64 column = run.begin; column < run.end; ++column)
        add_element(look_at(tile, row, column, cell), tile.scales[cell]);
    });
  }
}

void preview(const Tile& tile, std::vector<Rounded>& found) {
  for (u64 row = 0; row < tile.rows; ++row) {
    for_each_run(tile, row, [&](const Run& run, u64 cell) {
      const float scale = tile.scales[cell];
      for (u64 column = run.begin; column < run.end; ++column) {
        const float x = value_at(tile, row, column);
        found.push_back(
            {x, tile.alphabet.value(tile.alphabet.nearest(quotient(x, scale))) * scale});
      }
    });
  }
}

const Kernels kernels{survey, encode, try_nibbles, try_scales, round, unpack, pack, transpose};

}  // namespace unquant::encode::plain
