// Whole conversions on a real device or on the double, against those on the CPU.
#include "decode/conversion.h"

#include "decode/device.h"
#include "support/catch.h"

namespace unquant::test {
namespace {

using Device = Resources::Device;

TEST_CASE("a conversion on the GPU writes the CPU's bytes, however it is cut up", "[conversion]") {
  open_device();
  const Conversions conversions;
  const Outcome expected = conversions.run({.device = Device::cpu});
  REQUIRE(expected.file_hashes.size() > 3);

  for (const Resources& resources :
       {Resources{.threads = 1, .device = Device::cuda},
        Resources{.threads = 3, .max_memory = 1, .device = Device::cuda},
        Resources{.threads = 3, .max_memory = MiB, .device = Device::cuda},
        Resources{.threads = 2, .chunk_rows = 7, .device = Device::cuda},
        Resources{.threads = 4, .chunk_rows = 16, .device = Device::cuda}}) {
    CAPTURE(resources.threads, resources.max_memory, resources.chunk_rows);
    const Outcome got = conversions.run(resources);
    CHECK(got.device == "cuda:0");
    CHECK(got.file_hashes == expected.file_hashes);
  }
}

TEST_CASE("every format converts on the GPU as on the CPU", "[conversion]") {
  open_device();
  const Conversions conversions;
  u64 formats = 0;
  // Relative to the top of the checkout, so that the program can move to another machine.
  for (const auto& sample : std::filesystem::directory_iterator("data/golden")) {
    const Path source = sample.path() / "in";
    if (!is_directory(source)) continue;
    ++formats;
    const Outcome expected = conversions.run(source, {.device = Device::cpu});
    for (const u64 chunk_rows : {0, 3, 8}) {
      CAPTURE(source, chunk_rows);
      const Outcome got =
          conversions.run(source, {.threads = 2, .chunk_rows = chunk_rows, .device = Device::cuda});
      CHECK(got.device == "cuda:0");
      CHECK(got.file_hashes == expected.file_hashes);
    }
  }
  CHECK(formats > 0);
}

}  // namespace
}  // namespace unquant::test
