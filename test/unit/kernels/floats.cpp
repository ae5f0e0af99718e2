// The conversions that every kernel shares, against the formats' definitions.
#include "kernels/floats.h"

#include <random>

#include "support/catch.h"
#include "unit/kernels/formulas.h"

namespace unquant::test {
namespace {

void require_all_codes(float (*decode)(u32), const FloatFormat& format) {
  for (u32 code = 0; code < format.code_count(); ++code) {
    if (!same_number(decode(code), format.value(code))) {
      FAIL("code " << code << " gives " << decode(code) << ", not " << format.value(code));
    }
  }
  SUCCEED();
}

template <class Out>
void require_nearest(const FloatFormat& format, float value) {
  if (Out::round(value) != format.nearest(value)) {
    FAIL(std::hexfloat << value << " gives " << Out::round(value) << ", not "
                       << format.nearest(value));
  }
}

template <class Out>
void require_rounding(const FloatFormat& format) {
  for_each_rounding_edge(format, [&](float value) { require_nearest<Out>(format, value); });
  std::mt19937 random(1);
  for (int i = 0; i < 20'000; ++i) {
    const float value = float_of(static_cast<u32>(random()));
    if (!std::isnan(value)) require_nearest<Out>(format, value);
  }
  require_nearest<Out>(format, std::numeric_limits<float>::denorm_min());
  require_nearest<Out>(format, -std::numeric_limits<float>::infinity());

  CHECK(float_of(Out::largest) == format.value(format.infinity() - 1));
  CHECK(format.nearest(float_of(Out::overflow)) == format.infinity());
  CHECK(format.nearest(float_of(Out::overflow - 1)) == format.infinity() - 1);
}

TEST_CASE("the tests' formulas give each format's published limits") {
  CHECK(ocp_e4m3.value(0x7E) == 448);
  CHECK(ocp_e4m3.value(1) == 0x1p-9);
  CHECK(ocp_e5m2.value(0x7B) == 57344);
  CHECK(fnuz_e4m3.value(0x7F) == 240);
  CHECK(fnuz_e5m2.value(0x7F) == 57344);
  CHECK(ocp_e2m1.value(7) == 6);
  CHECK(binary16.value(0x7BFF) == 65504);
  CHECK(bfloat16.value(0xBF80) == -1);
}

TEST_CASE("every code of every narrow float has its value") {
  SECTION("E4M3") { require_all_codes(e4m3_value, ocp_e4m3); }
  SECTION("E5M2") { require_all_codes(e5m2_value, ocp_e5m2); }
  SECTION("E4M3FNUZ") { require_all_codes(e4m3fnuz_value, fnuz_e4m3); }
  SECTION("E5M2FNUZ") { require_all_codes(e5m2fnuz_value, fnuz_e5m2); }
  SECTION("E2M1") { require_all_codes(e2m1_value, ocp_e2m1); }
  SECTION("F16") { require_all_codes(f16_value, binary16); }
  SECTION("BF16") { require_all_codes(bf16_value, bfloat16); }
}

TEST_CASE("E8M0 is a power of two, or NaN") {
  for (int code = 0; code < 255; ++code) REQUIRE(e8m0_value(code) == std::ldexp(1.0, code - 127));
  CHECK(std::isnan(e8m0_value(255)));
}

TEST_CASE("rounding is to nearest-even, from the subnormals to infinity") {
  SECTION("BF16") { require_rounding<Bf16>(bfloat16); }
  SECTION("F16") { require_rounding<F16>(binary16); }
}

TEST_CASE("a NaN keeps its sign and top bits, and becomes quiet") {
  const float low_payload = float_of(0x7F80'0001);  // Truncating it would give infinity.
  CHECK(Bf16::round(low_payload) == 0x7FC0);
  CHECK(F16::round(low_payload) == 0x7E00);
  CHECK(F32::round(low_payload) == 0x7FC0'0001);

  const float all_ones = float_of(0xFFFF'FFFF);  // Rounding it would carry out of the sign.
  CHECK(Bf16::round(all_ones) == 0xFFFF);
  CHECK(F16::round(all_ones) == 0xFFFF);
  CHECK(F32::round(all_ones) == 0xFFFF'FFFF);
}

}  // namespace
}  // namespace unquant::test
