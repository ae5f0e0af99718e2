// The CUDA decoder at work, on a real device or on the double.
#include <future>

#include "kernels/cuda/gpu.h"
#include "support/catch.h"
#include "unit/kernels/cuda/device.h"
#include "unit/kernels/cuda/workload.h"

namespace unquant::test {
namespace {

TEST_CASE("the CUDA decoder gives the reference's results, in order", "[pipeline]") {
  Findings findings;
  cuda::Gpu gpu(open_device(), false, findings);
  std::atomic<u64> not_finite = 0;
  auto decoder = gpu.make_decoder();
  CHECK(Workload{.seed = 1, .slices = 100}.wrong_results(*decoder, &not_finite) == 0);
  // Larger slices make the same decoder grow its buffers with work in flight.
  CHECK(Workload{.seed = 2, .slices = 12, .most_rows = 1536}.wrong_results(*decoder, &not_finite) ==
        0);
  CHECK_FALSE(gpu.given_up());
  decoder.reset();
  CHECK(gpu.chunks().redone == not_finite);
  CHECK(gpu.chunks().on_gpu > not_finite);
}

TEST_CASE("workers share a GPU", "[pipeline]") {
  Findings findings;
  cuda::Gpu gpu(open_device(), false, findings);
  std::atomic<u64> not_finite = 0;
  std::vector<std::future<u64>> workers;
  for (u64 seed = 0; seed < 4; ++seed) {
    workers.push_back(std::async(std::launch::async, [&, seed] {
      return Workload{.seed = seed, .slices = 40}.wrong_results(*gpu.make_decoder(), &not_finite);
    }));
  }
  for (auto& worker : workers) CHECK(worker.get() == 0);
  CHECK(gpu.chunks().redone == not_finite);
}

TEST_CASE("a GPU that does not exist is refused", "[pipeline]") {
  open_device();
  CHECK_THROWS_WITH(cuda::open_runtime(1000), has_substring("no such device"));
}

}  // namespace
}  // namespace unquant::test
