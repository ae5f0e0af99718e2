#include "recipe/scale_rules.h"

#include <algorithm>
#include <bit>

#include "core/text.h"
#include "decode/floats.h"

namespace unquant {
namespace {

u64 check_positive(const std::string& name, const Recipe& recipe, std::span<const float> scales) {
  u32 suspect = 0;
  for (const float scale : scales) suspect |= bits_of(scale) | (bits_of(scale) - 1);
  if (!(suspect & sign_bit)) return 0;
  u64 zeros = 0;
  for (const float scale : scales) {
    if (scale < 0) refuse_parameter(name, recipe, "scale", scale, "FP8 scales must be positive");
    if (scale == 0) ++zeros;
  }
  return zeros;
}

void check_powers_of_two(const std::string& name, const Recipe& recipe,
                         std::span<const float> scales) {
  const auto is_allowed = [](float scale) {
    const u32 mantissa = bits_of(scale) & 0x7F'FFFF;
    return scale == 0 || (scale > 0 && (mantissa == 0 || std::has_single_bit(bits_of(scale))));
  };
  if (const auto bad = std::ranges::find_if_not(scales, is_allowed); bad != scales.end())
    refuse_parameter(name, recipe, "scale", *bad, "MXFP4 scales must be powers of two");
}

}  // namespace

void refuse_parameter(const std::string& name, const Recipe& recipe, std::string_view what,
                      float value, std::string_view rule) {
  std::vector<std::string> parts;
  for (const StoredTensor* part : std::span(recipe.parts).subspan(1))
    parts.push_back(quote(part->name));
  fail(Code::bad_scale, {recipe.codes().file->path(), name},
       "{} has a bad {}, {}: {}; it comes from {}, which may be damaged", quote(name), what,
       is_nan(value) ? "NaN" : fmt::format("{}", value), rule, join(parts));
}

void check_finite(const std::string& name, const Recipe& recipe, std::span<const float> values,
                  std::string_view what) {
  // This looks at the bits without branching, so that the compiler can vectorise it.
  u32 bad = 0;
  for (const float value : values) bad |= magnitude_of(value) + (sign_bit - infinity_bits);
  if (bad & sign_bit)
    refuse_parameter(name, recipe, what, *std::ranges::find_if_not(values, is_finite),
                     "it must be finite");
}

u64 check_scales(const std::string& name, const Recipe& recipe, std::span<const float> scales) {
  check_finite(name, recipe, scales, "scale");
  if (recipe.scale_rule == ScaleRule::power_of_two) check_powers_of_two(name, recipe, scales);
  return recipe.scale_rule == ScaleRule::positive ? check_positive(name, recipe, scales) : 0;
}

}  // namespace unquant
