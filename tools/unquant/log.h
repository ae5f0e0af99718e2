// Lines on standard error. -q and -v decide which appear.
#pragma once

#include <string_view>

#include "base/codes.h"

namespace unquant::cli {

void start_log(bool quiet, bool verbose);
void log_line(Severity severity, std::string_view line);
void log_detail(std::string_view line);

}  // namespace unquant::cli
