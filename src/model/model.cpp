#include "model/model.h"

namespace unquant {

ModelLoader::ModelLoader(const ModelOptions& options, Findings& findings)
    : options_(options),
      findings_(findings),
      selection_(options.include, options.exclude),
      pair_used_(options.formats.pairs.size()) {
  options_.source.quantizer_files = vocabulary().settings_files;
}

std::unique_ptr<Model> ModelLoader::load(const Path& source) {
  const bool saw_everything = std::exchange(saw_everything_, false);
  auto model = std::make_unique<Model>();
  model->checkpoint = open_checkpoint(source, options_.source, findings_);
  saw_everything_ = saw_everything && !model->checkpoint.sets.empty();
  for (const WeightSet& weights : model->checkpoint.sets) model->sets.push_back(load_set(weights));
  return model;
}

ModelSet ModelLoader::load_set(const WeightSet& weights) {
  auto description = std::make_unique<const Description>(weights, findings_);
  Recognition found = recognize(*description, options_.formats);
  ModelSet set{&weights, std::move(description), std::move(found.tensors), std::move(found.refused),
               std::move(found.dropped)};
  set.quantized = found.quantized;
  set.prefers_f16 = found.prefers_f16;
  set.self_describing = found.self_describing;
  for (size_t i = 0; i < pair_used_.size(); ++i) {
    for (const StoredTensor* tensor : weights.tensors) {
      if (is_fp8(tensor->dtype) && options_.formats.pairs[i].scale_of(tensor->name))
        pair_used_[i] = true;
    }
  }

  const auto unselected = [&](const std::string& name) {
    return !selection_.selects(name, weights.qualified(name));
  };
  if (!options_.include.empty() || !options_.exclude.empty()) {
    const auto left_out = [&](const auto& tensor) { return unselected(tensor.name); };
    set.unselected = std::erase_if(set.tensors, left_out) + std::erase_if(set.refused, left_out);
  }
  for (Finding& finding : found.findings) {
    if (finding.code == Code::unsupported && finding.location.tensor.empty())
      saw_everything_ = false;
    if (finding.location.tensor.empty() || !unselected(finding.location.tensor))
      pass_on(std::move(finding), weights);
  }
  if (weights.extent == WeightSet::Extent::damaged) saw_everything_ = false;
  return set;
}

void ModelLoader::pass_on(Finding finding, const WeightSet& weights) {
  const bool missing_sibling = finding.code == Code::missing_scale ||
                               finding.code == Code::missing_part ||
                               finding.code == Code::orphan_scale;
  // In a damaged set this only repeats what the damage says.
  if (missing_sibling && weights.extent == WeightSet::Extent::damaged && findings_.failed()) return;
  const bool excused = missing_sibling && weights.extent == WeightSet::Extent::lone_shard &&
                       findings_.policy().validating();
  findings_.add(std::move(finding), excused ? Severity::warning : Severity::error);
}

void ModelLoader::finish() {
  // A glob may well have been meant for a tensor that could not be read.
  if (!saw_everything_) return;
  selection_.report_unused(findings_);
  for (size_t i = 0; i < pair_used_.size(); ++i) {
    if (pair_used_[i]) continue;
    findings_.add(Code::no_match, {},
                  "--scale {} matches no FP8 tensor; 'unquant inspect --tensors' lists them",
                  quote(options_.formats.pairs[i].weight));
  }
}

}  // namespace unquant
