#pragma once

#include "core/finding.h"
#include "core/json_writer.h"
#include "stream/engine.h"

namespace unquant::cli {

/// One line each on standard error. Unless `verbose`, repeats of a code fold into one.
void log_findings(const Findings& findings, bool verbose);

/// The same, under a heading for each file, for standard output.
std::string findings_by_file(const Findings& findings, Severity least, bool verbose);

void write_findings(JsonWriter& json, const Findings& findings);

/// "cpu (avx2), 8 threads"
std::string engine_text(const EngineReport& engine);
void write_engine(JsonWriter& json, const std::optional<EngineReport>& engine);

}  // namespace unquant::cli
