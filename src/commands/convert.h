// The `convert` command.
#pragma once

#include "commands/writing.h"

namespace unquant {

/// Fills `report` as far as it gets, even if it then throws `Error`.
void convert(const ConvertOptions& options, Findings& findings, Progress& progress,
             ConvertReport& report);

}  // namespace unquant
