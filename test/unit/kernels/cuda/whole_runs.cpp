// Whole conversions on a real device or on the double, against those on the CPU.
#include "unit/kernels/cuda/conversion.h"

#include "support/catch.h"
#include "unit/kernels/cuda/device.h"

namespace unquant::test {
namespace {

using Device = Resources::Device;

/// Even the smallest chunks go to the GPU.
Resources all_on_gpu(Resources resources) {
  resources.device = Device::cuda;
  resources.least_gpu_values = 0;
  return resources;
}

TEST_CASE("a conversion on the GPU writes the CPU's bytes, however it is cut up", "[conversion]") {
  open_device();
  const Conversions conversions;
  const Outcome expected = conversions.run({.device = Device::cpu});
  REQUIRE(expected.file_hashes.size() > 3);

  for (const Resources& resources :
       {Resources{.threads = 1}, Resources{.threads = 3, .max_memory = 1},
        Resources{.threads = 3, .max_memory = MiB}, Resources{.threads = 2, .chunk_rows = 7},
        Resources{.threads = 4, .chunk_rows = 16}}) {
    CAPTURE(resources.threads, resources.max_memory, resources.chunk_rows);
    const Outcome got = conversions.run(all_on_gpu(resources));
    CHECK(got.device == "cuda:0");
    CHECK(got.chunks.on_gpu > 0);
    CHECK(got.chunks.redone == 0);
    CHECK(got.chunks.left_to_cpu == 0);
    CHECK(got.file_hashes == expected.file_hashes);
  }
}

TEST_CASE("quantizing decodes on the GPU, and lets go of it in order", "[conversion]") {
  open_device();
  const Conversions conversions;
  const Outcome expected = conversions.quantize({.device = Device::cpu});
  for (const Resources& resources :
       {Resources{.threads = 2}, Resources{.threads = 3, .max_memory = MiB},
        Resources{.threads = 4, .chunk_rows = 16}}) {
    CAPTURE(resources.threads);
    const Outcome got = conversions.quantize(all_on_gpu(resources));
    CHECK(got.chunks.on_gpu > 0);
    CHECK(got.file_hashes == expected.file_hashes);
  }
}

TEST_CASE("every command works on the GPU, with direct I/O", "[conversion]") {
  open_device();
  // Each output file is then large enough for direct writes.
  Conversions conversions(false, 4);
  conversions.max_shard_bytes = GiB;
  conversions.io = IoMethod::direct;
  const Resources cpu{.device = Device::cpu};
  const Resources gpu = all_on_gpu({.threads = 3});

  for (const auto command :
       {&Conversions::quantize, &Conversions::merge_and_quantize, &Conversions::validate}) {
    const Outcome expected = (conversions.*command)(cpu);
    const Outcome got = (conversions.*command)(gpu);
    CHECK(got.chunks.on_gpu > 0);
    CHECK(got.findings == expected.findings);
    CHECK(got.file_hashes == expected.file_hashes);
  }

  const Outcome converted = conversions.run(cpu);
  CHECK(conversions.run(gpu).file_hashes == converted.file_hashes);
  const auto distances = [](const DiffReport& report) {
    std::map<std::string, std::pair<u64, double>> found;
    for (const auto& [name, elements, distance] : report.tensors)
      found[name] = {distance.differing, distance.largest_error};
    return found;
  };
  const DiffReport compared = conversions.diff(gpu);
  CHECK(compared.engine.value().chunks.value().on_gpu > 0);
  CHECK(compared.tensors.size() == 5);
  CHECK(distances(compared) == distances(conversions.diff(cpu)));
}

TEST_CASE("only the chunk that holds a NaN is redone on the CPU", "[conversion]") {
  open_device();
  const Conversions conversions(true);
  const Outcome got = conversions.run(all_on_gpu({.threads = 2, .chunk_rows = 16}));
  CHECK(got.chunks.redone == 1);
  CHECK(got.file_hashes == conversions.run({.device = Device::cpu}).file_hashes);
}

TEST_CASE("small tensors skip the GPU", "[conversion]") {
  open_device();
  const Conversions conversions;
  const Outcome got = conversions.run({.threads = 1, .device = Device::cuda});
  CHECK(got.chunks.on_gpu > 0);
  CHECK(got.chunks.left_to_cpu > 0);
  CHECK(got.file_hashes == conversions.run({.device = Device::cpu}).file_hashes);
}

TEST_CASE("every format converts on the GPU as on the CPU", "[conversion]") {
  open_device();
  const Conversions conversions;
  u64 on_gpu = 0;
  // Relative to the top of the checkout, so that the program can move to another machine.
  for (const auto& sample : std::filesystem::directory_iterator("data/golden")) {
    const Path source = sample.path() / "in";
    if (!is_directory(source)) continue;
    const Outcome expected = conversions.run(source, {.device = Device::cpu});
    for (const u64 chunk_rows : {0, 3, 8}) {
      CAPTURE(source, chunk_rows);
      const Outcome got =
          conversions.run(source, all_on_gpu({.threads = 2, .chunk_rows = chunk_rows}));
      CHECK(got.device == "cuda:0");
      CHECK(got.chunks.redone == 0);
      on_gpu += got.chunks.on_gpu;
      CHECK(got.file_hashes == expected.file_hashes);
    }
  }
  CHECK(on_gpu > 0);
}

}  // namespace
}  // namespace unquant::test
