#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "checkpoint/config_edit.h"
#include "checkpoint/file_names.h"
#include "checkpoint/folder_scan.h"
#include "checkpoint/gguf_files.h"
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
    set_root(file->is_folder() ? source : folder_of(source));

    if (!file->is_folder()) {
      open_file(source, false);
    } else if (const auto names = gguf_names(); names.empty()) {
      open_folder();
    } else if (const auto model = choose_gguf_model(checkpoint_.root, names, findings_)) {
      if (!store_->find(*model)) {
        findings_.add(Code::missing_shard, {model->string()},
                      "the link leads nowhere; finish the download");
      } else {
        open_file(*model, names.size() > 1);
      }
    }
    for (WeightSet& set : checkpoint_.sets) finish(set);
    leave_adapter_configs_behind();
    return std::move(checkpoint_);
  }

 private:
  Path full(const Path& relative) const { return tidy(checkpoint_.root / relative); }

  void set_root(const Path& folder) {
    // Paths are tidied by their spelling, which is only sound with no ".." after a link.
    const bool sound = store_->find(tidy(folder)) == store_->find(folder);
    checkpoint_.root = sound ? folder : store_->resolve(folder);
  }

  void open_file(const Path& path, bool among_others) {
    if (path.extension() == ".json") {
      open_index(path);
    } else if (is_taken_for_gguf(*store_, path)) {
      WeightSet& set = checkpoint_.sets.emplace_back();
      gather_gguf(*store_, set, path, among_others, findings_);
      if (options_.like) open_original(set, *options_.like);
    } else {
      open_one_file(path);
    }
  }

  /// The GGUF files of the root. They count only where there are no safetensors.
  std::vector<std::string> gguf_names() const {
    const std::vector<std::string> names = store_->list(checkpoint_.root);
    std::vector<std::string> found;
    for (const std::string& name : names) {
      if (name.starts_with('.')) continue;
      const auto parts = parse_weights_name(name);
      if (parts && !parts->is_index) return {};
      if (has_gguf_name(name) && !store_->is_folder(full(name))) found.push_back(name);
    }
    if (found.empty() || std::ranges::none_of(names, is_pipeline_file)) return found;
    Findings unheard;
    const FolderScan pipeline =
        scan_folder(*store_, checkpoint_.root, options_.destination, {}, unheard);
    return pipeline.weights.empty() ? found : std::vector<std::string>();
  }

  /// --like: the config and the side files are the original's. Its weights need not be there, and
  /// are inputs only so that no DEST replaces them.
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
    if (!config.model.is_object()) return;
    std::string text = store_->read_text(config.path);
    if (auto own = text_model_config(set, text))
      text = checkpoint_.edited_side_files[name] = std::move(*own);
    config.model = Json::parse(edit_config(text, {}), config.path);
  }

  std::vector<FolderScan::Weights> scan(Findings& findings) {
    FolderScan scan = scan_folder(*store_, checkpoint_.root, options_.destination,
                                  options_.quantizer_files, findings);
    checkpoint_.side_files = std::move(scan.side_files);
    checkpoint_.left_behind = std::move(scan.left_behind);
    for (const Path& file : checkpoint_.side_files) checkpoint_.inputs.push_back(full(file));
    return std::move(scan.weights);
  }

  void open_folder() {
    const auto folders = scan(findings_);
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
    std::string hint = "; pass the folder that has them, or finish the download";
    if (store_->is_folder(full("snapshots"))) {
      hint = fmt::format("; this is a Hub cache, so pass a folder in {}",
                         shell_path(full("snapshots/").string()));
    } else if (store_->is_file(full("__0_0.distcp"))) {
      hint = "; this is a PyTorch DCP checkpoint, so have PyTorch save it as safetensors";
    } else if (!checkpoint_.left_behind.empty()) {
      const Path& other = checkpoint_.left_behind.front();
      hint = other.has_filename()
                 ? fmt::format("; only safetensors and GGUF can be read, not {}", other.string())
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
