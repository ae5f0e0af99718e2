// Each SIMD kernel for blocks against the plain definition. The interop tests hold that against the
// `gguf` package.
#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "kernels/blocks/blocks.h"
#include "kernels/cpu/simd.h"
#include "kernels/floats.h"
#include "support/catch.h"

namespace unquant::test {
namespace {

Slice one_block(const BlockType& type, const u8* bytes) {
  return {.coding = coding_of(type), .codes = bytes, .pitch = type.bytes};
}

/// Of random blocks whose values F16 can hold. Only the padding that kernels may read follows them.
struct BlockMatrix {
  std::vector<u8> bytes;
  Slice slice;

  BlockMatrix(const BlockType& type, u64 rows, u64 columns, u64 gap = 0) {
    std::mt19937 random(static_cast<u32>(type.kind));
    const u64 row_bytes = columns / type.values * type.bytes;
    const Rect whole{0, 0, 1, type.values};
    std::vector<u16> values(type.values);
    bytes.assign(rows * (row_bytes + gap) - gap + code_padding, 0xFF);
    for (u64 r = 0; r < rows; ++r) {
      for (u64 at = 0; at < row_bytes; at += type.bytes) {
        u8* block = &bytes[r * (row_bytes + gap) + at];
        do {
          std::generate_n(block, type.bytes, [&] { return static_cast<u8>(random()); });
        } while (decode_blocks_plainly(one_block(type, block), whole, {DType::F16}, values.data())
                     .any());
      }
    }
    slice = {.coding = coding_of(type), .codes = bytes.data(), .pitch = row_bytes + gap};
  }
};

void check_kernels(const Slice& slice, const Rect& rect) {
  CAPTURE(rect.row, rect.column, rect.rows, rect.columns, slice.transposed);
  for (const DType dtype : {DType::BF16, DType::F16, DType::F32}) {
    // The end of both must stay as it is.
    const std::vector<u8> marked(rect.size() * dtype_width(dtype) + 64, 0xA5);
    std::vector<u8> expected = marked;
    REQUIRE_FALSE(decode_blocks_plainly(slice, rect, {dtype}, expected.data()).any());
    for (const SimdTarget& target : simd_targets()) {
      CAPTURE(target.name, dtype_name(dtype));
      std::vector<u8> actual = marked;
      REQUIRE(block_kernel(target.name)(slice, rect, dtype, actual.data()));
      const auto agreeing = std::mismatch(actual.begin(), actual.end(), expected.begin()).first;
      REQUIRE(static_cast<size_t>(agreeing - actual.begin()) == actual.size());
    }
  }
}

TEST_CASE("block kernels give the bits of the definition, for any rectangle") {
  for (const BlockType& type : block_types) {
    CAPTURE(type.name);
    std::mt19937 random(1);
    for (const u64 gap : {0, 3}) {
      const BlockMatrix matrix(type, 3, 1280, gap);
      check_kernels(matrix.slice, {0, 0, 3, 1280});
      check_kernels(matrix.slice, {1, 0, 2, 1279});
      check_kernels(matrix.slice, {2, 1279, 1, 1});
      for (int i = 0; i < 6; ++i) {
        const u64 column = random() % 1280;
        check_kernels(matrix.slice, {1, column, 2, 1 + random() % (1280 - column)});
      }
    }
  }
}

TEST_CASE("block kernels transpose across the edges of tiles") {
  for (const BlockKind kind : {BlockKind::MXFP4, BlockKind::Q4_K}) {
    BlockMatrix matrix(*find_block_type(static_cast<u32>(kind)), 70, 256);
    matrix.slice.transposed = true;
    for (const Rect& rect : {Rect{0, 0, 70, 256}, Rect{3, 37, 66, 131}, Rect{5, 255, 9, 1}})
      check_kernels(matrix.slice, rect);
  }
}

TEST_CASE("a slice's scale multiplies the scales of the blocks") {
  BlockMatrix matrix(*find_block_type(static_cast<u32>(BlockKind::NVFP4)), 2, 1280);
  const float scale = 0.0137F;
  matrix.slice.scales = &scale;
  check_kernels(matrix.slice, {0, 0, 2, 1280});
  check_kernels(matrix.slice, {0, 70, 2, 1100});
}

TEST_CASE("a block kernel leaves an overflow to the definition") {
  const BlockType& type = *find_block_type(static_cast<u32>(BlockKind::Q8_0));
  std::vector<u8> block(type.bytes + code_padding);
  block[1] = 0x78;  // 32768
  block[2 + 7] = 1;
  block[2 + 31] = static_cast<u8>(-2);
  const Slice slice = one_block(type, block.data());
  std::vector<u16> out(32);
  for (const SimdTarget& target : simd_targets())
    CHECK_FALSE(block_kernel(target.name)(slice, {0, 0, 1, 32}, DType::F16, out.data()));

  const Anomalies seen = decode_blocks(slice, {0, 0, 1, 32}, {DType::F16, true}, out.data());
  CHECK(seen.overflows == 1);
  CHECK(seen.f32_overflows == 0);
  CHECK(f16_value(out[7]) == 32768);
  CHECK(f16_value(out[31]) == -65504);
}

TEST_CASE("a block has a bad scale just if it has values that no overflow explains") {
  std::mt19937 random(2);
  for (const BlockType& type : block_types) {
    CAPTURE(type.name);
    const Rect whole{0, 0, 1, type.values};
    std::vector<u8> block(type.bytes);
    std::vector<float> values(type.values);
    // Small enough that the largest scale of MXFP4 does not overflow.
    const float tiny = 0x1p-8F;
    Slice slice = one_block(type, block.data());
    slice.scales = &tiny;
    int bad = 0;
    for (int i = 0; i < 100; ++i) {
      for (u8& byte : block) byte = static_cast<u8>(random() % 4 == 0 ? 0xFF : random());
      decode_blocks_plainly(slice, whole, {DType::F32}, values.data());
      const bool finite = std::ranges::all_of(values, is_finite);
      REQUIRE(find_bad_block_scale(slice, whole).has_value() == !finite);
      bad += finite ? 0 : 1;
    }
    CHECK(bad > 0);
    CHECK(bad < 100);
  }
}

}  // namespace
}  // namespace unquant::test
