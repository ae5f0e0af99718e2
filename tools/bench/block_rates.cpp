// Times the kernel of each GGUF block type alone, on one thread and in cache. Prints a line for
// each: its name, and billions of values a second to BF16, to F32, to F32 by ggml, to blocks, and
// to blocks by ggml. The argument is the path of libggml-base. A rate is 0 where there is no such
// function, or where ggml decodes to other values.

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <random>
#include <vector>

#include "base/text.h"
#include "kernels/blocks/blocks.h"
#include "kernels/blocks/encoders.h"
#include "kernels/cpu/cpu_decoder.h"

namespace unquant {
namespace {

constexpr Rect tile{0, 0, 16, 4096};
constexpr size_t rounds = 15;
constexpr std::clock_t round_length = CLOCKS_PER_SEC / 250;

using DequantizeRow = void (*)(const void* blocks, float* values, i64 count);
using QuantizeChunk = size_t (*)(BlockKind kind, const float* values, void* blocks, i64 first,
                                 i64 rows, i64 columns, const float* importance);

/// Of processor time, which other programs disturb less. Reading that clock is a system call.
double values_per_nanosecond(const auto& write_tile, int tiles_per_reading = 16) {
  const std::clock_t start = std::clock();
  std::clock_t elapsed = 0;
  double values = 0;
  for (; elapsed < round_length; elapsed = std::clock() - start) {
    for (int i = 0; i < tiles_per_reading; ++i) write_tile();
    values += tiles_per_reading * static_cast<double>(tile.size());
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
  return reinterpret_cast<DequantizeRow>(dlsym(ggml, name.c_str()));
}

void report_encoder(const BlockType& type, void* ggml) {
  if (!has_encoder(type.kind)) return fmt::print(" 0 0\n");
  std::mt19937 random(1);
  std::student_t_distribution<float> weight(6);
  std::vector<float> values(tile.size());
  for (float& value : values) value = weight(random) / 50;
  std::vector<u8> ours(tile.size() / type.values * type.bytes);
  std::vector<u8> theirs(ours.size());
  const auto encode = block_encoders(simd_name()).encode;
  const auto peer = reinterpret_cast<QuantizeChunk>(dlsym(ggml, "ggml_quantize_chunk"));

  std::array<std::array<double, rounds>, 2> rates{};
  for (size_t i = 0; i < rounds; ++i) {
    rates[0][i] =
        values_per_nanosecond([&] { encode(type.kind, values.data(), tile.size(), ours.data()); });
    rates[1][i] = values_per_nanosecond(
        [&] { peer(type.kind, values.data(), theirs.data(), 0, tile.rows, tile.columns, nullptr); },
        1);
  }
  for (auto& each : rates) std::ranges::sort(each);
  fmt::print(" {:.5f} {:.5f}\n", rates[0][rounds / 2], rates[1][rounds / 2]);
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
  fmt::print("{} {:.3f} {:.3f} {:.3f}", type.name, rates[0][rounds / 2], rates[1][rounds / 2],
             ours == theirs ? rates[2][rounds / 2] : 0);
  report_encoder(type, ggml);
}

}  // namespace
}  // namespace unquant

int main(int count, char** arguments) {
  void* ggml = count > 1 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
  if (!ggml) {
    fmt::print(stderr, "{}\n", count > 1 ? dlerror() : "give the path of libggml-base");
    return 1;
  }
  for (const unquant::BlockType& type : unquant::block_types) unquant::report(type, ggml);
}
