#include "checkpoint/side_files.h"

#include <algorithm>
#include <vector>

#include "base/json_document.h"
#include "base/text.h"
#include "base/threads.h"
#include "checkpoint/file_names.h"
#include "checkpoint/piece_model.h"
#include "checkpoint/side_faults.h"
#include "container/safetensors.h"

namespace unquant {
namespace {

constexpr std::string_view tokenizer_settings_name = "tokenizer_config.json";
constexpr std::string_view processor_settings_name = "processor_config.json";

SideGroup top_group_of(const Path& name) {
  return side_folder_of(name).empty() ? side_group_of(name) : SideGroup::none;
}

/// Files of many other kinds end in `.model` too.
bool is_piece_model(std::string_view file) {
  return file.starts_with("tokenizer.model") ||
         (file.ends_with(".model") &&
          contains_any(file, {"token", "piece", "spm", "bpe", "vocab"}));
}

/// A far file is then downloaded only once, although it is also copied later.
std::string read_and_keep(const Input& file) {
  file.keep(0, file.size());
  return file.read_text(0, file.size());
}

bool must_be_json(const Path& name) {
  const std::string file = name.filename().string();
  return file.ends_with("_config.json") || is_pipeline_file(file) ||
         (file.ends_with(".json") && side_group_of(name) != SideGroup::none);
}

void check_vocabulary_source(const Path& name, const Input& file, u64 most_parsed) {
  // A vocabulary of single characters has no merges.
  const bool has_merges = name.filename() == "merges.txt";
  if (file.size() == 0 && !has_merges)
    fail(Code::bad_side_file, {file.path()}, "it is empty; download it again");
  if (file.size() > most_parsed || (name.extension() == ".txt" && !has_merges)) return;
  const std::string text = read_and_keep(file);
  const std::string_view last_line = std::string_view(text).substr(text.rfind('\n') + 1);
  const bool ends_in_half_a_pair =
      contains(text, "\n") && !last_line.empty() && last_line.find(' ') >= last_line.size() - 1;
  const auto model = parse_piece_model(text);
  if (has_merges ? ends_in_half_a_pair : model && !model->is_whole)
    fail(Code::bad_side_file, {file.path()}, "it is cut off; download it again");
}

/// Throws `Error` if the file is damaged. Returns its text if that needs mending.
std::optional<std::string> examine_side_file(const Path& name, const Input& file, u64 most_parsed) {
  // A pointer is short, so most files need not be read at all.
  const bool is_parsed = must_be_json(name) || side_group_of(name) != SideGroup::none;
  if (!is_parsed && file.size() > impostor_sample_bytes) return std::nullopt;
  const std::string start = file.read_start(impostor_sample_bytes);
  if (is_lfs_pointer(without_mark(start))) {
    fail(Code::bad_side_file, {file.path()},
         "this is a Git LFS pointer, not the file itself; run 'git lfs pull'");
  }
  if (!is_parsed) return std::nullopt;
  if (is_error_page(without_mark(start)) && name.extension() != ".jinja")
    fail(Code::bad_side_file, {file.path()},
         "this is a server's error page, not the file itself; download it again");

  const bool has_mark = start.starts_with(byte_order_mark);
  if (!must_be_json(name)) {
    if (side_group_of(name) == SideGroup::vocabulary_source)
      check_vocabulary_source(name, file, most_parsed);
    const bool is_template = name.extension() == ".jinja";
    if (!(has_mark || is_template) || file.size() > max_text_file_bytes) return std::nullopt;
    const std::string text = read_and_keep(file);
    if (is_template && !is_utf8(text))
      fail(Code::bad_side_file, {file.path()},
           "it is not valid UTF-8, so loaders cannot read it; save it as UTF-8");
    return has_mark ? std::optional<std::string>(without_mark(text)) : std::nullopt;
  }
  if (file.size() > most_parsed) {
    const std::string end = file.read_text(file.size() - start.size(), start.size());
    const size_t last = end.find_last_not_of(json_space);
    if (last == std::string::npos || (end[last] != '}' && end[last] != ']'))
      fail(Code::bad_side_file, {file.path()}, "its JSON is cut off; download it again");
    if (!has_mark || file.size() > max_text_file_bytes) return std::nullopt;
  }
  const std::string text = read_and_keep(file);
  const JsonDocument parsed(text, JsonSyntax::python, file.path(), Code::bad_side_file);
  // Python refuses the byte order mark that some editors add.
  return has_mark ? std::optional<std::string>(without_mark(text)) : std::nullopt;
}

}  // namespace

SideGroup side_group_of(const Path& name) {
  using enum SideGroup;
  const std::string file = name.filename().string();
  if (name.parent_path().filename() == templates_folder ||
      is_one_of(file, {"chat_template.jinja", "chat_template.json"}))
    return chat_template;
  if (is_one_of(file, {"tokenizer.json", "tekken.json", "added_tokens.json"})) return vocabulary;
  if (is_one_of(file, {tokenizer_settings_name, "special_tokens_map.json"}))
    return tokenizer_settings;
  if (is_one_of(file, {"vocab.json", "vocab.txt", "merges.txt", "bpe.codes"}) ||
      is_piece_model(file) || ends_with_any(file, {".spm", ".tiktoken"}))
    return vocabulary_source;
  if (ends_with_any(file, {processor_settings_name, "audio_tokenizer_config.json"}))
    return processor;
  return file == "generation_config.json" ? generation : none;
}

Path side_folder_of(const Path& name) {
  const Path folder = name.parent_path();
  return folder.filename() == templates_folder ? folder.parent_path() : folder;
}

bool is_read_by_loaders(const Path& name) {
  const std::string file = name.filename().string();
  return side_group_of(name) != SideGroup::none || is_pipeline_file(file) || is_torch_file(file) ||
         has_shard_extension(file) || file.ends_with(".py") ||
         is_one_of(file, {"config.json", "scheduler_config.json", adapter_config_name,
                          "sentence_bert_config.json", "config_sentence_transformers.json"});
}

std::set<SideGroup> groups_superseded_by(SideGroup group) {
  using enum SideGroup;
  if (group == none) return {};
  if (group > tokenizer_settings) return {group};
  return {vocabulary, vocabulary_source, tokenizer_settings, chat_template, generation};
}

Json read_json_quietly(const Store& store, const Path& path) {
  SideFiles file(&store);
  if (store.is_file(path)) file.add(path, path);
  return file.json(path);
}

bool SideFiles::has(SideGroup group) const {
  return std::ranges::any_of(files_,
                             [&](const auto& file) { return top_group_of(file.first) == group; });
}

bool SideFiles::has_chat_template() const {
  return has(SideGroup::chat_template) || template_in_settings().is_set();
}

bool SideFiles::has_same(const Path& name, const SideFiles& other) const {
  if (!has(name) || !other.has(name)) return false;
  const Path& ours = files_.at(name).origin;
  const Path& theirs = other.files_.at(name).origin;
  if (store_->find(ours) == store_->find(theirs)) return true;
  const auto a = store_->open(ours, Store::Content::other);
  const auto b = store_->open(theirs, Store::Content::other);
  if (a->size() != b->size()) return false;
  for (u64 at = 0; at < a->size(); at += MiB) {
    const u64 length = std::min(MiB, a->size() - at);
    if (a->read_text(at, length) != b->read_text(at, length)) return false;
  }
  return true;
}

std::string SideFiles::text(const Path& name) const {
  const SideFile& file = files_.at(name);
  std::string text = file.text ? *file.text : store_->read_text(file.origin);
  if (text.starts_with(byte_order_mark)) text.erase(0, byte_order_mark.size());
  return text;
}

Json SideFiles::json(const Path& name) const {
  if (!has(name)) return {};
  try {
    return Json::parse(text(name), name.string());
  } catch (const Error& error) {
    rethrow_if_fatal(error);
    return {};  // `check` reports it.
  }
}

void SideFiles::remove(SideGroup group) {
  std::erase_if(files_, [&](const auto& file) { return top_group_of(file.first) == group; });
}

void SideFiles::remove_folder(const Path& folder) {
  std::erase_if(files_, [&](const auto& file) { return lies_in(file.first, folder); });
}

Json SideFiles::template_in_settings() const {
  return json(tokenizer_settings_name)["chat_template"];
}

std::map<std::string, std::string> SideFiles::chat_templates() const {
  std::map<std::string, std::string> templates;
  for (const auto& [name, file] : files_) {
    const bool is_main = name == "chat_template.jinja";
    if (!is_main && (name.parent_path() != templates_folder || name.extension() != ".jinja"))
      continue;
    // Python reads a text file with any line ends as if it had newlines.
    const std::string whole = text(name);
    std::string& lines = templates[is_main ? "default" : name.stem().string()];
    for (size_t i = 0; i < whole.size(); ++i) {
      if (whole[i] != '\r' || whole[i + 1] != '\n') lines += whole[i] == '\r' ? '\n' : whole[i];
    }
  }
  if (!templates.empty()) return templates;
  const Json stated = template_in_settings().otherwise(json("chat_template.json")["chat_template"]);
  if (!stated.string().empty()) templates["default"] = stated.string();
  for (const Json& named : stated.items())
    templates[std::string(named["name"].string())] = named["template"].string();
  return templates;
}

void SideFiles::add_chat_template(std::string_view name, std::string_view text) {
  if (name.empty() || text.empty() || name.find_first_of({"/\0", 2}) != std::string_view::npos)
    return;
  set_text(name == "default" ? Path("chat_template.jinja")
                             : Path(templates_folder) / fmt::format("{}.jinja", name),
           std::string(text));
}

/// The settings hold one template, or a list of named ones.
void SideFiles::write_templates(const Json& templates) {
  add_chat_template("default", templates.string());
  for (const Json& named : templates.items())
    add_chat_template(named["name"].string(), named["template"].string());
}

/// A group is replaced if the later input has enough of it to stand alone.
std::set<SideGroup> SideFiles::groups_replaced_by(const SideFiles& later) const {
  using enum SideGroup;
  std::set<SideGroup> groups;
  const auto is_new_source = [&](const auto& file) {
    return top_group_of(file.first) == vocabulary_source &&
           (later.has(tokenizer_settings) || !has_same(file.first, later));
  };
  if (std::ranges::any_of(later.files_, is_new_source))
    groups.insert({vocabulary, vocabulary_source});
  if (later.has("tokenizer.json") || later.has("tekken.json")) groups.insert(vocabulary);
  if (later.has(tokenizer_settings_name)) groups.insert(tokenizer_settings);
  if (later.has_chat_template()) groups.insert(chat_template);
  if (later.has(processor_settings_name)) groups.insert(processor);
  return groups;
}

void SideFiles::set_member(const Path& name, std::string_view key, std::string_view value,
                           std::string_view inside) {
  const Json file = Json::parse(text(name), name.string());
  set_text(name, inside.empty() ? file.with(key, value)
                                : file.with(inside, file[inside].with(key, value)));
}

/// Settings that are nested in the processor's own file win over those in files of their own.
void SideFiles::update_nested_processors(const SideFiles& later) {
  if (later.has(processor_settings_name)) return;
  const Json settings = json(processor_settings_name);
  const char* main =
      settings["image_processor"].is_object() ? "image_processor" : "feature_extractor";
  for (const auto& [key, name] : {std::pair{main, "preprocessor_config.json"},
                                  {"video_processor", "video_preprocessor_config.json"}}) {
    if (settings[key].is_object() && later.json(name).is_object())
      set_member(processor_settings_name, key, later.text(name));
  }
}

void SideFiles::take_trained_settings(const Path& name, const Json& trained,
                                      std::string_view inside) {
  const Json config = json(name);
  const Json& before = inside.empty() ? config : config[inside];
  if (!before.is_object()) return;
  for (const char* key :
       {"rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings", "bos_token_id",
        "eos_token_id", "pad_token_id", "id2label", "label2id", "problem_type"}) {
    if (!trained[key].is_null() && trained[key] != before[key])
      set_member(name, key, trained[key].on_one_line(), inside);
  }
  // transformers 5 keeps theta among the rope's parameters, and then ignores the older key.
  const Json& rope = before["rope_parameters"];
  const Json& theta = trained["rope_theta"];
  if (theta.number() && !trained.has("rope_parameters") && rope.has("rope_theta") &&
      rope["rope_theta"] != theta)
    set_member(name, "rope_parameters", rope.with("rope_theta", theta.source()), inside);
}

void SideFiles::overlay(const SideFiles& later) {
  const bool had_template_file = has(SideGroup::chat_template);
  const Json earlier_template =
      later.has(tokenizer_settings_name) ? template_in_settings() : Json();
  for (const SideGroup group : groups_replaced_by(later)) remove(group);
  for (const auto& [name, file] : later.files_) files_[name] = file;
  update_nested_processors(later);

  if (has(SideGroup::chat_template)) return;
  const Json later_template = template_in_settings();
  if (!later_template.is_set()) {
    write_templates(earlier_template);  // It was in the settings that have just been replaced.
  } else if (had_template_file && has(SideGroup::processor)) {
    write_templates(later_template);  // A processor does not look in the tokenizer's settings.
  }
}

void SideFiles::complete_from(const SideFiles& earlier) {
  using enum SideGroup;
  std::set<SideGroup> wanted;
  if (!has(vocabulary) && !has(vocabulary_source)) {
    wanted = {vocabulary, vocabulary_source};
    if (!has(tokenizer_settings)) wanted.insert({tokenizer_settings, chat_template});
  }
  if (!has(processor)) wanted.insert(processor);
  if (has(chat_template)) wanted.erase(chat_template);
  for (const auto& [name, file] : earlier.files_) {
    if (wanted.contains(top_group_of(name))) files_.emplace(name, file);
  }
}

void SideFiles::check(Findings& findings, u64 most_parsed) {
  struct Examined {
    const Path& name;
    SideFile& file;
    std::unique_ptr<Input> input;
    std::optional<Finding> fault{};
  };
  std::vector<Examined> all;
  bool any_far = false;
  for (auto& [name, file] : files_) {
    // Other files may be logs, which change all the time. Only `validate` reads them.
    if (file.text || !(is_read_by_loaders(name) || findings.policy().validating())) continue;
    all.push_back({name, file, store_->open(file.origin, Store::Content::other)});
    any_far = any_far || is_far(all.back().input->medium());
  }

  for_each_in_parallel(all.size(), any_far ? far_readers : 1, [&](u64 i) {
    try {
      all[i].file.text = examine_side_file(all[i].name, *all[i].input, most_parsed);
    } catch (const Error& error) {
      rethrow_if_fatal(error);
      all[i].fault = error.finding();
    }
  });
  for (const Examined& each : all) {
    if (each.fault) findings.add(*each.fault);
  }
}

}  // namespace unquant
