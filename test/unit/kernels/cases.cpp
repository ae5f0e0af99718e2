// The cases on which every fast kernel, SIMD or CUDA, must match the reference.
#include <algorithm>
#include <numeric>
#include <random>

#include "kernels/floats.h"
#include "support/catch.h"
#include "unit/kernels/fast_kernel.h"
#include "unit/kernels/formulas.h"

namespace unquant::test {
namespace {

/// A kernel may hand a finite result to the reference, but only if its scales are extreme.
enum class Redo : u8 { only_if_not_finite, at_will };

class Comparison {
 public:
  /// Returns whether the reference's result is finite.
  bool require_match(const OwnedSlice& slice, const Rect& rect, DType dtype,
                     Redo redo = Redo::only_if_not_finite) {
    const Expected expected = reference_result(slice.view(), rect, {dtype});
    const bool finite = !expected.anomalies.any();
    for (const auto& kernel : kernels_) {
      CAPTURE(kernel->name(), slice.rows, slice.columns, dtype);
      CAPTURE(rect.row, rect.column, rect.rows, rect.columns);
      // No byte is right to begin with.
      std::vector<u8> got = expected.bytes;
      for (u8& byte : got) byte = ~byte;
      kernel->load(slice);
      const bool claims_finite = kernel->decode(rect, dtype, got);
      if (!finite || redo == Redo::only_if_not_finite) REQUIRE(claims_finite == finite);
      if (claims_finite) REQUIRE(first_difference(got, expected.bytes) == -1);
    }
    return finite;
  }

  void require_finite_match(const OwnedSlice& slice, const Rect& rect) {
    for (const DType dtype : output_types) REQUIRE(require_match(slice, rect, dtype));
  }

  void require_flag(const OwnedSlice& slice, const Rect& rect) {
    for (const DType dtype : output_types) REQUIRE_FALSE(require_match(slice, rect, dtype));
  }

 private:
  std::vector<std::unique_ptr<FastKernel>> kernels_ = fast_kernels();
};

bool fits(double value, DType dtype) {
  const u32 overflow = with_output_type(dtype, []<class Out>(Out) { return Out::overflow; });
  return std::fabs(value) < float_of(overflow);
}

/// A row of all the codes of `format` that stay finite, and zeros to fill the last vector.
template <class Code>
OwnedSlice finite_codes(DType from, const FloatFormat& format, DType to) {
  std::vector<Code> codes;
  for (u32 code = 0; code < format.code_count(); ++code) {
    if (fits(format.value(code), to)) codes.push_back(static_cast<Code>(code));
  }
  codes.resize(round_up(codes.size(), 32));
  return OwnedSlice::row_of(coding_of(from), codes);
}

constexpr std::pair<DType, FloatFormat> fp8_formats[] = {{DType::F8_E4M3, ocp_e4m3},
                                                         {DType::F8_E5M2, ocp_e5m2},
                                                         {DType::F8_E4M3FNUZ, fnuz_e4m3},
                                                         {DType::F8_E5M2FNUZ, fnuz_e5m2}};

TEST_CASE("kernels decode every kind of slice at awkward sizes", "[kernel][tiles]") {
  constexpr std::pair<u64, u64> sizes[] = {{1, 1},   {1, 2056}, {3, 7},    {8, 8},    {67, 16},
                                           {5, 531}, {33, 129}, {40, 160}, {136, 264}};
  Comparison comparison;
  for (const SampleKind& kind : sample_kinds()) {
    CAPTURE(kind.name);
    for (const auto& [rows, columns] : sizes) {
      const OwnedSlice slice = OwnedSlice::sample(kind, rows, columns, rows + columns);
      comparison.require_finite_match(slice, slice.whole());
    }
  }
}

TEST_CASE("kernels decode any rectangle of a slice", "[kernel]") {
  Comparison comparison;
  std::mt19937_64 random(4);
  for (const SampleKind& kind : sample_kinds()) {
    CAPTURE(kind.name);
    const OwnedSlice slice = OwnedSlice::sample(kind, 144, 288);
    // Rectangles on multiples of 8 and of 32 take faster paths.
    for (const u64 step : {1, 1, 8, 8, 8, 32}) {
      const auto pick = [&](u64 limit) { return random() % (limit / step) * step; };
      const u64 row = pick(slice.rows);
      const u64 column = pick(slice.columns);
      comparison.require_finite_match(
          slice, {row, column, step + pick(slice.rows - row), step + pick(slice.columns - column)});
    }
  }
}

TEST_CASE("kernels decode long and aligned rectangles of transposed slices", "[kernel]") {
  Comparison comparison;
  for (const SampleKind& kind : sample_kinds()) {
    if (!kind.transposed) continue;
    CAPTURE(kind.name);
    OwnedSlice slice = OwnedSlice::sample(kind, 1408, 192);
    comparison.require_finite_match(slice, {128, 32, 1152, 160});
    slice.layout.row_phase = 32 % kind.block_rows;
    comparison.require_finite_match(slice, {0, 64, 256, 32});
    slice.scales.front() = std::numeric_limits<float>::infinity();
    comparison.require_flag(slice, {0, 0, 128, 32});
  }
}

TEST_CASE("kernels decode a slice that starts inside a block", "[kernel]") {
  Comparison comparison;
  for (const SampleKind& kind : sample_kinds()) {
    if (kind.block_rows == 0) continue;
    OwnedSlice slice = OwnedSlice::sample(kind, 160, 288);
    for (const u64 phase : {3, 8, 48, 112}) {
      CAPTURE(kind.name, phase);
      slice.layout.row_phase = phase % kind.block_rows;
      slice.layout.column_phase = phase % kind.block_columns;
      comparison.require_finite_match(slice, {8, 16, 24, 160});
    }
  }
}

TEST_CASE("kernels read rows that start at any address", "[kernel]") {
  Comparison comparison;
  for (const SampleKind& kind : sample_kinds()) {
    const OwnedSlice tight = OwnedSlice::sample(kind, 32, 64);
    const u64 pitch = tight.layout.pitch;
    const u64 code_rows = (tight.codes.size() - code_padding) / pitch;
    const u64 unit = tight.row_addresses.empty() ? 1 : 4;
    for (const u64 gap : {unit, 2 * unit, 4 * unit, 8 * unit}) {
      CAPTURE(kind.name, gap);
      OwnedSlice loose = tight;
      loose.layout.pitch += gap;
      // The gaps and the padding hold NaN codes, which must not raise the flag.
      loose.codes.assign(code_rows * (pitch + gap) - gap + code_padding, 0xFF);
      for (u64 r = 0; r < code_rows; ++r) {
        std::copy_n(&tight.codes[r * pitch], pitch, &loose.codes[r * (pitch + gap)]);
      }
      comparison.require_finite_match(loose, loose.whole());
    }
  }
}

TEST_CASE("kernels unpack integers of every width", "[kernel]") {
  Comparison comparison;
  for (u32 bits = 1; bits <= 8; ++bits) {
    for (const Packing packing : {Packing::stream, Packing::whole_words, Packing::down_columns}) {
      CAPTURE(bits, packing);
      SampleKind kind =
          kind_named(packing == Packing::down_columns ? "columns5-permuted" : "int8-zeros");
      kind.coding = {Element::integer, packing, bits};
      if (packing != Packing::down_columns) kind.coding.offset = 1 << (bits - 1);
      const OwnedSlice slice = OwnedSlice::sample(kind, 40, 96);
      comparison.require_finite_match(slice, slice.whole());
    }
  }
}

TEST_CASE("kernels cast every finite code", "[kernel]") {
  Comparison comparison;
  for (const DType to : output_types) {
    std::vector<OwnedSlice> slices{finite_codes<u16>(DType::F16, binary16, to),
                                   finite_codes<u16>(DType::BF16, bfloat16, to)};
    for (const auto& [from, format] : fp8_formats) {
      slices.push_back(finite_codes<u8>(from, format, to));
    }
    for (const OwnedSlice& slice : slices) {
      CAPTURE(slice.layout.coding.element);
      REQUIRE(comparison.require_match(slice, slice.whole(), to));
    }
  }
}

TEST_CASE("kernels round ties and subnormals as the reference does", "[kernel]") {
  Comparison comparison;
  for (const DType to : {DType::BF16, DType::F16}) {
    std::vector<float> edges;
    for_each_rounding_edge(to == DType::F16 ? binary16 : bfloat16, [&](float edge) {
      if (fits(edge, to)) edges.push_back(edge);
    });
    edges.resize(round_up(edges.size(), 32));
    const OwnedSlice slice = OwnedSlice::row_of({}, edges);
    REQUIRE(comparison.require_match(slice, slice.whole(), to));
  }
}

TEST_CASE("kernels multiply every code by scales of any size", "[kernel]") {
  std::vector<u8> bytes(256);
  std::iota(bytes.begin(), bytes.end(), 0);
  Comparison comparison;
  for (OwnedSlice slice : {finite_codes<u8>(DType::F8_E4M3, ocp_e4m3, DType::F32),
                           finite_codes<u8>(DType::F8_E5M2, ocp_e5m2, DType::F32),
                           finite_codes<u8>(DType::F8_E4M3FNUZ, fnuz_e4m3, DType::F32),
                           OwnedSlice::row_of({Element::e2m1, Packing::stream, 4}, bytes),
                           OwnedSlice::row_of({Element::signed_byte, Packing::stream, 8}, bytes)}) {
    for (const int exponent :
         {-149, -140, -127, -120, -100, -99, -24, -9, 0, 7, 13, 99, 100, 114, 120, 125, 127}) {
      for (const float mantissa : {0.0F, 1.0F, -1.2345678F}) {
        slice.scales = {std::ldexp(mantissa, exponent)};
        CAPTURE(slice.layout.coding.element, mantissa, exponent);
        for (const DType dtype : output_types) {
          comparison.require_match(slice, slice.whole(), dtype,
                                   exponent > 100 ? Redo::at_will : Redo::only_if_not_finite);
        }
      }
    }
  }
}

TEST_CASE("kernels keep thousands of scales apart", "[kernel]") {
  Comparison comparison;
  std::mt19937_64 random(5);
  for (const char* name : {"mxfp4", "nvfp4", "fp8-block"}) {
    CAPTURE(name);
    SampleKind kind = kind_named(name);
    kind.block_rows = 1;
    OwnedSlice slice = OwnedSlice::sample(kind, 1024, 256);
    for (float& scale : slice.scales) {
      // Half of them lie halfway between two BF16 values, so that products tie.
      const u32 mantissa = random() & (random() % 2 == 0 ? 0x807F'FFFF : 0x807F'8000);
      scale = float_of(mantissa | static_cast<u32>(90 + random() % 40) << 23);
    }
    comparison.require_finite_match(slice, slice.whole());
  }
}

TEST_CASE("kernels do not flag an overflow of codes that are absent", "[kernel]") {
  Comparison comparison;
  for (const Element element : {Element::e2m1, Element::integer}) {
    OwnedSlice slice = OwnedSlice::row_of({element, Packing::stream, 4}, std::vector<u8>(32, 0x21));
    slice.scales = {30'000};
    for (int repeat = 0; repeat < 2; ++repeat)
      comparison.require_finite_match(slice, slice.whole());
  }
}

TEST_CASE("kernels flag each FP8 code that is not finite, in any lane", "[kernel]") {
  Comparison comparison;
  for (const auto& [from, format] : fp8_formats) {
    for (u32 code = 0; code < 256; ++code) {
      if (std::isfinite(format.value(code))) continue;
      for (u64 position = code % 2; position < 32; position += 2) {
        CAPTURE(from, code, position);
        OwnedSlice slice = OwnedSlice::row_of(coding_of(from), std::vector<u8>(32));
        slice.codes[position] = static_cast<u8>(code);
        slice.scales = {position % 3 == 0 ? 0.0F : 0.5F};
        comparison.require_flag(slice, slice.whole());
      }
    }
  }
}

TEST_CASE("kernels flag the first value that overflows, and not the last that fits", "[kernel]") {
  Comparison comparison;
  for (const DType dtype : output_types) {
    const u32 overflow = with_output_type(dtype, []<class Out>(Out) { return Out::overflow; });
    for (const u64 columns : {32, 37}) {
      for (u64 position = 0; position < columns; position += 3) {
        for (const u32 magnitude : {overflow - 1, overflow, 0x7FFF'FFFFU}) {
          CAPTURE(position, magnitude);
          std::vector<u32> values(columns);
          values[position] = magnitude | (position % 2 == 0 ? 0 : sign_bit);
          const OwnedSlice slice = OwnedSlice::row_of({}, values);
          REQUIRE(comparison.require_match(slice, slice.whole(), dtype) == (magnitude < overflow));
        }
      }
    }
  }
}

TEST_CASE("kernels flag a bad scale only inside their rectangle", "[kernel][tiles]") {
  Comparison comparison;
  for (const SampleKind& kind : sample_kinds()) {
    if (kind.block_rows == 0) continue;
    CAPTURE(kind.name);
    OwnedSlice slice = OwnedSlice::sample(kind, 136, 160);
    slice.scales.back() = std::numeric_limits<float>::infinity();
    comparison.require_flag(slice, slice.whole());
    if (slice.column_groups.empty()) comparison.require_finite_match(slice, {0, 0, 16, 96});
    slice.scales.back() = 1;
    slice.scales.front() = std::numeric_limits<float>::quiet_NaN();
    comparison.require_flag(slice, slice.whole());
  }
}

}  // namespace
}  // namespace unquant::test
