#include "commands/convert.h"
#include "writing_run.h"

namespace unquant::cli {
namespace {

class ConvertRun final : public WritingRun {
 public:
  using WritingRun::WritingRun;

  void run(Progress& progress) override { convert(options(), findings_, progress, report_); }

 private:
  const ConvertReport& delivery() const override { return report_; }

  void write_tensors(JsonWriter& json) const override {
    const PlanSummary& summary = report_.summary;
    write_counts(json, "decoded", summary.decoded);
    json.field("cast", summary.cast.tensors);
    json.field("adapted", summary.adapted.tensors);
    json.field("kept", summary.kept.tensors);
    json.field("kept_f32", summary.kept_f32);
    json.field("dropped", summary.dropped);
    json.field("from_base", summary.from_base);
    write_merge(json);
  }

  std::string tensors_text() const override {
    const PlanSummary& summary = report_.summary;
    std::vector<std::string> names;
    names.reserve(summary.decoded_types.size());
    for (const DType dtype : summary.decoded_types) names.emplace_back(dtype_name(dtype));
    const std::string target = "to " + join(names, " and ");

    Table table("lrrl");
    for (const auto& [format, tally] : summary.decoded)
      add_row(table, "decoded", tally, fmt::format("{}, {}", format, target));
    add_row(table, "cast", summary.cast, target);
    add_row(table, "adapted", summary.adapted, "in their stored type");
    add_row(table, "kept", summary.kept,
            summary.kept_f32 == 0 ? "as stored"
                                  : fmt::format("as stored, {} in F32 on purpose (see --cast-all)",
                                                with_commas(summary.kept_f32)));
    add_row(table, "dropped", {summary.dropped, 0}, "of no use to a dense model");
    return finish_table(std::move(table)) + merge_text();
  }

  ConvertReport report_;
};

}  // namespace

std::unique_ptr<CommandRun> make_convert_run(const Settings& settings, Findings& findings) {
  return std::make_unique<ConvertRun>(settings, findings);
}

}  // namespace unquant::cli
