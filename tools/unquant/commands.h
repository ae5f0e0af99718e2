// Each command: a call into the library, and its report as text and as JSON.
#pragma once

#include <memory>

#include "base/json_writer.h"
#include "settings.h"

namespace unquant::cli {

class CommandRun {
 public:
  CommandRun(const Settings& settings, Findings& findings)
      : settings_(settings), findings_(findings) {}
  CommandRun(const CommandRun&) = delete;
  CommandRun& operator=(const CommandRun&) = delete;
  virtual ~CommandRun() = default;

  /// The reports below can be asked for even if this throws.
  virtual void run(Progress& progress) = 0;

  /// Whether `report` has the findings, which otherwise go to the log before it.
  virtual bool reports_findings() const { return false; }

  /// What belongs on standard output.
  virtual std::string report(double seconds) const = 0;
  virtual void write_json(JsonWriter& json) const = 0;

 protected:
  const Settings& settings_;
  Findings& findings_;
};

std::unique_ptr<CommandRun> make_convert_run(const Settings& settings, Findings& findings);
std::unique_ptr<CommandRun> make_quantize_run(const Settings& settings, Findings& findings);
std::unique_ptr<CommandRun> make_validate_run(const Settings& settings, Findings& findings);
std::unique_ptr<CommandRun> make_inspect_run(const Settings& settings, Findings& findings);
std::unique_ptr<CommandRun> make_diff_run(const Settings& settings, Findings& findings);

}  // namespace unquant::cli
