// The reference kernel, against packers and arithmetic that are written out here.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <random>

#include "support/catch.h"
#include "unit/kernels/formulas.h"
#include "unit/kernels/owned_slice.h"

namespace unquant::test {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr Coding bytes_coding{Element::integer, Packing::stream, 8};

template <class T>
std::vector<T> decoded(const OwnedSlice& slice, const Output& output, const Rect& rect) {
  const Expected result = reference_result(slice.view(), rect, output);
  std::vector<T> values(rect.size());
  std::memcpy(values.data(), result.bytes.data(), result.bytes.size());
  return values;
}

std::vector<float> floats_of(const OwnedSlice& slice) {
  return decoded<float>(slice, {DType::F32}, slice.whole());
}

std::vector<u16> halves_of(const OwnedSlice& slice, const Output& output) {
  return decoded<u16>(slice, output, slice.whole());
}

/// NaNs, infinities, overflows and F32 overflows.
using Counts = std::array<u64, 4>;

Counts counts_of(const OwnedSlice& slice, const Output& output) {
  const Anomalies seen = reference_result(slice.view(), slice.whole(), output).anomalies;
  return {seen.nans, seen.infinities, seen.overflows, seen.f32_overflows};
}

/// The position in its row of the lowest bit of a column's code.
u64 first_bit(const Coding& coding, u64 column) {
  constexpr std::array<u64, 8> awq_order{0, 2, 4, 6, 1, 3, 5, 7};
  const u64 per_word = 32 / coding.bits;
  switch (coding.packing) {
    case Packing::high_first: return column / 2 * 8 + (column % 2 == 0 ? 4 : 0);
    case Packing::interleaved:
      return column / 8 * 32 + 4 * (std::ranges::find(awq_order, column % 8) - awq_order.begin());
    case Packing::whole_words: return column / per_word * 32 + column % per_word * coding.bits;
    default: return column * coding.bits;
  }
}

/// Spare bits stay set, so that reading one shows.
void put_bit(std::vector<u8>& bytes, u64 position, bool value) {
  if (!value) bytes.at(position / 8) &= static_cast<u8>(~(1U << position % 8));
}

/// `rows` by `columns` bytes that count up from zero.
OwnedSlice counting(u64 rows, u64 columns) {
  OwnedSlice slice{{.coding = bytes_coding, .pitch = columns}, rows, columns};
  slice.codes.resize(rows * columns + code_padding);
  std::iota(slice.codes.begin(), slice.codes.end(), 0);
  return slice;
}

TEST_CASE("the reference unpacks each packing along a row") {
  std::vector<Coding> codings{{Element::integer, Packing::high_first, 4},
                              {Element::integer, Packing::interleaved, 4}};
  for (u32 bits = 1; bits <= 8; ++bits) {
    codings.push_back({Element::integer, Packing::stream, bits, 1 << (bits - 1)});
    codings.push_back({Element::integer, Packing::whole_words, bits});
  }
  std::mt19937 random(2);
  for (const Coding& coding : codings) {
    CAPTURE(coding.packing, coding.bits);
    OwnedSlice slice{{.coding = coding, .pitch = 101}, 3, 75};
    slice.codes.assign(slice.rows * slice.layout.pitch + code_padding, 0xFF);
    std::vector<float> expected;
    for (u64 r = 0; r < slice.rows; ++r) {
      for (u64 c = 0; c < slice.columns; ++c) {
        const auto code = static_cast<i32>(random() % (1U << coding.bits));
        const u64 start = 8 * r * slice.layout.pitch + first_bit(coding, c);
        for (u32 b = 0; b < coding.bits; ++b) put_bit(slice.codes, start + b, (code >> b & 1) != 0);
        expected.push_back(static_cast<float>(code - coding.offset));
      }
    }
    CHECK(floats_of(slice) == expected);
  }
}

TEST_CASE("the reference unpacks fields of mixed widths down columns of words") {
  constexpr u64 columns = 5;
  OwnedSlice slice{
      {.coding = {Element::integer, Packing::down_columns, 8}, .pitch = 4 * columns}, 200, columns};
  slice.codes.assign(slice.rows * columns + code_padding, 0xFF);
  std::mt19937 random(3);
  std::vector<float> expected;
  for (u32 r = 0, position = 0; r < slice.rows; ++r) {
    const auto bits = static_cast<u16>(2 + random() % 7);
    slice.row_addresses.push_back({position / 32, 0, static_cast<u16>(position % 32), bits});
    for (u64 c = 0; c < columns; ++c) {
      const u64 code = random() % (1U << bits);
      for (u32 b = 0; b < bits; ++b) {
        const u64 word = (position + b) / 32 * columns + c;
        put_bit(slice.codes, 32 * word + (position + b) % 32, (code >> b & 1) != 0);
      }
      expected.push_back(static_cast<float>(code));
    }
    position += bits;
  }
  CHECK(floats_of(slice) == expected);
}

TEST_CASE("the reference gives each element type its meaning") {
  const auto require_format = [](const OwnedSlice& slice, const FloatFormat& format) {
    const std::vector<float> values = floats_of(slice);
    REQUIRE(values.size() == format.code_count());
    for (u32 code = 0; code < values.size(); ++code) {
      if (!same_number(values[code], format.value(code))) FAIL("code " << code << " is wrong");
    }
  };
  std::vector<u8> bytes(256);
  std::iota(bytes.begin(), bytes.end(), 0);
  std::vector<u16> shorts(65536);
  std::iota(shorts.begin(), shorts.end(), 0);
  const std::vector<u64> nibbles{0xFEDC'BA98'7654'3210};

  require_format(OwnedSlice::row_of(coding_of(DType::F8_E4M3), bytes), ocp_e4m3);
  require_format(OwnedSlice::row_of(coding_of(DType::F8_E5M2), bytes), ocp_e5m2);
  require_format(OwnedSlice::row_of(coding_of(DType::F8_E4M3FNUZ), bytes), fnuz_e4m3);
  require_format(OwnedSlice::row_of(coding_of(DType::F8_E5M2FNUZ), bytes), fnuz_e5m2);
  require_format(OwnedSlice::row_of(coding_of(DType::F16), shorts), binary16);
  require_format(OwnedSlice::row_of(coding_of(DType::BF16), shorts), bfloat16);
  require_format(OwnedSlice::row_of({Element::e2m1, Packing::stream, 4}, nibbles), ocp_e2m1);

  CHECK(floats_of(OwnedSlice::row_of<i8>({Element::signed_byte, Packing::stream, 8},
                                         {-128, -1, 127})) == std::vector<float>{-128, -1, 127});
  CHECK(floats_of(OwnedSlice::row_of<double>(coding_of(DType::F64), {0.1, -2})) ==
        std::vector<float>{0.1F, -2});

  OwnedSlice looked_up = OwnedSlice::row_of({Element::table, Packing::stream, 4}, nibbles);
  looked_up.table = {9, 3, -1, 4, 0.5, 7, 2, 8, -6, 5, 11, 0, 13, -3, 15, 1};
  CHECK(floats_of(looked_up) == looked_up.table);
}

TEST_CASE("the reference finds each code's cell") {
  OwnedSlice slice = counting(3, 4);
  slice.scales = {1, 10, 100, 1000};
  slice.layout.grid_pitch = 2;
  slice.layout.block_rows = 2;
  slice.layout.block_columns = 3;

  SECTION("in ragged blocks") {
    CHECK(floats_of(slice) == std::vector<float>{0, 1, 2, 30, 4, 5, 6, 70, 800, 900, 1000, 11000});
  }
  SECTION("when the slice starts inside a block") {
    slice.layout.row_phase = 1;
    slice.layout.column_phase = 1;
    CHECK(floats_of(slice) ==
          std::vector<float>{0, 1, 20, 30, 400, 500, 6000, 7000, 800, 900, 10000, 11000});
  }
  SECTION("through a table of column groups") {
    slice.column_groups = {1, 0, 1, 0};
    CHECK(floats_of(slice) ==
          std::vector<float>{0, 1, 20, 3, 40, 5, 60, 7, 8000, 900, 10000, 1100});
  }
  SECTION("through the rows' addresses") {
    slice.layout.coding.packing = Packing::down_columns;
    slice.layout.pitch = 16;
    slice.layout.word_rows = 1;
    slice.layout.groups = 2;
    slice.rows = 2;
    slice.row_addresses = {{0, 1, 8, 8}, {0, 0, 0, 8}};
    CHECK(floats_of(slice) == std::vector<float>{100, 500, 900, 13000, 0, 4, 8, 120});
  }
}

TEST_CASE("the reference rounds to F32 after each step") {
  const OwnedSlice floats = OwnedSlice::sample(kind_named("affine8"), 1, 64 * 256);
  OwnedSlice slice = counting(1, 256);
  slice.layout.block_columns = 1;
  slice.scales = floats.scales;
  slice.biases = floats.biases;
  slice.zeros.assign(floats.biases.rbegin(), floats.biases.rend());
  slice.column_factors.assign(floats.scales.rbegin(), floats.scales.rend());
  slice.row_divisors = {3};

  // A double is wide enough that rounding its result again gives F32's own.
  const auto f32 = [](double value) -> double { return static_cast<float>(value); };
  const std::vector<float> values = floats_of(slice);
  for (u32 c = 0; c < 256; ++c) {
    const double scaled = f32(f32(static_cast<double>(c) - slice.zeros[c]) * slice.scales[c]);
    REQUIRE(values[c] == f32(f32(f32(scaled + slice.biases[c]) * slice.column_factors[c]) / 3));
  }
}

TEST_CASE("the reference cuts out and transposes a rectangle") {
  OwnedSlice slice = counting(4, 5);
  CHECK(decoded<float>(slice, {}, {1, 2, 2, 3}) == std::vector<float>{7, 8, 9, 12, 13, 14});
  slice.layout.transposed = true;
  CHECK(decoded<float>(slice, {}, {1, 2, 2, 3}) == std::vector<float>{7, 12, 8, 13, 9, 14});
}

TEST_CASE("the reference keeps the sign of a zero") {
  OwnedSlice slice = OwnedSlice::row_of<u8>(coding_of(DType::F8_E4M3), {0x00, 0x80});
  slice.scales = {-2};
  CHECK(halves_of(slice, {DType::BF16}) == std::vector<u16>{0x8000, 0x0000});
}

TEST_CASE("the reference counts what is not finite, and saturates only overflows") {
  const OwnedSlice slice = OwnedSlice::row_of<float>(
      {}, {65519, 65520, -1e9F, infinity, -infinity, std::bit_cast<float>(0xFFC0'0000)});
  CHECK(halves_of(slice, {DType::F16}) ==
        std::vector<u16>{0x7BFF, 0x7C00, 0xFC00, 0x7C00, 0xFC00, 0xFE00});
  CHECK(halves_of(slice, {DType::F16, true}) ==
        std::vector<u16>{0x7BFF, 0x7BFF, 0xFBFF, 0x7C00, 0xFC00, 0xFE00});
  CHECK(counts_of(slice, {DType::F16}) == Counts{1, 2, 2, 0});
  CHECK(counts_of(slice, {DType::F16, true}) == Counts{1, 2, 2, 0});
  CHECK(counts_of(slice, {DType::BF16}) == Counts{1, 2, 0, 0});
}

TEST_CASE("what overflows F32 itself is an overflow, not a stored infinity") {
  OwnedSlice product = OwnedSlice::row_of<u8>(bytes_coding, {1, 2});
  product.scales = {-0x1p127F};
  CHECK(counts_of(product, {DType::BF16}) == Counts{0, 0, 1, 1});
  CHECK(halves_of(product, {DType::BF16, true}) == std::vector<u16>{0xFF00, 0xFF7F});

  const OwnedSlice wide = OwnedSlice::row_of<double>(coding_of(DType::F64), {1e300, infinity});
  CHECK(counts_of(wide, {DType::F32}) == Counts{0, 1, 1, 1});
  CHECK(decoded<float>(wide, {DType::F32, true}, wide.whole()) ==
        std::vector<float>{std::numeric_limits<float>::max(), infinity});
}

TEST_CASE("a NaN has the same bits on every processor") {
  OwnedSlice slice = OwnedSlice::row_of<u8>(coding_of(DType::F8_E5M2), {0x7C, 0xFC, 0xFF});
  slice.scales = {0};  // Infinity times zero is -NaN on x86 and +NaN on Arm.
  CHECK(halves_of(slice, {DType::F16}) == std::vector<u16>{0x7E00, 0x7E00, 0xFF00});
  CHECK(counts_of(slice, {DType::F16}) == Counts{1, 2, 0, 0});
}

TEST_CASE("a rotated group is its codes times the Hadamard matrix", "[reference][rotation]") {
  for (SampleKind kind : rotated_sample_kinds()) {
    for (const u64 group : {4, 16, 64, 256}) {
      CAPTURE(kind.name, group);
      kind.coding.block_values = static_cast<u32>(group);
      const OwnedSlice slice = OwnedSlice::sample(kind, 3, 2 * group);
      const auto code = [&](u64 i) {
        if (kind.coding.bits == 8) return static_cast<int>(static_cast<i8>(slice.codes[i]));
        const int nibble = slice.codes[i / 2] >> (i % 2 * 4) & 15;
        return nibble < 8 ? nibble : nibble - 16;
      };
      const std::vector<float> values = floats_of(slice);
      for (u64 i = 0; i < values.size(); ++i) {
        int sum = 0;
        for (u64 a = 0; a < group; ++a)
          sum += code(i - i % group + a) * hadamard_entry(a, i % group);
        REQUIRE(same_number(values[i], static_cast<float>(sum) * slice.scales[i / slice.columns]));
      }
    }
  }
}

}  // namespace
}  // namespace unquant::test
