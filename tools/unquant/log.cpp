#include "log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include "terminal.h"

namespace unquant::cli {
namespace {

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("unquant", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made.set_pattern("%v");
    return made;
  }();
  return instance;
}

void write(spdlog::level::level_enum level, std::string_view line) {
  logger().log(level, wrapped(line, terminal_width(stderr)));
}

}  // namespace

void start_log(bool quiet, bool verbose) {
  logger().set_level(quiet     ? spdlog::level::err
                     : verbose ? spdlog::level::debug
                               : spdlog::level::info);
}

void log_line(Severity severity, std::string_view line) {
  write(severity == Severity::error     ? spdlog::level::err
        : severity == Severity::warning ? spdlog::level::warn
                                        : spdlog::level::info,
        line);
}

void log_detail(std::string_view line) { write(spdlog::level::debug, line); }

}  // namespace unquant::cli
