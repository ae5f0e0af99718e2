#include "findings_report.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "log.h"
#include "terminal.h"

namespace unquant::cli {
namespace {

constexpr size_t repeats_shown = 3;

/// The findings to show in full, then one for each code that stands for the rest.
std::vector<Finding> folded(const Findings& findings, bool verbose) {
  std::map<Code, size_t> totals;
  for (const Finding& finding : findings.all()) ++totals[finding.code];

  std::vector<Finding> shown;
  std::map<Code, size_t> counts;
  std::map<Code, std::pair<Finding, std::vector<std::string>>> rests;
  for (const Finding& finding : findings.all()) {
    if (verbose || totals[finding.code] <= repeats_shown + 2 ||
        ++counts[finding.code] <= repeats_shown) {
      shown.push_back(finding);
      continue;
    }
    auto& [rest, names] =
        rests.try_emplace(finding.code, finding, std::vector<std::string>()).first->second;
    if (rest.location.file != finding.location.file) rest.location.file.clear();
    rest.severity = std::max(rest.severity, finding.severity);
    names.push_back(finding.location.tensor.empty() ? finding.location.file
                                                    : quote(finding.location.tensor));
  }
  for (auto& [code, entry] : rests) {
    auto& [rest, names] = entry;
    const size_t count = names.size();
    names.erase(std::unique(names.begin(), names.end()), names.end());
    rest.message = fmt::format("{} more like this, in {} (-v lists all)", with_commas(count),
                               first_few(names));
    shown.push_back(std::move(rest));
  }
  return shown;
}

std::string message_text(const Finding& finding) {
  return fmt::format("{} [{}{}]", printable(finding.message), info(finding.code).name,
                     finding.allowed ? ", allowed" : "");
}

}  // namespace

void FindingsLog::write(const Finding& finding) const {
  // `diff` has a table of these.
  if (settings_.command == Command::diff && info(finding.code).topic == Topic::difference) return;
  const std::string file =
      finding.location.file.empty() ? "" : printable(finding.location.file) + ": ";
  log_line(finding.severity, fmt::format("{}: {}{}", severity_label(finding.severity, stderr), file,
                                         message_text(finding)));
}

void FindingsLog::catch_up() {
  for (const Finding& finding : findings_.from(seen_)) {
    ++seen_;
    if (!settings_.verbose && logged_[finding.code] == repeats_shown) continue;
    ++logged_[finding.code];
    write(finding);
  }
}

void FindingsLog::finish() {
  for (const Finding& finding : folded(findings_, settings_.verbose)) {
    if (size_t& earlier = logged_[finding.code]; earlier > 0) {
      --earlier;
    } else {
      write(finding);
    }
  }
}

std::string findings_by_file(const Findings& findings, Severity least, bool verbose) {
  std::vector<Finding> shown = folded(findings, verbose);
  std::erase_if(shown, [&](const Finding& finding) { return finding.severity < least; });
  std::ranges::stable_sort(shown, {}, [](const Finding& finding) {
    return std::pair(finding.location.file.empty(), std::string_view(finding.location.file));
  });
  std::string text;
  for (size_t i = 0; i < shown.size(); ++i) {
    const std::string& file = shown[i].location.file;
    if (i == 0 || file != shown[i - 1].location.file) {
      if (i > 0) text += '\n';
      if (!file.empty()) text += printable(file) + '\n';
    }
    text += fmt::format("{}{}: {}\n", file.empty() ? "" : "  ",
                        severity_label(shown[i].severity, stdout), message_text(shown[i]));
  }
  return text.empty() ? text : wrapped(text, terminal_width(stdout)) + "\n";
}

std::string engine_text(const EngineReport& engine) {
  std::string text = fmt::format("{} ({}), {}", engine.device, engine.processor,
                                 count_of(engine.threads, "thread"));
  if (!engine.chunks) return text;
  return fmt::format(
      "{}; {} on the GPU, {} redone on the CPU, {} left to it as small, GGUF or ConvRot", text,
      count_of(engine.chunks->on_gpu, "chunk"), with_commas(engine.chunks->redone),
      with_commas(engine.chunks->left_to_cpu));
}

void write_engine(JsonWriter& json, const std::optional<EngineReport>& engine) {
  if (!engine) return;
  json.field("device", engine->device);
  json.field("processor", engine->processor);
  json.field("threads", engine->threads);
  if (!engine->chunks) return;
  json.key("chunks").object([&] {
    json.field("on_gpu", engine->chunks->on_gpu);
    json.field("redone", engine->chunks->redone);
    json.field("left_to_cpu", engine->chunks->left_to_cpu);
  });
}

}  // namespace unquant::cli
