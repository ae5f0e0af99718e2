#include "commands/quantize/quantize.h"

#include "checkpoint/config.h"
#include "checkpoint/file_names.h"
#include "commands/quantize/by_scheme.h"
#include "commands/quantize/preflight.h"
#include "commands/quantize/self_contained.h"
#include "output/guards.h"

namespace unquant {
namespace {

const Container& container_of(const Model& model) {
  return model.sets.empty() ? safetensors_container() : *model.sets.front().weights->container;
}

bool is_self_contained(const Path& destination) {
  const Container* named = container_named(destination.native());
  return named && named->is_self_contained;
}

/// DENSE's own quantization keys are replaced, so it does not matter that a trainer left them in.
std::unique_ptr<Model> load_dense(ModelLoader& loader, const Path& path, const Model* reference,
                                  Findings& findings) {
  Policy policy = findings.policy();
  policy.strict = false;
  policy.allowed.insert(Code::stale_config);
  Findings own(policy);
  auto model = loader.load(path, own, reference);
  const Container& container = container_of(*model);
  for (Finding finding : own.all()) {
    // The advice for `convert` is to pass --like, which means something else here.
    if (container.is_self_contained && finding.code == Code::foreign_names) {
      finding.message = fmt::format(
          "it has the tensor names of {}; make DENSE from it first, with 'unquant convert' and "
          "--like ORIGINAL",
          container.name);
    }
    if (finding.code != Code::stale_config) findings.add(finding, finding.severity);
  }
  return model;
}

/// Throws unless REF and DEST are both self-contained, or neither is.
std::unique_ptr<Model> load_reference(ModelLoader& loader, const QuantizeOptions& options,
                                      Findings& findings) {
  Findings own(findings.policy());
  auto model = loader.load_reference(options.reference, own);
  const Container& container = container_of(*model);
  const bool is_wanted = is_self_contained(options.destination);
  if (!model->sets.empty() && container.is_self_contained != is_wanted) {
    const Container& named = is_wanted ? *container_named(options.destination.native()) : container;
    fail(Code::usage, {(is_wanted ? options.reference : options.destination).string()},
         "a {0} file is written like another: give --like a {0} file of the same model, and a DEST "
         "that ends in {1}{2}",
         named.name, named.extensions.front(), is_wanted ? "; were DENSE and --like swapped?" : "");
  }
  for (const Finding& finding : own.all()) {
    // Its names are restored later, with the config of DENSE.
    if (!is_wanted || finding.code != Code::foreign_names) findings.add(finding, finding.severity);
  }
  return model;
}

void refuse_dense_reference(const Model& reference, const Path& path, Findings& findings) {
  if (findings.failed() || std::ranges::any_of(reference.sets, &ModelSet::quantized)) return;
  fail(Code::unsupported, {path.string()},
       "it has no quantized weight, so there is no layout to follow; were DENSE and --like "
       "swapped?");
}

/// Once an adapter has untied the head, the config says so, and the model needs a head of its own.
/// With --include the output is not meant to be whole.
void check_untied_head_is_written(const Model& dense, const QuantizeOptions& options,
                                  const MergeReport& merge, Findings& findings) {
  if (!merge.untied || !options.model.include.empty()) return;
  for (const ModelSet& set : dense.sets) {
    const auto head = std::ranges::find_if(set.left_out, is_head_name, &OutputTensor::name);
    if (head == set.left_out.end()) continue;
    findings.add(Code::missing_lm_head, {set.weights->config.path, head->name},
                 "the adapter has untied {} from the embedding, but --exclude leaves it out, so "
                 "loaders would fill it at random",
                 quote(head->name));
  }
}

/// The files beside the weights: DENSE's, but for what it lacks and what describes the
/// quantization.
class QuantizedSideFiles {
 public:
  QuantizedSideFiles(Model& dense, const Model& reference)
      : dense_(dense.checkpoint), reference_(reference.checkpoint) {
    for (const encode::SetContents& set : encode::pair_sets(dense, reference)) {
      const Path folder = set.stem().folder;
      if (set.dense) find_configs(dense_, *set.dense->weights, folder, dense_configs_);
      if (!set.reference) continue;
      find_configs(reference_, *set.reference->weights, folder, reference_configs_);
      find_quantizer_files(*set.reference->weights, folder);
    }
    for (const auto& [name, file] : reference_.side_files.all()) {
      if (is_config_file(name.string()) && dense_.side_files.has(name))
        reference_configs_.try_emplace(name, file.origin);
    }
  }

  /// Call it before adapters are applied, since they edit these files and replace some of them.
  void complete_dense() {
    SideFiles& files = dense_.side_files;
    // Beside a file that was chosen by name there may be a newer tokenizer than REF's.
    const auto is_side_file = [](const std::string& name) {
      return side_group_of(name) != SideGroup::none;
    };
    if (dense_.is_folder || std::ranges::none_of(dense_.store->list(dense_.root), is_side_file))
      files.complete_from(reference_.side_files);
    for (const auto& [name, path] : reference_configs_) {
      const auto own = dense_configs_.find(name);
      if (!files.has(name)) files.add(name, own == dense_configs_.end() ? path : own->second);
    }
  }

  void add_to(PlanBuilder& builder, Findings& findings) const {
    SideFiles files = dense_.side_files;
    for (const auto& [name, path] : quantizer_files_) files.add(name, path);
    builder.add_side_files(dense_, std::move(files),
                           std::bind_front(&QuantizedSideFiles::config_text, this), findings);
  }

 private:
  /// Adds the configs beside a set, and the one that describes it, under their output names.
  static void find_configs(const Checkpoint& source, const WeightSet& set, const Path& folder,
                           std::map<Path, Path>& configs) {
    const Config& config = set.config;
    const Path file = Path(config.path).filename();
    if (is_config_file(file.string())) {
      configs.try_emplace(folder / file, config.path);
    } else if (config.model.has("model_type") || config.model.has("quantization_config")) {
      configs.try_emplace(folder / "config.json", config.path);
    }
    for (const auto& [name, side_file] : source.side_files.all()) {
      if (name.parent_path() == set.folder && is_config_file(name.filename().string()))
        configs.try_emplace(folder / name.filename(), side_file.origin);
    }
  }

  void find_quantizer_files(const WeightSet& set, const Path& folder) {
    const auto add = [&](const Path& path) {
      if (is_among(path.filename().string(), vocabulary().settings_files))
        quantizer_files_.try_emplace(folder / path.filename(), path);
    };
    for (const Path& path : set.config.files) add(path);
    for (const Path& name : reference_.left_behind) {
      if (name.parent_path() == set.folder) add(reference_.root / name);
    }
  }

  std::string config_text(const Path& name, const Json& config) const {
    const auto model = reference_configs_.find(name);
    if (model == reference_configs_.end())
      return edit_config(config, {std::nullopt, false, vocabulary().model_keys});
    const Path& path = model->second;
    return graft_config(config, Json::parse(reference_.store->read_text(path), path.string()),
                        vocabulary().model_keys);
  }

  Checkpoint& dense_;
  const Checkpoint& reference_;
  std::map<Path, Path> dense_configs_;
  std::map<Path, Path> reference_configs_;
  std::map<Path, Path> quantizer_files_;
};

/// The tallies are keyed by weights that end with `contents`, so they are given their names here.
void report_weights(const encode::Contents& contents, QuantizeReport& report) {
  const Tallies tallies = std::exchange(report.tallies, {});
  for (size_t i = 0; i < contents.weights.size(); ++i) {
    const Encoding& weight = contents.weights[i];
    if (weight.recipe().quantized()) ++report.weights_total;
    if (const auto tally = tallies.find(&weight); tally != tallies.end()) {
      report.weights.push_back(
          {contents.weight_sets[i]->qualified(weight.name), weight.recipe().format, tally->second});
      report.total += tally->second;
    }
  }
}

void write_encoded(Plan& plan, const encode::Contents& contents, const QuantizeOptions& options,
                   Findings& findings, Progress& progress, QuantizeReport& report) {
  report.contents = contents.summary;
  try {
    deliver(plan, options.delivery(), findings, progress, report);
  } catch (const Error&) {
    report_weights(contents, report);
    throw;
  }
  report_weights(contents, report);
}

void quantize_like(const QuantizeOptions& options, Findings& findings, Progress& progress,
                   QuantizeReport& report) {
  refuse_other_container(options.destination);
  ModelLoader loader(options.loading());
  const auto reference = load_reference(loader, options, findings);
  const auto dense = load_dense(loader, options.source, reference.get(), findings);
  QuantizedSideFiles side_files(*dense, *reference);
  if (!has_shard_extension(options.destination.native()) && !findings.failed())
    side_files.complete_dense();
  const auto adapters = merge_adapters(options, *dense, loader, findings, report.merge);
  loader.finish(findings);
  check_untied_head_is_written(*dense, options, report.merge, findings);
  refuse_member_of_source(options.destination, *dense);
  refuse_member_of_source(options.destination, *reference);
  if (dense->sets.empty() || reference->sets.empty()) return;
  refuse_dense_reference(*reference, options.reference, findings);

  const encode::Contents contents =
      encode::match_tensors(*dense, *reference, options.scales, report.merge.untied, findings);
  PlanBuilder builder(options, {&dense->checkpoint, &reference->checkpoint});
  builder.select_sets(*dense);
  if (!builder.check_set_count(contents.sets.size(), findings)) return;
  for (const encode::SetContents& set : contents.sets)
    builder.add_set(set.stem(), set.views, set.metadata(), set.bundles);
  if (!builder.single_file() && !findings.failed()) side_files.add_to(builder, findings);
  Plan plan = builder.finish();
  plan.summary.input_bytes = contents.summary.input_bytes;
  plan.encodes = true;

  if (plan.single_file()) {
    const Config& own = dense->sets.front().weights->config;
    refuse_unfitting_config(own.path.empty() ? reference->sets.front().weights->config : own,
                            report.merge, findings);
  }
  if (!findings.failed()) encode::check_copied_weights(contents, options.resources, findings);
  if (!findings.failed())
    report.update_is_rounding =
        encode::judge_update(contents, options.scales, options.resources, findings);

  write_encoded(plan, contents, options, findings, progress, report);
}

void quantize_self_contained(const QuantizeOptions& options, Findings& findings, Progress& progress,
                             QuantizeReport& report) {
  // A part of such a file would not load, so the selection is only for DENSE.
  ModelOptions whole = options.loading();
  whole.include.clear();
  whole.exclude.clear();
  ModelLoader reference_loader(whole);
  const auto reference = load_reference(reference_loader, options, findings);
  if (options.scales == ScaleMode::keep) {
    fail(Code::usage, {},
         "--scales keep is not for {}, whose blocks get their scales and codes together; use auto "
         "or fresh",
         container_of(*reference).name);
  }
  ModelLoader loader(options.loading());
  const auto dense = load_dense(loader, options.source, nullptr, findings);
  encode::take_files_beside(*dense);
  const auto adapters = merge_adapters(options, *dense, loader, findings, report.merge);
  loader.finish(findings);
  if (findings.failed()) return;
  if (encode::main_set_of(*dense).weights->is_adapter()) {
    fail(Code::usage, {options.source.string()},
         "it is an adapter; give its base as DENSE, and this after --adapter");
  }

  encode::SelfContained contents;
  std::optional<Plan> plan =
      encode::plan_self_contained(*dense, *reference, options, contents, findings);
  report.left_out = contents.left_out;
  report.had_importance_matrix = contents.had_importance_matrix;
  if (!plan) return;
  if (!findings.failed())
    report.update_is_rounding =
        encode::judge_update(contents, options.scales, options.resources, findings);
  write_encoded(*plan, contents, options, findings, progress, report);
}

void quantize_by_scheme(const QuantizeOptions& options, Findings& findings, Progress& progress,
                        QuantizeReport& report) {
  refuse_other_container(options.destination);
  encode::check_destination_for(*options.scheme, options.destination);
  ModelLoader loader(options.loading());
  const auto model = load_dense(loader, options.source, nullptr, findings);
  const auto adapters = merge_adapters(options, *model, loader, findings, report.merge);
  loader.finish(findings);
  check_untied_head_is_written(*model, options, report.merge, findings);
  refuse_member_of_source(options.destination, *model);
  if (findings.failed()) return;

  encode::SchemeContents contents;
  Plan plan =
      encode::plan_by_scheme(*model, *options.scheme, options.scales == ScaleMode::automatic,
                             options.kept, options, contents, findings);
  report.dense_matrices = contents.dense_matrices;
  if (!findings.failed()) encode::judge_adapters(contents, options.resources, findings);
  write_encoded(plan, contents, options, findings, progress, report);
}

}  // namespace

void quantize(const QuantizeOptions& options, Findings& findings, Progress& progress,
              QuantizeReport& report) {
  refuse_bad_destination(options.source, options.destination);
  report.compares = !options.scheme;
  if (options.scheme) return quantize_by_scheme(options, findings, progress, report);
  refuse_bad_destination(options.reference, options.destination);
  if (!is_self_contained(options.destination))
    return quantize_like(options, findings, progress, report);
  report.compares = options.scales != ScaleMode::fresh;
  quantize_self_contained(options, findings, progress, report);
}

}  // namespace unquant
