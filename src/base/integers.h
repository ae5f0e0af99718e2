// Short integer names, and the arithmetic that sizes need.
#pragma once

#include <cstddef>
#include <cstdint>

namespace unquant {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i8 = std::int8_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

inline constexpr u64 KiB = 1024;
inline constexpr u64 MiB = 1024 * KiB;
inline constexpr u64 GiB = 1024 * MiB;

constexpr u64 ceil_div(u64 value, u64 divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}
constexpr u64 round_up(u64 value, u64 step) { return ceil_div(value, step) * step; }
constexpr u64 round_down(u64 value, u64 step) { return value - value % step; }

}  // namespace unquant
