// Runs a command, prints its report, and turns its findings into an exit status.
#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <csignal>

#include "base/threads.h"
#include "command_line.h"
#include "commands.h"
#include "engine/engine.h"
#include "findings_report.h"
#include "log.h"
#include "outcome.h"
#include "progress_display.h"
#include "signals.h"

namespace unquant::cli {
namespace {

constexpr u64 json_schema = 1;

std::string signal_text() { return fmt::format("stopped by signal {}", stop_signal()); }

Policy policy_of(const Settings& settings) {
  using Purpose = Policy::Purpose;
  Policy policy = settings.policy;
  if (settings.command == Command::validate)
    policy.purpose = settings.deep ? Purpose::validate_deep : Purpose::validate;
  if (settings.release) policy.purpose = Purpose::validate_release;
  if (settings.command == Command::inspect) policy.purpose = Purpose::describe;
  if (settings.command == Command::diff) policy.purpose = Purpose::compare;
  return policy;
}

std::unique_ptr<CommandRun> make_run(const Settings& settings, Findings& findings) {
  switch (settings.command) {
    case Command::convert: return make_convert_run(settings, findings);
    case Command::quantize: return make_quantize_run(settings, findings);
    case Command::validate: return make_validate_run(settings, findings);
    case Command::inspect: return make_inspect_run(settings, findings);
    default: return make_diff_run(settings, findings);
  }
}

std::string json_report(const Findings& findings, const CommandRun* run, double seconds) {
  JsonWriter json;
  json.object([&] {
    json.field("schema", json_schema);
    json.field("ok", !findings.failed());
    write_findings(json, findings);
    json.field("seconds", seconds);
    if (run) run->write_json(json);
  });
  return json.take() + "\n";
}

int print(std::string_view text, int status) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0)
    return status;
  if (errno == EPIPE) return status;
  log_line(Severity::error, fmt::format("error: cannot write the report: {}",
                                        std::generic_category().message(errno)));
  return std::max(status, 3);
}

/// A device that is asked for by name must work, even if this run will decode nothing.
void check_idle_device(const Settings& settings, Findings& findings) {
  const bool idle = settings.command == Command::inspect || settings.options.dry_run ||
                    (settings.command == Command::validate && !settings.deep);
  if (idle && settings.options.resources.device == Resources::Device::cuda)
    const Engine engine(settings.options.resources, {}, findings);
}

/// Opens any standard stream that is closed. Otherwise a shard could get descriptor 2, and the log
/// would be written into it.
void occupy_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

int run_command(const Settings& settings) {
  Findings findings(policy_of(settings));
  FindingsLog log(findings, settings);
  const auto run = make_run(settings, findings);
  const auto start = std::chrono::steady_clock::now();
  attempt(findings, [&] { check_idle_device(settings, findings); });
  attempt(
      findings,
      [&] {
        Progress progress;
        const ProgressDisplay display(progress, log, settings.quiet);
        run->run(progress);
      },
      signal_text);
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

  release_stop_signals();  // A report can block on a pipe, and there is nothing left to tidy.
  std::string text;
  attempt(findings, [&] {
    if (!settings.json && !run->reports_findings()) log.finish();
    text = settings.json ? json_report(findings, run.get(), seconds) : run->report(seconds);
  });
  return print(
      text, findings.failed() && stop_signal() != 0 ? 128 + stop_signal() : findings.exit_status());
}

int run_program(int argc, char** argv) {
  occupy_closed_streams();
  // A closed pipe must not end a conversion, and a file size limit is a full disk.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);

  Settings settings;
  Findings usage;
  std::optional<std::string> answer;
  attempt(usage, [&] { answer = parse_command_line(argc, argv, settings); });
  start_log(settings.quiet, settings.verbose);
  if (answer) return print(*answer, 0);
  if (usage.failed()) {
    if (!settings.json) FindingsLog(usage, settings).finish();
    return print(settings.json ? json_report(usage, nullptr, 0) : "", usage.exit_status());
  }
  const InterruptScope scope(catch_signals());
  return run_command(settings);
}

}  // namespace
}  // namespace unquant::cli

int main(int argc, char** argv) { return unquant::cli::run_program(argc, argv); }
