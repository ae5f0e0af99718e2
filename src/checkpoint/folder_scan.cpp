#include "checkpoint/folder_scan.h"

#include <algorithm>

#include "checkpoint/file_names.h"
#include "checkpoint/work_names.h"
#include "core/text.h"
#include "io/locator.h"

namespace unquant {
namespace {

bool has_standard_name(const std::string& name) {
  const auto parts = parse_weights_name(name);
  return parts && (is_standard_stem(parts->stem) || parts->count > 0);
}

bool is_weights_file(const std::string& name) {
  return !name.starts_with('.') && parse_weights_name(name);
}

bool is_other_weights(const std::string& name, const std::optional<FileInfo>& file) {
  return is_foreign_weights(name) && !(file && is_small_asset(name, file->size));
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
    const auto names = store_.list(root_);
    pipeline_ = std::ranges::any_of(names, is_pipeline_file);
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

  /// Runs `action` inside a subfolder, unless it is the destination or a link leads in a circle.
  void enter(const FileInfo& folder, const auto& action) {
    const auto same = [&](const FileInfo& ancestor) { return ancestor.same_inode(folder); };
    if (is_destination(folder) || std::ranges::any_of(ancestors_, same)) return;
    ancestors_.push_back(folder);
    action();
    ancestors_.pop_back();
  }

  void visit(const Path& folder) {
    const auto names = store_.list(root_ / folder);
    FolderScan::Weights weights{folder, {}};
    for (const std::string& name : names) {
      const Path relative = folder / name;
      if (name.starts_with('.')) {
        if (is_work_folder_name(name)) report_work(relative);
        continue;
      }
      const auto file = store_.find(root_ / relative);
      if (!file) {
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
      } else if (is_other_weights(name, file) || is_foreign_index(name) ||
                 is_among(name, quantizer_files_)) {
        scan_.left_behind.push_back(relative);
      } else {
        scan_.side_files.push_back(relative);
      }
    }
    if (!weights.names.empty()) scan_.weights.push_back(std::move(weights));
  }

  /// A subfolder with a pipeline's file of its own is an earlier output. Inside a component, these
  /// names hold other copies of its weights.
  bool may_hold_components(const Path& folder, std::span<const std::string> names) const {
    const bool other_copy = folder.has_parent_path() &&
                            is_one_of(folder.filename().string(), {"original", "metal", "onnx"});
    return pipeline_ && !other_copy && std::ranges::none_of(names, is_pipeline_file);
  }

  bool is_component(const Path& folder, std::span<const std::string> names) const {
    return may_hold_components(folder, names) && std::ranges::any_of(names, is_weights_file);
  }

  /// Whether it is a component, or has one further down.
  bool leads_to_component(const Path& folder) {
    const auto names = store_.list(root_ / folder);
    if (!may_hold_components(folder, names)) return false;
    bool found = std::ranges::any_of(names, is_weights_file);
    for (const std::string& name : names) {
      const auto file =
          found || name.starts_with('.') ? std::nullopt : store_.find(root_ / folder / name);
      if (file && file->is_folder())
        enter(*file, [&] { found = leads_to_component(folder / name); });
    }
    return found;
  }

  void refuse_component_as_destination(const Path& folder) const {
    const auto names = store_.list(root_ / folder);
    if (!is_component(folder, names) || std::ranges::any_of(names, is_work_folder_name)) return;
    fail(Code::dest_is_source, {full(folder).string()},
         "DEST is a component of the source, which is never modified; choose another");
  }

  void visit_subfolder(const Path& folder) {
    const auto names = store_.list(root_ / folder);
    if (leads_to_component(folder) || !holds_weights(folder)) {
      visit(folder);
      return;
    }
    scan_.left_behind.push_back(folder / "");
    const std::string path = full(folder).string();
    if (std::ranges::any_of(names, is_weights_file) ||
        std::ranges::any_of(names, is_pipeline_file)) {
      findings_.add(
          Code::skipped_folder, {path},
          "skipped: it holds other weights; to convert them, run: unquant convert {} DEST",
          shell_path(path));
    } else {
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
  std::vector<FileInfo> ancestors_;
  FolderScan scan_;
};

}  // namespace

void report_broken_link(const Path& link, QuantizerFiles quantizer_files, Findings& findings) {
  const std::string name = link.filename().string();
  Code code = Code::broken_link;
  if (parse_weights_name(name)) code = Code::missing_shard;
  if (is_config_file(name) || is_among(name, quantizer_files)) code = Code::bad_config;
  findings.add(code, {link.string()}, "the link leads nowhere; finish the download");
}

FolderScan scan_folder(const Store& store, const Path& root, const std::optional<Path>& destination,
                       QuantizerFiles quantizer_files, Findings& findings) {
  return Scanner(store, root, destination, quantizer_files, findings).run();
}

}  // namespace unquant
