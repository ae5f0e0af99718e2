// Each build of the block encoders against a plain reference, which takes one sub-block at a time
// and gives the values that a block should decode to. The interop tests compare bytes with ggml.
#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include "kernels/blocks/blocks.h"
#include "kernels/blocks/encoders.h"
#include "kernels/blocks/layouts.h"
#include "kernels/cpu/simd.h"
#include "support/catch.h"

namespace unquant::test {
namespace plain_blocks {

using Values = std::span<const float>;
using Floats = std::vector<float>;
using Rounding = std::function<float(float)>;

float in_f16(float value) { return f16_value(F16::round(value)); }
float inverse(float value) { return value == 0 ? 0 : 1 / value; }
float nearest(float value, float low, float high) {
  return std::clamp(std::nearbyint(value), low, high);
}
float peak_of(Values x) {
  return *std::ranges::max_element(x, {}, [](float value) { return std::abs(value); });
}

Floats each_of(Values x, const Rounding& function) {
  Floats results(x.size());
  std::ranges::transform(x, results.begin(), function);
  return results;
}

float nearest_iq4(float value) {
  float best = blocks::iq4_values[0];
  for (const float each : blocks::iq4_values)
    best = std::abs(each - value) <= std::abs(best - value) ? each : best;
  return best;
}

Floats linear(Values x, float top, bool has_minimum) {
  const auto [least, most] = std::ranges::minmax(x);
  const float low = has_minimum ? least : 0;
  const float zero = has_minimum ? 0 : (top + 1) / 2;
  const float d = has_minimum ? (most - low) / top : -peak_of(x) / zero;
  return each_of(x, [&](float value) {
    const float code = std::min(std::floor((value - low) * inverse(d) + (zero + 0.5F)), top);
    return (code - zero) * in_f16(d) + in_f16(low);
  });
}

Floats mxfp4(Values x) {
  const float d = peak_of(x) == 0 ? 1 : std::ldexp(1.0F, std::ilogb(peak_of(x)) - 2);
  return each_of(x, [&](float value) {
    float best = 0;
    for (u32 code = 0; code < 16; ++code)
      best = std::abs(e2m1_value(code) * d - value) < std::abs(best - value) ? e2m1_value(code) * d
                                                                             : best;
    return best;
  });
}

/// Returns a and -b of x = a * code + b.
std::pair<float, float> fit_with_offset(Values x, float top, float first_try, int last_try) {
  float squares = 0;
  for (const float value : x) squares += value * value;
  const Floats w = each_of(
      x, [&](float value) { return (top == 3 ? 0 : std::sqrt(squares / 32)) + std::abs(value); });
  const float high = std::ranges::max(x);
  float b = std::min(0.0F, std::ranges::min(x));
  if (high == b) return {0, -b};
  const auto codes_under = [&](float k) {
    return each_of(x, [&](float value) { return nearest(k * (value - b), 0, top); });
  };
  const auto sum = [&](const auto& term) {
    float total = 0;
    for (size_t i = 0; i < x.size(); ++i) total += term(i);
    return total;
  };
  const auto error_of = [&](const Floats& l, float scale, float base) {
    return sum([&](size_t i) {
      const float error = scale * l[i] + base - x[i];
      return w[i] * (top == 3 ? std::abs(error) : error * error);
    });
  };
  float a = 1 / (top / (high - b));
  float least = error_of(codes_under(top / (high - b)), a, b);
  for (int t = 0; t <= last_try; ++t) {
    const Floats l = codes_under((first_try + 0.1F * static_cast<float>(t) + top) / (high - b));
    const float sum_w = sum([&](size_t i) { return w[i]; });
    const float sum_x = sum([&](size_t i) { return w[i] * x[i]; });
    const float sum_l = sum([&](size_t i) { return w[i] * l[i]; });
    const float p = sum([&](size_t i) { return w[i] * l[i] * x[i]; });
    const float q = sum([&](size_t i) { return w[i] * l[i] * l[i]; });
    const float determinant = sum_w * q - sum_l * sum_l;
    if (!(determinant > 0)) continue;
    const float base = (q * sum_x - sum_l * p) / determinant;
    const float scale = base > 0 ? p / q : (sum_w * p - sum_x * sum_l) / determinant;
    if (const float error = error_of(l, scale, std::min(base, 0.0F)); error < least)
      std::tie(least, a, b) = std::tuple(error, scale, std::min(base, 0.0F));
  }
  return {a, -b};
}

Floats with_offsets(Values x, size_t n, float top, float first_try, int last_try) {
  Floats steps(x.size() / n);
  Floats offsets(steps.size());
  for (size_t j = 0; j < steps.size(); ++j)
    std::tie(steps[j], offsets[j]) = fit_with_offset(x.subspan(j * n, n), top, first_try, last_try);
  for (Floats* numbers : {&steps, &offsets}) {
    const float most = top == 3 ? 15 : 63;
    const float largest = std::ranges::max(*numbers);
    for (float& each : *numbers)
      each = largest > 0 ? in_f16(largest / most) * nearest(most / largest * each, 0, most) : 0;
  }
  Floats y(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const float step = steps[i / n];
    y[i] =
        (step == 0 ? 0 : nearest((x[i] + offsets[i / n]) / step, 0, top) * step) - offsets[i / n];
  }
  return y;
}

float best_scale(Values x, const Floats& multipliers, const Rounding& round, bool is_table) {
  float a = 0;
  float gain = -1;
  for (const float k : multipliers) {
    float p = 0;
    float q = 0;
    for (const float value : x) {
      const float l = round(k * value);
      p += is_table ? value * value * l * value : value * value * value * l;
      q += value * value * l * l;
    }
    if (q > 0 && p * p > gain * q) std::tie(a, gain) = std::pair(p / q, p / q * p);
  }
  return a;
}

float fit_six_bits(Values x) {
  Floats tries{-32 / peak_of(x)};
  for (int t = -9; t <= 9; ++t) {
    if (t != 0) tries.push_back(-(32 + 0.1F * static_cast<float>(t)) / peak_of(x));
  }
  return best_scale(
      x, tries, [](float value) { return nearest(value, -32, 31); }, false);
}

float fit_table(Values x) {
  Floats tries{1 / (peak_of(x) / 127)};
  for (int t = -7; t <= 7; ++t) tries.push_back(static_cast<float>(t - 127) / peak_of(x));
  return best_scale(x, tries, nearest_iq4, true);
}

float fit_three_bits(Values x) {
  Floats l = each_of(x, [&](float value) { return nearest(-4 / peak_of(x) * value, -4, 3); });
  float p = 0;
  float q = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    p += x[i] * x[i] * x[i] * l[i];
    q += x[i] * x[i] * l[i] * l[i];
  }
  for (size_t turn = 0; turn < 5 * x.size(); ++turn) {
    const size_t i = turn % x.size();
    const float w = x[i] * x[i];
    const float other_p = p - w * x[i] * l[i];
    const float other_q = q - w * l[i] * l[i];
    if (!(other_p > 0)) continue;
    const float code = nearest(x[i] * other_q / other_p, -4, 3);
    const float new_p = other_p + w * x[i] * code;
    const float new_q = other_q + w * code * code;
    if (code != l[i] && new_q > 0 && new_p * new_p * q > p * p * new_q)
      std::tie(l[i], p, q) = std::tuple(code, new_p, new_q);
  }
  return q > 0 ? p / q : 0;
}

Floats scales_of(Values x, size_t n, float (*fit)(Values)) {
  Floats scales(x.size() / n);
  for (size_t j = 0; j < scales.size(); ++j)
    scales[j] = std::abs(peak_of(x.subspan(j * n, n))) < 1e-15F ? 0 : fit(x.subspan(j * n, n));
  return scales;
}

Floats symmetric(Values x, float (*fit)(Values), float half, float scale_half) {
  const Floats scales = scales_of(x, 16, fit);
  const float c = peak_of(scales) == 0 ? 0 : -scale_half / peak_of(scales);
  Floats y(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const float step =
        in_f16(inverse(c)) * nearest(c * scales[i / 16], -scale_half, scale_half - 1);
    y[i] = step == 0 ? 0 : nearest(x[i] / step, -half, half - 1) * step;
  }
  return y;
}

Floats from_table(Values x) {
  const Floats scales = scales_of(x, 32, fit_table);
  const float d = scales.size() == 1 ? scales[0] : -peak_of(scales) / 32;
  Floats y(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const float s = scales.size() == 1 ? 1 : nearest(inverse(d) * scales[i / 32], -32, 31);
    y[i] = nearest_iq4(inverse(d * s) * x[i]) * (in_f16(d) * s);
  }
  return y;
}

Floats expected_values(BlockKind kind, Values x) {
  using enum BlockKind;
  const float d = std::abs(peak_of(x)) / 127;
  const Rounding in_eight_bits = [d](float value) {
    return std::round(value * inverse(d)) * in_f16(d);
  };
  switch (kind) {
    case Q8_0: return each_of(x, in_eight_bits);
    case Q4_0: return linear(x, 15, false);
    case Q4_1: return linear(x, 15, true);
    case Q5_0: return linear(x, 31, false);
    case Q5_1: return linear(x, 31, true);
    case MXFP4: return mxfp4(x);
    case Q2_K: return with_offsets(x, 16, 3, -0.5F, 15);
    case Q4_K: return with_offsets(x, 32, 15, -1, 20);
    case Q5_K: return with_offsets(x, 32, 31, -0.5F, 15);
    case Q3_K: return symmetric(x, fit_three_bits, 4, 32);
    case Q6_K: return symmetric(x, fit_six_bits, 32, 128);
    default: return from_table(x);
  }
}

/// Each run of 64 has a kind of its own. There are an odd number of long blocks.
Floats varied_values() {
  std::mt19937 random(1);
  std::student_t_distribution<float> draw(4);
  Floats values(37 * 256);
  for (size_t i = 0; i < values.size(); ++i) {
    const float x = draw(random) / 50;
    const float kinds[]{x,         x,    0,      std::abs(x),         -std::abs(x) - 0.01F,
                        x * 1e-4F, 0.5F, -0.25F, std::round(x * 100), bf16_value(Bf16::round(x)),
                        x};
    values[i] = i < 256 ? 0 : kinds[i / 64 % std::size(kinds)];
  }
  return values;
}

}  // namespace plain_blocks

TEST_CASE("every build of each block encoder gives the values of the plain reference") {
  const std::vector<float> x = plain_blocks::varied_values();
  for (const BlockType& type : block_types) {
    if (!has_encoder(type.kind)) continue;
    INFO(type.name);
    const u64 bytes = x.size() / type.values * type.bytes;
    std::vector<u8> blocks(bytes + code_padding, 0xAA);
    block_encoders("scalar").encode(type.kind, x.data(), x.size(), blocks.data());
    std::vector<float> y(x.size());
    decode_blocks_plainly({.coding = coding_of(type), .codes = blocks.data(), .pitch = bytes},
                          {0, 0, 1, x.size()}, {DType::F32}, y.data());
    for (size_t at = 0; at < x.size(); at += type.values) {
      INFO(at);
      REQUIRE(std::vector(&y[at], &y[at] + type.values) ==
              plain_blocks::expected_values(type.kind, {&x[at], type.values}));
    }

    for (const SimdTarget& target : simd_targets()) {
      std::vector<u8> same(blocks.size(), 0xAA);
      std::fill_n(same.begin(), bytes, 0x55);
      block_encoders(target.name).encode(type.kind, x.data(), x.size(), same.data());
      CHECK(same == blocks);
    }
  }
}

TEST_CASE("the bytes of values near the ends of F32 do not depend on the instruction set") {
  for (const float factor : {1e-12F, 1e-20F, 1e-30F, 1e-37F, 1e-42F, 1e5F}) {
    std::vector<float> x = plain_blocks::varied_values();
    for (float& value : x) value *= factor;
    for (const BlockType& type : block_types) {
      if (!has_encoder(type.kind)) continue;
      INFO(type.name << " " << factor);
      std::vector<u8> blocks(x.size() / type.values * type.bytes);
      block_encoders("scalar").encode(type.kind, x.data(), x.size(), blocks.data());
      for (const SimdTarget& target : simd_targets()) {
        std::vector<u8> same(blocks.size());
        block_encoders(target.name).encode(type.kind, x.data(), x.size(), same.data());
        CHECK(std::ranges::equal(same, blocks));
      }
    }
  }
}

}  // namespace unquant::test
