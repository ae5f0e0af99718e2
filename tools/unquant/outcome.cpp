#include "outcome.h"

#include <system_error>

namespace unquant::cli {

void attempt(Findings& findings, const std::function<void()>& action,
             std::string (*why_stopped)()) {
  try {
    action();
  } catch (const Error& error) {
    Finding finding = error.finding();
    finding.fatal = true;  // The run has stopped, whatever was allowed.
    if (finding.code == Code::interrupted && why_stopped) finding.message = why_stopped();
    findings.add(std::move(finding));
  } catch (const std::bad_alloc&) {
    findings.add(Code::out_of_memory, {},
                 "out of memory; try a smaller --max-memory, --threads or --chunk-rows");
  } catch (const std::system_error& error) {
    findings.add(Code::io_error, {}, "{}", error.what());
  } catch (const std::exception& error) {
    findings.add(Code::internal_error, {}, "this is a bug in unquant: {}", error.what());
  }
}

void write_findings(JsonWriter& json, const Findings& findings) {
  json.key("findings").objects(findings.all(), [&](const Finding& finding) {
    json.field("severity", severity_name(finding.severity));
    json.field("code", info(finding.code).name);
    json.field("message", finding.message);
    if (!finding.location.file.empty()) json.field("file", finding.location.file);
    if (!finding.location.tensor.empty()) json.field("tensor", finding.location.tensor);
    if (finding.allowed) json.field("allowed", true);
  });
}

}  // namespace unquant::cli
