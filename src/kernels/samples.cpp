#include "kernels/samples.h"

#include <algorithm>
#include <array>
#include <random>

#include "kernels/element.h"

namespace unquant {
namespace samples {  // Named, to keep these enumerators from other files of a unity build.
namespace {

using enum Element;
using enum Packing;
using enum SampleKind::Extra;

constexpr std::array kinds = std::to_array<SampleKind>({
    {"f64", coding_of(DType::F64)},
    {"f32", coding_of(DType::F32)},
    {"f16", coding_of(DType::F16)},
    {"bf16", coding_of(DType::BF16)},
    {"fp8", coding_of(DType::F8_E4M3)},
    {"fp8-block", coding_of(DType::F8_E4M3), 128, 128},
    {"fp8-odd-block", coding_of(DType::F8_E4M3), 5, 24, zeros},
    {"fp8-column", coding_of(DType::F8_E4M3), whole_axis, 1},
    {"e5m2-row", coding_of(DType::F8_E5M2), 1, whole_axis},
    {"e4m3fnuz", coding_of(DType::F8_E4M3FNUZ), 16, 16},
    {"e5m2fnuz", coding_of(DType::F8_E5M2FNUZ), 1, 32},
    {"mxfp4", {e2m1, stream, 4}, 1, 32},
    {"mxfp4-transposed", {e2m1, stream, 4}, 1, 32, none, true},
    {"nvfp4", {e2m1, stream, 4}, 1, 16},
    {"nvfp4-high-first", {e2m1, high_first, 4}, 1, 16},
    {"nvfp4-factors", {e2m1, stream, 4}, 1, 16, factors},
    {"nf4", {table, high_first, 4}, 1, 64},
    {"nf4-transposed", {table, high_first, 4}, 1, 64, none, true},
    {"int8", {signed_byte, stream, 8}, 1, whole_axis},
    {"int8-zeros", {signed_byte, stream, 8}, 1, 32, zeros},
    {"int4", {integer, stream, 4, 8}, 1, 32},
    {"int4-signed", {signed_nibble, stream, 4}, 1, 32, biases},
    {"int4-act-order", {integer, stream, 4, 8}, 1, 32, zeros | column_groups},
    {"int3-words", {integer, whole_words, 3, 4}, 1, 32, zeros},
    {"affine2", {integer, stream, 2}, 1, 64, biases},
    {"affine5", {integer, stream, 5}, 1, 32, biases},
    {"affine8", {integer, stream, 8}, 1, 64, biases},
    {"interleaved4", {integer, interleaved, 4}, 128, 1, zeros, true},
    {"interleaved4-factors", {integer, interleaved, 4}, 32, 1, zeros | factors, true},
    {"columns4", {integer, down_columns, 4}, 128, 1, zeros | ordered_groups, true},
    {"columns4-act-order", {integer, down_columns, 4}, 64, 1, zeros, true},
    {"columns3", {integer, down_columns, 3}, 32, 1, zeros, true},
    {"columns8-untransposed", {integer, down_columns, 8}, 32, 1, zeros},
    {"columns5-permuted", {integer, down_columns, 5}, 128, 1, zeros | shuffled, true},
});

constexpr std::array rotated_kinds = std::to_array<SampleKind>({
    {"int8-rotated", {signed_byte, rotated, 8, 0, 0, 256}, 1, whole_axis},
    {"int4-rotated", {signed_nibble, rotated, 4, 0, 0, 256}, 1, whole_axis},
});

u64 code_rows(const SampleKind& kind, u64 rows) {
  return kind.coding.packing == down_columns ? ceil_div(rows * kind.coding.bits, 32) : rows;
}

u64 cell_count(const SampleKind& kind, u64 rows, u64 columns) {
  if (kind.block_rows == 0) return 0;
  return ceil_div(rows, kind.block_rows) * ceil_div(columns, kind.block_columns);
}

/// Clears exponent bits, so that no code is a NaN, an infinity or too large for F16.
void tame(Element element, std::span<u8> codes) {
  const auto mask_top_bytes = [&](size_t width, u8 mask) {
    for (size_t i = width - 1; i < codes.size(); i += width) codes[i] &= mask;
  };
  switch (element) {
    case f64: return mask_top_bytes(8, 0xBF);
    case f32: return mask_top_bytes(4, 0xBF);
    case f16:
    case bf16: return mask_top_bytes(2, 0xBF);
    case e4m3:
    case e5m2:
    case e4m3fnuz:
    case e5m2fnuz:
      for (u8& code : codes) {
        if ((code & 0x7C) == 0x7C || code == 0x80) code ^= 0x10;
      }
      return;
    default: return;
  }
}

class SampleMaker {
 public:
  SampleMaker(u64 seed, Arena& arena) : random_(seed), arena_(arena) {}

  /// Between `low` and `high`, in 2^`bits` steps, each with a full mantissa.
  const float* floats(u64 count, float low, float high, u32 bits = 24) {
    const auto values = arena_.allocate<float>(count);
    const float step = (high - low) / static_cast<float>((1U << bits) + 1);
    for (float& value : values) value = low + step * static_cast<float>(random_() >> (64 - bits));
    return values.data();
  }

  const float* zero_points(u64 count) {
    const auto values = arena_.allocate<float>(count);
    for (float& value : values) value = static_cast<float>(random_() % 16);
    return values.data();
  }

  const u32* groups(u64 count, u64 group_count) {
    const auto values = arena_.allocate<u32>(count);
    for (u32& value : values) value = static_cast<u32>(random_() % group_count);
    return values.data();
  }

  const RowAddress* addresses(const SampleKind& kind, u64 rows) {
    const auto addresses = arena_.allocate<RowAddress>(rows);
    const u32 bits = kind.coding.bits;
    for (u64 r = 0; r < rows; ++r) {
      const u64 group = kind.extras & ordered_groups ? r / kind.block_rows
                                                     : random_() % ceil_div(rows, kind.block_rows);
      addresses[r] = {static_cast<u32>(r * bits / 32), static_cast<u32>(group),
                      static_cast<u16>(r * bits % 32), static_cast<u16>(bits)};
    }
    if (kind.extras & shuffled) std::shuffle(addresses.begin(), addresses.end(), random_);
    return addresses.data();
  }

  const u8* codes(Element element, u64 bytes) {
    const auto codes = arena_.allocate<u8>(bytes + code_padding);
    for (u64 i = 0; i < codes.size(); i += 8) {
      const u64 word = random_();
      std::memcpy(&codes[i], &word, std::min<u64>(8, codes.size() - i));
    }
    tame(element, codes);
    return codes.data();
  }

 private:
  std::mt19937_64 random_;
  Arena& arena_;
};

}  // namespace
}  // namespace samples

std::span<const SampleKind> sample_kinds() { return samples::kinds; }
std::span<const SampleKind> rotated_sample_kinds() { return samples::rotated_kinds; }

u64 sample_bytes(const SampleKind& kind, u64 rows, u64 columns) {
  using namespace samples;
  return code_rows(kind, rows) * packed_bytes(kind.coding, columns) +
         3 * sizeof(float) * cell_count(kind, rows, columns) + 16 * (rows + columns) +
         2 * Arena::slack;
}

Slice make_sample(const SampleKind& kind, u64 rows, u64 columns, u64 seed, Arena& arena) {
  using namespace samples;
  SampleMaker make(seed, arena);
  Slice slice{.coding = kind.coding, .transposed = kind.transposed};
  if (const u64 cells = cell_count(kind, rows, columns)) {
    slice.block_rows = kind.block_rows;
    slice.block_columns = kind.block_columns;
    slice.grid_pitch = ceil_div(columns, kind.block_columns);
    // The scales of E2M1 codes are bytes, so they repeat.
    slice.scales = make.floats(cells, -0.25F, 0.5F, kind.coding.element == e2m1 ? 6 : 24);
    if (kind.extras & zeros) slice.zeros = make.zero_points(cells);
    if (kind.extras & biases) slice.biases = make.floats(cells, -1, 1);
  }
  if (kind.extras & column_groups) slice.column_groups = make.groups(columns, slice.grid_pitch);
  if (kind.extras & factors) {
    slice.column_factors = make.floats(columns, 0.5F, 2);
    slice.row_divisors = make.floats(rows, 0.5F, 2);
  }
  if (kind.coding.element == table) slice.table = make.floats(16, -1, 1);
  if (kind.coding.packing == down_columns) {
    slice.row_addresses = make.addresses(kind, rows);
    slice.word_rows = code_rows(kind, rows);
    slice.groups = ceil_div(rows, kind.block_rows);
  }
  slice.pitch = packed_bytes(kind.coding, columns);
  slice.codes = make.codes(kind.coding.element, code_rows(kind, rows) * slice.pitch);
  return slice;
}

}  // namespace unquant
