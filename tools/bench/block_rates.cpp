// Times the kernel of each GGUF block type alone, on one thread and in cache. Prints a line for
// each: its name, and billions of values a second to BF16, to F32, and to F32 by ggml's own
// function, if the path of libggml-base is the argument and it has one that gives our values.

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <random>
#include <vector>

#include "base/text.h"
#include "kernels/blocks/blocks.h"

namespace unquant {
namespace {

constexpr Rect tile{0, 0, 16, 4096};
constexpr size_t rounds = 15;
constexpr std::clock_t round_length = CLOCKS_PER_SEC / 250;

using DequantizeRow = void (*)(const void* blocks, float* values, i64 count);

/// Of processor time, which other programs disturb less.
double values_per_nanosecond(const auto& write_tile) {
  constexpr int tiles_per_reading = 16;  // Reading that clock is a system call.
  const std::clock_t start = std::clock();
  std::clock_t elapsed = 0;
  double values = 0;
  for (; elapsed < round_length; elapsed = std::clock() - start) {
    for (int i = 0; i < tiles_per_reading; ++i) write_tile();
    values += tiles_per_reading * tile.size();
  }
  return values / (1e9 * static_cast<double>(elapsed) / CLOCKS_PER_SEC);
}

/// Without their second bit from the top, random bytes make scales that are finite, and without
/// the smallest exponents, values that are not subnormal.
std::vector<u8> random_blocks(const BlockType& type) {
  std::mt19937 random(1);
  std::vector<u8> bytes(tile.size() / type.values * type.bytes + code_padding);
  for (u8& byte : bytes) byte = static_cast<u8>(random() & 0xBF);
  for (size_t at = 0; type.kind == BlockKind::MXFP4 && at < bytes.size(); at += type.bytes)
    bytes[at] |= 0x20;
  return bytes;
}

DequantizeRow find_peer(void* ggml, const BlockType& type) {
  std::string name = "dequantize_row_" + lowercase(type.name);
  if (name.ends_with("_k")) name.back() = 'K';
  return ggml ? reinterpret_cast<DequantizeRow>(dlsym(ggml, name.c_str())) : nullptr;
}

void report(const BlockType& type, void* ggml) {
  const std::vector<u8> bytes = random_blocks(type);
  const Slice slice{.coding = coding_of(type),
                    .codes = bytes.data(),
                    .pitch = tile.columns / type.values * type.bytes};
  std::vector<float> ours(tile.size());
  std::vector<float> theirs(tile.size());
  const DequantizeRow peer = find_peer(ggml, type);

  std::array<std::array<double, rounds>, 3> rates{};
  for (size_t i = 0; i < rounds; ++i) {
    rates[0][i] =
        values_per_nanosecond([&] { decode_blocks(slice, tile, {DType::BF16}, ours.data()); });
    rates[1][i] =
        values_per_nanosecond([&] { decode_blocks(slice, tile, {DType::F32}, ours.data()); });
    if (peer)
      rates[2][i] = values_per_nanosecond([&] { peer(bytes.data(), theirs.data(), tile.size()); });
  }
  for (auto& each : rates) std::ranges::sort(each);
  fmt::print("{} {:.3f} {:.3f} {:.3f}\n", type.name, rates[0][rounds / 2], rates[1][rounds / 2],
             ours == theirs ? rates[2][rounds / 2] : 0);
}

}  // namespace
}  // namespace unquant

int main(int count, char** arguments) {
  void* ggml = count > 1 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
  if (count > 1 && !ggml) {
    fmt::print(stderr, "{}\n", dlerror());
    return 1;
  }
  for (const unquant::BlockType& type : unquant::block_types) unquant::report(type, ggml);
}
