#include "validate/validate.h"

#include <algorithm>

#include "validate/deep_scan.h"
#include "validate/serving.h"

namespace unquant {
namespace {

void check_lm_head(const WeightSet& weights, Findings& findings) {
  const Config& config = weights.config;
  const bool whole_model = weights.extent == WeightSet::Extent::whole && !weights.stray &&
                           !is_one_of(weights.stem, {"consolidated", "adapter_model"});
  if (!whole_model || config.model_setting("tie_word_embeddings").boolean() != false) return;

  // Encoders and classifiers have the setting too, but no head.
  const auto architectures = config.model["architectures"].items();
  const bool generates =
      architectures.empty() || std::ranges::any_of(architectures, [](const Json& name) {
        return ends_with_any(name.string(),
                             {"ForCausalLM", "LMHeadModel", "ForConditionalGeneration"});
      });
  const bool has_head = std::ranges::any_of(weights.tensors, [](const StoredTensor* tensor) {
    const std::string dotted = "." + tensor->name;
    const auto has_any = [&](Words parts) { return contains_any(dotted, parts); };
    return has_any({"lm_head"}) || dotted.starts_with(".output.") ||
           (has_any({".embed_out.", ".output_layer.", ".proj_out.", ".head."}) &&
            !has_any({"vision", "visual", "audio"}));
  });
  if (!generates || has_head) return;
  findings.add(
      Code::missing_lm_head, {config.path},
      "tie_word_embeddings is false, but there is no lm_head, so loaders fill it at random; "
      "save the head, or tie the embeddings");
}

}  // namespace

void validate(const ValidateOptions& options, Findings& findings, Progress& progress,
              ValidateReport& report) {
  ModelLoader loader(options.model, findings);
  for (const Path& source : options.sources) {
    try {
      const auto model = loader.load(source);
      for (const WeightSet& weights : model->checkpoint.sets) {
        check_lm_head(weights, findings);
        report.files += weights.shards.size();
        report.tensors += weights.own_count;
        for (const Shard& shard : weights.shards) report.bytes += shard.file->size();
      }
      for (const ModelSet& set : model->sets) {
        check_serving(set, findings);
        if (options.deep) scan_activation_scales(set, findings);
      }
      if (options.deep) report.engine = scan_data(*model, options, findings, progress);
      model->checkpoint.check_unchanged();
    } catch (const Error& error) {
      if (error.finding().code == Code::interrupted) throw;
      findings.add(error.finding());
    }
  }
  loader.finish();
}

}  // namespace unquant
