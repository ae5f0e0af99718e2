#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/file_names.h"
#include "checkpoint/folder_scan.h"

#include "checkpoint/set_files.h"
#include "checkpoint/shard.h"
#include "storage/files.h"

namespace unquant {
namespace {

bool may_hold_weights(const Path& left_behind) {
  if (left_behind.has_filename()) return is_foreign_weights(left_behind.native());
  const std::string folder = left_behind.parent_path().filename().string();
  return !is_training_record(folder, true) || folder.starts_with("checkpoint-");
}

class Opener {
 public:
  Opener(const SourceOptions& options, Findings& findings)
      : options_(options),
        findings_(findings),
        store_(options.store ? options.store : open_local_store(options.io)) {
    checkpoint_.store = store_;
    checkpoint_.destination = options.destination;
    checkpoint_.side_files = SideFiles(store_.get());
  }

  Checkpoint open(const Path& source) {
    const auto file = store_->find(source);
    if (!file) store_->fail_missing(source);
    set_root(file->is_folder() ? source : folder_of(source));
    checkpoint_.is_folder = file->is_folder();

    if (!file->is_folder()) {
      open_file(source, false);
    } else if (const auto names = self_grouping_files(); names.empty()) {
      open_folder();
    } else if (const auto model = choose_model(names)) {
      if (!store_->find(*model)) {
        findings_.add(Code::missing_shard, {model->string()},
                      "the link leads nowhere; finish the download");
      } else {
        open_file(*model, names.size() > 1);
      }
    }
    for (WeightSet& set : checkpoint_.sets) finish(set);
    settle_adapters();
    return std::move(checkpoint_);
  }

 private:
  Path full(const Path& relative) const { return tidy(checkpoint_.root / relative); }

  bool wants_one_file() const {
    return options_.destination && has_shard_extension(options_.destination->native());
  }

  void set_root(const Path& folder) {
    // `tidy` works on the text of a path, which goes wrong where ".." follows a symbolic link.
    const bool sound = store_->find(tidy(folder)) == store_->find(folder);
    checkpoint_.root = sound ? folder : store_->resolve(folder);
  }

  void open_file(const Path& path, bool among_others) {
    if (path.extension() == ".json") {
      open_index(path);
    } else if (const Container& container = container_of(*store_, path); container.open) {
      ModelFiles files = container.open(*store_, path, among_others, findings_);
      WeightSet& set = checkpoint_.sets.emplace_back();
      set.stem = "model";
      set.container = &container;
      set.keys = std::move(files.keys);
      set.shards = std::move(files.shards);
      if (!files.complete) set.extent = WeightSet::Extent::damaged;
      gather_tensors(set, nullptr, {}, findings_);
      if (options_.like) open_original(set, *options_.like);
    } else {
      open_one_file(path);
    }
  }

  /// A file of the one model among `names`. Nothing if there are several, which is reported.
  std::optional<Path> choose_model(std::span<const std::string> names) const {
    std::set<std::string> seen;
    std::vector<std::string> models;
    for (const std::string& name : names) {
      if (seen.insert(container_named(name)->model_of(name)).second) models.push_back(name);
    }
    if (models.size() == 1) return full(models.front());
    findings_.add(Code::ambiguous_set, {checkpoint_.root.string()},
                  "it holds {} {} models; pass one of them by name: {}", models.size(),
                  container_named(names.front())->name, first_few(models, 40));
    return std::nullopt;
  }

  /// The root's files in other containers. They count only if it has no safetensors.
  std::vector<std::string> self_grouping_files() const {
    const std::vector<std::string> names = store_->list(checkpoint_.root);
    std::vector<std::string> found;
    for (const std::string& name : names) {
      if (name.starts_with('.')) continue;
      const auto parts = parse_weights_name(name);
      if (parts && !parts->is_index) return {};
      const Container* container = container_named(name);
      if (container && container->open && !store_->is_folder(full(name))) found.push_back(name);
    }
    if (found.empty() || std::ranges::none_of(names, is_pipeline_file)) return found;
    Findings unheard;
    const FolderScan pipeline =
        scan_folder(*store_, checkpoint_.root, options_.destination, {}, unheard);
    return pipeline.weights.empty() ? found : std::vector<std::string>();
  }

  /// Takes the config and the side files from the original that --like names. Its weights need not
  /// be there, and are inputs only so that no DEST replaces them.
  void open_original(WeightSet& set, const Path& original) {
    const auto file = store_->find(original);
    if (!file) store_->fail_missing(original);
    if (!file->is_folder()) {
      fail(Code::usage, {original.string()},
           "--like takes the folder of the original model, with its config.json and tokenizer");
    }
    set_root(original);
    Findings faults(findings_.policy());
    for (const FolderScan::Weights& weights : scan(faults)) {
      for (const std::string& name : weights.names) {
        checkpoint_.inputs.push_back(full(weights.folder / name));
        if (!weights.folder.empty()) checkpoint_.left_behind.push_back(weights.folder / name);
      }
    }
    for (const Finding& fault : faults.all()) {
      if (fault.code != Code::missing_shard) findings_.add(fault);
    }
    set.has_original = true;
    read_original_config(set);
  }

  void read_original_config(WeightSet& set) {
    const Path name = "config.json";
    Config& config = set.config;
    if (!store_->is_file(full(name))) {
      findings_.add(Code::bad_config, {full(name).string()},
                    "there is no such file; --like takes the folder of the original model");
      return;
    }
    config = read_config_folder(*store_, full({}), set.stem, {}, findings_);
  }

  std::vector<FolderScan::Weights> scan(Findings& findings) {
    FolderScan scan = scan_folder(*store_, checkpoint_.root, options_.destination,
                                  options_.quantizer_files, findings);
    checkpoint_.left_behind = std::move(scan.left_behind);
    for (const Path& file : scan.side_files) add_side_file(file);
    return std::move(scan.weights);
  }

  void add_side_file(const Path& name) {
    checkpoint_.side_files.add(name, full(name));
    checkpoint_.inputs.push_back(full(name));
  }

  bool is_named_for_scales(const Path& path) const {
    return std::ranges::any_of(options_.scales_from, [&](const Path& other) {
      return store_->find(other) == store_->find(path);
    });
  }

  void open_folder() {
    for (const auto& [folder, names, holds_destination, accessory] : scan(findings_)) {
      for (const std::string& name : names) checkpoint_.inputs.push_back(full(folder / name));
      for (const SetFiles& files : sort_into_sets(*store_, full(folder), names, findings_)) {
        checkpoint_.destination_among_shards |= holds_destination && !files.index;
        const bool stays =
            (accessory || files.accessory) && !checkpoint_.sets.empty() && !files.shards.empty() &&
            (wants_one_file() || is_named_for_scales(full(folder / files.shards.front())));
        if (stays) {
          for (const std::string& name : files.shards)
            checkpoint_.left_behind.push_back(folder / name);
          findings_.add(
              make_finding(
                  Code::stray_file, {full(folder / files.shards.front()).string()},
                  "it is another model than the main one, and is not converted in this run"),
              Severity::note);
        } else {
          add_set(folder, files).accessory |= accessory;
        }
      }
    }
    // The root of a pipeline need hold no model, but any other accessory belongs to one.
    const auto is_main = [&](const WeightSet& set) { return !set.accessory && !set.stray; };
    const bool lacks_model = checkpoint_.side_files.has("config.json") &&
                             std::ranges::none_of(checkpoint_.sets, is_main);
    if (checkpoint_.sets.empty() || lacks_model) report_nothing_found();
  }

  void report_nothing_found() {
    std::string hint = "; pass the folder that has them, or finish the download";
    if (store_->is_folder(full("snapshots"))) {
      hint = fmt::format("; this is a Hub cache, so pass a folder in {}",
                         shell_path(full("snapshots/").string()));
    } else if (store_->is_file(full("__0_0.distcp"))) {
      hint = "; this is a PyTorch DCP checkpoint, so have PyTorch save it as safetensors";
    } else if (store_->is_file(full("latest")) &&
               std::ranges::any_of(store_->list(checkpoint_.root), [](const std::string& name) {
                 return name.starts_with("global_step");
               })) {
      hint = "; this is a DeepSpeed checkpoint, so have its zero_to_fp32.py save it as safetensors";
    } else if (const auto found = std::ranges::find_if(checkpoint_.left_behind, may_hold_weights);
               found != checkpoint_.left_behind.end()) {
      const Path& other = *found;
      hint = other.has_filename()
                 ? fmt::format("; only {} can be read, not {}", container_names(), other.string())
                 : fmt::format("; pass a subfolder that holds weights, such as {}",
                               shell_path(full(other).string()));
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
    for (const FolderScan::Weights& component : scan(findings_)) {
      if (component.folder.empty()) continue;
      // An index describes one set, so the components of a pipeline beside it are left out.
      checkpoint_.side_files.remove_folder(component.folder);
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
    if (!described && !options_.config && !options_.no_config && is_only_weights_file(path))
      borrow_config(set);

    // Copied by hand, Mistral's own config would still say that the weights are quantized.
    if (name.stem == "consolidated" && name.count <= 1 && !options_.config && !options_.no_config &&
        store_->is_file(full("params.json"))) {
      checkpoint_.optional_config = "params.json";
      add_side_file("params.json");
    }
  }

  bool is_only_weights_file(const Path& path) const {
    const auto is_destination = [&](const Path& other) {
      return options_.destination && store_->find(other) == store_->find(*options_.destination);
    };
    return std::ranges::none_of(store_->list(checkpoint_.root), [&](const std::string& name) {
      return name != path.filename() && !name.starts_with('.') && has_shard_extension(name) &&
             !is_training_state(name) && !name.starts_with("adapter_model") &&
             !is_destination(full(name));
    });
  }

  /// A file under any name may lie in a folder with a config.json that has nothing to do with it.
  void borrow_config(WeightSet& set) {
    Findings faults;
    set.config = read_config_folder(*store_, full({}), set.stem, options_.quantizer_files, faults);
    set.config.is_borrowed = true;
    if (!set.config.model.has("model_type")) {
      set.config.model = {};
      set.config.path.clear();
    }
    for (const Finding& fault : faults.all()) {
      if (!is_config_file(Path(fault.location.file).filename().string())) findings_.add(fault);
    }
  }

  WeightSet& add_set(const Path& folder, const SetFiles& files) {
    WeightSet& set = checkpoint_.sets.emplace_back();
    set.folder = folder;
    set.stem = files.stem;
    set.variant = files.variant;
    set.stray = files.stray;
    set.accessory = files.accessory;
    if (files.accessory)
      set.own_name = files.shards.size() == 1 && !files.index ? files.shards.front() : files.stem;
    if (!files.complete) set.extent = WeightSet::Extent::damaged;
    std::vector<Path> paths;
    paths.reserve(files.shards.size());
    for (const std::string& name : files.shards) paths.push_back(full(folder / name));
    set.shards = open_shards(*store_, paths, options_.threads, findings_);
    gather_tensors(set, files.index ? &*files.index : nullptr, full(folder), findings_);
    read_config(set, !set.stray || (set.stem == "consolidated" &&
                                    store_->is_file(full(folder / "params.json"))));
    set.config.is_borrowed = files.accessory;
    return set;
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

  /// transformers applies an adapter that lies beside its base, so the two belong together. And it
  /// fails on an adapter's config with no weights.
  void settle_adapters() {
    std::vector<Path> configs;
    for (const auto& [name, file] : checkpoint_.side_files.all()) {
      const auto is_converted = [&, &config = name](const WeightSet& set) {
        return set.folder == config.parent_path() && set.stem == "adapter_model" && !set.stray;
      };
      if (name.filename() == adapter_config_name &&
          std::ranges::none_of(checkpoint_.sets, is_converted))
        configs.push_back(name);
    }
    for (const Path& config : configs) {
      Path weights = config.parent_path() / "adapter_model.safetensors";
      if (!store_->is_file(full(weights))) weights.replace_extension(".bin");
      if (store_->is_file(full(weights)) && !options_.like) {
        add_side_file(weights);
        std::erase(checkpoint_.left_behind, weights);
        check_copied_adapter(full(weights));
      } else {
        checkpoint_.side_files.remove(config);
        checkpoint_.left_behind.push_back(config);
      }
    }
  }

  /// Checks an adapter that `convert` copies as a side file. `validate` checks it as a set instead.
  void check_copied_adapter(const Path& path) {
    if (findings_.policy().purpose != Policy::Purpose::convert) return;
    if (wants_one_file()) {
      findings_.add(Code::stray_file, {path.string()},
                    "one file has no room for this adapter; merge it with --adapter, or give a "
                    "folder as DEST");
    } else if (has_shard_extension(path.native())) {
      Findings own(findings_.policy());
      const Shard shard = open_shard(*store_, path, own);
      check_for_cut_downloads({&shard, 1}, own);
      for (const Finding& finding : own.all()) {
        if (finding.severity == Severity::error) findings_.add(finding);
      }
    }
  }

  void finish(WeightSet& set) {
    set.model_count = set.tensors.size();
    if (findings_.policy().judges_loading()) check_for_cut_downloads(set.shards, findings_);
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

std::vector<const Shard*> Checkpoint::shards() const {
  std::vector<const Shard*> all;
  for (const WeightSet& set : sets) {
    for (const Shard& shard : set.shards) all.push_back(&shard);
    for (const Shard& shard : set.borrowed_shards) all.push_back(&shard);
  }
  return all;
}

void Checkpoint::check_unchanged() const {
  for (const Shard* shard : shards()) shard->file->check_unchanged();
}

Checkpoint open_checkpoint(const Path& source, const SourceOptions& options, Findings& findings) {
  return Opener(options, findings).open(source);
}

}  // namespace unquant
