#include "checkpoint/config.h"

#include <deque>

#include "checkpoint/file_names.h"
#include "io/input.h"

namespace unquant {
namespace {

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

void read_into(Config& config, const Path& path, Findings& findings) {
  Json json = read_object(path, config, findings);
  const std::string name = path.filename().string();
  if (name == "hf_quant_config.json" || json.has("producer")) {
    config.modelopt = std::move(json);
  } else if (is_quantizer_file(name) || json.has("quant_method")) {
    if (config.quantizer.is_null()) config.quantizer = std::move(json);
  } else if (config.path.empty()) {
    config.path = path.string();
    config.model = std::move(json);
  }
}

}  // namespace

const Json& Config::quantization() const {
  return model_setting("quantization_config")
      .otherwise(model_setting("compression_config"))
      .otherwise(model_setting("quantization"));
}

const Json& Config::setting(std::string_view key) const {
  return quantizer[key].otherwise(quantization()[key]).otherwise(modelopt["quantization"][key]);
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
    if (is_file(folder / name)) read_into(config, folder / name, findings);
  }
  return config;
}

Config read_config_file(const Path& path, Findings& findings) {
  Config config;
  read_into(config, path, findings);
  // Old GPTQ and AWQ side files are nothing but settings.
  if (config.model.has("bits") || config.model.has("w_bit")) config.quantizer = config.model;
  return config;
}

}  // namespace unquant
