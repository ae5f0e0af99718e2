#include "commands/validate/validate.h"

#include <algorithm>

#include "commands/convert.h"
#include "model/pairing.h"

namespace unquant {
namespace {

/// Tied heads are saved by some writers and left out by others.
bool is_optional_head(const OutputTensor& tensor, const ModelSet* lacking) {
  if (!lacking) return false;
  if (const WantedTensor* wanted =
          lacking->coverage ? lacking->schema->target_of(tensor.name) : nullptr)
    return std::ranges::count(lacking->schema->tensors, wanted->tie, &WantedTensor::tie) > 1;
  return is_head_name(tensor.name) &&
         lacking->weights->config.model_setting("tie_word_embeddings").boolean() != false;
}

bool is_adapter(const Model& model) {
  const auto is_factor = [](const OutputTensor& tensor) {
    return contains_any(tensor.name, {".lora_", ".lora.", "_lora."}) ||
           tensor.name.ends_with(".alpha");
  };
  return std::ranges::all_of(model.sets, [&](const ModelSet& set) {
    return set.weights->is_adapter() ||
           (!set.tensors.empty() && std::ranges::all_of(set.tensors, is_factor));
  });
}

/// Opens the reference of --against, and reports only the faults that would stop it converting.
std::unique_ptr<Model> open_reference(const Path& path, ModelLoader& loader, Findings& findings) {
  Findings own({.purpose = Policy::Purpose::compare, .allowed = findings.policy().allowed});
  auto reference = loader.load_reference(path, own);
  for (const Finding& finding : own.all()) {
    if (finding.severity == Severity::error) findings.add(finding);
  }
  return reference;
}

/// Reports the dense names and shapes in which `model` differs from `reference`.
void check_against(const Model& model, const Model& reference, Findings& findings) {
  for (const auto& [name, ours, theirs, own_set, lacking] : pair_tensors(model, reference)) {
    if (ours && theirs) {
      if (ours->shape == theirs->shape) continue;
      findings.add(Code::shape_differs, {ours->location().file, name},
                   "{} is {}, but {} in the reference; check for a transpose or padding",
                   quote(name), shape_text(ours->shape), shape_text(theirs->shape));
    } else if (ours && !is_optional_head(*ours, lacking)) {
      findings.add(Code::one_sided, {ours->location().file, name},
                   "{} is not in the reference; remove it, or --exclude it if that is expected",
                   quote(name));
    } else if (theirs && !is_optional_head(*theirs, lacking)) {
      findings.add(Code::one_sided, {model.checkpoint.root.string(), name},
                   "{} is only in the reference; restore it, or --exclude it if that is expected",
                   quote(name));
    }
  }
}

void check_model(const Model& model, const Path& source, const ValidateOptions& options,
                 Findings& findings) {
  for (const ModelSet& set : model.sets) {
    check_serving(set, findings);
    if (options.deep) scan_activation_scales(set, findings);
    if (options.release) check_release_weights(set, findings);
  }
  const bool needs_no_files =
      !model.sets.empty() && model.sets.front().weights->container->is_self_contained;
  if (options.release && !needs_no_files && model.checkpoint.store->is_folder(source))
    check_release_files(model, findings);
}

/// An adapter shares no tensor with its base. It fits if a merge finds a place for all of it.
void check_adapter_fits(const Path& adapter, const ValidateOptions& options, ModelLoader& loader,
                        Findings& findings) {
  Findings of_merge({.allowed = findings.policy().allowed});
  const auto base = open_reference(*options.reference, loader, of_merge);
  ConvertOptions merge;
  merge.adapters = {{adapter}};
  merge.resources = options.resources;
  MergeReport unread;
  merge_adapters(merge, *base, loader, of_merge, unread);
  for (const Finding& finding : of_merge.all()) findings.add(finding, finding.severity);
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
    std::vector<Coverage> coverage;
    try {
      auto& model = report.last_model;
      model.reset();
      model = loader.load(source, own);
      count_files(model->checkpoint, report);
      for (const ModelSet& set : model->sets) {
        if (set.coverage) coverage.push_back(*set.coverage);
      }
      check_model(*model, source, options, own);
      if (reference && is_adapter(*model) && !is_adapter(*reference)) {
        check_adapter_fits(source, options, loader, own);
      } else if (reference) {
        check_against(*model, *reference, own);
      }
      if (options.deep) report.engine = scan_data(*model, options, own, progress);
      model->checkpoint.check_unchanged();
    } catch (const Error& error) {
      Finding finding = error.finding();
      finding.fatal = true;  // The rest of the source has not been checked.
      own.add(std::move(finding));
    }
    report.verdicts.push_back({source.string(), !own.failed(), own.count(Severity::error),
                               own.count(Severity::warning), std::move(coverage)});
    if (std::ranges::count(own.all(), Code::interrupted, &Finding::code) > 0) return;
  }
  loader.finish(findings);
}

}  // namespace unquant
