// What --device does with a GPU that is absent, wrong, or fails midway.
#include <algorithm>
#include <cstdlib>

#include "support/catch.h"
#include "unit/kernels/cuda/conversion.h"
#include "unit/kernels/cuda/fake_driver.h"

namespace unquant::test {
namespace {

using Device = Resources::Device;

class Choice {
 public:
  Choice() { unsetenv(threshold); }
  Choice(const Choice&) = delete;
  Choice& operator=(const Choice&) = delete;
  ~Choice() { unsetenv(threshold); }

 protected:
  static void set_threshold(const char* size) { setenv(threshold, size, 1); }

  Outcome run(Device device, int index = 0) const {
    return conversions.run({.threads = 2,
                            .chunk_rows = 16,
                            .device = device,
                            .device_index = index,
                            .least_gpu_values = 0});
  }

  /// Whatever the device, the bytes are the CPU's.
  void require_outcome(const Outcome& got, const std::string& device, i64 fallbacks) const {
    REQUIRE(got.device == device);
    REQUIRE(std::ranges::count(got.findings, Code::device_fallback) == fallbacks);
    REQUIRE(got.file_hashes == on_cpu.file_hashes);
  }

  void require_refusal(const std::string& reason, int index = 0) const {
    try {
      run(Device::cuda, index);
      FAIL("the conversion succeeded");
    } catch (const Error& error) {
      REQUIRE_THAT(error.what(), has_substring(reason));
      Findings findings;
      findings.add(error.finding());
      REQUIRE(findings.exit_status() == 3);
    }
    REQUIRE_FALSE(exists(conversions.destination() / "model.safetensors.index.json"));
  }

  /// Fails the `nth` call of a type after the self-test, which pins nothing.
  void fail_midway(Call failing, u64 nth) {
    driver.fails = [failing, nth, working = false](Call call, size_t) mutable {
      working |= call == Call::pin;
      return working && call == failing && nth-- == 1;
    };
  }

  static constexpr const char* threshold = "UNQUANT_GPU_THRESHOLD";
  FakeDriver driver;
  Conversions conversions;
  Outcome on_cpu = run(Device::cpu);
};

TEST_CASE_METHOD(Choice, "auto touches the driver only for a job over a threshold that was set") {
  require_outcome(run(Device::automatic), "cpu", 0);
  set_threshold("1GB");
  require_outcome(run(Device::automatic), "cpu", 0);
  CHECK(driver.calls.empty());
}

TEST_CASE_METHOD(Choice, "a large job takes the GPU, unless the CPU is asked for") {
  set_threshold("1KB");
  require_outcome(run(Device::cpu), "cpu", 0);
  CHECK(driver.calls.empty());
  require_outcome(run(Device::automatic), "cuda:0", 0);
}

TEST_CASE_METHOD(Choice, "a GPU that cannot start is passed over, or refused if it was named") {
  set_threshold("1KB");
  std::string reason = FakeDriver::failure_message;
  SECTION("no driver") {
    driver.fails = [](Call call, size_t) { return call == Call::open; };
  }
  SECTION("no memory") {
    driver.fails = [](Call call, size_t) { return call == Call::allocate; };
  }
  SECTION("wrong results") {
    driver.after_kernel = [](const cuda::Launch& launch) { *static_cast<u8*>(launch.out) ^= 1; };
    reason = "self-test";
  }
  require_outcome(run(Device::automatic), "cpu", 1);
  require_refusal(reason);
}

TEST_CASE_METHOD(Choice, "a GPU that is named must exist") { require_refusal("cuda:3", 3); }

TEST_CASE_METHOD(Choice, "a GPU that fails midway is left for the CPU, unless it was named") {
  set_threshold("1KB");
  for (const Call call : {Call::allocate, Call::create_stream, Call::upload, Call::clear,
                          Call::launch, Call::download, Call::wait}) {
    const u64 nth = call == Call::allocate || call == Call::create_stream ? 2 : 4;
    CAPTURE(call);
    fail_midway(call, nth);
    require_outcome(run(Device::automatic), "cuda:0+cpu", 1);
    fail_midway(call, nth);
    require_refusal(FakeDriver::failure_message);
  }
}

TEST_CASE_METHOD(Choice, "a conversion that cannot pin memory stays on the GPU") {
  driver.fails = [](Call call, size_t) { return call == Call::pin; };
  const Outcome got = run(Device::cuda);
  require_outcome(got, "cuda:0", 0);
  CHECK(std::ranges::count(got.findings, Code::pageable_memory) == 1);
}

}  // namespace
}  // namespace unquant::test
