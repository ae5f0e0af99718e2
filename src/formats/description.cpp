#include "formats/description.h"

#include <algorithm>

namespace unquant {
namespace {

[[noreturn]] void fail_misstated(const Json& value, std::string_view key, std::string_view kind) {
  fail(Code::unsupported, {}, "the config's {} is {}, which is not {}", key, value.text(), kind);
}

}  // namespace

Description::Description(const WeightSet& set, Findings& findings)
    : weights(set),
      config(set.config),
      // A self-contained header states every type, so any metadata that it inherited is stale.
      metadata(set.container->is_self_contained ? Metadata() : set.metadata()),
      model_type(config.model["model_type"].string()),
      architecture(find_architecture(model_type)),
      keeps_stored_names(findings.policy().allowed.contains(Code::foreign_names)) {
  architectures_.push_back(&architecture);
  for (const auto& [key, part] : config.model.members()) {
    if (part.has("model_type"))
      architectures_.push_back(&find_architecture(part["model_type"].string()));
  }
  find_settings();
  find_method();
  for (const Family& each : families()) {
    if (each.describe) each.describe(*this, findings);
  }
  std::ranges::sort(block_sizes);
  block_sizes.erase(std::unique(block_sizes.begin(), block_sizes.end()), block_sizes.end());
}

void Description::find_settings() {
  std::optional<Settings> overriding;
  std::vector<Settings> fallbacks;
  for (const Family& each : families()) {
    for (const SettingsFile& kind : each.settings_files) {
      std::string path;
      const Json* json = find_settings_file(kind, path);
      if (!json) continue;
      files_found_.push_back(kind.name);
      documents_.push_back({json, path});
      if (!kind.section.empty()) json = &(*json)[kind.section].otherwise(*json);
      if (!kind.overrides_config) {
        fallbacks.push_back({json, path});
      } else if (!overriding) {
        overriding = {json, path};
      }
    }
  }
  if (overriding) settings_.push_back(*overriding);
  const Json& own = config.quantization();
  // If --config names a quantizer's file, all of it is settings and none is a model's config.
  if (!own.members().empty() && !(config.named_by_user && !files_found_.empty())) {
    documents_.push_back(settings_.emplace_back(Settings{&own, config.path}));
    if (own["quantization"].is_object()) settings_.push_back({&own["quantization"], config.path});
    if (const Json& twin = config.model["quantization"]; twin.is_object() && &twin != &own)
      documents_.push_back({&twin, config.path});
  }
  std::ranges::move(fallbacks, std::back_inserter(settings_));
  declared = !settings_.empty();
}

const Json* Description::find_settings_file(const SettingsFile& kind, std::string& path) const {
  for (const Config::QuantizerFile& file : config.quantizer_files) {
    if (file.path.filename() != kind.name) continue;
    path = file.path.string();
    return &file.json;
  }
  // The file that --config names may be a quantizer's, under any name.
  const Json& json = config.model;
  if (!config.named_by_user || !files_found_.empty() || !json.is_object() ||
      json.has("quantization_config"))
    return nullptr;
  path = config.path;
  const bool is_one =
      Path(path).filename() == kind.name ||
      std::ranges::any_of(kind.telltale_keys, [&](auto key) { return json.has(key); });
  return is_one ? &json : nullptr;
}

void Description::find_method() {
  method = word("quant_method");
  const auto is_implied = [&](const Family& each) {
    return std::ranges::any_of(each.method_keys,
                               [&](auto key) { return !setting(key).is_null(); }) ||
           (!each.method_keys.empty() && std::ranges::any_of(each.settings_files, [&](auto& file) {
             return has_settings_file(file.name);
           }));
  };
  for (const Family& each : families()) {
    if (method.empty() && is_implied(each)) method = each.methods.front();
    if (std::ranges::any_of(each.methods, [&](auto name) { return matches_stars(method, name); })) {
      family = &each;
      return;
    }
  }
}

const Json& Description::setting(std::string_view key, std::string_view other_spelling) const {
  static const Json null;
  for (const auto& [json, file] : settings_) {
    if (const Json& value = (*json)[key]; !value.is_null()) return value;
    if (!other_spelling.empty() && !(*json)[other_spelling].is_null())
      return (*json)[other_spelling];
  }
  return null;
}

std::string_view Description::metadata_value(std::string_view key) const {
  const auto found = metadata.find(key);
  return found == metadata.end() ? std::string_view() : found->second;
}

bool Description::has(bool Architecture::*trait) const {
  return std::ranges::any_of(architectures_, trait);
}

const ExpertLayout* Description::expert_layout() const {
  if (architecture.text_experts && model_type.ends_with("_text")) return architecture.text_experts;
  const auto found = std::ranges::find_if(architectures_, &Architecture::experts);
  return found == architectures_.end() ? nullptr : (*found)->experts;
}

const std::shared_ptr<const Schema>& Description::schema() const {
  if (!schema_) schema_ = Schema::of(config.model, weights.tensors.size());
  return *schema_;
}

bool Description::is_conv1d(std::string_view module) const {
  if (schema() && schema()->has_conv1d()) {
    if (const WantedTensor* wanted = schema()->target_of(std::string(module) + ".weight"))
      return wanted->role == WantedTensor::Role::conv1d;
  }
  return has(&Architecture::has_conv1d) && is_conv1d_name(module);
}

Location Description::location() const {
  if (!config.files.empty()) return {config.files.front().string()};
  return {weights.shards.empty() ? "" : weights.shards.front().file->path()};
}

void Description::add_block_size(std::string_view key, const Json& size) {
  if (!size.is_set()) return;
  const std::string text = lowercase(size.string());
  const auto sides = split(text, 'x');
  if (size.items().size() == 2) {
    add_block_size(key, size.items()[0], size.items()[1]);
  } else if (sides.size() == 2) {
    add_block_size(key, Json(std::string(sides[0])), Json(std::string(sides[1])));
  } else {
    bad_block_size = fmt::format("{} is {}", key, size.text());
  }
}

void Description::add_block_size(std::string_view key, const Json& rows, const Json& columns) {
  if (rows.count() && columns.count()) {
    block_sizes.push_back({*rows.count(), *columns.count()});
  } else if (!rows.is_null() || !columns.is_null()) {
    bad_block_size = fmt::format("{} is {} by {}", key, rows.text(), columns.text());
  }
}

std::optional<u64> stated_count(const Json& value, std::string_view key) {
  const bool none = !value.is_set() || value.number() == -1 || value.string() == "-1";
  if (!none && !value.count()) fail_misstated(value, key, "a count");
  return value.count();
}

std::optional<bool> stated_flag(const Json& value, std::string_view key) {
  if (value.is_null() || value.boolean()) return value.boolean();
  const std::string word = value.number() ? value.text() : lowercase(value.string());
  if (!is_one_of(word, {"true", "false", "1", "0"})) fail_misstated(value, key, "true or false");
  return word == "true" || word == "1";
}

std::string stated_word(const Json& value, std::string_view key) {
  if (value.is_set() && value.string().empty()) fail_misstated(value, key, "a name");
  return lowercase(value.string());
}

bool is_quantizer_metadata(std::string_view key, const Metadata& metadata) {
  const auto entry = metadata.find(key);
  return std::ranges::any_of(families(), [&](const Family& family) {
    if (family.is_own_metadata && entry != metadata.end() &&
        family.is_own_metadata(entry->second, metadata))
      return true;
    return std::ranges::any_of(family.metadata_keys, [&](const MetadataKey& known) {
      return matches_stars(key, known.pattern) &&
             (known.beside.empty() || metadata.contains(known.beside));
    });
  });
}

}  // namespace unquant
