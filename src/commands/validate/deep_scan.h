#pragma once

#include "commands/validate/validate.h"

namespace unquant {

/// Streams all of a model's data, decoded, and reports what is wrong with the values.
EngineReport scan_data(const Model& model, const ValidateOptions& options, Findings& findings,
                       Progress& progress);

}  // namespace unquant
