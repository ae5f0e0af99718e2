// The plain kernels against a search of all codes, and every other build against the plain ones.
#include "kernels/encode/kernels.h"

#include <array>
#include <random>
#include <utility>
#include <vector>

#include "kernels/cpu/simd.h"
#include "support/catch.h"

namespace unquant::encode {
namespace {

struct Codes {
  Alphabet alphabet;
  u32 count;
};

std::vector<Codes> all_alphabets() {
  std::vector<Codes> all{{float_alphabet(Element::e2m1), 16},
                         {integer_alphabet({Element::signed_byte, Packing::stream, 8}, 8), 256}};
  for (const Element element : {Element::e4m3, Element::e5m2, Element::e4m3fnuz, Element::e5m2fnuz})
    all.push_back({float_alphabet(element), 256});
  for (const u32 bits : {1, 3, 4, 8})
    all.push_back(
        {integer_alphabet({Element::integer, Packing::stream, bits, 1 << (bits - 1)}, bits),
         1U << bits});
  return all;
}

/// Every code's value, every midpoint, the ends of the range, and the neighbours of all these.
std::vector<float> hard_numbers(const Codes& codes) {
  std::vector<float> values;
  for (u32 code = 0; code < codes.count; ++code) {
    if (is_finite(codes.alphabet.value(code))) values.push_back(codes.alphabet.value(code));
  }
  std::ranges::sort(values);
  std::vector<float> centres = values;
  for (size_t i = 1; i < values.size(); ++i) centres.push_back((values[i - 1] + values[i]) / 2);
  centres.insert(centres.end(), {codes.alphabet.low, codes.alphabet.high, 1e6F, -1e6F, -0.0F});
  std::vector<float> numbers;
  for (const float centre : centres)
    numbers.insert(numbers.end(),
                   {std::nextafter(centre, -1e9F), centre, std::nextafter(centre, 1e9F)});
  return numbers;
}

TEST_CASE("the nearest code is the one that a search finds") {
  for (const Codes& codes : all_alphabets()) {
    const Alphabet& alphabet = codes.alphabet;
    for (const float number : hard_numbers(codes)) {
      const auto rank = [&](u32 code) {
        const double value = alphabet.value(code);
        const bool odd = alphabet.is_integer() ? std::fmod(value, 2) != 0 : code % 2 != 0;
        return std::tuple(std::isfinite(value) ? std::abs(value - number) : 1e30, odd,
                          std::signbit(value) != std::signbit(number));
      };
      u32 best = 0;
      for (u32 code = 1; code < codes.count; ++code) best = rank(code) < rank(best) ? code : best;
      if (alphabet.nearest(number) != best)
        FAIL(number << " gave " << alphabet.nearest(number) << ", not " << best);
    }
  }
  SUCCEED();
}

enum class Kind : u8 {
  mixed,  ///< Ragged, with zero scales, clipping, and groups that are treated in different ways.
  odd,    ///< That, with codes that are not finite and values whose squares vanish.
  usual,  ///< None of these.
  powers,
  fresh,
  one_clipped,
};

/// A random tile, in which a third of the elements are unchanged and the rest are hard to round.
struct Sample {
  static constexpr u64 rows = 9;
  static constexpr u64 columns = 128;
  static constexpr u64 cells = rows * columns;

  std::vector<u8> values = std::vector<u8>(4 * cells);
  std::vector<u8> codes = std::vector<u8>(cells);
  std::vector<float> old_scales = std::vector<float>(cells);
  std::vector<float> new_scales = std::vector<float>(cells);
  std::vector<u8> treatments = std::vector<u8>(cells);
  Tile tile;

  Sample(const Codes& set, DType dtype, std::array<u64, 2> block, Kind kind, std::mt19937& random)
      : tile{set.alphabet,
             dtype,
             rows,
             columns,
             {values.data(), 4 * columns},
             {codes.data(), columns},
             old_scales.data(),
             columns,
             block[0],
             block[1]} {
    std::vector<float> numbers = hard_numbers(set);
    if (kind == Kind::mixed || kind == Kind::odd) {
      tile.columns -= 13;
      tile.row_phase = block[0] / 2 % 4;
      tile.column_phase = block[1] / 2 % 32;
      mix_groups(kind == Kind::odd && dtype != DType::F16 ? 1e-25F : 1.0F / 32, random);
    } else {
      std::erase_if(numbers, [&](float v) {
        return v < 0.99F * set.alphabet.low || v > 0.99F * set.alphabet.high;
      });
      for (float& scale : old_scales)
        scale = (kind == Kind::powers ? 1 : 0.713F) / static_cast<float>(16 << random() % 3);
      for (u64 i = 0; i < cells; ++i)
        new_scales[i] = old_scales[i] * (kind == Kind::fresh ? 1.25F : 1);
      std::ranges::fill(treatments, kind == Kind::fresh ? encode_all | ignore_clipping : 0);
    }

    for (u64 row = 0; row < rows; ++row) {
      for_each_run(tile, row, [&](const Run& run, u64 cell) {
        for (u64 column = run.begin; column < run.end; ++column) {
          u8& code = codes[row * columns + column];
          code = static_cast<u8>(random() % set.count);
          if (kind != Kind::odd && !is_finite(set.alphabet.value(code))) code = 0;
          const float old = set.alphabet.value(code) * old_scales[cell];
          put(row, column,
              random() % 3 == 0 && is_finite(old)
                  ? old
                  : numbers[random() % numbers.size()] * new_scales[cell]);
        }
      });
    }
    if (kind == Kind::one_clipped) put(0, 17, 1.01F * set.alphabet.low * new_scales[0]);
  }

  void mix_groups(float size, std::mt19937& random) {
    const std::array choices{0.25F, 0.25F, 0.0371F, -0.011F, 0.5F, 0.0625F, 0.003F, 0.0F};
    for (u64 i = 0; i < cells; ++i) {
      old_scales[i] = choices[random() % (random() % 8 == 0 ? 8 : 7)] * size;
      treatments[i] =
          std::array<u8, 4>{0, 0, encode_all, encode_all | ignore_clipping}[random() % 4];
      new_scales[i] = treatments[i] == 0 ? old_scales[i] : 0.75F * old_scales[i];
    }
  }

  void put(u64 row, u64 column, float x) {
    with_output_type(tile.dtype, [&]<class Type>(Type) {
      const auto bits = Type::round(x);
      std::memcpy(&values[4 * row * columns + column * sizeof bits], &bits, sizeof bits);
    });
  }
};

void check_survey(const Kernels& kernels, const Tile& tile) {
  for (const bool with_marks : {false, true}) {
    const auto survey = [&](const Kernels& build) {
      std::vector<u32> found(3 * Sample::cells);
      build.survey(
          tile, with_marks ? Surveys{found.data(), &found[Sample::cells], &found[2 * Sample::cells]}
                           : Surveys{found.data()});
      return found;
    };
    CHECK(survey(kernels) == survey(plain::kernels));
  }
}

/// `Kernels::try_nibbles`, for a tile and an encoding that have a code to a byte.
std::optional<Outcome> try_packed(const Kernels& build, Tile tile, NewCodes target) {
  if (tile.alphabet.element != Element::e2m1) return std::nullopt;
  const Coding coding{Element::e2m1, Packing::stream, 4};
  const u64 pitch = tile.columns / 2 + 3;
  std::vector<u8> old_codes(tile.rows * pitch + code_padding);
  std::vector<u8> new_codes(old_codes.size());
  plain::kernels.pack(coding, tile.codes, tile.rows, tile.columns, {old_codes.data(), pitch});
  tile.codes = {old_codes.data(), pitch};
  const Rows<u8> out = std::exchange(target.codes, {new_codes.data(), pitch});
  const std::optional<Outcome> outcome = build.try_nibbles(tile, target);
  plain::kernels.unpack(coding, {new_codes.data(), pitch}, tile.rows, tile.columns, out);
  return outcome;
}

/// Returns whether there was a quick way for packed codes too.
bool check_encoding(const Kernels& kernels, const Sample& sample) {
  std::vector<u8> codes(Sample::cells, 0xAA);
  const NewCodes wanted{
      sample.new_scales.data(), sample.treatments.data(), {codes.data(), Sample::columns}};
  const Tally expected = plain::kernels.encode(sample.tile, wanted).tally;
  const std::vector<u8> expected_codes = codes;
  const auto check = [&](const Tally& tally) {
    CHECK(codes == expected_codes);
    CHECK(std::array{tally.codes, tally.codes_changed, tally.clipped} ==
          std::array{expected.codes, expected.codes_changed, expected.clipped});
    CHECK(std::abs(tally.relative_error() - expected.relative_error()) <=
          1e-4 * expected.relative_error());
    if (expected.update_squares > 0)
      CHECK(std::abs(tally.update_kept() - expected.update_kept()) <= 1e-4);
  };
  std::ranges::fill(codes, 0xAA);
  check(kernels.encode(sample.tile, wanted).tally);
  const std::optional<Outcome> packed = try_packed(kernels, sample.tile, wanted);
  if (packed) check(packed->tally);
  return packed.has_value();
}

TEST_CASE("every build surveys and encodes as the plain one does") {
  std::mt19937 random(1);
  for (const Codes& codes : all_alphabets()) {
    for (const DType dtype : {DType::BF16, DType::F16, DType::F32}) {
      for (const auto block :
           {std::array<u64, 2>{1, 32}, {4, 40}, {whole_axis, 1}, {whole_axis, whole_axis}}) {
        for (const Kind kind : {Kind::mixed, Kind::odd}) {
          const Sample sample(codes, dtype, block, kind, random);
          for (const SimdTarget& target : simd_targets()) {
            CAPTURE(target.name, codes.alphabet.element, codes.count, dtype_name(dtype), block,
                    kind);
            check_survey(kernels_for(target.name), sample.tile);
            check_encoding(kernels_for(target.name), sample);
          }
        }
      }
    }
  }
}

TEST_CASE("every build encodes the usual tile as the plain one does") {
  std::mt19937 random(3);
  for (const Codes& codes : all_alphabets()) {
    for (const DType dtype : {DType::BF16, DType::F16, DType::F32}) {
      for (const Kind kind : {Kind::usual, Kind::powers, Kind::fresh, Kind::one_clipped}) {
        const Sample sample(codes, dtype, {random() % 2 == 0 ? 1U : 4U, 32}, kind, random);
        for (const SimdTarget& target : simd_targets()) {
          CAPTURE(target.name, codes.alphabet.element, codes.count, dtype_name(dtype), kind);
          const bool is_mxfp4 = codes.alphabet.element == Element::e2m1 && kind == Kind::powers;
          CHECK(check_encoding(kernels_for(target.name), sample) ==
                (is_mxfp4 && dtype == DType::BF16));
        }
      }
    }
  }
}

/// Encodes every finite BF16 value under one scale, 64 at a time, over codes of all kinds.
void check_each_bf16_value(Element element, float scale, u8 treatment) {
  constexpr u64 columns = 64;
  const Alphabet alphabet = float_alphabet(element);
  const std::array scales{scale, scale};
  const std::array treatments{treatment, treatment};
  for (u32 first = 0; first < 0x1'0000; first += columns) {
    if (!is_finite(bf16_value(first))) continue;
    std::array<u16, columns> values{};
    std::array<u8, columns> codes{};
    for (u32 i = 0; i < columns; ++i) {
      values[i] = static_cast<u16>(first + i);
      const u32 sign = (i + 1) % 2 << alphabet.sign_position;
      codes[i] = static_cast<u8>(sign | (first / columns + i / 2) % (alphabet.largest_code + 1));
    }
    const Tile tile{
        alphabet,       DType::BF16,   1, columns, {reinterpret_cast<const u8*>(values.data())},
        {codes.data()}, scales.data(), 2, 1,       32};
    std::array<u8, columns> out{};
    const NewCodes wanted{scales.data(), treatments.data(), {out.data()}};
    const auto result = [&](const Outcome& outcome) {
      return std::tuple(std::exchange(out, {}), outcome.tally.codes_changed, outcome.tally.clipped);
    };
    const auto expected = result(plain::kernels.encode(tile, wanted));
    for (const SimdTarget& target : simd_targets()) {
      const Kernels& build = kernels_for(target.name);
      if (result(build.encode(tile, wanted)) != expected)
        FAIL(target.name << " from " << first << " under " << scale);
      const std::optional<Outcome> packed = try_packed(build, tile, wanted);
      if (packed && result(*packed) != expected)
        FAIL(target.name << ", packed, from " << first << " under " << scale);
    }
  }
}

TEST_CASE("every build encodes each BF16 value as MXFP4 and E4M3 as the plain one does") {
  for (const u8 treatment : std::array<u8, 2>{0, encode_all | ignore_clipping}) {
    for (const float scale : {0.25F, 0x1p-19F, 0x1p31F})
      check_each_bf16_value(Element::e2m1, scale, treatment);
    // The second and third have quotients that are ties, or all but.
    for (const float scale : {0.000713F, 0.25F, 0.8671875F / 448, 0x1.3p-40F, 0x1.3p-99F, -0.01F})
      check_each_bf16_value(Element::e4m3, scale, treatment);
  }
  SUCCEED();
}

TEST_CASE("every build notices one value far outside, and one old code that is NaN") {
  std::mt19937 random(5);
  const Codes e4m3{float_alphabet(Element::e4m3), 256};
  for (int exponent = 4; exponent < 128; ++exponent) {
    Sample sample(e4m3, DType::BF16, {4, 64}, Kind::usual, random);
    const u64 column = random() % Sample::columns;
    if (exponent % 8 == 0) {
      sample.codes[column] = 0x7F;
    } else {
      sample.put(0, column, std::ldexp(1.5F, exponent));
    }
    for (const SimdTarget& target : simd_targets()) {
      CAPTURE(target.name, exponent);
      check_encoding(kernels_for(target.name), sample);
    }
  }
}

TEST_CASE("a group whose r are all zero is never overlooked") {
  std::mt19937 random(4);
  for (const Codes& codes : all_alphabets()) {
    for (const bool by_scale : {false, true}) {
      Sample sample(codes, DType::F16, {1, 32}, Kind::usual, random);
      const u64 cell = 3 * Sample::columns + 2;
      if (by_scale) {
        sample.old_scales[cell] = 1e-20F;
      } else {
        std::fill_n(&sample.codes[3 * Sample::columns + 64], 32, codes.alphabet.nearest(-0.0F));
      }
      std::vector<u8> out(Sample::cells);
      const NewCodes wanted{
          sample.new_scales.data(), sample.treatments.data(), {out.data(), Sample::columns}};
      CHECK(plain::kernels.encode(sample.tile, wanted).may_be_blank);
      for (const SimdTarget& target : simd_targets())
        CHECK(kernels_for(target.name).encode(sample.tile, wanted).may_be_blank);
    }
  }
}

TEST_CASE("a group of zeros is noticed among packed codes, and no other is taken for one") {
  std::mt19937 random(6);
  for (const SimdTarget& target : simd_targets()) {
    Sample sample({float_alphabet(Element::e2m1), 16}, DType::BF16, {1, 32}, Kind::powers, random);
    std::vector<u8> out(Sample::cells);
    const NewCodes wanted{
        sample.new_scales.data(), sample.treatments.data(), {out.data(), Sample::columns}};
    for (const bool blank : {false, true}) {
      for (u64 i = 0; blank && i < 32; ++i)
        sample.codes[3 * Sample::columns + 96 + i] = static_cast<u8>(random() & 8);
      const auto outcome = try_packed(kernels_for(target.name), sample.tile, wanted);
      CHECK((outcome && outcome->may_be_blank == blank));
    }
  }
}

/// Rows of short groups for a weight with no reference. Many values lie halfway between two codes
/// under one of the scales that a search tries.
struct NewSample {
  static constexpr u64 rows = 7;
  static constexpr u64 columns = 640;

  std::vector<u8> values = std::vector<u8>(4 * rows * columns);
  Tile tile;

  NewSample(const Alphabet& alphabet, DType dtype, u64 length, std::mt19937& random)
      : tile{alphabet, dtype, rows, columns, {values.data(), columns * dtype_width(dtype)}, {}} {
    tile.grid_pitch = columns / length;
    tile.block_rows = 1;
    tile.block_columns = length;
    std::uniform_real_distribution<float> within(alphabet.least, alphabet.most);
    float size = 0;
    for (u64 i = 0; i < rows * columns; ++i) {
      if (i % length == 0) size = static_cast<float>(random() % 16) / 1024;
      const float number = random() % 2 == 0 ? within(random) : std::rint(4 * within(random)) / 4;
      with_output_type(dtype, [&]<class Type>(Type) {
        const auto bits = Type::round(number * size);
        std::memcpy(&values[i * sizeof bits], &bits, sizeof bits);
      });
    }
  }
};

/// The stored scales that a build's search finds, and then its codes under them.
std::vector<u8> search_and_round(const Kernels& build, Tile tile, const Scheme& scheme) {
  const u64 cells = tile.rows * tile.grid_pitch;
  const DType dtype = scheme.fit == Fit::two_level ? DType::F8_E4M3 : tile.dtype;
  std::vector<float> scales(cells + code_padding);
  std::vector<u8> bytes(4 * scales.size());
  REQUIRE(build.try_scales(tile, {scheme, dtype, 4096, bytes.data(), scales.data()}));
  bytes.resize(cells * dtype_width(dtype));
  tile.scales = scales.data();
  for (const u32 bits : {4, 8}) {
    std::vector<u8> codes(tile.rows * tile.columns * bits / 8, 0xAA);
    build.round(tile, scheme.overflow, bits, {codes.data(), tile.columns * bits / 8});
    bytes.insert(bytes.end(), codes.begin(), codes.end());
  }
  return bytes;
}

TEST_CASE("every build searches for scales and rounds as the plain one does") {
  std::mt19937 random(5);
  const Alphabet int4 = integer_alphabet({Element::integer, Packing::stream, 4, 8}, 4);
  for (const Scheme& scheme : {Scheme{int4, Fit::ratio, 0, true},
                               Scheme{float_alphabet(Element::e2m1), Fit::two_level, 0, true}}) {
    for (const DType dtype : {DType::BF16, DType::F16, DType::F32}) {
      for (const u64 length : {16, 32, 64, 128}) {
        const NewSample sample(scheme.alphabet, dtype, length, random);
        const std::vector<u8> expected = search_and_round(plain::kernels, sample.tile, scheme);
        for (const SimdTarget& target : simd_targets()) {
          CAPTURE(target.name, scheme.fit, dtype_name(dtype), length);
          CHECK(search_and_round(kernels_for(target.name), sample.tile, scheme) == expected);
        }
      }
    }
  }
}

TEST_CASE("every build rounds each BF16 value as the plain one does") {
  // Larger values would overflow the sums, and a build would then leave the tile to the plain one.
  std::vector<u16> values;
  for (u32 bits = 0; bits < Bf16::round(0x1p20F); ++bits)
    values.insert(values.end(), {static_cast<u16>(bits), static_cast<u16>(bits | 0x8000)});
  for (const auto& [alphabet, bits] :
       {std::pair(float_alphabet(Element::e4m3), 8U), std::pair(float_alphabet(Element::e2m1), 4U),
        std::pair(integer_alphabet({Element::integer, Packing::stream, 8, 128}, 8), 8U)}) {
    for (const float scale : {0.25F, 0.0123F, 3.0F}) {
      const Tile tile{
          alphabet, DType::BF16, 1, values.size(), {reinterpret_cast<const u8*>(values.data()), 0},
          {},       &scale};
      std::vector<u8> expected(values.size());
      const Tally tally = plain::kernels.round(tile, INFINITY, bits, {expected.data(), 0}).tally;
      for (const SimdTarget& target : simd_targets()) {
        CAPTURE(target.name, scale);
        std::vector<u8> codes(values.size());
        const Outcome outcome =
            kernels_for(target.name).round(tile, INFINITY, bits, {codes.data(), 0});
        CHECK(codes == expected);
        CHECK(std::abs(outcome.tally.error_squares / tally.error_squares - 1) < 1e-4);
      }
    }
  }
}

TEST_CASE("every build gives a short group the scale of its largest magnitude") {
  std::mt19937 random(6);
  const Scheme scheme{integer_alphabet({Element::integer, Packing::stream, 4, 8}, 4), Fit::ratio};
  for (const u64 length : {16, 32, 64, 128}) {
    const NewSample sample(scheme.alphabet, DType::BF16, length, random);
    const u64 cells = NewSample::rows * sample.tile.grid_pitch;
    std::vector<u32> peaks(cells);
    plain::kernels.survey(sample.tile, {peaks.data()});
    std::vector<float> expected(cells);
    std::ranges::transform(peaks, expected.begin(), [](u32 peak) {
      return peak == 0 ? blank_scale : float_of(peak) / 7.5F;
    });
    for (const SimdTarget& target : simd_targets()) {
      CAPTURE(target.name, length);
      const Kernels& build = kernels_for(target.name);
      std::vector<float> scales(cells + code_padding);
      std::vector<u8> stored(4 * scales.size());
      REQUIRE(build.try_scales(sample.tile, {scheme, DType::F32, 1, stored.data(), scales.data()}));
      scales.resize(cells);
      CHECK(scales == expected);
      std::vector<u32> found(cells);
      build.survey(sample.tile, {found.data()});
      CHECK(found == peaks);
    }
  }
}

TEST_CASE("every build moves bits as the plain one does") {
  constexpr u64 pitch = 600;
  std::mt19937 random(2);
  std::vector<u8> bytes(pitch * 80);
  for (u8& byte : bytes) byte = static_cast<u8>(random());
  std::vector<u8> nibbles = bytes;
  for (u8& byte : nibbles) byte &= 15;
  const auto moved = [&](const Kernels& build) {
    std::vector<std::vector<u8>> results;
    const auto place = [&] {
      return Rows<u8>{results.emplace_back(bytes.size(), 0xAA).data(), pitch};
    };
    for (const Packing packing : {Packing::stream, Packing::high_first}) {
      build.unpack({Element::e2m1, packing, 4}, {bytes.data(), pitch}, 5, 77, place());
      build.pack({Element::e2m1, packing, 4}, {nibbles.data(), pitch}, 5, 77, place());
    }
    for (const u64 width : {2, 4, 8})
      build.transpose(width, {bytes.data(), pitch}, 43, 69, place());
    return results;
  };
  for (const SimdTarget& target : simd_targets())
    CHECK(moved(kernels_for(target.name)) == moved(plain::kernels));
}

}  // namespace
}  // namespace unquant::encode
