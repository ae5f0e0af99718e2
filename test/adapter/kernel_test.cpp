// Every build of the low-rank kernel against the reference, and the reference against exact sums.
#include <random>

#include "adapter/low_rank.h"
#include "decode/cpu/simd.h"
#include "decode/floats.h"
#include "support/catch.h"

namespace unquant {
namespace {

std::vector<u32> bits_after(LowRankKernel kernel, const LowRank& product, const Rect& rect,
                            std::vector<float> values) {
  kernel(product, rect, &values[panel_columns]);
  std::vector<u32> bits;
  bits.reserve(values.size());
  for (const float value : values) bits.push_back(bits_of(value));
  return bits;
}

TEST_CASE("each kernel gives the reference's bits, and writes nothing around them") {
  std::mt19937 random(1);
  const auto floats = [&](u64 count, float size) {
    std::vector<float> values(count);
    for (float& value : values)
      value = random() % 16 == 0 ? -0.0F : size * std::normal_distribution<float>()(random);
    return values;
  };
  for (int round = 0; round < 300; ++round) {
    const Rect rect{random() % 5, random() % 70, 1 + random() % 19, 1 + random() % 100};
    const u64 rank = 1 + random() % 20;
    const float size = round % 4 == 0 ? 1e-20F : 1;  // Then the products are subnormal.
    const auto left = floats((rect.row + rect.rows) * rank, size);
    const auto right = floats(round_up(rect.column + rect.columns, panel_columns) * rank, size);
    const auto values = floats(rect.size() + 2 * panel_columns, size * size);
    const LowRank product{left.data(), right.data(), rank, -0.3F};
    const auto expected = bits_after(add_low_rank_reference, product, rect, values);
    for (const SimdTarget& target : simd_targets()) {
      CAPTURE(target.name, round);
      REQUIRE(low_rank_kernel(target.name) != add_low_rank_reference);
      REQUIRE(bits_after(low_rank_kernel(target.name), product, rect, values) == expected);
    }
  }
}

TEST_CASE("the product is fused and in order, and its addition is not fused") {
  const auto one_value = [](std::vector<float> left, std::vector<float> column, float scale,
                            float value) {
    std::vector<float> right(left.size() * panel_columns);
    for (u64 j = 0; j < left.size(); ++j) right[panel_index(left.size(), j, 0)] = column[j];
    add_low_rank_reference({left.data(), right.data(), left.size(), scale}, {0, 0, 1, 1}, &value);
    return value;
  };
  // Its square is 1 + 2^-11 + 2^-24, whose last term a separate rounding loses.
  constexpr float x = 1 + 0x1p-12F;
  CHECK(one_value({-1, x}, {1, x}, 1, 0) == 0x1p-11F + 0x1p-24F);
  CHECK(one_value({x, -1}, {x, 1}, 1, 0) == 0x1p-11F);
  CHECK(one_value({x}, {1}, x, -1) == 0x1p-11F);
}

}  // namespace
}  // namespace unquant
