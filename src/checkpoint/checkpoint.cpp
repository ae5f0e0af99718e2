#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "checkpoint/file_names.h"
#include "checkpoint/folder_scan.h"
#include "checkpoint/lone_file.h"
#include "checkpoint/set_files.h"
#include "core/text.h"

namespace unquant {
namespace {

class Opener {
 public:
  Opener(const SourceOptions& options, Findings& findings)
      : options_(options), findings_(findings) {}

  Checkpoint open(const Path& source) {
    const auto file = find_file(source);
    if (!file) fail(Code::not_found, {source.string()}, "no such file or folder");
    checkpoint_.root = file->is_folder() ? source : folder_of(source);
    // Paths are tidied by their spelling, which is only sound with no ".." after a link.
    if (find_file(checkpoint_.root.lexically_normal()) != find_file(checkpoint_.root)) {
      checkpoint_.root = std::filesystem::canonical(checkpoint_.root);
    }

    if (file->is_folder()) {
      open_folder();
    } else if (source.extension() == ".json") {
      open_index(source);
    } else {
      open_one_file(source);
    }
    for (WeightSet& set : checkpoint_.sets) finish(set);
    return std::move(checkpoint_);
  }

 private:
  Path full(const Path& relative) const { return (checkpoint_.root / relative).lexically_normal(); }

  std::vector<FolderScan::Weights> scan() {
    FolderScan scan = scan_folder(checkpoint_.root, options_.destination, findings_);
    checkpoint_.side_files = std::move(scan.side_files);
    checkpoint_.left_behind = std::move(scan.left_behind);
    for (const Path& file : checkpoint_.side_files) checkpoint_.inputs.push_back(full(file));
    return std::move(scan.weights);
  }

  void open_folder() {
    const auto folders = scan();
    for (const auto& [folder, names, holds_destination] : folders) {
      for (const std::string& name : names) checkpoint_.inputs.push_back(full(folder / name));
      for (const SetFiles& files : sort_into_sets(full(folder), names, findings_)) {
        checkpoint_.destination_among_shards |= holds_destination && !files.index;
        add_set(folder, files);
      }
    }
    if (checkpoint_.sets.empty()) report_nothing_found();
  }

  void report_nothing_found() {
    std::string hint;
    if (is_folder(full("snapshots"))) {
      hint = fmt::format("; this is a Hub cache, so pass a folder in {}",
                         shell_path(full("snapshots/").string()));
    } else if (!checkpoint_.left_behind.empty()) {
      hint = fmt::format("; only safetensors can be read, not {}",
                         checkpoint_.left_behind.front().string());
    }
    findings_.add(Code::no_safetensors, {checkpoint_.root.string()},
                  "there are no .safetensors files here{}", hint);
  }

  void open_index(const Path& path) {
    checkpoint_.inputs.push_back(path);
    std::optional<Index> index = read_index(path, findings_);
    if (!index) {
      findings_.add(Code::no_safetensors, {path.string()}, "no shards can be found through it");
      return;
    }
    for (const FolderScan::Weights& component : scan()) {
      if (component.folder.empty()) continue;
      // Components of a pipeline are not this index's business.
      std::erase_if(checkpoint_.side_files,
                    [&](const Path& file) { return *file.begin() == component.folder; });
      checkpoint_.left_behind.push_back(component.folder / "");
    }
    add_set({}, files_of_index(std::move(*index), checkpoint_.root, findings_));
  }

  void open_one_file(const Path& path) {
    const WeightsName name = parse_weights_name(path.filename().string()).value_or(WeightsName{});
    WeightSet& set = checkpoint_.sets.emplace_back();
    set.stem = name.stem;
    set.variant = name.variant;
    if (name.count > 1) set.extent = WeightSet::Extent::lone_shard;
    if (const auto index = gather_lone_file(set, path, checkpoint_.root, options_.io, findings_))
      checkpoint_.inputs.push_back(*index);

    const bool described = is_standard_stem(name.stem) || name.count > 0;
    if (described && !options_.config && !options_.no_config) {
      for (const std::string& other : list_folder(checkpoint_.root)) {
        if ((is_config_file(other) || is_quantizer_file(other)) && !find_file(full(other)))
          report_broken_link(full(other), findings_);
      }
    }
    read_config(set, described);
  }

  void add_set(const Path& folder, const SetFiles& files) {
    WeightSet& set = checkpoint_.sets.emplace_back();
    set.folder = folder;
    set.stem = files.stem;
    set.variant = files.variant;
    set.stray = files.stray;
    if (!files.complete) set.extent = WeightSet::Extent::damaged;
    std::vector<Path> paths;
    paths.reserve(files.shards.size());
    for (const std::string& name : files.shards) paths.push_back(full(folder / name));
    set.shards = open_shards(paths, options_.io, options_.threads, findings_);
    gather_tensors(set, files.index ? &*files.index : nullptr, full(folder), findings_);
    read_config(
        set, !set.stray || (set.stem == "consolidated" && is_file(full(folder / "params.json"))));
  }

  void read_config(WeightSet& set, bool described_by_folder) {
    if (options_.no_config) return;
    // Sets in one folder share its configs, whose faults are reported once.
    Findings repeated;
    const bool first = configs_read_.insert(options_.config.value_or(set.folder)).second;
    Findings& findings = first ? findings_ : repeated;
    if (options_.config) {
      set.config = read_config_file(*options_.config, findings);
    } else if (described_by_folder) {
      set.config = read_config_folder(full(set.folder), set.stem, findings);
    }
  }

  void finish(WeightSet& set) {
    set.model_count = set.tensors.size();
    for (const Path& path : options_.scales_from) {
      borrow_tensors(set, open_shard(path, options_.io, findings_),
                     [](const auto&) { return true; });
    }
    auto& inputs = checkpoint_.inputs;
    for (const Shard& shard : set.shards) inputs.emplace_back(shard.file->path());
    for (const Shard& shard : set.borrowed_shards) inputs.emplace_back(shard.file->path());
    inputs.insert(inputs.end(), set.config.files.begin(), set.config.files.end());
  }

  const SourceOptions& options_;
  Findings& findings_;
  Checkpoint checkpoint_;
  std::set<Path> configs_read_;
};

}  // namespace

void Checkpoint::check_unchanged() const {
  for (const WeightSet& set : sets) set.check_unchanged();
}

Checkpoint open_checkpoint(const Path& source, const SourceOptions& options, Findings& findings) {
  return Opener(options, findings).open(source);
}

}  // namespace unquant
