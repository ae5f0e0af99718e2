#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/file_names.h"
#include "checkpoint/folder_scan.h"
#include "checkpoint/set_files.h"
#include "checkpoint/shard.h"
#include "container/torch_file.h"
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
    if (!store_->find(source)) store_->fail_missing(source);
    checkpoint_.is_folder = store_->is_folder(source);
    set_root(checkpoint_.is_folder ? source : folder_of(source));

    if (!checkpoint_.is_folder) {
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
    if (options_.like && (!checkpoint_.is_folder || config_folders_[{}] == ".."))
      take_files_beside();
    return std::move(checkpoint_);
  }

 private:
  Path full(const Path& relative) const { return tidy(checkpoint_.root / relative); }

  OpenOptions open_options(bool among_others = false) const {
    return {options_.state_dict, options_.threads, among_others};
  }

  bool wants_one_file() const {
    const Container* named =
        options_.destination ? container_named(options_.destination->native()) : nullptr;
    return named &&
           (named->is_self_contained || has_shard_extension(options_.destination->native()));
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
      WeightSet& set = open_with(container, path, {}, among_others);
      if (options_.like && needs_original(set)) open_original(set, *options_.like);
    } else {
      open_one_file(path, container);
    }
  }

  /// A language model in a self-contained file has names of its own, which its format restores
  /// from the original's config. Any other model is paired with the original's tensors later.
  static bool needs_original(const WeightSet& set) {
    return set.container->is_self_contained &&
           (set.extent == WeightSet::Extent::damaged ||
            std::ranges::any_of(set.tensors, set.container->has_foreign_name));
  }

  WeightSet& open_with(const Container& container, const Path& path, const Path& folder,
                       bool among_others) {
    ModelFiles files;
    try {
      container.open(*store_, path, open_options(among_others), findings_, files);
    } catch (const Error& error) {
      if (info(error.finding().code).topic == Topic::environment) throw;
      report_unreadable(error, findings_);
      files.complete = false;
    }
    WeightSet& set = checkpoint_.sets.emplace_back();
    set.folder = folder;
    set.stem = "model";
    set.container = &container;
    set.keys = std::move(files.keys);
    set.shards = std::move(files.shards);
    set.widens_floats = files.widens_floats;
    if (!files.complete) set.extent = WeightSet::Extent::damaged;
    gather_tensors(set, nullptr, {}, findings_);
    if (container.is_self_contained) return set;

    const Path side_folder = folder / files.side_folder;
    if (!files.side_folder.empty() && store_->is_folder(full(side_folder))) {
      if (checkpoint_.is_folder) lift_side_files(side_folder);
      if (store_->is_file(full(side_folder / "config.json"))) config_folders_[folder] = side_folder;
    }
    if (options_.like && is_inside_step() && !store_->is_file(full("config.json")))
      config_folders_[folder] = "..";
    read_config(set, true);
    if (set.config.model.has("_class_name")) set.stem = "diffusion_pytorch_model";
    return set;
  }

  /// Takes the side files of a subfolder as those of the folder above it.
  void lift_side_files(const Path& folder) {
    checkpoint_.side_files.remove_folder(folder);
    Findings unheard;  // The scan of the root has already reported this folder's faults.
    const FolderScan inside =
        scan_folder(*store_, full(folder), {}, options_.quantizer_files, unheard);
    for (const Path& name : inside.side_files)
      add_side_file(folder.parent_path() / name, full(folder / name));
  }

  /// The folders whose weights the scan has taken for side files, since they are not safetensors.
  std::set<Path> torch_components(bool only_sound) const {
    std::set<Path> folders;
    for (const auto& [name, file] : checkpoint_.side_files.all()) {
      if (!safetensors_stem_of(name.filename().string())) continue;
      const auto input = store_->open(file.origin, Store::Content::other);
      if (!only_sound || name.extension() == ".json" ||
          starts_like_torch_file(input->read_start(signature_bytes)))
        folders.insert(name.parent_path());
    }
    return folders;
  }

  /// Opens what training has left in these folders.
  void open_training_files(const std::set<Path>& folders) {
    for (const Path& folder : folders) {
      std::vector<std::string> names = store_->list(checkpoint_.root / folder);
      // A link called `latest` to a step's folder is not DeepSpeed's file of that name.
      std::erase_if(names, [&](const std::string& name) {
        return store_->is_folder(full(folder / name)) && !is_training_record(name, true);
      });
      for (const Container& container : containers()) {
        const auto name = container.find ? container.find(names) : std::nullopt;
        if (!name) continue;
        const Path path = full(folder / *name);
        WeightSet& set = container.open ? open_with(container, path, folder, true)
                                        : open_torch_files(container, folder, *name);
        set.accessory = !folder.empty() &&
                        std::ranges::none_of(store_->list(checkpoint_.root), is_pipeline_file);
        checkpoint_.inputs.push_back(path);
        forget_files_of(set, path);
        break;
      }
    }
    std::ranges::stable_partition(checkpoint_.sets, [](const WeightSet& set) {
      return set.folder.empty() && !set.accessory && !set.stray;
    });
  }

  WeightSet& open_torch_files(const Container& container, const Path& folder,
                              const std::string& name) {
    SetFiles files{.stem = parse_any_weights_name(name).value().stem, .shards = {name}};
    if (const auto single = strip_suffix(name, ".index.json")) {
      if (store_->is_file(full(folder / *single))) {
        findings_.add(Code::ambiguous_set, {full(folder / *single).string()},
                      "both {} and {} claim to be the model; pass one of the two by name", *single,
                      name);
      }
      std::optional<Index> index = read_index(*store_, full(folder / name), findings_);
      files = index ? files_of_index(*store_, std::move(*index), full(folder), findings_)
                    : SetFiles{.complete = false};
    }
    WeightSet& set = add_set(folder, files);
    set.container = &container;
    return set;
  }

  /// The scan has taken the files of a set in another container for side files, or skipped them.
  void forget_files_of(const WeightSet& set, const Path& first) {
    std::set<Path> used{first};
    for (const Shard& shard : set.shards) {
      const Path path = shard.file->path();
      used.insert({path, path.parent_path() / ""});
    }
    const auto is_used = [&](const Path& name) { return used.contains(full(name)); };
    std::erase_if(checkpoint_.left_behind, is_used);
    for (const auto& [name, file] : std::map(checkpoint_.side_files.all())) {
      if (is_used(name)) checkpoint_.side_files.remove(name);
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
    if (!store_->find(original)) store_->fail_missing(original);
    if (!store_->is_folder(original)) {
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
    if (store_->is_file(full("config.json"))) {
      set.config = read_config_folder(*store_, full({}), set.stem, {}, findings_);
    } else {
      findings_.add(Code::bad_config, {full("config.json").string()},
                    "there is no such file; --like takes the folder of the original model");
    }
  }

  std::vector<FolderScan::Weights> scan(Findings& findings) {
    FolderScan scan = scan_folder(*store_, checkpoint_.root, options_.destination,
                                  options_.quantizer_files, findings);
    checkpoint_.left_behind = std::move(scan.left_behind);
    for (const Path& file : scan.side_files) add_side_file(file);
    return std::move(scan.weights);
  }

  void add_side_file(const Path& name) { add_side_file(name, full(name)); }
  void add_side_file(const Path& name, const Path& origin) {
    checkpoint_.side_files.add(name, origin);
    checkpoint_.inputs.push_back(origin);
  }

  bool is_named_for_scales(const Path& path) const {
    return std::ranges::any_of(options_.scales_from, [&](const Path& other) {
      return store_->find(other) == store_->find(path);
    });
  }

  bool is_adapter_beside_torch_model(std::span<const std::string> names) const {
    return checkpoint_.side_files.has("config.json") &&
           std::ranges::all_of(
               names, [](const std::string& name) { return name.starts_with("adapter_model"); }) &&
           std::ranges::any_of(store_->list(checkpoint_.root), [](const std::string& name) {
             return safetensors_stem_of(name).has_value();
           });
  }

  /// Whether SOURCE is a folder inside a trainer's step, which has the config and the tokenizer.
  bool is_inside_step() const {
    const Path name = (tidy(checkpoint_.root) / "").parent_path().filename();
    return starts_with_any(name.native(), {"pytorch_model_fsdp_", "global_step"});
  }

  void open_folder() {
    for (const auto& [folder, names, holds_destination, accessory] : scan(findings_)) {
      for (const std::string& name : names) checkpoint_.inputs.push_back(full(folder / name));
      if (folder.empty() && is_adapter_beside_torch_model(names)) continue;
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
    const auto lacks_model = [&] {
      return checkpoint_.sets.empty() || (checkpoint_.side_files.has("config.json") &&
                                          std::ranges::none_of(checkpoint_.sets, is_main));
    };
    if (lacks_model()) {
      std::set<Path> folders = torch_components(false);
      folders.emplace();
      open_training_files(folders);
    } else if (!options_.copies_torch_components || wants_one_file()) {
      open_training_files(torch_components(true));
    }
    if (!lacks_model()) return;
    findings_.add(Code::no_safetensors, {checkpoint_.root.string()},
                  "there are no .safetensors files here; {}", advice_on_missing_weights());
  }

  std::string advice_on_missing_weights() const {
    if (store_->is_folder(full("snapshots")))
      return "this is a Hub cache, so pass a folder in " + shell_path(full("snapshots/").string());
    const auto other = std::ranges::find_if(checkpoint_.left_behind, may_hold_weights);
    if (other == checkpoint_.left_behind.end())
      return "pass the folder that has them, or finish the download";

    const std::string word = shell_path(full(*other).string());
    if (!other->has_filename()) return "pass a subfolder that holds weights, such as " + word;
    if (parse_any_weights_name(other->filename().string()).value_or(WeightsName{}).count > 1)
      return other->string() + " is a shard, but no index lists it";
    if (is_torch_file(other->native()))
      return "to read a file that torch.save wrote, pass it by name, such as " + word;
    return fmt::format("only {} can be read, not {}", container_names(), other->string());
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
    WeightSet& set =
        add_set({}, files_of_index(*store_, std::move(*index), checkpoint_.root, findings_));
    if (!set.shards.empty()) set.container = &container_of(*set.shards.front().file);
    if (set.container != &safetensors_container()) forget_files_of(set, path);
  }

  void open_one_file(const Path& path, const Container& container) {
    const WeightsName name =
        parse_any_weights_name(path.filename().string()).value_or(WeightsName{});
    WeightSet& set = checkpoint_.sets.emplace_back();
    if (container.read_header) set.container = &container;
    set.stem = name.stem;
    set.variant = name.variant;
    if (name.count > 1) set.extent = WeightSet::Extent::lone_shard;
    if (const auto index =
            gather_lone_file(*store_, set, path, checkpoint_.root, open_options(), findings_))
      checkpoint_.inputs.push_back(*index);

    const bool described = is_standard_stem(name.stem) || name.count > 0;
    const bool looks_for_config = !options_.config && !options_.no_config;
    if (described && looks_for_config) {
      for (const std::string& other : store_->list(checkpoint_.root)) {
        if ((is_config_file(other) || is_among(other, options_.quantizer_files)) &&
            !store_->find(full(other)))
          report_broken_link(full(other), options_.quantizer_files, findings_);
      }
    }
    read_config(set, described);
    if (!described && looks_for_config && is_only_weights_file(path)) borrow_config(set);

    // Copied by hand, Mistral's own config would still say that the weights are quantized.
    if (name.stem == "consolidated" && name.count <= 1 && looks_for_config &&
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
    set.shards = open_shards(*store_, paths, open_options(), findings_);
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
      const auto elsewhere = config_folders_.find(set.folder);
      set.config = read_config_folder(
          *store_, full(elsewhere == config_folders_.end() ? set.folder : elsewhere->second),
          set.stem, options_.quantizer_files, findings);
    }
  }

  /// transformers applies an adapter that lies beside its base, so the two belong together. And it
  /// fails on an adapter's config with no weights.
  void settle_adapters() {
    std::vector<Path> configs;
    for (const auto& [name, file] : checkpoint_.side_files.all()) {
      const auto is_converted = [&, &config = name](const WeightSet& set) {
        return set.folder == config.parent_path() && set.is_adapter() && !set.stray;
      };
      if (name.filename() == adapter_config_name &&
          std::ranges::none_of(checkpoint_.sets, is_converted))
        configs.push_back(name);
    }
    for (const Path& config : configs) {
      Path weights = config.parent_path() / "adapter_model.safetensors";
      if (!store_->is_file(full(weights))) weights.replace_extension(".bin");
      if (store_->is_file(full(weights)) &&
          std::ranges::none_of(checkpoint_.sets, &WeightSet::has_original)) {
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

  /// With --like, a file that was chosen by name gets side files. Those that were saved with it may
  /// be newer than the base's.
  void take_files_beside() {
    if (checkpoint_.sets.empty() || checkpoint_.sets.front().has_original) return;
    const WeightSet& set = checkpoint_.sets.front();
    // A file under any name may lie beside the files of another model.
    if (!is_standard_stem(set.stem) && (set.config.path.empty() || set.config.named_by_user))
      return;
    const Path folder = checkpoint_.root / config_folders_[{}];
    for (const std::string& name : store_->list(is_url(folder) ? tidy(folder) : folder)) {
      const Path path = tidy(folder / name);
      if (side_group_of(name) != SideGroup::none && store_->is_file(path))
        add_side_file(name, path);
    }
  }

  /// Loaders do not join pieces, and a conversion cannot tell whether it has all of them.
  void report_pieces(const WeightSet& set) {
    const Location location{set.shards.front().file->path()};
    if (findings_.policy().validating()) {
      findings_.add(Code::partial_tensors, location,
                    "it holds one rank's pieces of the tensors, which no loader joins; 'unquant "
                    "convert' does");
    } else {
      findings_.add(Code::unstated_layout, location,
                    "it holds pieces of tensors, and no file states their whole shapes, so a lost "
                    "last rank would go unnoticed; pass --like BASE to check them");
    }
  }

  void finish(WeightSet& set) {
    if (set.was_in_pieces && !options_.like && findings_.policy().judges_loading())
      report_pieces(set);
    const bool has_dicts = std::ranges::any_of(
        set.shards, [](const Shard& shard) { return !shard.header.state_dict.empty(); });
    if (options_.state_dict && !has_dicts && set.extent != WeightSet::Extent::damaged) {
      findings_.add(Code::no_match, {}, "--state-dict has nothing to choose in {}; leave it out",
                    set.container->name);
    }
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
  std::map<Path, Path> config_folders_;  // For the sets whose configs are not beside them.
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
