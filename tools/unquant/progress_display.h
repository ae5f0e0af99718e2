#pragma once

#include <thread>

#include "stream/resources.h"

namespace unquant::cli {

/// While it exists: a one-line bar on a terminal, and otherwise a plain line every 30 seconds.
class ProgressDisplay {
 public:
  ProgressDisplay(const Progress& progress, bool quiet);

 private:
  std::jthread thread_;
};

}  // namespace unquant::cli
