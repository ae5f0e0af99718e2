// Encoding a weight that has no reference: choosing the scales of short groups, and rounding.
#pragma once

#include <array>
#include <limits>

#include "kernels/encode/alphabet.h"

namespace unquant {

/// How a new scale follows from a, the largest magnitude of its group.
enum class Fit : u8 {
  none,            ///< There are no scales.
  ratio,           ///< a / top, rounded to the scale's type.
  power_covering,  ///< The smallest power of two p with a <= top * p.
  power_above,     ///< The smallest with a < `bound` * p.
  two_level,       ///< An E4M3 scale, under a global one.
};

/// What writing a quantized weight needs to know beyond its recipe, which gives the packing, the
/// blocks and the parts.
struct Scheme {
  encode::Alphabet alphabet;
  Fit fit = Fit::none;
  float bound = 0;
  /// Five scales near that of `fit` are tried on each group, and the one with the least error wins.
  bool searches = false;
  /// Without a reference: the least magnitude that is infinite in the type that the weight loads
  /// as.
  float overflow = std::numeric_limits<float>::infinity();
};

namespace encode {

/// The scale of a group of zeros. Servers divide by it, and F16 holds it as a normal number.
inline constexpr float blank_scale = 0x1p-14F;

inline constexpr u64 longest_short_group = 128;

/// For 4-bit integers, the search maps the element of largest magnitude to minus each of these. So
/// that element may get the code -8, which has no positive twin.
inline constexpr std::array searched_tops{8.0F, 7.0F, 7.5F, 8.5F, 9.0F};

/// For two levels, it adds each of these to the byte of the nearest E4M3 scale. The last two map
/// the largest magnitude to about 4 and not 6, which closes the widest gap between codes.
inline constexpr std::array searched_steps{0, -1, 1, 4, 5};
inline constexpr i32 least_searched_code = 8;  // Marlin takes smaller scales for zero.

/// The search's global scale keeps a weight under this, which leaves room for those larger scales.
inline constexpr float searched_two_level_top = 1536;

/// Where the scales of a tile's groups go, and what they follow from.
struct NewScales {
  Scheme scheme;
  DType dtype;   ///< As they are stored.
  float global;  ///< It divides them, if there are two levels.
  u8* stored;    ///< Both have room for `code_padding` more than there are.
  float* values;
};

/// The least positive number of a scale's type.
inline float least_scale(DType dtype) {
  return dtype == DType::F16 ? 0x1p-24F : dtype == DType::BF16 ? 0x1p-133F : 0x1p-149F;
}

/// The largest magnitude for which every scale that may be tried is finite.
inline float most_for_scales(const NewScales& target) {
  return target.dtype == DType::F16 ? 7 * 65504.0F : std::numeric_limits<float>::max();
}

}  // namespace encode
}  // namespace unquant
