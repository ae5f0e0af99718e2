#include "engine/encode/block_encoder.h"

#include <algorithm>

#include "base/text.h"
#include "engine/encode/scales.h"
#include "kernels/blocks/blocks.h"
#include "kernels/blocks/layouts.h"
#include "kernels/cpu/cpu_decoder.h"
#include "tensor/slice_loader.h"

namespace unquant::encode {
namespace {

/// Blocks with a scale in F16 hold no run whose squares add up to this, and the searches' sums are
/// finite for any run with less.
constexpr float most_run_squares = 1e21F;

BlockKind kind_of(const Coding& coding) { return static_cast<BlockKind>(coding.block_type); }

/// Returns the first scale that is not finite, and then decodes nothing.
std::optional<float> decode_run(const Coding& coding, const u8* blocks, u64 count, float* out) {
  const Slice slice{.coding = coding, .codes = blocks, .pitch = packed_bytes(coding, count)};
  const Rect rect{0, 0, 1, count};
  const std::optional<float> bad = find_bad_block_scale(slice, rect);
  if (!bad) decode_blocks(slice, rect, {DType::F32}, out);
  return bad;
}

u64 count_unequal(const float* a, const float* b, u64 count) {
  u32 unequal = 0;
  for (u64 i = 0; i < count; ++i) unequal += a[i] != b[i] ? 1 : 0;
  return unequal;
}

/// The distance from a value of a block to its neighbours among those that the block could hold.
float step_around(BlockKind kind, const blocks::Terms& terms) {
  const float code = std::abs(terms.code);
  float gap = 1;
  if (kind == BlockKind::MXFP4) gap = code <= 2 ? 0.5F : code <= 4 ? 1 : 2;
  if (kind == BlockKind::IQ4_NL || kind == BlockKind::IQ4_XS) gap = 11 + code / 9;
  return gap * std::abs(terms.scale);
}

/// The least share of step^2 / 12 that is left as error where a grid is fitted to its values. Real
/// weights leave 0.8 after a search and 1 without; the heaviest tails, a half and three quarters.
double least_fitted_error(const Coding& coding) {
  return coding.block_values == 256 || kind_of(coding) == BlockKind::IQ4_NL ? 0.5 : 0.9;
}

}  // namespace

BlockEncoder::BlockEncoder() : kernels_(block_encoders(simd_name())) {}

Tally BlockEncoder::encode(const Encoding& weight, const u8* values, u64 count, u8* blocks) {
  Tally tally;
  for (u64 done = 0; done < count; done += run_values) {
    tally += encode_run(weight, values + done * dtype_width(weight.dtype),
                        std::min(run_values, count - done),
                        blocks + packed_bytes(weight.recipe().coding, done));
  }
  return tally;
}

Tally BlockEncoder::encode_run(const Encoding& weight, const u8* values, u64 count, u8* blocks) {
  const Coding& coding = weight.recipe().coding;
  if (cast_floats(weight.dtype, values, count, DType::F32, x_.data()).any())
    fail_not_finite(weight);
  Tally tally{.codes = count, .codes_changed = count};
  if (weight.has_reference) {
    load_reference(weight, blocks, count);
    tally.groups_refitted = encode_changed(coding, count, blocks);
  } else {
    kernels_.encode(kind_of(coding), x_.data(), count, blocks);
  }

  const bool has_bad_scale = decode_run(coding, blocks, count, y_.data()).has_value();
  const RunSums errors = kernels_.measure_error(x_.data(), y_.data(), count);
  if (has_bad_scale ||
      (errors.squares >= most_run_squares && kind_of(coding) != BlockKind::MXFP4)) {
    fail(Code::overflow, weight.dense_location(),
         "{} has values so large that their scale in {} would overflow F16", quote(weight.name),
         weight.recipe().format);
  }
  tally.value_squares = errors.squares;
  tally.error_squares = errors.products;
  if (!weight.has_reference) return tally;
  const RunSums updates = kernels_.measure_update(x_.data(), r_.data(), y_.data(), count);
  tally.update_squares = updates.squares;
  tally.update_products = updates.products;
  tally.codes_changed = count_unequal(y_.data(), unrounded_r_.data(), count);
  return tally;
}

void BlockEncoder::load_reference(const Encoding& weight, const u8* blocks, u64 count) {
  if (const auto bad = decode_run(weight.recipe().coding, blocks, count, unrounded_r_.data()))
    fail_bad_block_scale(weight.name, weight.recipe(), *bad);
  cast_floats(DType::F32, unrounded_r_.data(), count, weight.dtype, narrow_r_.data());
  cast_floats(weight.dtype, narrow_r_.data(), count, DType::F32, r_.data());
}

u64 BlockEncoder::encode_changed(const Coding& coding, u64 count, u8* blocks) {
  u64 replaced = 0;
  for (u64 at = 0, byte = 0; at < count; at += coding.block_values, byte += coding.bits / 8) {
    if (std::equal(&x_[at], &x_[at] + coding.block_values, &r_[at])) continue;
    // The searches take several blocks at once, so one more costs little.
    if (replaced++ == 0) kernels_.encode(kind_of(coding), &x_[at], count - at, &new_blocks_[byte]);
    std::copy_n(&new_blocks_[byte], coding.bits / 8, blocks + byte);
  }
  return replaced;
}

void BlockEncoder::sample(const Encoding& weight, const u8* values, u64 count, const u8* blocks,
                          UpdateSample& sample) {
  const Coding& coding = weight.recipe().coding;
  std::array<u8, most_run_bytes> encoded;
  for (u64 done = 0; done < count; done += coding.block_values, blocks += coding.bits / 8) {
    std::copy_n(blocks, coding.bits / 8, encoded.data());
    const u8* block_values = values + done * dtype_width(weight.dtype);
    sample.value_squares +=
        encode_run(weight, block_values, coding.block_values, encoded.data()).value_squares;
    for (u32 i = 0; i < coding.block_values; ++i) {
      if (plain::is_only_rounded(x_[i], r_[i])) continue;
      const double update = x_[i] - r_[i];
      sample.update_squares += update * update;
      sample.update_products += (y_[i] - r_[i]) * update;
      if (r_[i] == 0) continue;
      // Whether x lies close to a code is a question about the reference's grid, not the new one.
      const double step =
          step_around(kind_of(coding), blocks::terms_of(kind_of(coding), blocks, i));
      sample.error_squares += update * update;
      sample.even_error_squares += least_fitted_error(coding) * step * step / 12;
    }
  }
}

}  // namespace unquant::encode
