// The one place where a failure becomes a finding, for the program and the Python module.
#pragma once

#include <functional>

#include "base/finding.h"
#include "base/json_writer.h"

namespace unquant::cli {

/// Adds whatever `action` throws to `findings`. `why_stopped` words an interruption.
void attempt(Findings& findings, const std::function<void()>& action,
             std::string (*why_stopped)() = nullptr);

void write_findings(JsonWriter& json, const Findings& findings);

}  // namespace unquant::cli
