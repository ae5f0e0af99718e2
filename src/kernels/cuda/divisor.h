// Division for a GPU, which has no instruction for it.
#pragma once

#include <bit>

#include "kernels/floats.h"

namespace unquant::cuda {

/// The fast kernels count rows and columns in 31 bits. Offsets into memory have 64.
inline constexpr u64 position_limit = u64{1} << 31;

/// Divides positions by a block size exactly, with one multiplication.
struct Divisor {
  u32 reciprocal = 0;
  u32 shift = 0;

  static Divisor of(u64 value) {
    if (value >= position_limit) return {};
    const auto shift = static_cast<u32>(31 + std::bit_width(value - 1));
    return {static_cast<u32>(ceil_div(u64{1} << shift, value)), shift};
  }
  UNQUANT_SHARED u32 divide(u64 position) const {
    return static_cast<u32>(u64{static_cast<u32>(position)} * reciprocal >> shift);
  }
};

}  // namespace unquant::cuda
