#include "checkpoint/config.h"

#include <deque>

namespace unquant {
namespace {

Json read_object(const Store& store, const Path& path, Config& config, Findings& findings) {
  config.files.push_back(path);
  try {
    Json json = Json::parse(store.read_text(path), path.string());
    if (json.is_object()) return json;
    findings.add(Code::bad_config, {path.string()}, "a config must be a JSON object");
  } catch (const Error& error) {
    rethrow_if_fatal(error);
    findings.add(error.finding());
  }
  return {};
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

}  // namespace unquant
