// Holds a model's stacks of layers against the counts in its config, and against each other.
#pragma once

#include "core/finding.h"
#include "model/dimensions.h"
#include "model/outline.h"

namespace unquant {

void check_layers(const Outline& outline, const Dimensions& dimensions,
                  std::vector<Finding>& findings);

}  // namespace unquant
