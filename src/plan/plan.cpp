#include "plan/plan.h"

#include <algorithm>
#include <numeric>

#include "checkpoint/config_edit.h"
#include "checkpoint/file_names.h"
#include "core/json_document.h"
#include "io/medium.h"
#include "safetensors/header_writer.h"

namespace unquant {
namespace {

Metadata output_metadata(const WeightSet& weights) {
  const Metadata source = weights.metadata();
  Metadata metadata = source;
  std::erase_if(metadata,
                [&](const auto& entry) { return is_quantizer_metadata(entry.first, source); });
  metadata["format"] = "pt";
  return metadata;
}

/// Fills shards in order, up to `most_bytes` of data and a header that the Hub accepts.
std::vector<ViewList> split_into_shards(const ViewList& views, u64 most_bytes, u64 most_header) {
  std::vector<ViewList> shards(1);
  u64 bytes = 0;
  u64 header = 0;
  for (const View& view : views) {
    const u64 entry = view.tensor->name.size() + 80 + 8 * view.tensor->shape.size();
    if (!shards.back().empty() &&
        (bytes + view.bytes() > most_bytes || header + entry > most_header)) {
      shards.emplace_back();
      bytes = header = 0;
    }
    shards.back().push_back(view);
    bytes += view.bytes();
    header += entry;
  }
  return shards;
}

PlannedFile plan_shard(Path name, ViewList tensors, const Metadata& metadata) {
  // Wider types first, so that every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater<>(),
                           [](const View& view) { return dtype_width(view.output.dtype); });
  std::vector<HeaderEntry> entries;
  entries.reserve(tensors.size());
  for (const View& view : tensors)
    entries.push_back({view.tensor->name, view.output.dtype, view.tensor->shape, view.bytes()});

  PlannedFile file;
  file.name = std::move(name);
  file.text = encode_header(entries, metadata);
  if (file.text.size() - 8 > max_header_bytes) {
    fail(Code::limit_exceeded, {file.name.string()},
         "its header would be over the limit of {} bytes; write several shards",
         with_commas(max_header_bytes));
  }
  file.size = file.text.size();
  for (const HeaderEntry& entry : entries)
    file.offsets.push_back(std::exchange(file.size, file.size + entry.bytes));
  file.tensors = std::move(tensors);
  return file;
}

/// The end of a name, from after its last number: what it shares with its kind in other layers.
std::string_view last_components(std::string_view name) {
  const size_t digit = name.find_last_of("0123456789");
  const size_t dot = digit == std::string_view::npos ? 0 : name.find('.', digit);
  return dot == std::string_view::npos ? last_component(name) : name.substr(dot);
}

class Planner {
 public:
  Planner(const Model& model, const ConvertOptions& options)
      : model_(model), options_(options), types_(options.types) {}

  Plan run(Findings& findings) {
    const Path& destination = options_.destination;
    plan_.single_file = destination.string().ends_with(shard_extension);
    plan_.folder = plan_.single_file ? folder_of(destination) : destination;
    const std::vector<const ModelSet*> sets = selected_sets(findings);
    if (sets.empty()) return {};
    if (plan_.single_file && sets.size() > 1) {
      fail(Code::usage, {destination.string()},
           "the source has {} sets of weights, which one file cannot hold; give a folder as DEST",
           sets.size());
    }
    for (const ModelSet* set : sets) add_set(*set, findings);
    if (!plan_.single_file) add_side_files(findings);
    types_.report_unused(findings);

    // Among configs, those of components come before the root's.
    std::ranges::stable_sort(plan_.files, {}, [](const PlannedFile& file) {
      return std::pair(file.role, file.role == FileRole::config && !file.name.has_parent_path());
    });
    return std::move(plan_);
  }

 private:
  /// A set with no selected tensor is left out: written empty, it would load with random weights.
  std::vector<const ModelSet*> selected_sets(Findings& findings) {
    std::vector<const ModelSet*> sets;
    for (const ModelSet& set : model_.sets) {
      if (set.unselected == 0 || !set.tensors.empty() || !set.refused.empty()) {
        sets.push_back(&set);
        continue;
      }
      const WeightSet& weights = *set.weights;
      plan_.summary.unselected += set.unselected;
      left_out_.push_back(&weights);
    }
    if (sets.empty() && findings.exit_status() < 2) {
      findings.add(Code::no_match, {},
                   "--include and --exclude leave no tensor to convert; 'unquant inspect "
                   "--modules' lists their names");
    }
    return sets;
  }

  void add_side_files(const Findings& findings) {
    std::vector<std::string>& skipped = plan_.summary.skipped;
    std::set<Path> folders_left_out;
    for (const WeightSet* weights : left_out_) {
      if (weights->folder.empty() || has_weights_in(weights->folder)) {
        for (const Shard& shard : weights->shards)
          skipped.push_back((weights->folder / Path(shard.file->path()).filename()).string());
      }
      if (!has_weights_in(weights->folder) && folders_left_out.insert(weights->folder).second &&
          !weights->folder.empty())
        skipped.push_back((weights->folder / "").string());
    }
    for (const Path& name : model_.checkpoint.left_behind) skipped.push_back(name.string());

    for (const Path& name : model_.checkpoint.side_files) {
      // Of the root's files only the config goes with its weights; the rest serve the whole model.
      const Path owner = nearest_set_folder(name);
      const bool goes =
          folders_left_out.contains(owner) && (!owner.empty() || is_config_file(name.string()));
      if (!goes) add_side_file(name, findings);
    }
    const auto& config = model_.checkpoint.optional_config;
    if (config) add_optional_config(*config, findings);
  }

  /// One that DEST has already stays, unless it is ours, cut short by a crash on a mount.
  void add_optional_config(const Path& name, const Findings& findings) {
    const Path path = plan_.folder / name;
    if (!name_exists(path)) return add_side_file(name, findings);
    const auto present = find_file(path);
    if (!present || !present->is_file() || medium_of(path) != Medium::mount) return;
    const size_t count = plan_.files.size();
    add_side_file(name, findings);
    if (plan_.files.size() == count) return;
    const std::string& text = plan_.files.back().text;
    if (present->size >= text.size() ||
        !text.starts_with(open_input(path, present)->read_text(0, present->size))) {
      plan_.files.pop_back();
    }
  }

  Path nearest_set_folder(const Path& file) const {
    const auto has_set = [&](const Path& folder) {
      return std::ranges::count(model_.checkpoint.sets, folder, &WeightSet::folder) > 0;
    };
    Path folder = file.parent_path();
    while (!folder.empty() && !has_set(folder)) folder = folder.parent_path();
    return folder;
  }

  const Store& store() const { return *model_.checkpoint.store; }

  bool has_weights_in(const Path& folder) const {
    return std::ranges::count(plan_.stems, folder, &Stem::folder) > 0;
  }

  /// Publishers keep a few vectors, such as router biases, in F32 beside 16-bit weights.
  void note_narrowed(const ModelSet& set, const ViewList& views, Findings& findings) const {
    if (options_.types.cast_all) return;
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
    PlanSummary& summary = plan_.summary;
    summary.dropped += set.dropped.size();
    summary.unselected += set.unselected;

    ViewList views;
    bool any_changed = false;
    for (size_t i = 0; i < types.size(); ++i) {
      const OutputTensor& tensor = set.tensors[i];
      const bool verbatim = tensor.can_be_copied_as(types[i]);
      views.push_back(
          {&tensor, {types[i], options_.on_overflow == OnOverflow::saturate}, verbatim});
      Tally& tally = verbatim             ? summary.kept
                     : tensor.quantized() ? summary.decoded[tensor.main_recipe().format]
                                          : summary.cast;
      ++tally.tensors;
      tally.bytes += views.back().bytes();
      summary.input_bytes += tensor.stored_bytes();
      if (verbatim && types[i] == DType::F32 && set.quantized && decoded_type != DType::F32)
        ++summary.kept_f32;
      any_changed |= !verbatim;
    }
    if (any_changed) {
      summary.decoded_types.insert(decoded_type);
      config_types_.emplace(set.weights->folder, decoded_type);
    }
    return views;
  }

  void add_set(const ModelSet& set, Findings& findings) {
    const WeightSet& weights = *set.weights;
    const Metadata metadata = output_metadata(weights);
    ViewList views = views_of(set);
    note_narrowed(set, views, findings);
    if (plan_.single_file) {
      plan_.files.push_back(
          plan_shard(options_.destination.filename(), std::move(views), metadata));
      return;
    }

    const Stem& stem = plan_.stems.emplace_back(Stem{
        weights.folder, is_standard_stem(weights.stem) ? weights.stem : "model", weights.variant});
    std::vector<ViewList> shards =
        split_into_shards(views, options_.max_shard_bytes, hub_header_bytes);
    Index index;
    u64 total = 0;
    for (ViewList& shard : shards) {
      for (const View& view : shard) {
        index.entries.push_back({view.tensor->name, index.shards.size()});
        total += view.bytes();
      }
      index.shards.push_back(
          shard_name(stem.stem, stem.variant, index.shards.size() + 1, shards.size()));
      plan_.files.push_back(
          plan_shard(stem.folder / index.shards.back(), std::move(shard), metadata));
    }
    if (shards.size() > 1)
      add_text(FileRole::index, stem.folder / index_name(stem.stem, stem.variant),
               encode_index(index, total));
  }

  void add_text(FileRole role, Path name, std::string text) {
    PlannedFile& file = plan_.files.emplace_back();
    file.role = role;
    file.name = std::move(name);
    file.size = text.size();
    file.text = std::move(text);
  }

  void add_side_file(const Path& name, const Findings& findings) {
    const Checkpoint& source = model_.checkpoint;
    const auto moved = source.moved_side_files.find(name);
    const auto edited = source.edited_side_files.find(name);
    const Path path = moved == source.moved_side_files.end() ? source.root / name : moved->second;
    const std::string base = name.filename().string();
    if (is_config_file(base) && (has_weights_in(name.parent_path()) || !name.has_parent_path())) {
      const std::string text =
          edited == source.edited_side_files.end() ? store().read_text(path) : edited->second;
      try {
        const JsonDocument valid(text, JsonSyntax::python, path.string(), Code::bad_config);
      } catch (const Error&) {
        if (findings.failed()) return;  // Most likely for this very reason.
        throw;
      }
      ConfigEdit edit{std::nullopt, !options_.types.dtype, vocabulary().model_keys};
      if (const auto type = config_types_.find(name.parent_path()); type != config_types_.end())
        edit.dtype = type->second;
      add_text(FileRole::config, name, edit_config(text, edit));
      return;
    }
    PlannedFile& file = plan_.files.emplace_back();
    file.role = is_pipeline_file(base) ? FileRole::config : FileRole::side_file;
    file.name = name;
    file.original = store().open(path, Store::Content::other);
    file.size = file.original->size();
  }

  const Model& model_;
  const ConvertOptions& options_;
  OutputTypes types_;
  std::map<Path, DType> config_types_;  // By folder, where anything is decoded or cast.
  std::vector<const WeightSet*> left_out_;
  Plan plan_;
};

}  // namespace

size_t Plan::shard_count() const {
  const auto end = std::ranges::upper_bound(files, FileRole::shard, {}, &PlannedFile::role);
  return static_cast<size_t>(end - files.begin());
}

std::set<Path> Plan::subfolders() const {
  std::set<Path> found;
  for (const PlannedFile& file : files) {
    for (Path above = file.name.parent_path(); !above.empty(); above = above.parent_path())
      found.insert(folder / above);
  }
  return found;
}

Plan make_plan(const Model& model, const ConvertOptions& options, Findings& findings) {
  return Planner(model, options).run(findings);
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
