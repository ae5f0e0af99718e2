#include "convert/convert.h"

#include "convert/adapters.h"
#include "destination/guards.h"

namespace unquant {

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
  if (findings.failed())
    return check_destination(plan, model->checkpoint, options, findings.policy());
  report.describe(plan);
  deliver(plan, model->checkpoint, options, findings, progress, report);
}

}  // namespace unquant
