#include <algorithm>

#include "commands/quantize/quantize.h"
#include "writing_run.h"

namespace unquant::cli {
namespace {

void write_tally(JsonWriter& json, const encode::Tally& tally, bool has_reference) {
  json.field("codes", tally.codes);
  for (const auto& [key, count] : {std::pair("codes_changed", tally.codes_changed),
                                   {"groups_refitted", tally.groups_refitted},
                                   {"clipped", tally.clipped}}) {
    if (has_reference) {
      json.field(key, count);
    } else {
      json.field(key, double{NAN});  // It is written as null.
    }
  }
  json.field("relative_error", tally.relative_error());
  json.field("update_kept", tally.update_kept());
}

std::vector<std::string> tally_row(std::string name, const encode::Tally& tally) {
  const double changed =
      static_cast<double>(tally.codes_changed) / static_cast<double>(tally.codes);
  const double kept = tally.update_kept();
  return {std::move(name),
          fmt::format("{} ({:.1f}%)", with_commas(tally.codes_changed), 100 * changed),
          with_commas(tally.groups_refitted),
          with_commas(tally.clipped),
          fmt::format("{:.2f}%", 100 * tally.relative_error()),
          std::isnan(kept) ? "-" : fmt::format("{}%", std::lrint(100 * kept))};
}

class QuantizeRun final : public WritingRun {
 public:
  using WritingRun::WritingRun;

  void run(Progress& progress) override {
    quantize({options(), settings_.reference.value_or(Path()), settings_.scales, settings_.scheme,
              settings_.kept_dense},
             findings_, progress, report_);
  }

 private:
  const ConvertReport& delivery() const override { return report_; }

  void write_tensors(JsonWriter& json) const override {
    write_counts(json, "encoded", report_.contents.encoded);
    json.field("dense", report_.contents.dense.tensors);
    json.field("copied", report_.contents.copied.tensors);
    if (!report_.merge.adapters.empty()) write_merge(json);
    json.field("weights_total", report_.weights_total);
    if (settings_.scheme) {
      json.field("scheme", settings_.scheme->name);
      json.key("dense_matrices")
          .objects(report_.dense_matrices, [&](const encode::DenseMatrix& matrix) {
            json.field("name", matrix.name);
            json.field("reason", matrix.reason);
          });
    }
    json.field("left_out", report_.left_out);
    write_tally(json, report_.total, report_.compares);
    json.key("weights").objects(report_.weights, [&](const QuantizeReport::EncodedWeight& weight) {
      json.field("name", weight.name);
      json.field("format", weight.format);
      write_tally(json, weight.tally, report_.compares);
    });
  }

  std::string tensors_text() const override {
    Table table("lrrl");
    for (const auto& [format, tally] : report_.contents.encoded)
      add_row(table, "encoded", tally, format);
    add_row(table, "dense", report_.contents.dense,
            settings_.scheme ? "as convert writes them" : "as in the reference");
    add_row(table, "copied", report_.contents.copied, "from the reference");
    return finish_table(std::move(table)) + merge_text() + reasons_text() + reference_text() +
           weights_text();
  }

  std::string reference_text() const {
    std::string text;
    if (!report_.left_out.empty()) {
      text +=
          fmt::format("\n{} left out, having no place in the reference:\n  {}\n",
                      count_of(report_.left_out.size(), "tensor"), some_of(report_.left_out, 4));
    }
    if (report_.had_importance_matrix)
      text +=
          "\nThe reference was made with an importance matrix. New blocks are made without one.\n";
    return text;
  }

  std::string reasons_text() const {
    if (!settings_.verbose && !settings_.options.dry_run) return {};
    std::map<std::string_view, std::vector<std::string>> by_reason;
    for (const auto& [name, reason] : report_.dense_matrices) by_reason[reason].push_back(name);
    std::string text;
    for (const auto& [reason, names] : by_reason) {
      text += fmt::format("\n{} left dense: {}\n  {}\n", count_of(names.size(), "weight"), reason,
                          some_of(names, 4));
    }
    return text;
  }

  /// The totals, and under them the weights with the largest errors.
  std::string weights_text() const {
    if (report_.weights.empty()) return {};
    const std::string weights = count_of(report_.weights_total, "quantized weight");
    const std::string scope =
        report_.weights.size() == report_.weights_total
            ? weights
            : fmt::format("this run's {} of {}", with_commas(report_.weights.size()), weights);
    Table table("lrrrrr");
    const auto add = [&](std::vector<std::string> row) {
      if (!report_.compares) {
        row = {row[0], row[4]};  // The other columns compare with a reference.
      } else if (report_.update_is_rounding) {
        row.pop_back();
      }
      table.add(std::move(row));
    };
    add({"", "codes changed", "refitted", "clipped", "error", "update kept"});
    add(tally_row(scope, report_.total));

    std::vector<const QuantizeReport::EncodedWeight*> worst;
    for (const QuantizeReport::EncodedWeight& weight : report_.weights) {
      const encode::Tally& tally = weight.tally;
      if (settings_.verbose || !report_.compares || tally.codes_changed > 0 ||
          tally.update_squares > 0)
        worst.push_back(&weight);
    }
    std::ranges::stable_sort(worst, std::greater<>(),
                             [](const auto* weight) { return weight->tally.relative_error(); });
    constexpr size_t most = 5;
    if (!settings_.verbose && worst.size() > most) worst.resize(most);
    for (const auto* weight : worst) add(tally_row("  " + weight->name, weight->tally));
    return fmt::format("\n{}{}", table.text(), settings_.verbose ? "" : "\n");
  }

  QuantizeReport report_;
};

}  // namespace

std::unique_ptr<CommandRun> make_quantize_run(const Settings& settings, Findings& findings) {
  return std::make_unique<QuantizeRun>(settings, findings);
}

}  // namespace unquant::cli
