#include "validate/validate.h"

#include <algorithm>

#include "validate/deep_scan.h"
#include "validate/reference.h"
#include "validate/release_files.h"
#include "validate/release_weights.h"
#include "validate/serving.h"

namespace unquant {
namespace {

void check_model(const Model& model, const Path& source, const ValidateOptions& options,
                 Findings& findings) {
  for (const ModelSet& set : model.sets) {
    check_serving(set, findings);
    if (options.deep) scan_activation_scales(set, findings);
    if (options.release) check_release_weights(set, findings);
  }
  // A GGUF file has its config and tokenizer inside.
  const bool has_gguf = !model.sets.empty() && model.sets.front().weights->gguf;
  if (options.release && !has_gguf && model.checkpoint.store->is_folder(source))
    check_release_files(model, findings);
}

void count_files(const Checkpoint& checkpoint, ValidateReport& report) {
  for (const WeightSet& weights : checkpoint.sets) {
    report.files += weights.shards.size();
    report.tensors += weights.own_count;
    for (const Shard& shard : weights.shards) report.bytes += shard.file->size();
  }
}

}  // namespace

void validate(const ValidateOptions& options, Findings& findings, Progress& progress,
              ValidateReport& report) {
  ModelLoader loader(options.model);
  const auto reference =
      options.reference ? open_reference(*options.reference, loader, findings) : nullptr;
  for (const Path& source : options.sources) {
    Findings own(findings.policy(), &findings);
    try {
      auto& model = report.last_model;
      model.reset();
      model = loader.load(source, own);
      count_files(model->checkpoint, report);
      check_model(*model, source, options, own);
      if (reference) check_against(*model, *reference, own);
      if (options.deep) report.engine = scan_data(*model, options, own, progress);
      model->checkpoint.check_unchanged();
    } catch (const Error& error) {
      own.add(error.finding());
    }
    report.verdicts.push_back(
        {source.string(), !own.failed(), own.count(Severity::error), own.count(Severity::warning)});
    if (std::ranges::count(own.all(), Code::interrupted, &Finding::code) > 0) return;
  }
  loader.finish(findings);
}

}  // namespace unquant
