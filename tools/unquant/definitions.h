// Every command and flag, declared once. Parsing, --help, the man page and the completions all
// come from here.
#pragma once

#include <span>

#include "settings.h"

namespace unquant::cli {

inline constexpr std::string_view program_summary =
    "Turn quantized checkpoints into dense FP16, BF16 or FP32 and back, and check them";

struct Flag {
  std::string_view name;
  std::string_view value;  ///< Empty for a switch. Lower-case words between bars are choices.
  std::string_view help;
  void (*apply)(Settings&, const std::string& value);
  bool repeatable = false;
  char letter = '\0';

  /// Applies it, and throws `Error` about a wrong value.
  void use(Settings& settings, const std::string& given) const;
};

struct FlagGroup {
  std::string_view title;
  std::vector<Flag> flags;
};

struct Argument {
  std::string_view name;
  std::string_view help;
  bool repeatable = false;
};

struct Example {
  std::string_view purpose;
  std::string_view line;
};

struct CommandDefinition {
  Command command;
  std::string_view name;
  std::string_view summary;
  std::vector<Argument> arguments;
  std::vector<FlagGroup> groups;
  std::vector<Example> examples;
};

std::span<const CommandDefinition> commands();

/// Those that say how a source is read, which the Python module takes too.
std::vector<Flag> reading_flags();

}  // namespace unquant::cli
