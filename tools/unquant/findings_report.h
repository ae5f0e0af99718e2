#pragma once

#include <map>

#include "core/finding.h"
#include "core/json_writer.h"
#include "stream/engine.h"

namespace unquant::cli {

/// Writes findings to standard error, a line each and each once. Unless `verbose`, the repeats of
/// a code fold into one line.
class FindingsLog {
 public:
  FindingsLog(const Findings& findings, bool verbose) : findings_(findings), verbose_(verbose) {}

  /// Logs what has been found so far, but for repeats. The run may still be going on.
  void catch_up();

  /// Logs the rest, once the run is over.
  void finish();

 private:
  const Findings& findings_;
  bool verbose_;
  size_t seen_ = 0;
  std::map<Code, size_t> logged_;
};

/// The same, under a heading for each file, for standard output.
std::string findings_by_file(const Findings& findings, Severity least, bool verbose);

void write_findings(JsonWriter& json, const Findings& findings);

/// "cpu (avx2), 8 threads"
std::string engine_text(const EngineReport& engine);
void write_engine(JsonWriter& json, const std::optional<EngineReport>& engine);

}  // namespace unquant::cli
