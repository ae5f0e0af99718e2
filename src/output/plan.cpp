#include "output/plan.h"

#include <algorithm>
#include <numeric>

#include "checkpoint/config.h"
#include "checkpoint/file_names.h"
#include "output/builder.h"

namespace unquant {
namespace {

/// The end of a name, from after its last number: what it shares with its kind in other layers.
std::string_view last_components(std::string_view name) {
  const size_t digit = name.find_last_of("0123456789");
  const size_t dot = digit == std::string_view::npos ? 0 : name.find('.', digit);
  return dot == std::string_view::npos ? last_component(name) : name.substr(dot);
}

std::vector<const Checkpoint*> inputs_of(const Model& model) {
  if (!model.base) return {&model.checkpoint};
  return {&model.checkpoint, &model.base->checkpoint};
}

class Planner {
 public:
  Planner(const Model& model, const OutputOptions& options, PlanEdit* edit)
      : model_(model),
        options_(options),
        edit_(edit),
        types_(options.types),
        builder_(options, inputs_of(model)) {}

  Plan run(Findings& findings) {
    const std::vector<const ModelSet*> sets = builder_.select_sets(model_);
    if (!builder_.check_set_count(sets.size(), findings)) return {};
    for (const ModelSet* set : sets) add_set(*set, findings);
    if (!builder_.single_file()) {
      builder_.add_side_files(model_.checkpoint, model_.checkpoint.side_files,
                              std::bind_front(&Planner::dense_config, this), findings);
    }
    types_.report_unused(findings);
    return builder_.finish();
  }

 private:
  /// Publishers keep a few vectors, such as router biases, in F32 beside 16-bit weights.
  void note_narrowed(const ModelSet& set, const ViewList& views, Findings& findings) const {
    if (options_.types.cast_all || set.base) return;
    u64 half_bytes = 0;
    u64 f32_bytes = 0;
    std::vector<std::string> narrowed;
    for (const View& view : views) {
      const OutputTensor& tensor = *view.tensor;
      const DType stored = tensor.stored_dtype();
      if (stored == DType::F16 || stored == DType::BF16) half_bytes += tensor.stored_bytes();
      if (stored != DType::F32 || tensor.quantized()) continue;
      f32_bytes += tensor.stored_bytes();
      if (view.output.dtype != DType::F32) narrowed.push_back(tensor.name);
    }
    const auto is_router_bias = [](const std::string& name) {
      return name.ends_with("e_score_correction_bias") || name.ends_with("expert_bias");
    };
    // In a model that is F32 throughout, narrowing is the whole point.
    if (f32_bytes > half_bytes) std::erase_if(narrowed, std::not_fn(is_router_bias));
    if (narrowed.empty()) return;
    std::stable_partition(narrowed.begin(), narrowed.end(), is_router_bias);
    findings.add(Code::narrowed_f32, {set.weights->shards.front().file->path(), narrowed.front()},
                 "{} narrowed from F32, such as {}; a publisher may keep such tensors in F32 on "
                 "purpose, and --keep {} leaves them so",
                 count_of(narrowed.size(), "tensor"), quote(narrowed.front()),
                 shell_word(fmt::format("*{}", last_components(narrowed.front()))));
  }

  ViewList views_of(const ModelSet& set) {
    const std::vector<DType> types = types_.of(set);
    const DType decoded_type = types_.decoded_type(set);
    PlanSummary& summary = builder_.summary();
    summary.dropped += set.dropped.size();

    ViewList views;
    bool any_changed = false;
    for (size_t i = 0; i < types.size(); ++i) {
      const OutputTensor& tensor = set.tensors[i];
      const bool verbatim = tensor.can_be_copied_as(types[i]);
      views.push_back(
          {&tensor, {types[i], options_.on_overflow == OnOverflow::saturate}, verbatim});
      // A dense tensor that is only rearranged keeps its type, and so does the config.
      const bool kept = !tensor.quantized() && types[i] == tensor.stored_dtype();
      TensorCount& tally = kept ? (tensor.adapted() ? summary.adapted : summary.kept)
                           : tensor.quantized() ? summary.decoded[tensor.main_recipe().format]
                                                : summary.cast;
      ++tally.tensors;
      tally.bytes += views.back().bytes();
      summary.input_bytes += tensor.stored_bytes();
      if (kept && !tensor.adapted() && types[i] == DType::F32 && set.quantized &&
          decoded_type != DType::F32)
        ++summary.kept_f32;
      any_changed |= !kept;
    }
    if (any_changed) summary.decoded_types.insert(decoded_type);
    if ((any_changed || set.base) && set.weights->own_name.empty())
      config_types_.emplace(set.weights->folder, decoded_type);
    for (const std::string& name : set.from_base)
      summary.from_base.push_back(set.weights->qualified(name));
    return views;
  }

  void add_set(const ModelSet& set, Findings& findings) {
    const WeightSet& weights = *set.weights;
    ViewList views = views_of(set);
    note_narrowed(set, views, findings);
    // A file that held only scales for activations has nothing left.
    if (weights.accessory && views.empty() && !set.dropped.empty()) return;
    const std::vector<u64> bundles = edit_ ? edit_->edit_views(set, views) : std::vector<u64>();
    builder_.add_set({weights.folder, weights.stem, weights.variant, weights.own_name},
                     std::move(views), dense_metadata(weights), bundles);
  }

  std::string dense_config(const Path& name, const Json& config) const {
    ConfigEdit edit{std::nullopt, !options_.types.dtype && !model_.base, vocabulary().model_keys};
    if (const auto type = config_types_.find(name.parent_path()); type != config_types_.end())
      edit.dtype = type->second;
    std::string text = edit_config(config, edit);
    return edit_ ? edit_->edit_config(name, std::move(text)) : text;
  }

  const Model& model_;
  const OutputOptions& options_;
  PlanEdit* edit_;
  OutputTypes types_;
  std::map<Path, DType> config_types_;  // By folder, where anything is decoded or cast.
  PlanBuilder builder_;
};

}  // namespace

Metadata dense_metadata(const WeightSet& weights) {
  const Metadata source = weights.metadata();
  Metadata metadata = source;
  std::erase_if(metadata,
                [&](const auto& entry) { return is_quantizer_metadata(entry.first, source); });
  metadata["format"] = "pt";
  return metadata;
}

size_t Plan::shard_count() const {
  const auto end = std::ranges::upper_bound(files, FileRole::shard, {}, &PlannedFile::role);
  return static_cast<size_t>(end - files.begin());
}

bool Plan::supersedes(const Path& name) const {
  const auto groups = superseded.find(side_folder_of(name));
  if (groups != superseded.end() && groups->second.contains(side_group_of(name))) return true;

  const std::string file = name.filename().string();
  const auto parts = parse_weights_name(file);
  return std::ranges::any_of(stems, [&](const Stem& stem) {
    if (stem.folder != name.parent_path()) return false;
    return parts ? parts->stem == stem.stem && parts->variant == stem.variant
                 : is_among(file, vocabulary().settings_files);
  });
}

std::set<Path> Plan::subfolders() const {
  std::set<Path> found;
  for (const PlannedFile& file : files) {
    for (Path above = file.name.parent_path(); !above.empty(); above = above.parent_path())
      found.insert(folder / above);
  }
  return found;
}

Plan make_plan(const Model& model, const OutputOptions& options, Findings& findings,
               PlanEdit* edit) {
  return Planner(model, options, edit).run(findings);
}

std::vector<size_t> share_of(const Plan& plan, const Share& job) {
  std::vector<size_t> shards(plan.shard_count());
  std::iota(shards.begin(), shards.end(), 0);
  std::ranges::stable_sort(shards, std::greater<>(),
                           [&](size_t shard) { return plan.files[shard].size; });

  // Largest first, each to the job that has least so far.
  std::vector<u64> loads(std::min<u64>(job.count, shards.size()));
  std::vector<size_t> share;
  for (const size_t shard : shards) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += plan.files[shard].size;
    if (static_cast<u64>(lightest - loads.begin()) == job.index) share.push_back(shard);
  }
  std::ranges::sort(share);
  return share;
}

}  // namespace unquant
