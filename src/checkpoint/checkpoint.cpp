#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "checkpoint/file_names.h"
#include "checkpoint/folder_scan.h"
#include "checkpoint/lone_file.h"
#include "checkpoint/set_files.h"
#include "core/text.h"
#include "io/locator.h"

namespace unquant {
namespace {

class Opener {
 public:
  Opener(const SourceOptions& options, Findings& findings)
      : options_(options),
        findings_(findings),
        store_(options.store ? options.store : open_local_store(options.io)) {
    checkpoint_.store = store_;
  }

  Checkpoint open(const Path& source) {
    const auto file = store_->find(source);
    if (!file) store_->fail_missing(source);
    checkpoint_.root = file->is_folder() ? source : folder_of(source);
    // Paths are tidied by their spelling, which is only sound with no ".." after a link.
    if (store_->find(tidy(checkpoint_.root)) != store_->find(checkpoint_.root)) {
      checkpoint_.root = store_->resolve(checkpoint_.root);
    }

    if (file->is_folder()) {
      open_folder();
    } else if (source.extension() == ".json") {
      open_index(source);
    } else {
      open_one_file(source);
    }
    for (WeightSet& set : checkpoint_.sets) finish(set);
    leave_adapter_configs_behind();
    return std::move(checkpoint_);
  }

 private:
  Path full(const Path& relative) const { return tidy(checkpoint_.root / relative); }

  std::vector<FolderScan::Weights> scan() {
    FolderScan scan = scan_folder(*store_, checkpoint_.root, options_.destination,
                                  options_.quantizer_files, findings_);
    checkpoint_.side_files = std::move(scan.side_files);
    checkpoint_.left_behind = std::move(scan.left_behind);
    for (const Path& file : checkpoint_.side_files) checkpoint_.inputs.push_back(full(file));
    return std::move(scan.weights);
  }

  void open_folder() {
    const auto folders = scan();
    for (const auto& [folder, names, holds_destination] : folders) {
      for (const std::string& name : names) checkpoint_.inputs.push_back(full(folder / name));
      for (const SetFiles& files : sort_into_sets(*store_, full(folder), names, findings_)) {
        checkpoint_.destination_among_shards |= holds_destination && !files.index;
        add_set(folder, files);
      }
    }
    if (checkpoint_.sets.empty()) report_nothing_found();
  }

  void report_nothing_found() {
    std::string hint;
    if (store_->is_folder(full("snapshots"))) {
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
    std::optional<Index> index = read_index(*store_, path, findings_);
    if (!index) {
      findings_.add(Code::no_safetensors, {path.string()}, "no shards can be found through it");
      return;
    }
    for (const FolderScan::Weights& component : scan()) {
      if (component.folder.empty()) continue;
      // An index describes one set, so the components of a pipeline beside it are left out.
      std::erase_if(checkpoint_.side_files,
                    [&](const Path& file) { return lies_in(file, component.folder); });
      checkpoint_.left_behind.push_back(component.folder / "");
    }
    add_set({}, files_of_index(*store_, std::move(*index), checkpoint_.root, findings_));
  }

  void open_one_file(const Path& path) {
    const WeightsName name = parse_weights_name(path.filename().string()).value_or(WeightsName{});
    WeightSet& set = checkpoint_.sets.emplace_back();
    set.stem = name.stem;
    set.variant = name.variant;
    if (name.count > 1) set.extent = WeightSet::Extent::lone_shard;
    if (const auto index = gather_lone_file(*store_, set, path, checkpoint_.root, findings_))
      checkpoint_.inputs.push_back(*index);

    const bool described = is_standard_stem(name.stem) || name.count > 0;
    if (described && !options_.config && !options_.no_config) {
      for (const std::string& other : store_->list(checkpoint_.root)) {
        if ((is_config_file(other) || is_among(other, options_.quantizer_files)) &&
            !store_->find(full(other)))
          report_broken_link(full(other), options_.quantizer_files, findings_);
      }
    }
    read_config(set, described);

    // Copied by hand, Mistral's own config would still say that the weights are quantized.
    if (name.stem == "consolidated" && name.count <= 1 && !options_.config && !options_.no_config &&
        store_->is_file(full("params.json")))
      checkpoint_.optional_config = "params.json";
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
    set.shards = open_shards(*store_, paths, options_.threads, findings_);
    gather_tensors(set, files.index ? &*files.index : nullptr, full(folder), findings_);
    read_config(set, !set.stray || (set.stem == "consolidated" &&
                                    store_->is_file(full(folder / "params.json"))));
  }

  void read_config(WeightSet& set, bool described_by_folder) {
    if (options_.no_config) return;
    // Sets in one folder share its configs, whose faults are reported once.
    Findings repeated;
    const bool first = configs_read_.insert(options_.config.value_or(set.folder)).second;
    Findings& findings = first ? findings_ : repeated;
    if (options_.config) {
      set.config = read_config_file(*store_, *options_.config, findings);
    } else if (described_by_folder) {
      set.config = read_config_folder(*store_, full(set.folder), set.stem, options_.quantizer_files,
                                      findings);
    }
  }

  /// transformers takes a folder with this file for an adapter, and fails without its weights.
  void leave_adapter_configs_behind() {
    std::erase_if(checkpoint_.side_files, [&](const Path& file) {
      if (file.filename() != "adapter_config.json") return false;
      const auto stays = [&](const WeightSet& set) {
        return set.folder == file.parent_path() && set.stem == "adapter_model";
      };
      const auto is_adapter = [](const std::string& name) {
        return name.starts_with("adapter_model");
      };
      if (std::ranges::any_of(checkpoint_.sets, stays) ||
          std::ranges::none_of(store_->list(folder_of(full(file))), is_adapter))
        return false;
      checkpoint_.left_behind.push_back(file);
      return true;
    });
  }

  void finish(WeightSet& set) {
    set.model_count = set.tensors.size();
    for (const Path& path : options_.scales_from) {
      borrow_tensors(set, open_shard(*store_, path, findings_), [](const auto&) { return true; });
    }
    auto& inputs = checkpoint_.inputs;
    for (const Shard& shard : set.shards) inputs.emplace_back(shard.file->path());
    for (const Shard& shard : set.borrowed_shards) inputs.emplace_back(shard.file->path());
    inputs.insert(inputs.end(), set.config.files.begin(), set.config.files.end());
  }

  const SourceOptions& options_;
  Findings& findings_;
  std::shared_ptr<const Store> store_;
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
