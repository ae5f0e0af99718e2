#pragma once

#include <map>

#include "base/finding.h"
#include "base/json_writer.h"
#include "engine/engine.h"
#include "settings.h"

namespace unquant::cli {

/// Writes findings to standard error, a line each and each once. Without -v, the repeats of
/// a code fold into one line.
class FindingsLog {
 public:
  FindingsLog(const Findings& findings, const Settings& settings)
      : findings_(findings), settings_(settings) {}

  /// Logs what has been found so far, but for repeats. The run may still be going on.
  void catch_up();

  /// Logs the rest, once the run is over.
  void finish();

 private:
  void write(const Finding& finding) const;

  const Findings& findings_;
  const Settings& settings_;
  size_t seen_ = 0;
  std::map<Code, size_t> logged_;
};

/// The same, under a heading for each file, for standard output.
std::string findings_by_file(const Findings& findings, Severity least, bool verbose);

/// "cpu (avx2), 8 threads"
std::string engine_text(const EngineReport& engine);
void write_engine(JsonWriter& json, const std::optional<EngineReport>& engine);

}  // namespace unquant::cli
