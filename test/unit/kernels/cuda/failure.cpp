// The CUDA decoder on a GPU that goes wrong. The double itself checks for leaks and misuse.
#include <algorithm>
#include <future>
#include <thread>

#include "kernels/cuda/gpu.h"
#include "support/catch.h"
#include "unit/kernels/cuda/conversion.h"
#include "unit/kernels/cuda/fake_driver.h"
#include "unit/kernels/cuda/workload.h"
#include "unit/kernels/owned_slice.h"

namespace unquant::test {
namespace {

constexpr Workload workload;

std::vector<Code> codes_of(const Findings& findings) {
  std::vector<Code> codes;
  for (const Finding& finding : findings.all()) codes.push_back(finding.code);
  return codes;
}

/// A GPU that is past its self-test, with `driver.calls` starting afresh.
struct Rig {
  explicit Rig(bool may_fall_back) : gpu(cuda::open_runtime(0), may_fall_back, findings) {
    driver.calls.clear();
  }

  FakeDriver driver;
  Findings findings;
  cuda::Gpu gpu;
};

/// The calls that `workload` makes when all goes well, short of tearing down.
std::vector<Call> calls_of_workload() {
  Rig rig(false);
  const auto decoder = rig.gpu.make_decoder();
  REQUIRE(workload.wrong_results(*decoder) == 0);
  return rig.driver.calls;
}

TEST_CASE("the double puts off work until its own stream is waited for") {
  const auto runtime = cuda::open_runtime(0);
  void* device = runtime->allocate(1);
  cuda::Stream first = runtime->create_stream();
  cuda::Stream second = runtime->create_stream();
  u8 sent = 1;
  u8 received = 0;
  runtime->upload(device, &sent, 1, first);
  runtime->download(&received, device, 1, second);
  runtime->wait(second);
  CHECK(received == 0xCD);

  sent = 2;
  runtime->download(&received, device, 1, first);
  runtime->wait(first);
  CHECK(received == 2);
  runtime->destroy_stream(first);
  runtime->destroy_stream(second);
  runtime->release(device);
}

TEST_CASE("results are right however early or late the GPU works") {
  Rig rig(false);
  using enum FakeDriver::Timing;
  rig.driver.timing = GENERATE(when_waited_for, at_once, other_streams_first);
  CHECK(Workload{.slices = 60}.wrong_results(*rig.gpu.make_decoder()) == 0);
  CHECK(rig.driver.count(Call::upload) == 60);
  CHECK(rig.findings.all().empty());
}

TEST_CASE("finite results are the GPU's own") {
  Rig rig(false);
  rig.driver.after_kernel = [](const cuda::Launch& launch) { *static_cast<u8*>(launch.out) ^= 1; };
  const u64 spoiled = Workload{.slices = 1}.wrong_results(*rig.gpu.make_decoder());
  CHECK(spoiled == 1);
}

TEST_CASE("the CPU takes over whichever call fails, and that is said once") {
  const bool for_good = GENERATE(false, true);
  const std::vector<Call> calls = calls_of_workload();
  for (size_t failing = 0; failing < calls.size(); ++failing) {
    if (calls[failing] == Call::pin) continue;
    CAPTURE(for_good, failing, calls[failing]);
    Rig rig(true);
    rig.driver.fails = [&](Call, size_t at) { return for_good ? at >= failing : at == failing; };
    REQUIRE(workload.wrong_results(*rig.gpu.make_decoder()) == 0);
    REQUIRE(codes_of(rig.findings) == std::vector{Code::device_fallback});
    REQUIRE_FALSE(rig.findings.failed());
    // Nothing more is asked of a GPU that has failed.
    REQUIRE(
        rig.driver.count(Call::launch) <=
        static_cast<u64>(std::ranges::count(std::span(calls).first(failing + 1), Call::launch)));
  }
}

TEST_CASE("a GPU that was asked for by name ends the job whichever call fails") {
  const std::vector<Call> calls = calls_of_workload();
  Rig rig(false);
  for (size_t failing = 0; failing < calls.size(); ++failing) {
    if (calls[failing] == Call::pin) continue;
    CAPTURE(failing, calls[failing]);
    rig.driver.calls.clear();
    rig.driver.fails = [&](Call, size_t at) { return at == failing; };
    try {
      workload.wrong_results(*rig.gpu.make_decoder());
      FAIL("the failure went unnoticed");
    } catch (const Error& error) {
      REQUIRE(error.finding().code == Code::device_failed);
      REQUIRE_THAT(error.what(), has_substring(FakeDriver::failure_message));
    }
  }
}

TEST_CASE("a failure under many workers is said once") {
  Rig rig(true);
  rig.driver.fails = [](Call call, size_t at) { return at >= 100 && call != Call::pin; };
  std::vector<std::future<u64>> workers;
  for (u64 seed = 0; seed < 4; ++seed) {
    workers.push_back(std::async(std::launch::async, [&rig, seed] {
      return Workload{.seed = seed, .slices = 20}.wrong_results(*rig.gpu.make_decoder());
    }));
  }
  for (auto& worker : workers) CHECK(worker.get() == 0);
  CHECK(codes_of(rig.findings) == std::vector{Code::device_fallback});
}

TEST_CASE("memory that cannot be pinned costs one warning, and the GPU carries on") {
  const size_t first_failure = GENERATE(0, 10);
  const std::vector<Call> calls = calls_of_workload();
  Rig rig(false);
  rig.driver.fails = [&](Call call, size_t at) { return call == Call::pin && at >= first_failure; };
  CHECK(workload.wrong_results(*rig.gpu.make_decoder()) == 0);
  CHECK(codes_of(rig.findings) == std::vector{Code::pageable_memory});
  CHECK_FALSE(rig.findings.failed());
  CHECK(rig.driver.count(Call::launch) ==
        static_cast<u64>(std::ranges::count(calls, Call::launch)));
}

TEST_CASE("a decoder may go with work in flight") {
  Rig rig(false);
  auto decoder = rig.gpu.make_decoder();
  const SampleKind& kind = kind_named("fp8-block");
  const Slice slice = make_sample(kind, 16, 16, 1, decoder->next_arena(sample_bytes(kind, 16, 16)));
  decoder->submit(slice, {0, 0, 16, 16}, {});
  u64 kernels_run = 0;
  rig.driver.after_kernel = [&](const cuda::Launch&) { ++kernels_run; };
  decoder.reset();
  CHECK(kernels_run == 1);
}

TEST_CASE("the self-test refuses a GPU that is wrong in any way") {
  FakeDriver driver;
  Findings findings;
  const auto start = [&] { const cuda::Gpu gpu(cuda::open_runtime(0), true, findings); };

  SECTION("one bit from one kernel") {
    driver.after_kernel = [](const cuda::Launch& launch) {
      if (launch.slice.coding.packing != Packing::interleaved || launch.dtype != DType::F16) return;
      static_cast<u16*>(launch.out)[launch.rect.size() - 1] ^= 1;
    };
    CHECK_THROWS_WITH(start(), has_substring("self-test failed: interleaved4 to F16"));
  }
  SECTION("a false alarm") {
    driver.after_kernel = [](const cuda::Launch& launch) { *launch.non_finite = 1; };
    CHECK_THROWS_WITH(start(), has_substring("self-test failed"));
  }
  SECTION("a failed call") {
    for (size_t failing = 0; failing < 40; ++failing) {
      driver.calls.clear();
      driver.fails = [&](Call, size_t at) { return at == failing; };
      CHECK_THROWS_AS(start(), cuda::Failure);
    }
  }
}

TEST_CASE("a worker that lags cannot be left without a block to write into", "[conversion]") {
  Conversions conversions(false, 16);
  conversions.max_shard_bytes = 1;
  const Outcome expected = conversions.run({.device = Resources::Device::cpu});
  conversions.io = IoMethod::direct;
  FakeDriver driver;
  driver.before_wait = [slow = std::this_thread::get_id()] {
    if (std::this_thread::get_id() == slow)
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
  };
  // Less memory than this has blocks too small for direct writes.
  for (const u64 threads : {2, 3, 4}) {
    for (const u64 memory : {4 * MiB, 5 * MiB, 6 * MiB, 8 * MiB}) {
      CAPTURE(threads, memory);
      const Resources resources{.threads = threads,
                                .max_memory = memory,
                                .device = Resources::Device::cuda,
                                .least_gpu_values = 0};
      CHECK(conversions.run(resources).file_hashes == expected.file_hashes);
    }
  }
}

}  // namespace
}  // namespace unquant::test
