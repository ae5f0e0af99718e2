#include "diff/comparison.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "decode/cpu/cpu_decoder.h"
#include "decode/floats.h"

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
      match = rounded_to(b.precision, x) == y || rounded_to(a.precision, y) == x;
    sum += {match ? 0U : 1U, error, error * error, x * x, y * y, x * y};
  }
  return sum;
}

constexpr u64 block = 1024;
using Block = std::array<float, block>;

/// Returns false if a value is not finite in `dtype`.
bool round_block(const float* values, DType dtype, Block& out) {
  if (dtype == DType::F32) return !cast_floats(dtype, values, block, dtype, out.data()).any();
  std::array<u16, block> narrow;
  if (cast_floats(DType::F32, values, block, dtype, narrow.data()).any()) return false;
  cast_floats(dtype, narrow.data(), block, DType::F32, out.data());
  return true;
}

/// The usual case, in loops that the compiler vectorises: one block of finite F32 values.
std::optional<Distance> compare_block(const Side& a, const Side& b, const Tolerance& tolerance) {
  const auto* x = reinterpret_cast<const float*>(a.values);
  const auto* y = reinterpret_cast<const float*>(b.values);
  Block x_rounded;
  Block y_rounded;
  if (!round_block(x, tolerance.exact ? DType::F32 : b.precision, x_rounded) ||
      !round_block(y, tolerance.exact ? DType::F32 : a.precision, y_rounded)) {
    return std::nullopt;
  }
  u32 differing = 0;
  for (u64 i = 0; i < block; ++i) {
    differing += static_cast<u32>(x[i] != y[i]) & static_cast<u32>(x_rounded[i] != y[i]) &
                 static_cast<u32>(y_rounded[i] != x[i]);
  }
  if (differing > 0 && (tolerance.absolute > 0 || tolerance.relative > 0)) return std::nullopt;

  constexpr u64 ways = 4;
  std::array<double, ways> largest{}, errors{}, xx{}, yy{};
  for (u64 i = 0; i < block; i += ways) {
    for (u64 way = 0; way < ways; ++way) {
      const double p = x[i + way];
      const double q = y[i + way];
      largest[way] = std::max(largest[way], std::abs(p - q));
      errors[way] += (p - q) * (p - q);
      xx[way] += p * p;
      yy[way] += q * q;
    }
  }
  Distance sum{.differing = differing};
  for (u64 way = 0; way < ways; ++way)
    sum += {0, largest[way], errors[way], xx[way], yy[way], (xx[way] + yy[way] - errors[way]) / 2};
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

Distance compare(const Side& a, const Side& b, u64 count, const Tolerance& tolerance) {
  Distance sum;
  const u64 width = dtype_width(a.dtype);
  if (!is_number(a.dtype)) {
    for (u64 i = 0; i < count; ++i)
      sum.differing += std::memcmp(a.values + i * width, b.values + i * width, width) != 0 ? 1 : 0;
    return sum;
  }
  for (u64 done = 0; done < count; done += block) {
    const Side x{a.values + done * width, a.dtype, a.precision};
    const Side y{b.values + done * dtype_width(b.dtype), b.dtype, b.precision};
    const bool usual = a.dtype == DType::F32 && b.dtype == DType::F32 && count - done >= block;
    const auto quick = usual ? compare_block(x, y, tolerance) : std::nullopt;
    sum += quick ? *quick : compare_singly(x, y, std::min(block, count - done), tolerance);
  }
  return sum;
}

}  // namespace unquant
