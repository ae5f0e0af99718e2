// Encoding values as GGUF's blocks, with the bytes that ggml gives without an importance matrix.
#pragma once

#include <algorithm>
#include <string_view>

#include "base/dtype.h"

namespace unquant {

/// The other types need a search through a codebook, or were trained to their few codes.
constexpr bool has_encoder(BlockKind kind) {
  using enum BlockKind;
  constexpr BlockKind kinds[]{Q4_0, Q4_1, Q5_0, Q5_1, Q8_0,   MXFP4, Q2_K,
                              Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS};
  return std::ranges::count(kinds, kind) > 0;
}

/// The sums of a run whose values are x, were r in the reference, and now decode to y.
struct RunSums {
  float squares;   ///< Of x, or of x - r.
  float products;  ///< Of y - x with itself, or of y - r with x - r.
};

/// One build of the kernels. All builds give the same bytes, and nearly the same sums. Every
/// `count` is of values, and is a multiple of 32.
struct BlockEncoders {
  /// Encodes whole blocks. A scale that F16 cannot hold is stored as infinity, unless the values
  /// are so large that their cubes overflow; such blocks mean nothing.
  void (*encode)(BlockKind kind, const float* values, u64 count, u8* blocks);

  RunSums (*measure_error)(const float* x, const float* y, u64 count);
  RunSums (*measure_update)(const float* x, const float* r, const float* y, u64 count);
};

/// Those for an instruction set, as `simd_name` calls it; for any other name, the portable ones.
const BlockEncoders& block_encoders(std::string_view isa);

}  // namespace unquant
