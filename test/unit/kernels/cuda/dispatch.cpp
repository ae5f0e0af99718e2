// Which CUDA kernel takes which slice.
#include <set>

#include "kernels/cuda/divisor.h"
#include "kernels/cuda/gpu.h"
#include "support/catch.h"
#include "unit/kernels/cuda/fake_driver.h"
#include "unit/kernels/cuda/host_launch.h"
#include "unit/kernels/owned_slice.h"

namespace unquant::test {
namespace {

/// Every combination of the properties that the choice of a kernel depends on, sensible or not.
std::vector<Slice> all_layouts() {
  static constexpr float parameter = 0;
  std::vector<Slice> slices;
  for (u8 element = 0; element <= static_cast<u8>(Element::integer); ++element) {
    for (u8 packing = 0; packing <= static_cast<u8>(Packing::down_columns); ++packing) {
      for (const u32 bits : {1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64}) {
        if (bits > 8 && static_cast<Packing>(packing) != Packing::stream) continue;
        for (u32 options = 0; options < 16; ++options) {
          slices.push_back(
              {.coding = {static_cast<Element>(element), static_cast<Packing>(packing), bits},
               .transposed = (options & 1) != 0,
               .scales = &parameter,
               .zeros = (options & 2) != 0 ? &parameter : nullptr,
               .biases = (options & 4) != 0 ? &parameter : nullptr,
               .block_columns = (options & 8) != 0 ? 1U : 32U});
        }
      }
    }
  }
  return slices;
}

TEST_CASE("the self-test runs every kernel that can be chosen") {
  FakeDriver driver;
  std::set<const void*> tested;
  driver.after_kernel = [&](const cuda::Launch& launch) { tested.insert(kernel_of(launch)); };
  Findings findings;
  const cuda::Gpu gpu(cuda::open_runtime(0), false, findings);

  std::set<const void*> reachable;
  for (const Slice& slice : all_layouts()) {
    for (const DType dtype : output_types) {
      reachable.insert(kernel_of({slice, {0, 0, 128, 128}, dtype, nullptr, nullptr}));
    }
  }
  CHECK(reachable.size() > std::size(output_types));
  CHECK(tested == reachable);
}

TEST_CASE("the common formats take fast kernels") {
  for (const char* name : {"f32", "f16", "bf16", "fp8-block", "e5m2-row", "mxfp4",
                           "mxfp4-transposed", "nvfp4", "nf4", "int8", "int4", "affine5",
                           "interleaved4", "columns4-act-order", "columns3", "columns5-permuted"}) {
    CAPTURE(name);
    const OwnedSlice slice = OwnedSlice::sample(kind_named(name), 128, 256);
    for (const DType dtype : output_types) {
      CHECK(has_fast_kernel({slice.view(), slice.whole(), dtype, nullptr, nullptr}));
    }
  }
}

TEST_CASE("a divisor is exact on both sides of the first and last multiples") {
  constexpr u64 last = cuda::position_limit - 1;
  std::vector<u64> values{whole_axis, last - 1, last, last + 1};
  for (u64 value = 1; value < last; value += 1 + value / 100) values.push_back(value);
  for (u64 power = 2; power < last; power *= 2) values.insert(values.end(), {power, power + 1});
  for (const u64 value : values) {
    const u64 multiple = std::max<u64>(round_down(last, value), 1);
    for (const u64 position : {u64{0}, value - 1, value, multiple - 1, multiple, last}) {
      CAPTURE(value, position);
      if (position <= last) REQUIRE(cuda::Divisor::of(value).divide(position) == position / value);
    }
  }
}

TEST_CASE("positions past the divisors' range take the general kernel") {
  const OwnedSlice owned = OwnedSlice::sample(kind_named("fp8-block"), 128, 256);
  for (const Rect& far : {Rect{cuda::position_limit, 0, 8, 8}, Rect{0, cuda::position_limit, 8, 8}})
    CHECK_FALSE(has_fast_kernel({owned.view(), far, DType::BF16, nullptr, nullptr}));
}

TEST_CASE("a chunk too large for one grid is refused") {
  const Rect huge{0, 0, u64{1} << 24, u64{1} << 24};
  CHECK_THROWS_AS(kernel_of({{}, huge, DType::BF16, nullptr, nullptr}), cuda::Failure);
}

}  // namespace
}  // namespace unquant::test
