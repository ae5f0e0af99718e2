#include "commands/convert.h"

#include <algorithm>

#include "output/guards.h"

namespace unquant {

void convert(const ConvertOptions& options, Findings& findings, Progress& progress,
             ConvertReport& report) {
  refuse_bad_destination(options.source, options.destination);
  ModelLoader loader(options.loading());
  const auto model = loader.load(options.source, findings);
  const auto adapters = merge_adapters(options, *model, loader, findings, report.merge);
  loader.finish(findings);
  refuse_member_of_source(options.destination, *model);
  if (model->sets.empty()) return;

  Plan plan = make_plan(*model, options, findings);
  if (plan.shard_count() == 0) return;
  if (std::ranges::count(plan.files, FileRole::config, &PlannedFile::role) == 0)
    refuse_unfitting_config(model->sets.front().weights->config, report.merge, findings);
  deliver(plan, options.delivery(), findings, progress, report);
}

}  // namespace unquant
