// Formats that are known but not decoded. Copying them through would give a broken model.
#include <array>

#include "formats/families.h"

namespace unquant {
namespace {

struct Telltale {
  std::string_view suffix;
  std::string_view format;
  std::string_view sibling{};  ///< Must be there too, where the suffix alone is a common word.
};

constexpr std::array telltales = std::to_array<Telltale>({
    {".trellis", "EXL3"},
    {".W_q", "HQQ"},
    {".codebooks", "AQLM", ".codes"},
    {".weight._data", "quanto"},
    {".weight._data._data", "quanto"},
    {".weight:qdata", "torchao"},
    {"._weight_qdata", "torchao"},
    {".qweight", "SVDQuant", ".wscales"},
    {".weight", "NVFP4 with SVDQuant", ".svdquant_lora_a"},
    {".weight", "a run-time input rotation", ".input_rotation"},
    {".B", "Marlin", ".s"},
    {".weight_packed", "Marlin 2:4", ".scale_packed"},
    {".bitmask", "a sparse format", ".compressed"},
});

std::string unsupported_compressed_tensors(const Description& about) {
  const auto known = [](std::string_view format) {
    return is_one_of(format, {"", "dense", "float-quantized", "naive-quantized", "int-quantized",
                              "pack-quantized", "mixed-precision", "nvfp4-pack-quantized",
                              "mxfp4-pack-quantized", "mxfp8-quantized"});
  };
  const Config& config = about.config;
  if (!known(about.word("format")))
    return "the compressed-tensors format " + quote(about.word("format"));
  for (const auto& [name, group] : config.setting("config_groups").members()) {
    if (!known(group["format"].string()))
      return "the compressed-tensors format " + quote(group["format"].string());
  }
  const std::string_view sparsity = config.setting("sparsity_config")["format"].string();
  if (!is_one_of(sparsity, {"", "dense"})) return "the sparse format " + quote(sparsity);
  for (const auto& [name, group] : config.setting("transform_config")["config_groups"].members()) {
    for (const Json& use : group["apply"].items()) {
      const std::string_view location = use["location"].string();
      if (is_one_of(location, {"weight_input", "weight_output"})) continue;
      return fmt::format("a run-time transform (transform_config, at {})", quote(location));
    }
  }
  return {};
}

std::string unsupported_quark(const Description& about) {
  const auto check = [](const Json& layer) -> std::string {
    const Json& weight = layer["weight"];
    const std::string_view dtype = weight["dtype"].string();
    if (dtype.starts_with("fp6")) return "MXFP6";
    if (!weight.items().empty()) return "Quark's two-stage weights";
    return dtype.empty() || dtype.starts_with("fp8") || dtype == "fp4" ? ""
                                                                       : "Quark's " + quote(dtype);
  };
  std::string reason = check(about.config.setting("global_quant_config"));
  for (const auto& [name, layer] : about.config.setting("layer_quant_config").members()) {
    if (reason.empty()) reason = check(layer);
  }
  return about.stored_dense ? "" : reason;
}

std::string unsupported_gptq_or_awq(const Description& about) {
  const Config& config = about.config;
  for (const std::string& format : {about.word("checkpoint_format"), about.word("format"),
                                    std::string(about.metadata_value("gptq_checkpoint_format"))}) {
    if (!is_one_of(format, {"", "gptq", "gptq_v2", "gptq_p", "gemm"}))
      return "the layout " + quote(format);
  }
  if (config.setting("is_marlin_format").boolean() == true) return "Marlin";
  const std::string version = about.word("version");
  if (is_one_of(version, {"gemv", "gemv_fast", "gemvfast", "marlin"}) ||
      about.word("backend") == "llm-awq") {
    return "AWQ " + quote(version);
  }
  if (about.method == "awq" && config.setting("bits").count().value_or(4) != 4)
    return "AWQ at other than 4 bits";
  for (const char* key : {"rotation", "rotation_config", "spinquant_config"}) {
    if (!config.setting(key).is_null()) return fmt::format("a run-time transform ({})", key);
  }
  if (!is_one_of(about.word("packing_format"),
                 {"", "auto_round", "auto_round:auto_gptq", "auto_round:gptq",
                  "auto_round:gptqmodel", "auto_round:auto_awq", "auto_round:awq"})) {
    return "auto-round's " + quote(about.word("packing_format"));
  }
  if (const std::string type = about.word("data_type"); !type.empty() && !type.starts_with("int")) {
    return "auto-round's data type " + quote(type);
  }
  if (config.setting("act_bits").count().value_or(16) <= 8)
    return "auto-round with quantized activations";
  return {};
}

}  // namespace

std::string unsupported_config(const Description& about) {
  if (contains(about.metadata_value("quantization_config"), "svdquant")) return "SVDQuant";
  if (about.metadata.contains("tensor_names")) return "torchao";
  const std::string& method = about.method;
  if (method == "compressed-tensors") return unsupported_compressed_tensors(about);
  if (method == "quark") return unsupported_quark(about);
  if (is_one_of(method, {"", "gptq", "awq", "auto-round", "auto_round"}))
    return unsupported_gptq_or_awq(about);
  if (method.starts_with("modelopt")) {
    const std::string algorithm = about.word("quant_algo");
    const bool known =
        !contains(algorithm, "svd") && !contains(algorithm, "int") && algorithm != "w4a8_awq";
    return known ? "" : "ModelOpt's " + quote(about.config.setting("quant_algo").string());
  }
  if (is_one_of(method, {"fp8", "fbgemm_fp8", "mxfp4", "mxfp8", "exl2", "bitsandbytes",
                         "bitsandbytes_4bit", "bitsandbytes_8bit"}))
    return {};
  return "the quantization method " + quote(method);
}

void recognize_unsupported(Module& module) {
  const std::string_view name = module.codes.name;
  for (const Telltale& telltale : telltales) {
    if (name.empty() || name.back() != telltale.suffix.back() || !name.ends_with(telltale.suffix))
      continue;
    const std::string_view prefix = name.substr(0, name.size() - telltale.suffix.size());
    if (!telltale.sibling.empty() && !module.peek(prefix, telltale.sibling)) continue;
    module.begin(fmt::format("{}.weight", prefix));
    module.refuse(Code::unsupported, "it uses {}, which is not supported", telltale.format);
  }
  const auto prefix = module.description().comfy ? module.prefix(".weight") : std::nullopt;
  const std::string format = prefix ? module.comfy_format(*prefix) : "";
  if (!is_one_of(format, {"", "float8_e4m3fn", "float8_e5m2", "mxfp8", "nvfp4"})) {
    module.begin(module.codes.name);
    module.refuse(Code::unsupported, "ComfyUI's format {} is not supported", quote(format));
  }
}

void recognize_unknown_packing(Module& module) {
  const StoredTensor& codes = module.codes;
  for (const char* suffix : {".qweight", ".q_weight", ".weight_packed"}) {
    const auto prefix = codes.name.ends_with(suffix) ? module.prefix(suffix) : std::nullopt;
    if (!prefix) continue;
    module.begin(*prefix + ".weight");
    if (codes.name.ends_with("_packed")) module.require(*prefix, ".weight_scale");
    module.refuse(Code::unsupported, "no known format packs a weight as {} {}", quote(codes.name),
                  codes.type_text());
  }

  const bool packed_type = is_integer(codes.dtype) || dtype_bits(codes.dtype) < 8;
  const auto prefix = packed_type && codes.rank() >= 2 ? module.prefix(".weight") : std::nullopt;
  if (!prefix) return;
  for (const char* sibling :
       {".weight_scale", ".weight_scale_inv", ".scale_weight", ".scales", ".scale"}) {
    if (!module.peek(*prefix, sibling)) continue;
    module.begin(codes.name);
    const StoredTensor* scale = module.take(*prefix, sibling);
    module.refuse(Code::unsupported,
                  "no known format has codes of {} with {} {}; is its config missing?",
                  codes.type_text(), quote(scale->name), scale->type_text());
  }
  if (dtype_bits(codes.dtype) <= 32 &&
      (module.description().declared || !module.comfy_format(*prefix).empty())) {
    module.begin(codes.name);
    module.refuse(Code::missing_part, "it is packed as {}, but has no scale; is a shard missing?",
                  codes.type_text());
  }
}

}  // namespace unquant
