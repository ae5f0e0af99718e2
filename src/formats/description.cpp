#include "formats/description.h"

#include <algorithm>

namespace unquant {
namespace {

std::string method_of(const Config& config) {
  std::string method = lowercase(config.setting("quant_method").string());
  if (method == "sparseml") return "compressed-tensors";  // Its first name.
  if (!method.empty()) return method;
  const auto has = [&](std::string_view key) { return !config.setting(key).is_null(); };
  if (!config.modelopt.is_null() || has("quant_algo")) return "modelopt";
  if (has("load_in_4bit") || has("load_in_8bit")) return "bitsandbytes";
  if (has("qformat_weight")) return "fp8";
  if (has("config_groups") || has("sparsity_config")) return "compressed-tensors";
  return "";
}

void add_block_size(std::vector<BlockSize>& sizes, const Json& rows, const Json& columns) {
  if (rows.count() && columns.count()) sizes.push_back({*rows.count(), *columns.count()});
}

void add_block_size(std::vector<BlockSize>& sizes, const Json& pair) {
  if (pair.items().size() == 2) add_block_size(sizes, pair.items()[0], pair.items()[1]);
  // Early compressed-tensors wrote "128x128".
  const std::string_view text = pair.string();
  const auto rows = parse_count(text.substr(0, text.find('x'))).value_or(0);
  const auto columns = parse_count(text.substr(text.find('x') + 1)).value_or(0);
  if (rows > 0 && columns > 0) sizes.push_back({rows, columns});
}

std::vector<BlockSize> block_sizes_of(const Description& about) {
  const Config& config = about.config;
  std::vector<BlockSize> sizes;
  add_block_size(sizes, config.setting("weight_block_size"));
  add_block_size(sizes, config.setting("block_size_out"), config.setting("block_size_in"));
  add_block_size(sizes, config.setting("global_quant_config")["weight"]["block_size"]);
  for (const auto& [layer, quark] : config.setting("layer_quant_config").members()) {
    add_block_size(sizes, quark["weight"]["block_size"]);
  }
  for (const Json* scheme : about.weight_schemes) {
    if ((*scheme)["num_bits"].count() != 8 || (*scheme)["type"].string() == "int") continue;
    add_block_size(sizes, (*scheme)["block_structure"]);
    // ModelOpt's groups are MXFP8, which explains itself and must not displace the default block.
    if (about.method != "modelopt") add_block_size(sizes, Json::of(1.0), (*scheme)["group_size"]);
  }
  std::ranges::sort(sizes);
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  return sizes;
}

}  // namespace

Description::Description(const WeightSet& weights, Findings& findings)
    : config(weights.config),
      metadata(weights.metadata()),
      method(method_of(config)),
      model_type(config.model["model_type"].string()) {
  declared = !config.quantization().members().empty() || !config.quantizer.is_null() ||
             !config.modelopt.is_null();
  for (const auto& [name, group] : config.setting("config_groups").members()) {
    if (group["weights"].is_object()) weight_schemes.push_back(&group["weights"]);
    partly_dense |= group["format"].string() == "dense";
  }
  block_sizes = block_sizes_of(*this);
  model_types.push_back(config.model["model_type"].string());
  for (const auto& [key, part] : config.model.members()) {
    if (part.has("model_type")) model_types.push_back(part["model_type"].string());
  }

  const bool cache_only = method == "modelopt"
                              ? word("quant_algo").empty() && !word("kv_cache_quant_algo").empty()
                              : !config.setting("kv_cache_scheme").is_null() &&
                                    weight_schemes.empty() && method == "compressed-tensors";
  stored_dense = cache_only || word("format") == "dense" ||
                 config.setting("export")["weight_format"].string() == "fake_quantized";

  if (const auto text = metadata_value("_quantization_metadata"); !text.empty()) {
    comfy = true;
    const std::string& file = weights.shards.front().file->path();
    try {
      comfy_layers = Json::parse(std::string(text), file)["layers"];
    } catch (const Error& error) {
      findings.add(Code::bad_layout, {file}, "_quantization_metadata holds {}", error.what());
    }
  }
  for (const StoredTensor* tensor : std::span(weights.tensors).first(weights.model_count))
    comfy |= ends_with_any(tensor->name, {"scaled_fp8", ".comfy_quant"});
}

std::string_view Description::metadata_value(std::string_view key) const {
  const auto found = metadata.find(key);
  return found == metadata.end() ? std::string_view() : found->second;
}

bool Description::has_model_type(Words types) const {
  return std::ranges::any_of(model_types, [&](auto type) { return is_one_of(type, types); });
}

std::vector<const Json*> Description::schemes_for(bool floats, u64 bits) const {
  std::vector<const Json*> schemes = weight_schemes;
  std::erase_if(schemes, [&](const Json* scheme) {
    return ((*scheme)["type"].string() == "float") != floats ||
           (bits != 0 && (*scheme)["num_bits"].count().value_or(8) != bits);
  });
  return schemes;
}

const Json& Description::comfy_layer(std::string_view prefix) const {
  // Files are repacked with and without these in the tensors' names, and the metadata left as is.
  const Json* layer = &comfy_layers[prefix];
  for (const std::string_view outer :
       {"model.diffusion_model.", "diffusion_model.", "transformer.", "net."}) {
    if (!layer->is_null() || comfy_layers.is_null()) break;
    layer = prefix.starts_with(outer) ? &comfy_layers[prefix.substr(outer.size())]
                                      : &comfy_layers[fmt::format("{}{}", outer, prefix)];
  }
  return *layer;
}

bool Description::is_conv1d(std::string_view prefix) const {
  return is_one_of(last_component(prefix), {"c_attn", "q_attn", "c_proj", "c_fc", "c_fc2"}) &&
         has_model_type({"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "jais"});
}

bool is_quantizer_metadata(std::string_view key, const Metadata& metadata) {
  if (key == "scale") return metadata.contains("quantization");
  return key.starts_with("gptq_") ||
         is_one_of(key, {"_quantization_metadata", "quantization_config", "quantization",
                         "auto_gptq_version"});
}

}  // namespace unquant
