// The files that go with a model's weights, and which input each comes from.
//
// Loaders read a tokenizer, a chat template or a processor from several files, and let some of
// those override others. So a file that is left over from an earlier version of the model can undo
// what was trained, with no sign of it. Each group of files therefore travels whole, from the input
// that was trained last, and this is the one place that decides so.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/finding.h"
#include "base/json.h"
#include "storage/store.h"

namespace unquant {

enum class SideGroup : u8 {
  none,
  vocabulary,         ///< tokenizer.json, and files that would add to it or be preferred to it.
  vocabulary_source,  ///< What a tokenizer is built from where there is no tokenizer.json.
  tokenizer_settings,
  chat_template,
  processor,
  generation,
};

inline constexpr std::string_view templates_folder = "additional_chat_templates";

SideGroup side_group_of(const Path& name);

/// The folder of the model, or of the component, that a side file belongs to.
Path side_folder_of(const Path& name);

/// Whether a model fails to load, or behaves otherwise, without the file.
bool is_read_by_loaders(const Path& name);

/// The groups of an older checkpoint that would override a file of `group`, were they left beside
/// it.
std::set<SideGroup> groups_superseded_by(SideGroup group);

/// Null if the file is absent or does not parse, which is reported elsewhere if it matters.
Json read_json_quietly(const Store& store, const Path& path);

struct SideFile {
  Path origin;                        ///< Empty for a file that no input has.
  std::optional<std::string> text{};  ///< The content, if it differs from the origin's.
};

/// A model's side files, keyed by their paths in the output.
class SideFiles {
 public:
  explicit SideFiles(const Store* store = nullptr) : store_(store) {}

  const Store& store() const { return *store_; }
  const std::map<Path, SideFile>& all() const { return files_; }
  bool has(const Path& name) const { return files_.contains(name); }

  /// `has(group)` and `has_chat_template` look only at the top folder, not at components.
  bool has(SideGroup group) const;
  bool has_chat_template() const;

  /// Whether both have the file, from origins with the same bytes.
  bool has_same(const Path& name, const SideFiles& other) const;

  /// The file's text, without any byte order mark.
  std::string text(const Path& name) const;

  /// The chat templates that transformers would use, by name. The main one is "default".
  std::map<std::string, std::string> chat_templates() const;

  /// Null if the file is absent or does not parse.
  Json json(const Path& name) const;

  void add(const Path& name, Path origin) { files_[name] = {std::move(origin)}; }
  void set_text(const Path& name, std::string text) { files_[name].text = std::move(text); }
  /// Sets a member of a JSON object to the JSON text `value`: at the top of the file, or in the
  /// object that it has under the key `inside`.
  void set_member(const Path& name, std::string_view key, std::string_view value,
                  std::string_view inside = {});
  /// Gives the config `name`, or its object `inside`, the settings of `trained` that change what
  /// the same weights compute. The rest of a trainer's config describes the run, such as its cache.
  void take_trained_settings(const Path& name, const Json& trained, std::string_view inside = {});
  void remove(const Path& name) { files_.erase(name); }
  void remove_folder(const Path& folder);

  /// Does nothing if `name` could not be that of a file.
  void add_chat_template(std::string_view name, std::string_view text);

  /// Takes the files of an input that was trained later, and removes those that would override
  /// them.
  void overlay(const SideFiles& later);

  /// Takes the tokenizer and the processor of an earlier input, where these files have none at all.
  /// A tokenizer's settings alone do not load, so they get the earlier vocabulary.
  void complete_from(const SideFiles& earlier);

  /// Reports files that are not what their names say, such as Git LFS pointers. Of JSON that is
  /// longer than `most_parsed`, only the two ends are looked at.
  void check(Findings& findings, u64 most_parsed = MiB);

 private:
  void remove(SideGroup group);
  std::set<SideGroup> groups_replaced_by(const SideFiles& later) const;
  Json template_in_settings() const;
  void update_nested_processors(const SideFiles& later);
  void write_templates(const Json& templates);

  const Store* store_;
  std::map<Path, SideFile> files_;
};

}  // namespace unquant
