#pragma once

#include <thread>

#include "engine/budget.h"
#include "findings_report.h"

namespace unquant::cli {

/// While it exists: a one-line bar on a terminal, and otherwise a plain line every 30 seconds. Once
/// a run has lasted a second, its findings are logged as they come.
class ProgressDisplay {
 public:
  ProgressDisplay(const Progress& progress, FindingsLog& log, bool quiet);

 private:
  std::jthread thread_;
};

}  // namespace unquant::cli
