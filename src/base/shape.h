#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/integers.h"

namespace unquant {

using Shape = std::vector<u64>;

inline constexpr size_t max_rank = 64;

/// The product of `dimensions` and `factor`, or nothing if any step overflows.
std::optional<u64> checked_product(std::span<const u64> dimensions, u64 factor = 1);

/// For shapes that have passed `checked_product`.
u64 element_count(std::span<const u64> dimensions);

/// The axes of `shape` before its last `trailing` ones, followed by `last`.
Shape with_last_axes(const Shape& shape, size_t trailing, std::initializer_list<u64> last);

/// "[2, 3]"
std::string shape_text(const Shape& shape);

}  // namespace unquant
