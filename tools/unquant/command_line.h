#pragma once

#include "settings.h"

namespace unquant::cli {

/// Fills `settings`. Returns the text to print instead of running a command, if that was asked for.
/// Throws `Error` on wrong usage.
std::optional<std::string> parse_command_line(int argc, char** argv, Settings& settings);

}  // namespace unquant::cli
