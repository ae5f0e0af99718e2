// The vector comparison against the plain one, and the plain one against sums done by hand.
#include "kernels/comparison.h"

#include <cmath>
#include <random>

#include "kernels/cpu/simd.h"
#include "kernels/floats.h"
#include "support/catch.h"
#include "support/memory_store.h"

namespace unquant::test {
namespace {

std::string stored_as(DType dtype, const std::vector<float>& values) {
  if (dtype == DType::F32) return raw_bytes(values);
  std::vector<u16> bits;
  bits.reserve(values.size());
  for (const float value : values)
    bits.push_back(dtype == DType::F16 ? F16::round(value) : Bf16::round(value));
  return raw_bytes(bits);
}

Side side_of(const std::string& bytes, DType dtype) {
  return {reinterpret_cast<const u8*>(bytes.data()), dtype};
}

bool is_close(double a, double b) { return a == b || std::abs(a - b) <= 2e-6 * std::abs(b); }

TEST_CASE("a comparison counts, and sums squares") {
  const std::string a = stored_as(DType::F32, {1, 2, 1 + 0x1p-10F, NAN});
  const std::string b = stored_as(DType::BF16, {1, 5, 1, NAN});
  const auto with = [&](const Tolerance& tolerance) {
    return compare(side_of(a, DType::F32), side_of(b, DType::BF16), 4, tolerance, "scalar");
  };
  CHECK(with({}).differing == 1);
  CHECK(with({.exact = true}).differing == 2);
  CHECK(with({.relative = 0.61}).differing == 0);
  CHECK(with({}).largest_error == 3);
  CHECK(with({}).squared_error == 9 + 0x1p-20);
  CHECK(with({}).squared_b == 27);
}

TEST_CASE("every instruction set compares as the plain loop does") {
  constexpr DType types[] = {DType::F32, DType::F16, DType::BF16};
  constexpr Tolerance tolerances[] = {{}, {true}, {false, 0.25}, {true, 0, 0x1p-8}, {false, 1e300}};
  constexpr float magnitudes[] = {1, 1e-3F, 1e-25F, 1e25F, 0, 6e4F};
  std::mt19937 random(1);
  for (int trial = 0; trial < 600; ++trial) {
    const float magnitude = magnitudes[random() % 6];
    std::vector<float> x(random() % 5000 + 1);
    for (float& value : x) value = magnitude * (static_cast<float>(random() % 4001) / 1000 - 2);
    std::vector<float> y = x;
    for (u64 i = random() % 50; i > 0; --i) y[random() % y.size()] += magnitude / 4;
    if (trial % 7 == 0) y[random() % y.size()] = trial % 2 == 0 ? NAN : INFINITY;

    const DType a_type = types[random() % 3];
    const DType b_type = types[random() % 3];
    const std::string a = stored_as(a_type, x);
    const std::string b = stored_as(b_type, y);
    const auto on = [&, tolerance = tolerances[random() % 5]](std::string_view isa) {
      return compare(side_of(a, a_type), side_of(b, b_type), x.size(), tolerance, isa);
    };
    const Distance expected = on("scalar");
    for (const SimdTarget& target : simd_targets()) {
      CAPTURE(trial, target.name);
      const Distance got = on(target.name);
      REQUIRE(got.differing == expected.differing);
      REQUIRE(is_close(got.largest_error, expected.largest_error));
      REQUIRE(is_close(got.squared_error, expected.squared_error));
      REQUIRE(is_close(got.squared_a, expected.squared_a));
      REQUIRE(is_close(got.squared_b, expected.squared_b));
    }
  }
}

}  // namespace
}  // namespace unquant::test
