#include "model/model.h"

#include <algorithm>

#include "architecture/names.h"
#include "architecture/rearranging.h"
#include "model/contradictions.h"
#include "model/experts.h"
#include "model/selection.h"
#include "model/settings.h"

namespace unquant {
namespace {

bool refuses_whole_set(const Finding& finding) {
  return finding.code == Code::unsupported && finding.location.tensor.empty();
}

void rename_all(Recognition& found, Renamer& renamer) {
  if (renamer.empty()) return;
  for (OutputTensor& tensor : found.tensors) renamer.rename(tensor.name);
  for (OutputTensor& tensor : found.borrowed) renamer.rename(tensor.name);
  for (RefusedWeight& weight : found.refused) renamer.rename(weight.name);
  for (Finding& finding : found.findings) {
    std::string& name = finding.location.tensor;
    if (!name.empty()) name = renamer.renamed(name);
  }
  std::ranges::move(find_name_clashes(found.tensors), std::back_inserter(found.findings));
}

/// Wrappers can wrap each other, so this goes on until none is left.
std::vector<RenameRule> unwrap(Recognition& found, const WeightSet& weights, Findings& findings) {
  const Json& config = weights.config.model;
  // An adapter's names are wrapped by design, and a model with no config may have any names.
  if (weights.stem == "adapter_model" || weights.config.is_borrowed ||
      !(config.has("model_type") || config.has("_class_name")))
    return {};

  std::vector<RenameRule> applied;
  constexpr int most_wrappers = 8;
  for (int round = 0; round < most_wrappers; ++round) {
    const Wrapping wrapping = find_wrapping(found.tensors);
    // A model with custom code may really keep all its layers in a member called `module`.
    if (wrapping.rules.empty() ||
        (config["auto_map"].is_set() && wrapping.rules.back().from == "module.*"))
      break;
    Renamer renamer(wrapping.rules);
    rename_all(found, renamer);
    if (applied.empty()) {
      findings.add(
          make_finding(Code::wrapper_prefix, wrapping.example,
                       "names such as {} were saved through a wrapper, which is taken out of them",
                       quote(wrapping.example.tensor)),
          Severity::note);
    }
    applied.insert(applied.end(), wrapping.rules.begin(), wrapping.rules.end());
  }
  return applied;
}

bool is_of_expert(const OutputTensor& tensor) { return parse_expert_name(tensor.name).has_value(); }

/// Returns why the experts keep their stored names, if they do.
std::vector<Finding> settle_experts(Recognition& found, const Description& about,
                                    const FormatOptions& options, const Policy& policy) {
  if (!policy.allowed.contains(Code::foreign_names)) return fuse_experts(found, about, options);
  return {make_finding(Code::foreign_names, about.location(),
                       "the experts keep their stored names, which a {} model does not load",
                       quote(about.model_type))};
}

/// Whether loaders build a model from the config beside the set, and fill it from the set.
bool is_whole_model(const WeightSet& weights) {
  return weights.extent == WeightSet::Extent::whole && !weights.stray &&
         !weights.config.is_borrowed && !is_one_of(weights.stem, {"consolidated", "adapter_model"});
}

bool is_of_diffusers(const WeightSet& weights) { return weights.stem == "diffusion_pytorch_model"; }

bool is_component(const Checkpoint& checkpoint, const WeightSet& weights) {
  return !weights.folder.empty() || checkpoint.store->is_file(checkpoint.root / "modules.json");
}

/// Also settles the set's embeddings and coverage.
std::vector<Finding> check_against_config(const Recognition& found, ModelSet& set,
                                          const Renamer& renamer, bool is_component) {
  const WeightSet& weights = *set.weights;
  if (weights.stem == "adapter_model") return find_empty_weights(found.tensors);
  const bool understood =
      found.refused.empty() && std::ranges::none_of(found.findings, [](const Finding& finding) {
        return finding.code == Code::unsupported || finding.code == Code::foreign_names ||
               finding.code == Code::like_mismatch;
      });
  // The guesses that stand in for a schema are only about transformers' models.
  const bool can_be_judged = is_of_diffusers(weights)
                                 ? set.schema && set.schema->library == "diffusers"
                                 : weights.config.model.has("model_type");
  if (!understood || !is_whole_model(weights) || !can_be_judged) return {};

  std::vector<std::string> biases;
  for (const StoredTensor* tensor : found.dropped) {
    // The biases of experts that have since been fused would bring their old names back.
    if (tensor->name.ends_with(".bias") &&
        !(set.had_split_experts && parse_expert_name(tensor->name)))
      biases.push_back(renamer.renamed(tensor->name));
  }
  std::optional<Conformance> conformance;
  if (set.schema) {
    conformance.emplace(*set.schema, found.tensors);
    for (const std::string& name : biases) conformance->excuse(name);
    set.coverage = conformance->coverage();
    if (Embeddings known = conformance->embeddings(); !known.inputs.empty())
      set.embeddings = std::move(known);
  }
  std::vector<Finding> findings =
      find_contradictions({found.tensors, biases, set.embeddings, weights.config,
                           conformance ? &*conformance : nullptr, is_component});
  // Under names that the model does not load, it is beside the point how many experts there are.
  std::erase_if(findings, [&](const Finding& finding) {
    return (finding.code == Code::expert_count || finding.code == Code::missing_expert) &&
           has_split_experts(found, *set.description);
  });
  return findings;
}

/// `validate` fails on every contradiction. A conversion stops only if its output would be wrong:
/// custom code may build the model in any way, and a selection is not meant to be whole.
void pass_on_contradiction(Finding finding, const WeightSet& weights, bool is_selection,
                           Findings& findings) {
  const Policy& policy = findings.policy();
  finding.mild = !policy.validating() &&
                 (finding.mild || is_selection || policy.purpose == Policy::Purpose::compare ||
                  weights.config.model["auto_map"].is_set());
  findings.add(std::move(finding));
}

void pass_on(Finding finding, const WeightSet& weights, Findings& findings) {
  const bool validating = findings.policy().validating();
  const bool missing_sibling = finding.code == Code::missing_scale ||
                               finding.code == Code::missing_part ||
                               finding.code == Code::orphan_scale;
  // In a damaged set, a missing part only repeats the damage that has been reported.
  if (missing_sibling && weights.extent == WeightSet::Extent::damaged && findings.failed()) return;
  // A quantized model has loaders of its own, which may well know its names.
  const bool excused = (missing_sibling && weights.extent == WeightSet::Extent::lone_shard) ||
                       finding.code == Code::foreign_names;
  findings.add(std::move(finding), excused && validating ? Severity::warning : Severity::error);
}

/// Reports why experts cannot be fused. `validate` only warns if the stored form is fine.
void pass_on_expert_fault(Finding finding, const WeightSet& weights, Findings& findings) {
  const bool validating = findings.policy().validating();
  if (finding.code == Code::missing_expert && weights.extent != WeightSet::Extent::whole &&
      validating)
    return;
  finding.firm = finding.code != Code::foreign_names;  // --allow cannot override it.
  const bool stored_form_is_fine =
      finding.code == Code::ambiguous_layout || finding.code == Code::foreign_names;
  findings.add(std::move(finding),
               validating && stored_form_is_fine ? Severity::warning : Severity::error);
}

}  // namespace

const Names& known_assumptions() {
  static const Names all = [] {
    Names names = vocabulary().assumptions;
    names.insert(names.end(), expert_assumptions.begin(), expert_assumptions.end());
    return names;
  }();
  return all;
}

ModelLoader::ModelLoader(const ModelOptions& options)
    : options_(options),
      renamer_(options.renames),
      selection_(options.include, options.exclude),
      pair_used_(options.formats.pairs.size()) {
  options_.source.quantizer_files = vocabulary().settings_files;
}

std::unique_ptr<Model> ModelLoader::load(const Path& source, Findings& findings) {
  return load_with(renamer_, true, source, findings);
}

std::unique_ptr<Model> ModelLoader::load_reference(const Path& source, Findings& findings) {
  Renamer none({});
  // The stored names of quantize's reference become those of the output.
  return load_with(none, findings.policy().purpose == Policy::Purpose::compare, source, findings);
}

std::unique_ptr<Model> ModelLoader::load_with(Renamer& renamer, bool may_unwrap, const Path& source,
                                              Findings& findings) {
  const bool saw_everything = std::exchange(saw_everything_, false);
  auto model = std::make_unique<Model>();
  model->checkpoint = open_checkpoint(source, options_.source, findings);
  saw_everything_ = saw_everything && !model->checkpoint.sets.empty();
  for (WeightSet& weights : model->checkpoint.sets) {
    saw_original_ |= weights.has_original;
    for (const Family& family : families()) {
      if (family.fit_original && weights.has_original && weights.config.model.is_object())
        family.fit_original(weights, model->checkpoint.side_files, findings);
    }
    model->sets.push_back(load_set(model->checkpoint, weights, renamer, may_unwrap, findings));
    check_head(model->checkpoint, model->sets.back(), findings);
  }
  return model;
}

void ModelLoader::check_head(const Checkpoint& checkpoint, const ModelSet& set,
                             Findings& findings) const {
  const WeightSet& weights = *set.weights;
  const Policy& policy = findings.policy();
  const bool writes_whole = policy.purpose == Policy::Purpose::convert && !selection_.is_partial();
  // A self-contained file's head has another name, and is looked for when its names are restored.
  if (!(writes_whole || policy.validating()) || !is_whole_model(weights) ||
      is_of_diffusers(weights) || weights.container->is_self_contained || set.coverage)
    return;
  std::vector<std::string_view> names;
  const auto add_names = [&](const auto& tensors) {
    for (const auto& tensor : tensors) names.push_back(tensor.name);
  };
  add_names(set.refused_left_out);
  add_names(set.left_out);
  add_names(set.refused);
  add_names(set.tensors);
  const std::optional<Finding> missing =
      find_missing_head(names, weights.config, is_component(checkpoint, weights));
  if (missing && (policy.validating() || !missing->mild)) findings.add(*missing);
}

ModelSet ModelLoader::load_set(const Checkpoint& checkpoint, const WeightSet& weights,
                               Renamer& renamer, bool may_unwrap, Findings& findings) {
  ModelSet set;
  set.weights = &weights;
  set.description = std::make_unique<const Description>(weights, findings);
  if (weights.stem != "adapter_model") set.schema = set.description->schema();
  Recognition found = recognize(*set.description, options_.formats);
  set.quantized = found.quantized;
  set.self_describing = found.self_describing;
  const bool refused = std::ranges::any_of(found.findings, refuses_whole_set);
  if (refused || weights.extent == WeightSet::Extent::damaged) saw_everything_ = false;
  note_used_pairs(weights);

  for (const Family& family : families()) {
    if (family.restore) family.restore(*set.description, found, findings.policy());
  }
  set.prefers_f16 = found.prefers_f16;
  rename_all(found, renamer);
  std::vector<RenameRule> rules = renamer.rules();
  const Policy& policy = findings.policy();
  if (may_unwrap && !policy.validating() && !policy.allowed.contains(Code::wrapper_prefix))
    std::ranges::move(unwrap(found, weights, findings), std::back_inserter(rules));

  set.had_split_experts = !refused && has_split_experts(found, *set.description);
  std::vector<Finding> unfused;
  if (set.had_split_experts)
    unfused = settle_experts(found, *set.description, options_.formats, findings.policy());
  set.embeddings = guess_embeddings(found.tensors, Dimensions(weights.config.model));
  if (unfused.empty() || !set.quantized) {
    for (Finding& finding :
         check_against_config(found, set, Renamer(rules), is_component(checkpoint, weights)))
      pass_on_contradiction(std::move(finding), weights, selection_.is_partial(), findings);
  }

  // Converting a quantized model rewrites its `dtype`.
  const bool keeps_settings = set.coverage && (policy.validating() || !set.quantized);
  if (is_whole_model(weights) && !is_of_diffusers(weights) &&
      (keeps_settings || policy.purpose == Policy::Purpose::validate_release)) {
    for (Finding& finding : find_bad_settings(weights.config))
      pass_on_contradiction(std::move(finding), weights, selection_.is_partial(), findings);
  }

  set.tensors = std::move(found.tensors);
  set.refused = std::move(found.refused);
  set.dropped = std::move(found.dropped);
  if (selection_.is_partial()) {
    const auto select = [&](auto& selected, auto& left_out) {
      for (auto& tensor : std::exchange(selected, {}))
        (selects(weights, tensor.name) ? selected : left_out).push_back(std::move(tensor));
      set.unselected += left_out.size();
    };
    select(set.tensors, set.left_out);
    select(set.refused, set.refused_left_out);
  }
  for (Finding& finding : found.findings) {
    if (finding.location.tensor.empty() || selects(weights, finding.location.tensor))
      pass_on(std::move(finding), weights, findings);
  }
  // A dense model that cannot be fused goes through as it is, and so does one whose experts were
  // all excluded.
  if (!unfused.empty() && set.quantized &&
      (!options_.include.empty() || std::ranges::any_of(set.tensors, is_of_expert))) {
    for (Finding& finding : unfused) pass_on_expert_fault(std::move(finding), weights, findings);
  }
  return set;
}

void ModelLoader::note_used_pairs(const WeightSet& weights) {
  for (size_t i = 0; i < pair_used_.size(); ++i) {
    for (const StoredTensor* tensor : weights.tensors) {
      if (is_fp8(tensor->dtype) && options_.formats.pairs[i].scale_of(tensor->name))
        pair_used_[i] = true;
    }
  }
}

bool ModelLoader::selects(const WeightSet& weights, const std::string& name) {
  return selection_.selects(name, weights.qualified(name));
}

void ModelLoader::finish(Findings& findings) const {
  // A glob may well have been meant for a tensor that could not be read.
  if (!saw_everything_) return;
  if (options_.source.like && !saw_original_) {
    findings.add(
        Code::usage, {},
        "--like gives a {0} model its config and names, but there is no {0} here; leave it out",
        container_names(true));
  }
  renamer_.report_unused(findings);
  selection_.report_unused(findings);
  for (size_t i = 0; i < pair_used_.size(); ++i) {
    if (pair_used_[i]) continue;
    findings.add(Code::no_match, {},
                 "--scale {} matches no FP8 tensor; 'unquant inspect --tensors' lists them",
                 quote(options_.formats.pairs[i].weight));
  }
}

DType OutputTypes::decoded_type(const ModelSet& set) const {
  if (options_.dtype) return *options_.dtype;
  return set.prefers_f16 || set.weights->config.dtype() == DType::F16 ? DType::F16 : DType::BF16;
}

std::vector<DType> OutputTypes::of(const ModelSet& set) {
  const DType decoded = decoded_type(set);
  std::vector<DType> types;
  types.reserve(set.tensors.size());
  for (const OutputTensor& tensor : set.tensors) {
    const DType stored = tensor.stored_dtype();
    // Beside quantized weights, F32 is a publisher's choice: narrowing a router bias changes the
    // model.
    const bool wanted =
        options_.cast_all || (options_.dtype && !(stored == DType::F32 && set.quantized));
    const bool kept = !tensor.quantized() && !keep_.empty() &&
                      keep_.match(tensor.name, set.weights->qualified(tensor.name));
    const bool cast = wanted && !kept && is_dense_float(stored);
    types.push_back(cast || tensor.quantized() ? decoded : stored);
  }
  return types;
}

}  // namespace unquant
