// The scales by which a server quantizes the input of a layer. Dense weights have no use for them.
#pragma once

#include <optional>
#include <span>

#include "checkpoint/weight_set.h"

namespace unquant {

/// The layer, if `name` is LAYER.SCALE or LAYER_SCALE.
std::optional<std::string_view> layer_of_activation_scale(std::string_view name);

/// Reads the activation scales among `tensors`, and reports any that a server cannot use.
void check_activation_scales(const WeightSet& weights, std::span<const StoredTensor* const> tensors,
                             Findings& findings);

}  // namespace unquant
