#include "output/builder.h"

#include <algorithm>
#include <numeric>

#include "base/threads.h"
#include "checkpoint/file_names.h"
#include "container/safetensors.h"
#include "storage/files.h"

namespace unquant {
namespace {

constexpr u64 usual_shard_bytes = 5'000'000'000;

/// Headers for so many tensors take a few milliseconds to write, which is worth a thread.
constexpr u64 tensors_per_planner = 4096;

/// Fills shards in order, up to `most_bytes` of data and a header that the Hub accepts.
std::vector<ViewList> split_into_shards(const ViewList& views, std::span<const u64> bundles,
                                        u64 most_bytes, u64 most_header) {
  std::vector<ViewList> shards(1);
  u64 bytes = 0;
  u64 header = 0;
  for (size_t i = 0; i < views.size(); ++i) {
    const View& view = views[i];
    const u64 room = !bundles.empty() && bundles[i] <= most_bytes ? bundles[i] : view.bytes();
    const u64 entry = view.tensor->name.size() + 80 + 8 * view.tensor->shape.size();
    if (!shards.back().empty() && (bytes + room > most_bytes || header + entry > most_header)) {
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
  // Wider types come first in the file, so that every tensor is aligned.
  const auto width = [](const View& view) { return dtype_width(view.output.dtype); };
  // The parts of an encoded weight are made together, wherever they lie.
  if (std::ranges::none_of(tensors, &View::encoding))
    std::ranges::stable_sort(tensors, std::greater<>(), width);
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](size_t i) { return width(tensors[i]); });

  std::vector<HeaderEntry> entries;
  entries.reserve(tensors.size());
  for (const size_t i : order) {
    const View& view = tensors[i];
    entries.push_back({view.tensor->name, view.output.dtype, view.tensor->shape, view.bytes()});
  }

  PlannedFile file;
  file.name = std::move(name);
  file.text = encode_header(entries, metadata);
  if (file.text.size() - 8 > max_header_bytes) {
    fail(Code::limit_exceeded, {file.name.string()},
         "its header would be over the limit of {} bytes; write several shards",
         with_commas(max_header_bytes));
  }
  file.size = file.text.size();
  file.offsets.resize(tensors.size());
  for (const size_t i : order)
    file.offsets[i] = std::exchange(file.size, file.size + tensors[i].bytes());
  file.tensors = std::move(tensors);
  return file;
}

/// Small files that no loader reads are held in memory from the start, up to these sizes. Any may
/// be a log, or a README that is edited during a run of hours, and that must not stop the run.
constexpr u64 most_held_file = MiB;
constexpr u64 most_held_bytes = 16 * MiB;

/// A copy is open to no more people than its origin was, in the folders that it lay in.
u32 permissions_for(const Store& store, const Path& name, Path origin) {
  u32 permissions = usual_permissions & store.find(origin).value_or(FileInfo{}).permissions;
  for (Path folder = name.parent_path(); !folder.empty(); folder = folder.parent_path()) {
    origin = origin.parent_path();
    const u32 search = store.find(origin).value_or(FileInfo{}).permissions & 0111;
    permissions &= search << 1 | search << 2;
  }
  return permissions;
}

Path nearest_set_folder(const Checkpoint& source, const Path& file) {
  const auto has_set = [&](const Path& folder) {
    return std::ranges::count(source.sets, folder, &WeightSet::folder) > 0;
  };
  Path folder = file.parent_path();
  while (!folder.empty() && !has_set(folder)) folder = folder.parent_path();
  return folder;
}

}  // namespace

PlanBuilder::PlanBuilder(const OutputOptions& options, std::vector<const Checkpoint*> inputs)
    : options_(options) {
  plan_.inputs = std::move(inputs);
  const Path& destination = options.destination;
  if (has_shard_extension(destination.native())) plan_.file_name = destination.filename();
  plan_.folder = single_file() ? folder_of(destination) : destination;
}

bool PlanBuilder::has_weights_in(const Path& folder) const {
  return std::ranges::count(plan_.stems, folder, &Stem::folder) > 0;
}

std::vector<const ModelSet*> PlanBuilder::select_sets(const Model& model) {
  std::vector<const ModelSet*> sets;
  for (const ModelSet& set : model.sets) {
    plan_.summary.unselected += set.unselected;
    for (const Shard& shard : set.weights->shards) {
      const Header& header = shard.header;
      if (!is_one_of(header.state_dict, {"", "."})) plan_.summary.state_dict = header.state_dict;
      std::ranges::copy(header.skipped, std::back_inserter(plan_.summary.skipped));
    }
    if (is_left_out(set)) {
      left_out_.push_back(set.weights);
    } else {
      sets.push_back(&set);
    }
  }
  return sets;
}

bool PlanBuilder::check_set_count(size_t count, Findings& findings) const {
  if (count == 0 && findings.exit_status() < 2) {
    findings.add(Code::no_match, {},
                 "--include and --exclude leave no tensor to convert; 'unquant inspect "
                 "--modules' lists their names");
  }
  if (single_file() && count > 1) {
    fail(Code::usage, {options_.destination.string()},
         "the source has {} sets of weights, which one file cannot hold; give a folder as DEST",
         count);
  }
  return count > 0;
}

void PlanBuilder::add_set(Stem stem, ViewList views, const Metadata& metadata,
                          std::span<const u64> bundles) {
  if (single_file()) {
    plan_.files.push_back(plan_shard(options_.destination.filename(), std::move(views), metadata));
    return;
  }

  // Whatever loads an accessory asks for its file by name.
  if (has_shard_extension(stem.own_name)) {
    plan_.files.push_back(plan_shard(stem.folder / stem.own_name, std::move(views), metadata));
    plan_.stems.push_back(std::move(stem));
    return;
  }

  if (stem.own_name.empty() && !is_standard_stem(stem.stem)) stem.stem = "model";
  std::vector<ViewList> shards = split_into_shards(
      views, bundles, options_.max_shard_bytes.value_or(usual_shard_bytes), hub_header_bytes);
  Index index;
  u64 total = 0;
  for (const ViewList& shard : shards) {
    for (const View& view : shard) {
      index.entries.push_back({view.tensor->name, index.shards.size()});
      total += view.bytes();
    }
    index.shards.push_back(
        shard_name(stem.stem, stem.variant, index.shards.size() + 1, shards.size()));
  }

  const size_t first = plan_.files.size();
  plan_.files.resize(first + shards.size());
  std::string index_text;
  const u64 threads =
      std::min(views.size() / tensors_per_planner + 1, options_.resources.usable_threads());
  // The index takes longest, so it is begun first.
  for_each_in_parallel(shards.size() + 1, threads, [&](u64 turn) {
    if (turn > 0) {
      plan_.files[first + turn - 1] =
          plan_shard(stem.folder / index.shards[turn - 1], std::move(shards[turn - 1]), metadata);
    } else if (shards.size() > 1) {
      index_text = encode_index(index, total);
    }
  });
  if (shards.size() > 1)
    add_text(FileRole::index, stem.folder / index_name(stem.stem, stem.variant),
             std::move(index_text));
  plan_.stems.push_back(std::move(stem));
}

/// Returns the folders that have lost all their weights to the selection.
std::set<Path> PlanBuilder::note_skipped(const Checkpoint& source) {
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
  for (const Path& name : source.left_behind) skipped.push_back(name.string());
  return folders_left_out;
}

void PlanBuilder::add_side_files(const Checkpoint& source, SideFiles files,
                                 const ConfigWriter& write_config, Findings& findings) {
  const std::set<Path> folders_left_out = note_skipped(source);
  for (const auto& [name, file] : std::map(files.all())) {
    // Of the root's files only the config goes with its weights; the rest serve the whole model.
    const Path owner = nearest_set_folder(source, name);
    if (folders_left_out.contains(owner) && (!owner.empty() || is_config_file(name.string())))
      files.remove(name);
  }
  files.check(findings);
  plan_.optional_file = source.optional_config;

  std::erase_if(plan_.summary.skipped, [&](const std::string& name) { return files.has(name); });
  for (const auto& [name, file] : files.all()) {
    add_side_file(files, name, write_config, findings);
    plan_.superseded[side_folder_of(name)].merge(groups_superseded_by(side_group_of(name)));

    if (name.stem() != "adapter_model") continue;
    findings.add(
        make_finding(Code::stray_file, {file.origin.string()},
                     "this adapter is copied as it is, with {}, since transformers applies it to "
                     "the model beside it; 'convert --adapter' merges it instead",
                     adapter_config_name),
        Severity::note);
  }
  // Loaders would prefer older safetensors in DEST to weights that are copied in PyTorch's format.
  for (const auto& [name, file] : files.all()) {
    if (const auto stem = safetensors_stem_of(name.filename().string()))
      plan_.stems.push_back({name.parent_path(), *stem, {}});
  }
}

void PlanBuilder::add_side_file(const SideFiles& files, const Path& name,
                                const ConfigWriter& write_config, const Findings& findings) {
  const SideFile& file = files.all().at(name);
  const std::string file_name = name.filename().string();
  const FileRole role = is_pipeline_file(file_name) ? FileRole::config : FileRole::side_file;
  if (is_config_file(file_name) &&
      (!name.has_parent_path() || has_weights_in(name.parent_path()))) {
    std::string text = files.text(name);
    Json config;
    try {
      config = Json::parse(std::move(text), file.origin.string());
    } catch (const Error&) {
      if (findings.failed()) return;  // Most likely for this very reason.
      throw;
    }
    add_text(FileRole::config, name, write_config(name, config));
  } else if (file.text) {
    add_text(role, name, *file.text);
  } else if (!add_copy(role, name, files.store().open(file.origin, Store::Content::other))) {
    plan_.summary.skipped.push_back(name.string());
    return;
  }
  if (!file.origin.empty())
    plan_.files.back().permissions = permissions_for(files.store(), name, file.origin);
}

PlannedFile& PlanBuilder::add_text(FileRole role, Path name, std::string text) {
  PlannedFile& file = plan_.files.emplace_back();
  file.role = role;
  file.name = std::move(name);
  file.size = text.size();
  file.text = std::move(text);
  return file;
}

/// Returns false for a file that something is writing at this moment, which stays behind.
bool PlanBuilder::add_copy(FileRole role, const Path& name, std::unique_ptr<Input> original) {
  const u64 size = original->size();
  const bool can_change = original->hash_state() == Input::HashState::none;
  if (is_read_by_loaders(name) || !can_change || size > most_held_file ||
      held_bytes_ + size > most_held_bytes) {
    PlannedFile& file = add_text(role, name, {});
    file.size = size;
    file.original = std::move(original);
    return true;
  }
  try {
    add_text(role, name, original->read_text(0, size));
  } catch (const Error& error) {
    if (error.finding().code != Code::source_changed) throw;
    return false;
  }
  held_bytes_ += size;
  return true;
}

Plan PlanBuilder::finish() {
  // Among configs, those of components come before the root's.
  std::ranges::stable_sort(plan_.files, {}, [](const PlannedFile& file) {
    return std::pair(file.role, file.role == FileRole::config && !file.name.has_parent_path());
  });
  return std::move(plan_);
}

}  // namespace unquant
