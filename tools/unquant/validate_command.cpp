#include <algorithm>

#include "commands.h"
#include "commands/validate/validate.h"
#include "findings_report.h"
#include "log.h"
#include "schema/table.h"
#include "terminal.h"

namespace unquant::cli {
namespace {

/// The last model is never freed, which saves time. This pointer hides that leak from sanitizers.
const Model* volatile left_to_exit = nullptr;

class ValidateRun final : public CommandRun {
 public:
  using CommandRun::CommandRun;

  void run(Progress& progress) override {
    const ConvertOptions& given = settings_.options;
    const std::vector<Path> sources(settings_.paths.begin(), settings_.paths.end());
    validate({sources, given.model, given.types, given.resources, settings_.deep, settings_.release,
              settings_.reference},
             findings_, progress, report_);
    left_to_exit = report_.last_model.release();
  }

  bool reports_findings() const override { return true; }

  std::string report(double seconds) const override {
    if (report_.engine)
      log_detail(fmt::format("Scanned in {} on {}.", human_duration(seconds),
                             engine_text(*report_.engine)));
    if (settings_.quiet && !findings_.failed()) return {};
    const Severity failing = settings_.policy.strict ? Severity::warning : Severity::error;
    const u64 allowed =
        static_cast<u64>(std::ranges::count(findings_.all(), true, &Finding::allowed));
    return findings_by_file(findings_, settings_.quiet ? failing : Severity::note,
                            settings_.verbose) +
           coverage_lines() + verdict_lines() +
           fmt::format("{}: {}, {}{} in {} ({}, {}; {}).\n", findings_.failed() ? "FAILED" : "OK",
                       count_of(findings_.count(Severity::error), "error"),
                       count_of(findings_.count(Severity::warning), "warning"),
                       allowed > 0 ? fmt::format(", {} allowed", allowed) : "",
                       count_of(report_.files, "shard"), count_of(report_.tensors, "tensor"),
                       human_bytes(report_.bytes),
                       settings_.deep ? "data included" : "--deep checks the data too");
  }

  void write_json(JsonWriter& json) const override {
    json.field("errors", findings_.count(Severity::error));
    json.field("warnings", findings_.count(Severity::warning));
    json.field("deep", settings_.deep);
    json.field("shards", report_.files);
    json.field("tensors", report_.tensors);
    json.field("bytes", report_.bytes);
    json.key("sources").objects(report_.verdicts, [&](const ValidateReport::Verdict& verdict) {
      json.field("source", verdict.source);
      json.field("ok", verdict.ok);
      json.field("errors", verdict.errors);
      json.field("warnings", verdict.warnings);
      json.key("schemas").objects(verdict.coverage, [&](const Coverage& coverage) {
        json.field("class", coverage.class_name);
        json.field("library", coverage.library);
        json.field("version", schema_version(coverage.library));
        json.field("judged", coverage.judged);
        json.field("named", coverage.named);
        json.field("unplaced", coverage.unplaced);
      });
    });
    write_engine(json, report_.engine);
  }

 private:
  /// How much of the model a schema has judged. --release also says so if none has.
  std::string coverage_lines() const {
    if (settings_.quiet || report_.verdicts.size() != 1 || report_.files == 0) return {};
    const std::vector<Coverage>& sets = report_.verdicts.front().coverage;
    if (sets.empty() && settings_.release)
      return "Not judged as a known class, so only the usual names and sizes were checked.\n";
    std::string lines;
    for (const auto& [library, class_name, judged, named, unplaced] : sets) {
      lines += fmt::format("Judged as {} of {} {}: {} of {} in full", class_name, library,
                           schema_version(library), with_commas(judged),
                           count_of(judged + named + unplaced, "weight"));
      if (named > 0)
        lines +=
            fmt::format("; {} by name, as no formula gives the whole shape", with_commas(named));
      if (unplaced > 0) lines += fmt::format("; {} not known to be loaded", with_commas(unplaced));
      lines += ".\n";
    }
    return lines;
  }

  /// One source needs no line of its own.
  std::string verdict_lines() const {
    std::string lines;
    if (report_.verdicts.size() < 2) return lines;
    for (const auto& [source, ok, errors, warnings, coverage] : report_.verdicts) {
      lines += fmt::format("{:<6}  {}: {}, {}\n", ok ? "ok" : "failed", printable(source),
                           count_of(errors, "error"), count_of(warnings, "warning"));
    }
    return lines;
  }

  ValidateReport report_;
};

}  // namespace

std::unique_ptr<CommandRun> make_validate_run(const Settings& settings, Findings& findings) {
  return std::make_unique<ValidateRun>(settings, findings);
}

}  // namespace unquant::cli
