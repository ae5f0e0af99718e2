// The settings of a config that no tensor depends on, but that transformers must be able to read.
#pragma once

#include "base/finding.h"
#include "checkpoint/config.h"

namespace unquant {

/// Checks `model_type`, `dtype` and the rope settings.
std::vector<Finding> find_bad_settings(const Config& config, bool is_quantized);

}  // namespace unquant
