#include "kernels/comparison.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/floats.h"

namespace unquant {
namespace {

double rounded_to(DType dtype, double value) {
  const auto narrow = static_cast<float>(value);
  switch (dtype) {
    case DType::F32: return narrow;
    case DType::F16: return f16_value(F16::round(narrow));
    case DType::BF16: return bf16_value(Bf16::round(narrow));
    default: return value;
  }
}

bool is_number(DType dtype) {
  return is_dense_float(dtype) || is_integer(dtype) || dtype == DType::BOOL;
}

/// Holds any 64-bit integer exactly, on x86-64 and aarch64.
long double whole_at(const Side& side, u64 i) {
  const i64 value = integer_at(side.dtype, side.values, i);
  return side.dtype == DType::U64 ? static_cast<long double>(static_cast<u64>(value))
                                  : static_cast<long double>(value);
}

double value_at(const Side& side, u64 i) {
  if (side.dtype == DType::F32) return load_unaligned<float>(side.values + 4 * i);
  if (side.dtype == DType::F16) return f16_value(load_unaligned<u16>(side.values + 2 * i));
  if (side.dtype == DType::BF16) return bf16_value(load_unaligned<u16>(side.values + 2 * i));
  if (side.dtype == DType::F64) return load_unaligned<double>(side.values + 8 * i);
  return static_cast<double>(whole_at(side, i));
}

Distance compare_singly(const Side& a, const Side& b, u64 count, const Tolerance& tolerance) {
  Distance sum;
  const bool floats = is_dense_float(a.dtype);
  for (u64 i = 0; i < count; ++i) {
    const double x = value_at(a, i);
    const double y = value_at(b, i);
    if (!std::isfinite(x) || !std::isfinite(y)) {
      if (x != y && !(std::isnan(x) && std::isnan(y)))
        sum += {.differing = 1, .largest_error = INFINITY};
      continue;
    }
    const double error =
        std::abs(floats ? x - y : static_cast<double>(whole_at(a, i) - whole_at(b, i)));
    bool match = error <= tolerance.absolute + tolerance.relative * std::abs(y);
    if (!match && floats && !tolerance.exact)
      match = rounded_to(b.dtype, x) == y || rounded_to(a.dtype, y) == x;
    sum += {match ? 0U : 1U, error, error * error, x * x, y * y, x * y};
  }
  return sum;
}

}  // namespace

Distance& Distance::operator+=(const Distance& other) {
  differing += other.differing;
  largest_error = std::max(largest_error, other.largest_error);
  squared_error += other.squared_error;
  squared_a += other.squared_a;
  squared_b += other.squared_b;
  product += other.product;
  return *this;
}

double Distance::relative_rms() const {
  if (std::isinf(largest_error)) return INFINITY;
  return squared_error == 0 ? 0 : std::sqrt(squared_error / squared_b);
}

double Distance::cosine() const {
  return std::clamp(product / (std::sqrt(squared_a) * std::sqrt(squared_b)), -1.0, 1.0);
}

bool comparable(DType a, DType b) {
  return a == b || (is_number(a) && is_number(b) && is_dense_float(a) == is_dense_float(b));
}

Distance compare(const Side& a, const Side& b, u64 count, const Tolerance& tolerance,
                 std::string_view isa) {
  Distance sum;
  const u64 width = dtype_width(a.dtype);
  if (!is_number(a.dtype)) {
    for (u64 i = 0; i < count; ++i)
      sum.differing += std::memcmp(a.values + i * width, b.values + i * width, width) != 0 ? 1 : 0;
    return sum;
  }
  const VectorComparison quickly =
      is_output_type(a.dtype) && is_output_type(b.dtype) ? vector_comparison(isa) : nullptr;
  for (u64 done = 0, size = 0; done < count; done += size) {
    const Side x{a.values + done * width, a.dtype};
    const Side y{b.values + done * dtype_width(b.dtype), b.dtype};
    const u64 steps = round_down(std::min(comparison_block, count - done), comparison_step);
    size = steps > 0 ? steps : count - done;
    Distance part;
    const bool settled = quickly && steps > 0 && quickly(x, y, size, tolerance, part);
    sum += settled ? part : compare_singly(x, y, size, tolerance);
  }
  return sum;
}

}  // namespace unquant
