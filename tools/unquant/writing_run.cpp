#include "writing_run.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "findings_report.h"
#include "log.h"

namespace unquant::cli {

ConvertOptions WritingRun::options() const {
  ConvertOptions options = settings_.options;
  options.source = settings_.paths[0];
  options.destination = settings_.paths[1];
  // "a/new/../b" is "a/b" as soon as `new` has been made, so it is checked as that.
  if (std::ranges::count(options.destination, Path("..")) > 0 &&
      !find_file(folder_of(options.destination)))
    options.destination =
        std::filesystem::weakly_canonical(std::filesystem::absolute(options.destination));
  return options;
}

std::string WritingRun::report(double seconds) const {
  if (findings_.failed() && !settings_.options.dry_run) {
    advise_on_continuing();
    return {};
  }
  if (!delivery().planned || settings_.quiet) return {};
  if (delivery().already_done) {
    return fmt::format("{} already holds {}this conversion; nothing to do.\n", destination(),
                       settings_.options.share ? "this part of " : "");
  }
  return tensors_text() + files_text() + outcome_text(seconds);
}

void WritingRun::write_json(JsonWriter& json) const {
  json.field("published", delivery().published);
  json.field("shards_missing", delivery().shards_missing);
  if (!delivery().planned) return;
  json.field("dry_run", settings_.options.dry_run);
  json.field("already_done", delivery().already_done);
  json.field("shards_total", delivery().shards_total);
  json.field("shards_reused", delivery().shards_reused);
  json.field("bytes_read", delivery().summary.input_bytes);
  json.field("bytes_written", delivery().bytes_written);
  json.field("bytes_needed", delivery().bytes_needed);
  if (delivery().bytes_free) json.field("bytes_free", *delivery().bytes_free);
  write_engine(json, delivery().engine);

  write_tensors(json);
  json.field("unselected", delivery().summary.unselected);
  json.field("skipped", delivery().summary.skipped);
  if (!delivery().summary.state_dict.empty())
    json.field("state_dict", delivery().summary.state_dict);
  json.field("unchecked", delivery().unchecked);
  json.key("files").objects(delivery().files, [&](const DeliveryReport::File& file) {
    json.field("name", file.name);
    json.field("bytes", file.bytes);
    if (file.is_shard) json.field("tensors", file.tensors);
  });
}

std::string WritingRun::destination() const { return printable(settings_.paths[1]); }

void WritingRun::add_row(Table& table, const char* action, const TensorCount& tally,
                         const std::string& detail) {
  if (tally.tensors == 0) return;
  table.add({action, count_of(tally.tensors, "tensor"),
             tally.bytes > 0 ? human_bytes(tally.bytes) : "", detail});
}

void WritingRun::write_counts(JsonWriter& json, std::string_view key,
                              const std::map<std::string, TensorCount>& by_format) {
  json.key(key).objects(by_format, [&](const auto& entry) {
    json.field("format", entry.first);
    json.field("tensors", entry.second.tensors);
    json.field("bytes", entry.second.bytes);
  });
}

std::string WritingRun::some_of(std::span<const std::string> names, size_t most) const {
  return printable(first_few(names, settings_.verbose ? SIZE_MAX : most));
}

std::string WritingRun::finish_table(Table table) const {
  add_row(table, "left out", {delivery().summary.unselected, 0}, "by --include or --exclude");
  const PlanSummary& summary = delivery().summary;
  std::string text = table.text();
  const auto add_list = [&](std::string_view title, std::span<const std::string> names) {
    if (!names.empty()) text += fmt::format("{}  {}\n", title, some_of(names, 8));
  };
  if (!summary.state_dict.empty()) add_list("state dict", {&summary.state_dict, 1});
  add_list("copied from the base", summary.from_base);
  add_list("skipped", summary.skipped);
  return text;
}

void WritingRun::write_merge(JsonWriter& json) const {
  const MergeReport& merge = delivery().merge;
  json.key("adapters").objects(merge.adapters, [&](const MergeReport::Entry& adapter) {
    json.field("path", adapter.path);
    json.field("strength", adapter.strength);
    json.field("updated", adapter.updated);
    json.field("replaced", adapter.replaced);
    json.field("unselected", adapter.unselected);
  });
  if (merge.adapters.empty()) return;
  json.field("untied", merge.untied);
  if (merge.new_class) json.field("new_class", *merge.new_class);
  if (merge.vocab_size) json.field("vocab_size", *merge.vocab_size);
}

std::string WritingRun::merge_text() const {
  const MergeReport& merge = delivery().merge;
  std::string text;
  for (const MergeReport::Entry& adapter : merge.adapters) {
    text +=
        fmt::format("Merged {}{}: {} updated", printable(adapter.path),
                    adapter.strength == 1 ? "" : fmt::format(" at strength {}", adapter.strength),
                    count_of(adapter.updated, "tensor"));
    if (adapter.replaced > 0) text += fmt::format(", {} replaced", with_commas(adapter.replaced));
    if (adapter.unselected > 0)
      text += fmt::format(", {} left out", with_commas(adapter.unselected));
    text += ".\n";
  }
  if (merge.vocab_size)
    text += fmt::format("The vocabulary now has {} tokens.\n", with_commas(*merge.vocab_size));
  if (merge.new_class)
    text += fmt::format("With the adapter's head, the model is a {}.\n", *merge.new_class);
  if (merge.untied) text += "The head now differs from the embedding, so they are not tied.\n";
  return text;
}

std::string WritingRun::files_text() const {
  if (!settings_.verbose && !settings_.options.dry_run) return {};
  constexpr size_t most = 12;
  Table table("lrr");
  for (size_t i = 0; i < delivery().files.size(); ++i) {
    const DeliveryReport::File& file = delivery().files[i];
    const bool elided = !settings_.verbose && delivery().shards_total > most && i >= 3 &&
                        i + 1 < delivery().shards_total;
    if (elided && i == 3) table.add({"..."});
    if (!elided)
      table.add({file.name, human_bytes(file.bytes),
                 file.is_shard ? count_of(file.tensors, "tensor") : ""});
  }
  return fmt::format("\n{}\n", table.text());
}

std::string WritingRun::outcome_text(double seconds) const {
  const std::string shards = count_of(delivery().shards_total, "shard");
  if (settings_.options.dry_run) {
    return fmt::format("Dry run: {} for {}; {} needed, {} free. Nothing was written.\n", shards,
                       destination(), human_bytes(delivery().bytes_needed),
                       delivery().bytes_free ? human_bytes(*delivery().bytes_free) : "unknown");
  }
  std::string text = fmt::format(
      "Wrote {} in {} ({}/s){}", human_bytes(delivery().bytes_written), human_duration(seconds),
      human_bytes(static_cast<u64>(static_cast<double>(delivery().bytes_written) / seconds)),
      delivery().engine ? " on " + engine_text(*delivery().engine) : "");
  if (delivery().shards_reused > 0)
    text +=
        fmt::format("; continued from {}", count_of(delivery().shards_reused, "finished shard"));
  if (delivery().published)
    return fmt::format("{}.\n{} {}\n", text, destination(), verdict(shards));
  return fmt::format(
      "{}.\nThis part is done; {} of {} still to come from other parts, or from a run without "
      "--part.\n",
      text, with_commas(delivery().shards_missing), shards);
}

/// An output is called ready only if nothing about it is in doubt.
std::string WritingRun::verdict(const std::string& shards) const {
  std::set<std::string_view> doubts;
  for (const Finding& finding : findings_.all()) {
    if (casts_doubt(finding.code) && finding.severity != Severity::note)
      doubts.insert(info(finding.code).name);
  }
  if (doubts.empty()) return fmt::format("is ready: {}.", shards);
  return fmt::format("is written, in {}, but may not be right: see {} above.", shards,
                     fmt::join(doubts, ", "));
}

void WritingRun::advise_on_continuing() const {
  const u64 finished = delivery().shards_total - delivery().shards_missing;
  const bool stopped = std::ranges::count(findings_.all(), Code::interrupted, &Finding::code) > 0;
  if (finished == 0 && !stopped) return;
  log_line(Severity::error,
           fmt::format("Run the same command again to continue: {} of {} finished.",
                       with_commas(finished), count_of(delivery().shards_total, "shard")));
}

}  // namespace unquant::cli
