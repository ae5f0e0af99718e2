#include "model/model.h"

#include <algorithm>
#include <deque>

#include "architecture/names.h"
#include "architecture/rearranging.h"
#include "model/contradictions.h"
#include "model/experts.h"
#include "model/like.h"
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
  if (weights.is_adapter() || weights.config.is_borrowed ||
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
  if (weights.is_adapter()) return find_empty_weights(found.tensors);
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
void pass_on_contradictions(std::vector<Finding> contradictions, const WeightSet& weights,
                            bool is_selection, Findings& findings) {
  const Policy& policy = findings.policy();
  const bool are_mild = is_selection || policy.purpose == Policy::Purpose::compare ||
                        weights.config.model["auto_map"].is_set();
  for (Finding& finding : contradictions) {
    finding.mild = !policy.validating() && (finding.mild || are_mild);
    findings.add(std::move(finding));
  }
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

/// Reports a difference between a source and its base, which `inspect` only mentions.
void pass_on_difference(Finding finding, Findings& findings) {
  const Policy& policy = findings.policy();
  const bool is_accepted = policy.purpose == Policy::Purpose::describe ||
                           (!finding.firm && policy.allowed.contains(finding.code));
  finding.fatal = !is_accepted;
  findings.add(std::move(finding), is_accepted ? Severity::warning : Severity::error);
}

/// The float type that most of the set's values have.
DType main_float_type(const ModelSet& set) {
  std::map<DType, u64> counts{{DType::BF16, 0}, {DType::F16, 0}, {DType::F32, 0}};
  for (const OutputTensor& tensor : set.tensors) {
    if (counts.contains(tensor.stored_dtype())) counts[tensor.stored_dtype()] += tensor.units();
  }
  return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

/// Renews a set's description and schema, for a config that has changed since recognition.
void describe_again(ModelSet& set, size_t tensor_count) {
  Findings repeated;
  set.description = std::make_unique<const Description>(*set.weights, repeated);
  set.schema =
      Schema::of(set.weights->config.model, std::max(tensor_count, set.base->tensors.size()));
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

std::unique_ptr<Model> ModelLoader::load(const Path& source, Findings& findings,
                                         const Model* namesake) {
  return load_as({renamer_, true, true, namesake}, source, findings);
}

std::unique_ptr<Model> ModelLoader::load_reference(const Path& source, Findings& findings) {
  Renamer none({});
  // The stored names of quantize's reference become those of the output.
  return load_as({none, findings.policy().purpose == Policy::Purpose::compare, false}, source,
                 findings);
}

std::unique_ptr<Model> ModelLoader::load_as(const Role& role, const Path& source,
                                            Findings& findings) {
  const bool saw_everything = std::exchange(saw_everything_, false);
  SourceOptions options = options_.source;
  if (!role.is_first) options.state_dict.reset();
  auto model = std::make_unique<Model>();
  model->checkpoint = open_checkpoint(source, options, findings);
  std::deque<WeightSet>& sets = model->checkpoint.sets;
  saw_everything_ = saw_everything && !sets.empty();
  if (options.like && role.is_first && !sets.empty() && !sets.front().has_original &&
      std::ranges::count(sets, WeightSet::Extent::damaged, &WeightSet::extent) == 0)
    model->base = load_base(findings);

  for (WeightSet& weights : sets) {
    for (const Family& family : families()) {
      if (family.fit_original && weights.has_original && weights.config.model.is_object())
        family.fit_original(weights, model->checkpoint.side_files, findings);
    }
    model->sets.push_back(load_set(*model, weights, role, findings));
    check_head(model->checkpoint, model->sets.back(), findings);
  }
  if (model->base) add_rest_of_base(*model, findings);
  return model;
}

/// Null if the base has faults. It need not be loadable itself, since only the output is judged.
std::unique_ptr<const Model> ModelLoader::load_base(Findings& findings) const {
  const SourceOptions& source = options_.source;
  ModelOptions options;
  options.source.io = source.io;
  options.source.store = source.store;
  options.source.threads = source.threads;
  options.source.destination = source.destination;
  options.formats.assumptions = options_.formats.assumptions;
  Findings own({.purpose = Policy::Purpose::compare, .allowed = findings.policy().allowed});
  std::unique_ptr<const Model> base = ModelLoader(options).load(*source.like, own);
  if (base->sets.empty()) {
    fail(Code::usage, {source.like->string()},
         "--like takes the base model with its weights, whose names and types the output gets");
  }
  for (Finding finding : own.all()) {
    finding.fatal = true;
    if (finding.severity == Severity::error) findings.add(std::move(finding));
  }
  return own.failed() ? nullptr : std::move(base);
}

void ModelLoader::follow_base(Recognition& found, ModelSet& set, WeightSet& weights,
                              SideFiles& files, Findings& findings) {
  const Policy& policy = findings.policy();
  const std::string config(weights.config.model.source());
  Following following =
      follow_layout(found.tensors, weights, *set.base, set.schema.get(), files, policy);
  if (weights.config.model.source() != config) describe_again(set, found.tensors.size());
  for (Finding& finding : following.findings) {
    if (selects(weights, finding.location.tensor)) pass_on_difference(std::move(finding), findings);
  }
  std::erase_if(following.from_base,
                [&](const std::string& name) { return !selects(weights, name); });
  set.from_base = std::move(following.from_base);
}

/// Adds the base's side files, and its sets of weights that the source lacks, such as a codec.
void ModelLoader::add_rest_of_base(Model& model, Findings& findings) {
  SideFiles files = model.base->checkpoint.side_files;
  for (const ModelSet& theirs : model.base->sets) {
    const WeightSet& weights = *theirs.weights;
    if (weights.stray || std::ranges::count(model.sets, &theirs, &ModelSet::base) > 0) continue;
    ModelSet& set = model.sets.emplace_back();
    set.weights = &weights;
    set.base = &theirs;
    describe_again(set, 0);
    for (const OutputTensor& tensor : theirs.tensors) {
      if (!selects(weights, tensor.name)) continue;
      set.tensors.push_back(tensor);
      set.from_base.push_back(tensor.name);
    }
    if (set.tensors.empty()) {
      if (!weights.folder.empty()) files.remove_folder(weights.folder);
      model.sets.pop_back();
      continue;
    }
    pass_on_difference(
        make_finding(
            Code::not_in_dense, {weights.shards.front().file->path()},
            "the weights of {} are only in the base; --allow not-in-dense copies them, and "
            "--exclude {} leaves them out",
            quote(weights.label()), shell_word(weights.qualified("*"))),
        findings);
  }
  take_base_files(model.checkpoint.side_files, files);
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

ModelSet ModelLoader::load_set(Model& model, WeightSet& weights, const Role& role,
                               Findings& findings) {
  Checkpoint& checkpoint = model.checkpoint;
  const Policy& policy = findings.policy();
  ModelSet set;
  set.weights = &weights;
  set.description = std::make_unique<const Description>(weights, findings);
  if (!weights.is_adapter()) set.schema = set.description->schema();
  Recognition found = recognize(*set.description, options_.formats);
  set.quantized = found.quantized;
  set.self_describing = found.self_describing;
  const bool refused = std::ranges::any_of(found.findings, refuses_whole_set);
  if (refused || weights.extent == WeightSet::Extent::damaged) saw_everything_ = false;
  note_used_pairs(weights);

  for (const Family& family : families()) {
    if (family.restore) family.restore(*set.description, found, policy);
  }
  set.prefers_f16 = found.prefers_f16;
  const bool had_config = weights.config.model.is_object();
  if (model.base && !refused) set.base = base_set_for(weights, checkpoint, *model.base);
  if (set.base) {
    take_base_config(weights, *set.base->weights, checkpoint.side_files);
    describe_again(set, found.tensors.size());
  } else if (model.base && !refused && is_main_set(weights)) {
    fail(Code::like_mismatch, {options_.source.like->string()},
         "none of its {} is plainly the base of these weights; give --like the folder of one",
         count_of(model.base->sets.size(), "model"));
  }

  rename_all(found, role.renamer);
  std::vector<RenameRule> rules = role.renamer.rules();
  if (role.may_unwrap && (set.base || !policy.validating()) &&
      !policy.allowed.contains(Code::wrapper_prefix))
    std::ranges::move(unwrap(found, weights, findings), std::back_inserter(rules));

  // Only the source's own config can say how gate and up rows that take turns were cut.
  set.had_split_experts = !refused && has_split_experts(found, *set.description) &&
                          (had_config || !set.description->expert_layout()->alternating);
  std::vector<Finding> unfused;
  if (set.had_split_experts)
    unfused = settle_experts(found, *set.description, options_.formats, policy);
  if (set.base) follow_base(found, set, weights, checkpoint.side_files, findings);
  const ModelSet* namesake =
      role.namesake ? base_set_for(weights, checkpoint, *role.namesake) : nullptr;
  if (namesake && namesake->refused.empty() &&
      has_type_of(weights.config, namesake->weights->config))
    std::ranges::move(follow_names(found.tensors, *namesake), std::back_inserter(found.findings));
  set.embeddings = guess_embeddings(found.tensors, Dimensions(weights.config.model));
  if (unfused.empty() || !set.quantized) {
    pass_on_contradictions(
        check_against_config(found, set, Renamer(rules), is_component(checkpoint, weights)),
        weights, selection_.is_partial(), findings);
  }

  // Converting a quantized model rewrites its `dtype`.
  const bool keeps_settings = set.coverage && (policy.validating() || !set.quantized);
  if (is_whole_model(weights) && !is_of_diffusers(weights) &&
      (keeps_settings || policy.purpose == Policy::Purpose::validate_release))
    pass_on_contradictions(find_bad_settings(weights.config, set.quantized), weights,
                           selection_.is_partial(), findings);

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

bool ModelLoader::add_tensor(ModelSet& set, OutputTensor tensor) {
  const bool selected = selects(*set.weights, tensor.name);
  (selected ? set.tensors : set.left_out).push_back(std::move(tensor));
  if (!selected) ++set.unselected;
  return selected;
}

void ModelLoader::finish(Findings& findings) const {
  // A glob may well have been meant for a tensor that could not be read.
  if (!saw_everything_) return;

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
  if (set.base && !set.base->quantized) return main_float_type(*set.base);
  if (set.base) return decoded_type(*set.base);
  if (set.weights->widens_floats) return DType::F32;
  return set.prefers_f16 || set.weights->config.dtype() == DType::F16 ? DType::F16 : DType::BF16;
}

std::vector<DType> OutputTypes::of(const ModelSet& set) {
  const DType decoded = decoded_type(set);
  std::unordered_map<std::string_view, DType> in_base;
  if (set.base) {
    const std::vector<DType> types = of(*set.base);
    for (size_t i = 0; i < types.size(); ++i) {
      if (is_output_type(types[i])) in_base[set.base->tensors[i].name] = types[i];
    }
  }
  std::vector<DType> types;
  types.reserve(set.tensors.size());
  for (const OutputTensor& tensor : set.tensors) {
    const DType stored = tensor.stored_dtype();
    const bool kept = !tensor.quantized() && !keep_.empty() &&
                      keep_.match(tensor.name, set.weights->qualified(tensor.name));
    if (const auto same = in_base.find(tensor.name);
        same != in_base.end() && holds_floats(tensor) && !kept) {
      types.push_back(same->second);
      continue;
    }
    // Beside quantized weights, F32 is a publisher's choice: narrowing a router bias changes the
    // model.
    const bool wanted = options_.cast_all ||
                        (set.base ? tensor.adapted() : set.weights->widens_floats) ||
                        (options_.dtype && !(stored == DType::F32 && set.quantized));

    const bool cast = wanted && !kept && is_dense_float(stored);
    types.push_back(cast || tensor.quantized() ? decoded : stored);
  }
  return types;
}

}  // namespace unquant
