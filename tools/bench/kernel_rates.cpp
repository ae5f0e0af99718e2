// Times each CPU kernel alone, on one thread and in cache, beside a memcpy of as many bytes as it
// writes. Prints a line for each: its name, its GB/s of BF16 output, and memcpy's.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

#include "kernels/cpu/cpu_decoder.h"
#include "kernels/samples.h"

namespace unquant {
namespace {

constexpr Rect tile{0, 0, 128, 1024};
constexpr u64 tile_bytes = 2 * tile.size();
constexpr size_t rounds = 15;
constexpr std::chrono::milliseconds round_length{4};

using Rates = std::array<double, rounds>;

double gigabytes_per_second(const auto& write_tile) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  std::chrono::duration<double, std::nano> elapsed{};
  double bytes = 0;
  for (; elapsed < round_length; elapsed = Clock::now() - start) {
    write_tile();
    asm volatile("" ::: "memory");  // Or the compiler may drop the copies that nothing reads.
    bytes += tile_bytes;
  }
  return bytes / elapsed.count();
}

double median(Rates rates) {
  std::ranges::sort(rates);
  return rates[rounds / 2];
}

void report(const SampleKind& kind) {
  Arena arena;
  arena.reset(sample_bytes(kind, tile.rows, tile.columns));
  const Slice slice = make_sample(kind, tile.rows, tile.columns, 1, arena);
  Buffer original;
  Buffer output;
  u8* from = original.reserve(tile_bytes);
  u8* to = output.reserve(tile_bytes);
  decode_on_cpu(slice, tile, {DType::BF16}, from);

  Rates decoding{};
  Rates copying{};
  for (size_t i = 0; i < rounds; ++i) {
    decoding[i] = gigabytes_per_second([&] { decode_on_cpu(slice, tile, {DType::BF16}, to); });
    copying[i] = gigabytes_per_second([&] { std::memcpy(to, from, tile_bytes); });
  }
  fmt::print("{} {:.3f} {:.3f}\n", kind.name, median(decoding), median(copying));
}

}  // namespace
}  // namespace unquant

int main() {
  for (const unquant::SampleKind& kind : unquant::sample_kinds()) unquant::report(kind);
  for (const unquant::SampleKind& kind : unquant::rotated_sample_kinds()) unquant::report(kind);
}
