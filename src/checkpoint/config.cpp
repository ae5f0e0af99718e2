#include "checkpoint/config.h"

#include <fmt/core.h>

#include <deque>

#include "base/text.h"

namespace unquant {
namespace {

Json read_object(const Store& store, const Path& path, Config& config, Findings& findings) {
  config.files.push_back(path);
  return reporting_errors(findings, [&] {
    Json json = Json::parse(store.read_text(path), path.string());
    if (!json.is_object())
      fail(Code::bad_config, {path.string()}, "a config must be a JSON object");
    return json;
  });
}

}  // namespace

const Json& Config::quantization() const {
  const Json* found = &model_setting("quantization_config")
                           .otherwise(model_setting("compression_config"))
                           .otherwise(model_setting("quantization"));
  // Wrappers with code of their own use other names than text_config.
  for (const auto& [key, part] : model.members())
    found = &found->otherwise(part["quantization_config"]);
  return *found;
}

const Json& Config::model_setting(std::string_view key) const {
  return model[key].otherwise(model["text_config"][key]);
}

std::optional<DType> Config::dtype() const {
  for (std::deque<const Json*> queue{&model}; !queue.empty(); queue.pop_front()) {
    const Json& level = *queue.front();
    const std::string_view name = level["dtype"].otherwise(level["torch_dtype"]).string();
    if (!name.empty()) return parse_output_type(name);
    if (level.has("text_config")) queue.push_back(&level["text_config"]);
    for (const auto& [key, value] : level.members()) {
      const bool elsewhere =
          key == "text_config" || key.starts_with("quantization") || key == "compression_config";
      if (value.is_object() && !elsewhere) queue.push_back(&value);
    }
  }
  return std::nullopt;
}

Config read_config_folder(const Store& store, const Path& folder, std::string_view stem,
                          QuantizerFiles quantizer_files, Findings& findings) {
  // A folder can hold Mistral's native weights beside the Hugging Face ones, each with its config.
  const bool native = stem == "consolidated";
  Config config;
  for (const char* name :
       {native ? "params.json" : "config.json", native ? "config.json" : "params.json"}) {
    if (!store.is_file(folder / name)) continue;
    Json json = read_object(store, folder / name, config, findings);
    if (!config.path.empty()) continue;
    config.path = (folder / name).string();
    config.model = std::move(json);
  }
  for (const std::string_view name : quantizer_files) {
    if (!store.is_file(folder / name)) continue;
    Json json = read_object(store, folder / name, config, findings);
    if (!json.is_null()) config.quantizer_files.push_back({folder / name, std::move(json)});
  }
  return config;
}

Config read_config_file(const Store& store, const Path& path, Findings& findings) {
  Config config;
  config.path = path.string();
  config.model = read_object(store, path, config, findings);
  config.named_by_user = true;
  return config;
}

namespace {

/// Larger configs are not compared, since that takes a hundred bytes for each item of an array.
constexpr size_t most_compared_bytes = 4 * MiB;

bool is_type_key(std::string_view key) { return is_one_of(key, {"dtype", "torch_dtype"}); }

bool names_float_type(std::string_view given) {
  const std::string name = lowercase(last_component(given));  // Some write "torch.float16".
  return name.starts_with("float") || name.starts_with("fp") || name == "double" ||
         parse_output_type(name);
}

bool may_hold_config(const Json& value) { return value.is_object() || value.has_nested_objects(); }

bool is_quantization(std::string_view key, const Json& value, bool in_model_config,
                     const ConfigEdit& edit) {
  // Recognition reads a `quantization_config` under a wrapper of any name.
  if (key == "quantization_config" && value.is_object()) return true;
  return in_model_config &&
         (is_one_of(key, {"quantization_config", "compression_config", "quantization"}) ||
          is_among(key, edit.removed_keys));
}

std::string edit_level(const Json& level, bool is_model_config, const ConfigEdit& edit) {
  if (!may_hold_config(level)) return std::string(level.source());
  is_model_config = level.is_object() && (is_model_config || level.has("model_type"));
  return level.edited([&](std::string_view key, const Json& value) -> std::optional<std::string> {
    if (is_quantization(key, value, is_model_config, edit)) return std::nullopt;
    if (is_model_config && edit.dtype && is_type_key(key) && names_float_type(value.string())) {
      const auto old = parse_output_type(value.string());
      if (!(edit.keep_16_bit && old && dtype_bits(*old) == 16))
        return fmt::format(R"("{}")", torch_name(*edit.dtype));
    }
    return edit_level(value, key.ends_with("_config"), edit);
  });
}

/// `dense` and `reference` are both objects, or both arrays.
std::string graft_level(const Json& dense, const Json& reference, bool is_model_config,
                        const ConfigEdit& strip) {
  is_model_config = dense.is_object() && (is_model_config || reference.has("model_type"));

  // The text that replaces `present`, which may be absent, or nothing if `given` changes nothing.
  const auto graft = [&](std::string_view key, const Json& present,
                         const Json& given) -> std::optional<std::string> {
    if (is_quantization(key, given, is_model_config, strip) ||
        (is_model_config && is_type_key(key)))
      return std::string(given.source());
    const bool is_config = key.ends_with("_config");
    if (may_hold_config(given) && (given.is_object() ? present.is_object() : present.is_array()))
      return graft_level(present, given, is_config, strip);
    if (given.is_object() && dense.is_object() &&
        edit_level(given, is_config, strip) != given.source())
      return graft_level(Json::parse("{}", {}), given, is_config, strip);
    return std::nullopt;
  };

  std::vector<std::string> added;
  for (const Json::Member* member : reference.members_in_order()) {
    const auto& [key, given] = *member;
    if (&reference[key] != &given || dense.has(key)) continue;
    if (const auto text = graft(key, {}, given)) added.push_back(std::string(given.lead()) + *text);
  }

  size_t item = 0;
  const auto edit = [&](std::string_view key, const Json& present) {
    std::optional<std::string> text;
    if (dense.is_array()) {
      if (item < reference.items().size()) text = graft(key, present, reference.items()[item++]);
    } else if (&dense[key] == &present) {
      // transformers has renamed `torch_dtype` to `dtype`, and loaders differ on which they read.
      // So where the reference has only the other of the two, this one must agree with it.
      std::string_view source = key;
      if (is_model_config && is_type_key(key) && !reference.has(key))
        source = key == "dtype" ? "torch_dtype" : "dtype";
      if (reference.has(source)) text = graft(key, present, reference[source]);
    }
    return text.value_or(std::string(present.source()));
  };
  return dense.edited(edit, join(added, ","));
}

}  // namespace

std::string with_model_setting(const Json& config, std::string_view key, std::string_view value,
                               bool is_of_whole) {
  const Json& text = config["text_config"];
  if (!text.is_object()) return config.with(key, value);
  std::string edited = config.with("text_config", text.with(key, value));
  return is_of_whole || config.has(key) ? Json::parse(std::move(edited), {}).with(key, value)
                                        : edited;
}

std::string edit_config(const Json& config, const ConfigEdit& edit) {
  return edit_level(config, true, edit);
}

std::string graft_config(const Json& dense, const Json& reference,
                         std::span<const std::string_view> removed_keys) {
  const ConfigEdit strip{std::nullopt, false, removed_keys};
  const Json plain = Json::parse(edit_config(dense, strip), {});
  if (!plain.is_object() || !reference.is_object()) return std::string(plain.source());
  std::string grafted = graft_level(plain, reference, true, strip);
  if (reference.source().size() <= most_compared_bytes && Json::parse(grafted, {}) == reference)
    return std::string(reference.source());
  return grafted;
}

}  // namespace unquant
