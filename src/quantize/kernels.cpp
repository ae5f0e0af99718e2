#include "quantize/kernels.h"

#include "decode/element.h"

namespace unquant::encode::plain {
namespace {

/// An element before it is encoded.
struct Before {
  float x;
  u32 code;
  float r;

  bool changed() const { return x != r; }
};

float value_at(const Patch& patch, u64 row, u64 column) {
  if (patch.dtype == DType::F32) return load_unaligned<float>(patch.values[row] + 4 * column);
  const auto bits = load_unaligned<u16>(patch.values[row] + 2 * column);
  return patch.dtype == DType::F16 ? f16_value(bits) : bf16_value(bits);
}

Before look_at(const Patch& patch, u64 row, u64 column, u64 cell) {
  const u32 code = patch.codes[row][column];
  float r = patch.alphabet.value(code) * patch.scales[cell];
  if (patch.dtype == DType::BF16) r = bf16_value(Bf16::round(r));
  if (patch.dtype == DType::F16) r = f16_value(F16::round(r));
  return {value_at(patch, row, column), code, r};
}

float quotient(float x, float scale) { return scale == 0 ? std::copysign(0.0F, x) : x / scale; }

bool is_outside(const Alphabet& alphabet, float x, float scale) {
  return scale == 0 ? x != 0 : x / scale < alphabet.low || x / scale > alphabet.high;
}

void survey(const Patch& patch, const Surveys& surveys) {
  for (u64 row = 0; row < patch.rows; ++row)
    for_each_run(patch, row,
                 [&](const Run& run, u64 cell) { survey_run(patch, run, cell, surveys); });
}

Outcome encode(const Patch& patch, const Encoding& encoding) {
  Outcome outcome;
  for (u64 row = 0; row < patch.rows; ++row) {
    for_each_run(patch, row, [&](const Run& run, u64 cell) {
      encode_run(patch, run, cell, encoding, outcome);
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

std::optional<Outcome> try_nibbles(const Patch& /*patch*/, const Encoding& /*encoding*/) {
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

void survey_run(const Patch& patch, const Run& run, u64 cell, const Surveys& surveys) {
  for (u64 column = run.begin; column < run.end; ++column) {
    surveys.peaks[cell] =
        std::max(surveys.peaks[cell], magnitude_of(value_at(patch, run.row, column)));
    if (!surveys.marks) continue;
    const Before before = look_at(patch, run.row, column, cell);
    if (before.r != 0) surveys.marks[cell] |= has_content;
    if (before.changed() && is_outside(patch.alphabet, before.x, patch.scales[cell]))
      surveys.marks[cell] |= has_outsider;
  }
}

void encode_run(const Patch& patch, const Run& run, u64 cell, const Encoding& encoding,
                Outcome& outcome) {
  const Alphabet& alphabet = patch.alphabet;
  const float scale = encoding.scales[cell];
  const u8 treatment = encoding.treatments[cell];
  Tally& tally = outcome.tally;
  bool blank = true;
  for (u64 column = run.begin; column < run.end; ++column) {
    const Before before = look_at(patch, run.row, column, cell);
    if (!is_finite(before.x)) {
      outcome.not_finite = true;
      return;
    }
    u32 code = before.code;
    if (before.changed() || (treatment & encode_all)) {
      code = alphabet.nearest(quotient(before.x, scale));
      if (!(treatment & ignore_clipping) && is_outside(alphabet, before.x, scale)) ++tally.clipped;
    }
    encoding.codes[run.row][column] = static_cast<u8>(code);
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

const Kernels kernels{survey, encode, try_nibbles, unpack, pack, transpose};

}  // namespace unquant::encode::plain
