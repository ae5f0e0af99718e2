// The values that a format allows its parameters, checked alike for decoding and for encoding.
#pragma once

#include <span>

#include "recipe/recipe.h"

namespace unquant {

/// Throws `Error` about the weight `name`, which has a `what` of this `value` against the `rule`.
[[noreturn]] void refuse_parameter(const std::string& name, const Recipe& recipe,
                                   std::string_view what, float value, std::string_view rule);

/// Throws `Error` about the weight `name` unless all `values`, each of which is a `what`, are
/// finite.
void check_finite(const std::string& name, const Recipe& recipe, std::span<const float> values,
                  std::string_view what);

/// Throws `Error` if a scale breaks the recipe's rule. Returns how many are zero where none should
/// be.
u64 check_scales(const std::string& name, const Recipe& recipe, std::span<const float> scales);

}  // namespace unquant
