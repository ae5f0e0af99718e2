#include <algorithm>
#include <cmath>

#include "commands.h"
#include "commands/diff.h"
#include "error_chart.h"
#include "findings_report.h"
#include "log.h"
#include "terminal.h"

namespace unquant::cli {
namespace {

class DiffRun final : public CommandRun {
 public:
  using CommandRun::CommandRun;

  void run(Progress& progress) override {
    diff({settings_.paths[0], settings_.paths[1], settings_.options.model,
          settings_.options.resources, settings_.tolerance},
         findings_, progress, report_);
  }

  std::string report(double seconds) const override {
    if (!report_.compared || (settings_.quiet && !findings_.failed())) return {};
    if (report_.engine)
      log_detail(fmt::format("Compared in {} on {}.", human_duration(seconds),
                             engine_text(*report_.engine)));
    constexpr size_t width_in_a_file = 120;
    const std::string values =
        settings_.chart
            ? error_chart(report_.tensors, terminal_width(stdout).value_or(width_in_a_file))
            : values_text();
    return names_text() + values + verdict();
  }

  void write_json(JsonWriter& json) const override {
    if (!report_.compared) return;
    write_engine(json, report_.engine);
    json.field("only_in_a", report_.only_in_a);
    json.field("only_in_b", report_.only_in_b);
    json.key("mismatched").objects(report_.mismatched, [&](const DiffReport::Mismatch& mismatch) {
      json.field("name", mismatch.name);
      json.field("a", mismatch.a);
      json.field("b", mismatch.b);
    });
    json.key("tensors").objects(report_.tensors, [&](const DiffReport::Compared& tensor) {
      json.field("name", tensor.name);
      json.field("elements", tensor.elements);
      json.field("differing", tensor.distance.differing);
      json.field("max_abs_error", tensor.distance.largest_error);
      json.field("relative_rms_error", tensor.distance.relative_rms());
      json.field("cosine", tensor.distance.cosine());
    });
  }

 private:
  size_t most_rows() const { return settings_.verbose ? SIZE_MAX : 20; }

  u64 differing_tensors() const {
    return static_cast<u64>(std::ranges::count_if(
        report_.tensors, [](const auto& tensor) { return tensor.distance.differing > 0; }));
  }

  std::string list_text(const std::string& heading, const std::vector<std::string>& lines) const {
    if (lines.empty()) return {};
    std::string text = printable(heading) + ":\n";
    for (size_t i = 0; i < std::min(lines.size(), most_rows()); ++i)
      text += fmt::format("  {}\n", printable(lines[i]));
    if (lines.size() > most_rows())
      text += fmt::format("  ... and {} more (-v lists all)\n",
                          with_commas(lines.size() - most_rows()));
    return text + "\n";
  }

  std::string names_text() const {
    std::vector<std::string> changes;
    changes.reserve(report_.mismatched.size());
    for (const auto& [name, a, b] : report_.mismatched)
      changes.push_back(fmt::format("{}: {} against {}", name, a, b));
    return list_text("Only in " + settings_.paths[0], report_.only_in_a) +
           list_text("Only in " + settings_.paths[1], report_.only_in_b) +
           list_text("Another shape or kind of type", changes);
  }

  std::string values_text() const {
    const size_t wanted = settings_.verbose ? report_.tensors.size() : differing_tensors();
    if (wanted == 0) return {};
    Table table("lrrrrr");
    table.add({"TENSOR (WORST FIRST)", "DIFFER", "OF", "MAX ERROR", "RELATIVE RMS", "COSINE"});
    for (const auto& [name, elements, distance] :
         std::span(report_.tensors).first(std::min(wanted, most_rows()))) {
      const double cosine = distance.cosine();
      table.add({name, with_commas(distance.differing), with_commas(elements),
                 fmt::format("{:.3g}", distance.largest_error),
                 fmt::format("{:.3g}", distance.relative_rms()),
                 std::isnan(cosine) ? "-" : fmt::format("{:.6f}", cosine)});
    }
    if (wanted > most_rows())
      table.add({fmt::format("... and {} more (-v lists all)", with_commas(wanted - most_rows()))});
    return table.text() + "\n";
  }

  std::string verdict() const {
    const std::string compared = count_of(report_.tensors.size(), "tensor");
    if (!findings_.failed())
      return fmt::format("SAME: {} compared, and every value matches.\n", compared);
    return fmt::format("DIFFERENT: {} of {} in values, {} in shape, {} on one side only.\n",
                       with_commas(differing_tensors()), compared,
                       with_commas(report_.mismatched.size()),
                       with_commas(report_.only_in_a.size() + report_.only_in_b.size()));
  }

  DiffReport report_;
};

}  // namespace

std::unique_ptr<CommandRun> make_diff_run(const Settings& settings, Findings& findings) {
  return std::make_unique<DiffRun>(settings, findings);
}

}  // namespace unquant::cli
