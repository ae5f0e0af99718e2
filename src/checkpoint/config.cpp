#include "checkpoint/config.h"

#include <deque>

#include "checkpoint/file_names.h"
#include "io/input.h"

namespace unquant {
namespace {

constexpr std::string_view modelopt_file = "hf_quant_config.json";

Json read_object(const Path& path, Config& config, Findings& findings) {
  config.files.push_back(path);
  try {
    Json json = Json::parse(read_text_file(path), path.string());
    if (json.is_object()) return json;
    findings.add(Code::bad_config, {path.string()}, "a config must be a JSON object");
  } catch (const Error& error) {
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

const Json& Config::setting(std::string_view key, std::string_view other_spelling) const {
  const auto in = [&](const Json& source) -> const Json& {
    return other_spelling.empty() ? source[key] : source[key].otherwise(source[other_spelling]);
  };
  return in(quantizer).otherwise(in(quantization())).otherwise(in(modelopt["quantization"]));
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

Config read_config_folder(const Path& folder, std::string_view stem, Findings& findings) {
  // A folder can hold Mistral's native weights beside the Hugging Face ones, each with its config.
  const bool native = stem == "consolidated";
  Config config;
  for (const char* name :
       {native ? "params.json" : "config.json", native ? "config.json" : "params.json",
        "quantize_config.json", "quant_config.json", "quantization_config.json",
        "hf_quant_config.json"}) {
    if (!is_file(folder / name)) continue;
    Json json = read_object(folder / name, config, findings);
    if (name == modelopt_file) {
      config.modelopt = std::move(json);
    } else if (is_quantizer_file(name)) {
      if (config.quantizer.is_null()) config.quantizer = std::move(json);
    } else if (config.path.empty()) {
      config.path = (folder / name).string();
      config.model = std::move(json);
    }
  }
  return config;
}

Config read_config_file(const Path& path, Findings& findings) {
  Config config;
  config.path = path.string();
  config.model = read_object(path, config, findings);
  // It may be a side file under any name. Those are nothing but settings.
  const Json& json = config.model;
  const std::string name = path.filename().string();
  if (json.has("quantization_config")) return config;
  if (name == modelopt_file || json.has("producer")) {
    config.modelopt = json;
  } else if (is_quantizer_file(name) || json.has("quant_method") || json.has("bits") ||
             json.has("w_bit")) {
    config.quantizer = json;
  }
  return config;
}

}  // namespace unquant
