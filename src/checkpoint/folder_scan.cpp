#include "checkpoint/folder_scan.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "checkpoint/file_names.h"
#include "checkpoint/side_files.h"
#include "storage/files.h"

namespace unquant {
namespace {

bool has_standard_name(const std::string& name) {
  const auto parts = parse_weights_name(name);
  return parts && (is_standard_stem(parts->stem) || parts->count > 0);
}

bool is_weights_file(const std::string& name) {
  return !name.starts_with('.') && parse_weights_name(name);
}

/// Loaders take a variant, such as fp16, only when they are asked to.
bool is_default_weights_file(const std::string& name) {
  return is_weights_file(name) && parse_weights_name(name)->variant.empty();
}

bool is_other_weights(const std::string& name, const std::optional<FileInfo>& file) {
  return is_foreign_weights(name) && !(file && is_small_asset(name, file->size));
}

/// The names under which publishers keep other copies of the same weights.
bool is_other_copy(const Path& folder) {
  return is_one_of(folder.filename().string(), {"original", "metal", "onnx", "openvino"});
}

bool is_torch_weights(std::string_view name) {
  const std::string_view shards = name.substr(0, name.find(".index."));
  return is_torch_file(shards) && !is_training_state(name) && !name.starts_with("openvino");
}

class Scanner {
 public:
  Scanner(const Store& store, const Path& root, const std::optional<Path>& destination,
          QuantizerFiles quantizer_files, Findings& findings)
      : store_(store),
        root_(root),
        quantizer_files_(quantizer_files),
        destination_(destination ? store.find(*destination) : std::nullopt),
        findings_(findings) {}

  FolderScan run() {
    pipeline_ = std::ranges::any_of(store_.list(root_), is_pipeline_file);
    read_components();
    for (Path above = store_.resolve(root_);; above = above.parent_path()) {
      ancestors_.push_back(store_.find(above).value_or(FileInfo{}));
      if (!above.has_relative_path()) break;
    }
    visit({});
    std::ranges::sort(scan_.weights, {}, &FolderScan::Weights::folder);
    return std::move(scan_);
  }

 private:
  Path full(const Path& relative) const { return tidy(root_ / relative); }

  bool is_destination(const FileInfo& file) const {
    return destination_ && file.same_inode(*destination_);
  }

  Json read_quietly(const Path& relative) const {
    return read_json_quietly(store_, full(relative));
  }

  void read_components() {
    for (const char* name : {"model_index.json", "modular_model_index.json"}) {
      const Json index = read_quietly(name);
      for (const auto& [folder, entry] : index.members()) {
        if (entry.is_array()) components_.emplace(folder);
      }
    }
    const Json modules = read_quietly("modules.json");
    for (const Json& module : modules.items()) components_.emplace(module["path"].string());
  }

  /// Whether its config is that of another kind of model than the root's, such as a speech codec.
  bool is_accessory(const Path& folder) const {
    if (pipeline_ || is_other_copy(folder) || !store_.is_file(full(folder / "config.json")))
      return false;
    const Json own = read_quietly(folder / "config.json");
    const std::string_view type = own["model_type"].otherwise(own["_class_name"]).string();
    const Json main = read_quietly("config.json");
    return !type.empty() && main.has("model_type") && type != main["model_type"].string();
  }

  /// Links out of the source are skipped: one may lead to training data, and outputs get shared.
  bool leads_outside(const Path& folder) const {
    const Path target = store_.resolve(full(folder));
    return !lies_in(target, store_.resolve(root_)) &&
           !lies_in(target, store_.resolve(full(folder.parent_path())));
  }

  /// Runs `action` inside a subfolder, unless it is the destination or a link leads in a circle.
  void enter(const FileInfo& folder, const auto& action) {
    const auto same = [&](const FileInfo& ancestor) { return ancestor.same_inode(folder); };
    if (is_destination(folder) || std::ranges::any_of(ancestors_, same)) return;
    ancestors_.push_back(folder);
    action();
    ancestors_.pop_back();
  }

  void visit(const Path& folder, bool accessory = false) {
    const auto names = store_.list(root_ / folder);
    // A component with no safetensors keeps the weights that it has, or the whole would not load.
    const bool keeps_torch_weights =
        (accessory || (pipeline_ && (!folder.empty() || components_.contains("")))) &&
        std::ranges::none_of(names, is_default_weights_file);
    FolderScan::Weights weights{folder, {}, false, accessory};
    for (const std::string& name : names) {
      const Path relative = folder / name;
      if (name.starts_with('.')) {
        if (is_work_folder_name(name)) report_work(relative);
        continue;
      }
      const auto file = store_.find(root_ / relative);
      if (!file) {
        if (!is_training_record(name, false))
          report_broken_link(full(relative), quantizer_files_, findings_);
      } else if (file->is_folder()) {
        if (is_destination(*file)) refuse_component_as_destination(relative);
        if (name != "lost+found") enter(*file, [&] { visit_subfolder(relative); });
      } else if (!file->is_file()) {
        continue;
      } else if (parse_weights_name(name)) {
        const bool passed_over = is_destination(*file) && !has_standard_name(name) &&
                                 std::ranges::count_if(names, is_weights_file) > 1;
        weights.holds_destination |= passed_over;
        if (!passed_over) weights.names.push_back(name);
      } else {
        check_download(relative);
        const bool comes =
            (keeps_torch_weights && is_torch_weights(name)) || !stays_behind(name, *file);
        (comes ? scan_.side_files : scan_.left_behind).push_back(relative);
      }
    }
    if (!weights.names.empty()) scan_.weights.push_back(std::move(weights));
  }

  bool stays_behind(const std::string& name, const FileInfo& file) const {
    return is_other_weights(name, file) || is_foreign_index(name) ||
           is_among(name, quantizer_files_) || is_training_record(name, false) ||
           may_hold_secret(name) || unfinished_download_of(name) || is_own_output(file);
  }

  void check_download(const Path& relative) {
    const std::string name = relative.filename().string();
    const auto wanted = unfinished_download_of(name);
    if (!wanted || side_group_of(*wanted) == SideGroup::none) return;
    const Path path = full(relative.parent_path() / *wanted);
    if (!store_.find(path))
      findings_.add(Code::bad_side_file, {path.string()}, "only {} is here; finish the download",
                    quote(name));
  }

  /// A subfolder with a pipeline's file of its own is an earlier output. Inside a component,
  /// folders such as `onnx` hold other copies of its weights.
  bool may_hold_components(const Path& folder, std::span<const std::string> names) const {
    const bool other_copy = (folder.has_parent_path() && is_other_copy(folder)) ||
                            is_training_record(folder.filename().string(), true);
    return pipeline_ && !other_copy && std::ranges::none_of(names, is_pipeline_file);
  }

  /// Whether it is a component, or has one further down.
  bool leads_to_component(const Path& folder) {
    const auto names = store_.list(root_ / folder);
    if (!may_hold_components(folder, names)) return false;
    bool found = std::ranges::any_of(names, is_weights_file);
    for (const std::string& name : names) {
      if (found || name.starts_with('.')) continue;
      const auto file = store_.find(root_ / folder / name);
      if (file && file->is_folder())
        enter(*file, [&] { found = leads_to_component(folder / name); });
    }
    return found;
  }

  void refuse_component_as_destination(const Path& folder) const {
    const auto names = store_.list(root_ / folder);
    const bool is_component =
        may_hold_components(folder, names) && std::ranges::any_of(names, is_weights_file);
    if (!is_component || std::ranges::any_of(names, is_work_folder_name)) return;
    fail(Code::dest_is_source, {full(folder).string()},
         "DEST is a component of the source, which is never modified; choose another");
  }

  void visit_subfolder(const Path& folder) {
    const auto names = store_.list(root_ / folder);
    const std::string path = full(folder).string();
    const bool is_named =
        components_.contains(folder) && std::ranges::none_of(names, is_pipeline_file);
    const bool is_record = is_training_record(folder.filename().string(), true);
    if (is_named || leads_to_component(folder)) return visit(folder);
    if (!is_record && is_accessory(folder)) return visit(folder, true);
    const bool is_link = leads_outside(folder) && folder.filename() != templates_folder;
    if (!is_record && !is_link && !holds_weights(folder)) return visit(folder);

    scan_.left_behind.push_back(folder / "");
    if (std::ranges::any_of(names, is_weights_file) ||
        std::ranges::any_of(names, is_pipeline_file)) {
      findings_.add(
          Code::skipped_folder, {path},
          "skipped: it holds other weights; to convert them, run: unquant convert {} DEST",
          shell_path(path));
    } else if (is_link) {
      findings_.add(Code::skipped_folder, {path},
                    "skipped: it is a link to a folder outside the source");
    } else if (!is_record) {
      findings_.add(Code::skipped_folder, {path},
                    "skipped: it holds weights in another format or further down");
    }
  }

  bool holds_weights(const Path& folder) {
    bool found = false;
    for (const std::string& name : store_.list(root_ / folder)) {
      if (found || name.starts_with('.')) continue;
      const auto file = store_.find(root_ / folder / name);
      if (file && file->is_folder()) {
        enter(*file, [&] { found = holds_weights(folder / name); });
      } else {
        found = is_weights_file(name) || is_other_weights(name, file);
      }
    }
    return found;
  }

  void report_work(const Path& relative) {
    if (!findings_.policy().validating()) return;
    // A mount that refuses to delete keeps the work folder of a finished conversion.
    if (last_round(store_.list(root_ / relative)).ended) return;
    findings_.add(Code::unfinished_work, {full(relative).string()},
                  "a conversion into this folder has not finished; run it again, or remove this");
  }

  const Store& store_;
  const Path& root_;
  QuantizerFiles quantizer_files_;
  std::optional<FileInfo> destination_;
  Findings& findings_;
  bool pipeline_ = false;
  std::set<Path> components_;  // The folders that a pipeline's own file names.
  std::vector<FileInfo> ancestors_;
  FolderScan scan_;
};

}  // namespace

void report_broken_link(const Path& link, QuantizerFiles quantizer_files, Findings& findings) {
  const std::string name = link.filename().string();
  Code code = Code::broken_link;
  if (parse_weights_name(name)) code = Code::missing_shard;
  if (is_config_file(name) || is_among(name, quantizer_files)) code = Code::bad_config;
  // Other formats stay behind in any case.
  const bool is_needed =
      is_read_by_loaders(link) && (!is_torch_file(name) || is_small_asset(name, 0));
  findings.add(mild_if(
      code == Code::broken_link && !is_needed,
      make_finding(code, {link.string()},
                   "it is linked or listed, but its content is missing; finish the download")));
}

FolderScan scan_folder(const Store& store, const Path& root, const std::optional<Path>& destination,
                       QuantizerFiles quantizer_files, Findings& findings) {
  return Scanner(store, root, destination, quantizer_files, findings).run();
}

}  // namespace unquant
