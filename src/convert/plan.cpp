#include "convert/plan.h"

#include <algorithm>
#include <numeric>

#include "checkpoint/config_edit.h"
#include "checkpoint/file_names.h"
#include "safetensors/header_writer.h"

namespace unquant {
namespace {

using Role = PlannedFile::Role;

Metadata output_metadata(const WeightSet& weights) {
  const Metadata source = weights.metadata();
  Metadata metadata = source;
  std::erase_if(metadata,
                [&](const auto& entry) { return is_quantizer_metadata(entry.first, source); });
  metadata["format"] = "pt";
  return metadata;
}

/// Fills shards in order, up to `most_bytes` of data and a header that the Hub accepts.
std::vector<Lane> split_into_shards(const Lane& views, u64 most_bytes, u64 most_header) {
  std::vector<Lane> shards(1);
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

PlannedFile plan_shard(Path name, Lane tensors, const Metadata& metadata) {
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

class Planner {
 public:
  Planner(const Model& model, const ConvertOptions& options)
      : model_(model), options_(options), types_(options.types) {}

  Plan run(Findings& findings) {
    const Path& destination = options_.destination;
    plan_.single_file = destination.string().ends_with(shard_extension);
    plan_.folder = plan_.single_file ? folder_of(destination) : destination;
    if (plan_.single_file && model_.sets.size() > 1) {
      fail(Code::usage, {destination.string()},
           "the source has {} sets of weights, which one file cannot hold; give a folder as DEST",
           model_.sets.size());
    }
    for (const ModelSet& set : model_.sets) add_set(set);
    if (!plan_.single_file) {
      for (const Path& name : model_.checkpoint.side_files) add_side_file(name, findings);
    }
    types_.report_unused(findings);

    // Among configs, those of components come before the root's.
    std::ranges::stable_sort(plan_.files, {}, [](const PlannedFile& file) {
      return std::pair(file.role, file.role == Role::config && !file.name.has_parent_path());
    });
    return std::move(plan_);
  }

 private:
  Lane views_of(const ModelSet& set) {
    const std::vector<DType> types = types_.of(set);
    const DType decoded_type = types_.decoded_type(set);
    PlanSummary& summary = plan_.summary;
    summary.dropped += set.dropped.size();
    summary.unselected += set.unselected;

    Lane views;
    bool any_changed = false;
    for (size_t i = 0; i < types.size(); ++i) {
      const DenseTensor& tensor = set.tensors[i];
      const bool verbatim = !tensor.recipe.quantized() && types[i] == tensor.stored_dtype();
      views.push_back(
          {&tensor, {types[i], options_.on_overflow == OnOverflow::saturate}, verbatim});
      Tally& tally = verbatim                    ? summary.kept
                     : tensor.recipe.quantized() ? summary.decoded[tensor.recipe.format]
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

  void add_set(const ModelSet& set) {
    const WeightSet& weights = *set.weights;
    const Metadata metadata = output_metadata(weights);
    Lane views = views_of(set);
    if (plan_.single_file) {
      plan_.files.push_back(
          plan_shard(options_.destination.filename(), std::move(views), metadata));
      return;
    }

    const Stem& stem = plan_.stems.emplace_back(Stem{
        weights.folder, is_standard_stem(weights.stem) ? weights.stem : "model", weights.variant});
    std::vector<Lane> shards = split_into_shards(views, options_.max_shard_bytes, hub_header_bytes);
    Index index;
    u64 total = 0;
    for (Lane& shard : shards) {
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
      add_text(Role::index, stem.folder / index_name(stem.stem, stem.variant),
               encode_index(index, total));
  }

  void add_text(Role role, Path name, std::string text) {
    PlannedFile& file = plan_.files.emplace_back();
    file.role = role;
    file.name = std::move(name);
    file.size = text.size();
    file.text = std::move(text);
  }

  void add_side_file(const Path& name, const Findings& findings) {
    const Path path = model_.checkpoint.root / name;
    const std::string base = name.filename().string();
    const bool describes_weights = std::ranges::any_of(
        plan_.stems, [&](const Stem& stem) { return stem.folder == name.parent_path(); });
    if (is_config_file(base) && (describes_weights || !name.has_parent_path())) {
      const std::string text = read_text_file(path);
      try {
        Json::parse(text, path.string());
      } catch (const Error&) {
        if (findings.failed()) return;  // Most likely for this very reason.
        throw;
      }
      ConfigEdit edit{std::nullopt, !options_.types.dtype};
      if (const auto type = config_types_.find(name.parent_path()); type != config_types_.end())
        edit.dtype = type->second;
      add_text(Role::config, name, edit_config(text, edit));
      return;
    }
    PlannedFile& file = plan_.files.emplace_back();
    file.role = is_pipeline_file(base) ? Role::config : Role::side_file;
    file.name = name;
    file.original = open_input(path);
    file.size = file.original->size();
  }

  const Model& model_;
  const ConvertOptions& options_;
  OutputTypes types_;
  std::map<Path, DType> config_types_;  // By folder, where anything is decoded or cast.
  Plan plan_;
};

}  // namespace

Plan make_plan(const Model& model, const ConvertOptions& options, Findings& findings) {
  return Planner(model, options).run(findings);
}

std::vector<size_t> share_of(const Plan& plan, const Part& part) {
  std::vector<size_t> shards(
      static_cast<size_t>(std::ranges::count(plan.files, Role::shard, &PlannedFile::role)));
  std::iota(shards.begin(), shards.end(), 0);
  std::ranges::stable_sort(shards, std::greater<>(),
                           [&](size_t shard) { return plan.files[shard].size; });

  // Largest first, each to the job that has least so far.
  std::vector<u64> loads(std::min<u64>(part.count, shards.size()));
  std::vector<size_t> share;
  for (const size_t shard : shards) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += plan.files[shard].size;
    if (static_cast<u64>(lightest - loads.begin()) == part.index) share.push_back(shard);
  }
  std::ranges::sort(share);
  return share;
}

}  // namespace unquant
