#include "base/shape.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <functional>
#include <numeric>

namespace unquant {

std::optional<u64> checked_product(std::span<const u64> dimensions, u64 factor) {
  u64 product = 1;
  for (const u64 dimension : dimensions) {
    if (__builtin_mul_overflow(product, dimension, &product)) return std::nullopt;
  }
  if (__builtin_mul_overflow(product, factor, &product)) return std::nullopt;
  return product;
}

u64 element_count(std::span<const u64> dimensions) {
  return std::accumulate(dimensions.begin(), dimensions.end(), u64{1}, std::multiplies<>());
}

Shape with_last_axes(const Shape& shape, size_t trailing, std::initializer_list<u64> last) {
  Shape result(shape.begin(), shape.end() - static_cast<std::ptrdiff_t>(trailing));
  for (const u64 dimension : last) result.push_back(dimension);
  return result;
}

std::string shape_text(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace unquant
