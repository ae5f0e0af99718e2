#include <fmt/ranges.h>

#include <algorithm>

#include "commands.h"
#include "convert/convert.h"
#include "findings_report.h"
#include "log.h"
#include "terminal.h"

namespace unquant::cli {
namespace {

class ConvertRun final : public CommandRun {
 public:
  using CommandRun::CommandRun;

  void run(Progress& progress) override {
    ConvertOptions options = settings_.options;
    options.source = settings_.paths[0];
    options.destination = settings_.paths[1];
    // "a/new/../b" is "a/b" as soon as `new` has been made, so it is checked as that.
    if (std::ranges::count(options.destination, Path("..")) > 0 &&
        !find_file(folder_of(options.destination)))
      options.destination =
          std::filesystem::weakly_canonical(std::filesystem::absolute(options.destination));
    convert(options, findings_, progress, report_);
  }

  std::string report(double seconds) const override {
    if (findings_.failed() && !settings_.options.dry_run) {
      advise_on_continuing();
      return {};
    }
    if (!report_.planned || settings_.quiet) return {};
    if (report_.already_done) {
      return fmt::format("{} already holds {}this conversion; nothing to do.\n", destination(),
                         settings_.options.share ? "this part of " : "");
    }
    return tensors_text() + files_text() + outcome_text(seconds);
  }

  void write_json(JsonWriter& json) const override {
    json.field("published", report_.published);
    json.field("shards_missing", report_.shards_missing);
    if (!report_.planned) return;
    json.field("dry_run", settings_.options.dry_run);
    json.field("already_done", report_.already_done);
    json.field("shards_total", report_.shards_total);
    json.field("shards_reused", report_.shards_reused);
    json.field("bytes_read", report_.summary.input_bytes);
    json.field("bytes_written", report_.bytes_written);
    json.field("bytes_needed", report_.bytes_needed);
    if (report_.bytes_free) json.field("bytes_free", *report_.bytes_free);
    write_engine(json, report_.engine);

    const PlanSummary& summary = report_.summary;
    json.key("decoded").objects(summary.decoded, [&](const auto& entry) {
      json.field("format", entry.first);
      json.field("tensors", entry.second.tensors);
      json.field("bytes", entry.second.bytes);
    });
    json.field("cast", summary.cast.tensors);
    json.field("kept", summary.kept.tensors);
    json.field("kept_f32", summary.kept_f32);
    json.field("dropped", summary.dropped);
    json.field("unselected", summary.unselected);
    json.field("skipped", report_.summary.skipped);
    json.key("files").objects(report_.files, [&](const ConvertReport::File& file) {
      json.field("name", file.name);
      json.field("bytes", file.bytes);
      if (file.is_shard) json.field("tensors", file.tensors);
    });
  }

 private:
  std::string destination() const { return printable(settings_.paths[1]); }

  std::string tensors_text() const {
    const PlanSummary& summary = report_.summary;
    std::vector<std::string> names;
    names.reserve(summary.decoded_types.size());
    for (const DType dtype : summary.decoded_types) names.emplace_back(dtype_name(dtype));
    const std::string target = "to " + join(names, " and ");

    Table table("lrrl");
    const auto add = [&](const char* action, const Tally& tally, const std::string& detail) {
      if (tally.tensors == 0) return;
      table.add({action, count_of(tally.tensors, "tensor"),
                 tally.bytes > 0 ? human_bytes(tally.bytes) : "", detail});
    };
    for (const auto& [format, tally] : summary.decoded)
      add("decoded", tally, fmt::format("{}, {}", format, target));
    add("cast", summary.cast, target);
    add("kept", summary.kept,
        summary.kept_f32 == 0 ? "as stored"
                              : fmt::format("as stored, {} in F32 on purpose (see --cast-all)",
                                            with_commas(summary.kept_f32)));
    add("dropped", {summary.dropped, 0}, "of no use to a dense model");
    add("left out", {summary.unselected, 0}, "by --include or --exclude");
    if (report_.summary.skipped.empty()) return table.text();
    return table.text() +
           fmt::format("skipped  {}\n", printable(first_few(report_.summary.skipped,
                                                            settings_.verbose ? SIZE_MAX : 8)));
  }

  std::string files_text() const {
    if (!settings_.verbose && !settings_.options.dry_run) return {};
    constexpr size_t most = 12;
    Table table("lrr");
    for (size_t i = 0; i < report_.files.size(); ++i) {
      const ConvertReport::File& file = report_.files[i];
      const bool elided = !settings_.verbose && report_.shards_total > most && i >= 3 &&
                          i + 1 < report_.shards_total;
      if (elided && i == 3) table.add({"..."});
      if (!elided)
        table.add({file.name, human_bytes(file.bytes),
                   file.is_shard ? count_of(file.tensors, "tensor") : ""});
    }
    return fmt::format("\n{}\n", table.text());
  }

  std::string outcome_text(double seconds) const {
    const std::string shards = count_of(report_.shards_total, "shard");
    if (settings_.options.dry_run) {
      return fmt::format("Dry run: {} for {}; {} needed, {} free. Nothing was written.\n", shards,
                         destination(), human_bytes(report_.bytes_needed),
                         report_.bytes_free ? human_bytes(*report_.bytes_free) : "unknown");
    }
    std::string text = fmt::format(
        "Wrote {} in {} ({}/s){}", human_bytes(report_.bytes_written), human_duration(seconds),
        human_bytes(static_cast<u64>(static_cast<double>(report_.bytes_written) / seconds)),
        report_.engine ? " on " + engine_text(*report_.engine) : "");
    if (report_.shards_reused > 0)
      text += fmt::format("; continued from {}", count_of(report_.shards_reused, "finished shard"));
    if (report_.published) return fmt::format("{}.\n{} {}\n", text, destination(), verdict(shards));
    return fmt::format(
        "{}.\nThis part is done; {} of {} still to come from other parts, or from a run without "
        "--part.\n",
        text, with_commas(report_.shards_missing), shards);
  }

  /// An output is called ready only if nothing about it is in doubt.
  std::string verdict(const std::string& shards) const {
    std::set<std::string_view> doubts;
    for (const Finding& finding : findings_.all()) {
      if (casts_doubt(finding.code)) doubts.insert(info(finding.code).name);
    }
    if (doubts.empty()) return fmt::format("is ready: {}.", shards);
    return fmt::format("is written, in {}, but may not be right: see {} above.", shards,
                       fmt::join(doubts, ", "));
  }

  void advise_on_continuing() const {
    const u64 finished = report_.shards_total - report_.shards_missing;
    const bool stopped = std::ranges::count(findings_.all(), Code::interrupted, &Finding::code) > 0;
    if (finished == 0 && !stopped) return;
    log_line(Severity::error,
             fmt::format("Run the same command again to continue: {} of {} finished.",
                         with_commas(finished), count_of(report_.shards_total, "shard")));
  }

  ConvertReport report_;
};

}  // namespace

std::unique_ptr<CommandRun> make_convert_run(const Settings& settings, Findings& findings) {
  return std::make_unique<ConvertRun>(settings, findings);
}

}  // namespace unquant::cli
