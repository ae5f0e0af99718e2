// Which reads a batch makes, and how memory is divided for it.
#include <random>

#include "base/buffer.h"
#include "engine/budget.h"
#include "support/catch.h"
#include "support/memory_store.h"

namespace unquant::test {
namespace {

TEST_CASE("a batch holds every range that it was asked for") {
  std::mt19937 random(2);
  std::string bytes(MiB + 77, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  const MemoryFile file("/data", bytes);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Extent> wanted;
    for (u64 i = random() % 12 + 1; i > 0; --i) {
      const u64 count = i % 3 == 0 ? random() % 40 + 1 : 1;
      const u64 length = random() % (count > 1 || i % 2 == 0 ? 900 : 600'000) + 1;
      Stripes stripes{0, length, length + random() % 3 * 1000, count};
      stripes.offset = bytes.size() - stripes.span();
      if (random() % 4 > 0) stripes.offset = random() % stripes.offset;
      wanted.push_back({&file, stripes});
    }
    BatchLayout layout(wanted);
    Buffer memory;
    memory.reserve(layout.bytes);
    Batch batch(std::move(layout), memory.data(), least_direct_bytes, false);
    batch.load();
    for (const Extent& extent : wanted) {
      const auto& [offset, length, stride, count] = extent.stripes;
      const Window window = batch.find(&file, extent.stripes);
      REQUIRE(window.data);
      for (u64 row = 0; row < count; ++row)
        REQUIRE(std::memcmp(window.data + row * window.pitch, &bytes[offset + row * stride],
                            length) == 0);
    }
  }
}

TEST_CASE("a batch reads through small gaps, but not through large ones") {
  std::vector<Stripes> reads;
  const MemoryFile file("/data", std::string(MiB, 'x'), &reads);
  const auto run = [&](u64 offset) { return Extent{&file, {offset, 100, 100, 1}}; };
  Buffer memory;
  Batch batch(BatchLayout({run(300), run(500'000), run(0), run(50)}), memory.reserve(MiB), MiB,
              false);
  batch.load();
  REQUIRE(reads.size() == 2);
  CHECK(reads[0].bytes() == 400);
  CHECK_FALSE(batch.find(&file, run(1000).stripes).data);
}

u64 buffers_of(const Budget& budget, const Workload& workload) {
  const u64 readers =
      budget.threads * (workload.encoder_bytes > 0 ? 1 : workload.sides) * workload.widest_band;
  return budget.fetch.lanes * (budget.fetch.lane_bytes[0] + budget.fetch.lane_bytes[1]) +
         readers * (budget.read.slice_bytes + budget.read.chunk_bytes) +
         budget.blocks * budget.block_bytes;
}

Workload large_workload(Medium source, u64 matrix_bytes) {
  Workload workload;
  workload.lists = 8;
  workload.dense_bytes = workload.stored_bytes = 100 * GiB;
  workload.largest_matrix[0] = matrix_bytes;
  workload.longest_strip = 14336;
  workload.source = source;
  return workload;
}

TEST_CASE("all buffers together stay within --max-memory") {
  std::mt19937 random(3);
  for (int trial = 0; trial < 2000; ++trial) {
    Workload workload = large_workload(static_cast<Medium>(random() % 5), random() % (200 * MiB));
    workload.writing = static_cast<Writing>(random() % 4);
    workload.widest_band = random() % 2 + 1;
    const u64 memory = (256 * KiB) << random() % 14;
    const Budget budget = divide_memory({.max_memory = memory}, random() % 70 + 1, workload, false);
    CAPTURE(trial);
    REQUIRE(buffers_of(budget, workload) <= memory);
    REQUIRE((budget.blocks == 0 || budget.blocks > budget.fetch.lanes));
  }
}

TEST_CASE("an encoder and the batches of its reference stay within --max-memory too") {
  std::mt19937 random(4);
  for (int trial = 0; trial < 2000; ++trial) {
    Workload workload = large_workload(static_cast<Medium>(random() % 5), random() % (200 * MiB));
    workload.writing = static_cast<Writing>(random() % 4);
    workload.sides = 2;
    workload.encoder_bytes = random() % (100 * MiB) + 1;
    const u64 memory = MiB << random() % 12;
    const Budget budget = divide_memory({.max_memory = memory}, random() % 70 + 1, workload, false);
    CAPTURE(trial);
    REQUIRE(buffers_of(budget, workload) + budget.threads * budget.read.encoder_bytes <= memory);
  }
}

TEST_CASE("two threads each hold a 14336 by 4096 GPTQ matrix by default") {
  const Budget budget = divide_memory({}, 2, large_workload(Medium::memory, 30'630'000), false);
  CHECK(budget.fetch.lanes == 2);
  CHECK(budget.fetch.lane_bytes[0] >= 30'630'000);
}

TEST_CASE("a far source gets room for its largest matrix, unless a limit is given") {
  const Workload workload = large_workload(Medium::web, 500 * MiB);
  CHECK(divide_memory({}, 2, workload, false).fetch.lane_bytes[0] >= 500 * MiB);
  CHECK(divide_memory({.max_memory = 64 * MiB}, 2, workload, false).fetch.lane_bytes[0] < 64 * MiB);
}

}  // namespace
}  // namespace unquant::test
