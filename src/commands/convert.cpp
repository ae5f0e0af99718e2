#include "commands/convert.h"

#include <algorithm>

#include "commands/adapters.h"
#include "output/guards.h"

namespace unquant {
namespace {

/// A lone file comes without its config. The base's would then be used, and under that a loader
/// may pass over the new head in silence.
void check_config_is_written(const Model& model, const Plan& plan, const MergeReport& merge,
                             Findings& findings) {
  const Config& config = model.sets.front().weights->config;
  const bool is_written =
      std::ranges::count(plan.files, FileRole::config, &PlannedFile::role) > 0 ||
      (model.checkpoint.optional_config && !plan.single_file);
  if (is_written || !config.model.is_object()) return;
  const auto report = [&](Code code, const std::string& setting) {
    findings.add(code, {config.path},
                 "it does not fit the merged weights, and no config is written with "
                 "them; give folders as SOURCE and DEST, or set {} in a copy and pass --allow {}",
                 setting, info(code).name);
  };
  if (merge.untied) report(Code::tied_head, "tie_word_embeddings to false");
  if (merge.vocab_size)
    report(Code::config_shape, fmt::format("vocab_size to {}", *merge.vocab_size));
}

}  // namespace

void convert(const ConvertOptions& options, Findings& findings, Progress& progress,
             ConvertReport& report) {
  refuse_bad_destination(options.source, options.destination);
  ModelOptions model_options = options.model;
  model_options.source.destination = options.destination;
  ModelLoader loader(model_options);
  const auto model = loader.load(options.source, findings);
  const std::vector<Adapter> adapters = open_adapters(options, model->checkpoint, findings);
  if (!adapters.empty() && !findings.failed()) {
    const auto same_values = [&](const OutputTensor& a, const OutputTensor& b) {
      return have_same_values(a, b, options.resources);
    };
    report.merge = apply_adapters(adapters, *model, loader, same_values, findings);
  }
  loader.finish(findings);
  refuse_member_of_source(options.destination, *model);
  if (model->sets.empty()) return;

  const Plan plan = make_plan(*model, options, findings);
  if (plan.shard_count() == 0) return;
  check_config_is_written(*model, plan, report.merge, findings);
  if (findings.failed())
    return check_destination(plan, model->checkpoint, options, findings.policy());
  report.describe(plan);
  deliver(plan, model->checkpoint, options, findings, progress, report);
}

}  // namespace unquant
