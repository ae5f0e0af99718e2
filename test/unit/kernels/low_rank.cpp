// Every build of the low-rank kernel against the reference, and the reference against exact sums.
// Also a merge behind a decoder that works ahead, as a GPU's does.
#include <numeric>
#include <random>

#include "kernels/cpu/simd.h"
#include "kernels/floats.h"
#include "kernels/low_rank.h"
#include "support/catch.h"
#include "support/memory_store.h"
#include "support/reading.h"
#include "tensor/output_tensor.h"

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

/// Overwrites a result as soon as it is allowed to.
class PipelinedDecoder final : public Decoder {
 public:
  size_t depth() const override { return 2; }
  Arena& next_arena(u64 bytes) override { return cpu_->next_arena(bytes); }

  void submit(const Slice& slice, const Rect& rect, const Output& output) override {
    std::ranges::fill(collected_, 0xFF);
    cpu_->submit(slice, rect, output);
    const std::span<const u8> bytes = cpu_->collect().bytes;
    results_.emplace_back(bytes.begin(), bytes.end());
  }
  Decoded collect() override {
    collected_ = results_.front();
    results_.pop_front();
    return {collected_, {}};
  }

 private:
  std::unique_ptr<Decoder> cpu_ = make_cpu_decoder();
  std::deque<std::vector<u8>> results_;
  std::vector<u8> collected_;
};

TEST_CASE("merged tensors and others come out in order from a decoder that works ahead") {
  constexpr u64 rows = 13;
  constexpr u64 columns = 50;
  std::vector<float> numbers(rows * columns);
  std::iota(numbers.begin(), numbers.end(), 1.0F);
  const test::MemoryFile file("numbers", test::raw_bytes(numbers));
  const auto first_numbers = [&](const Shape& shape) {
    return StoredTensor{"", DType::F32, shape, &file, 0, element_count(shape) * sizeof(float)};
  };
  const StoredTensor weight = first_numbers({columns, rows});
  const StoredTensor a = first_numbers({1, columns});
  const StoredTensor b = first_numbers({rows, 1});
  const OutputTensor plain = transpose(OutputTensor(weight));
  OutputTensor adapted = plain;
  adapted.updates.push_back({std::make_shared<Product>(Product{&a, &b, 1, 1, rows, columns}), 2});

  const ViewList views{{&adapted, {}}, {&plain, {}}, {&adapted, {}}};
  std::vector<float> expected;
  for (const u64 scale : {2, 0, 2}) {
    for (u64 r = 0; r < rows; ++r) {
      for (u64 c = 0; c < columns; ++c)
        expected.push_back(static_cast<float>(c * rows + r + 1 + scale * (r + 1) * (c + 1)));
    }
  }
  for (const u64 memory : {64, 700, 8192}) {
    Reader reader(test::limits_for(memory), [] { return std::make_unique<PipelinedDecoder>(); });
    auto view = views.begin();
    const auto next_view = [&](bool /*may_wait*/) {
      return view == views.end() ? std::nullopt
                                 : std::optional(ViewRange{*view++, 0, rows * columns});
    };
    std::string found;
    while (const auto chunk = reader.next(next_view))
      found.append(chunk->bytes.begin(), chunk->bytes.end());
    CHECK(found == test::raw_bytes(expected));
  }
}

}  // namespace
}  // namespace unquant
