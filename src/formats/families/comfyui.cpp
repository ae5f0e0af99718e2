// ComfyUI's single files, which label each quantized layer with its format.
//
//   __metadata__._quantization_metadata   JSON: {"layers": {P: {"format": ...}}}
//   P.comfy_quant                         U8: one layer's JSON, if the header has none for it
//   scaled_fp8                            an older marker, which goes with P.scale_weight
//
// The formats are FP8, MXFP8 and NVFP4 as others store them, except that block scales are swizzled
// and NVFP4 has its high nibble first.
//
// Defined by Comfy-Org/ComfyUI, comfy/ops.py, and comfy-kitchen, backends/eager/quantization.py.
#include "formats/descriptors.h"
#include "formats/weight.h"

namespace unquant::comfyui {
namespace {

constexpr Nvfp4Layout nvfp4_layout{
    .producer = "ComfyUI", .high_nibble_first = true, .swizzled_scales = true};

bool is_marker(std::string_view name) {
  return ends_with_any(name, {"scaled_fp8", ".comfy_quant"});
}

void describe(Description& about, Findings& findings) {
  if (const auto text = about.metadata_value("_quantization_metadata"); !text.empty()) {
    about.labels_layers = true;
    const std::string& file = about.weights.shards.front().file->path();
    try {
      about.layer_labels = Json::parse(std::string(text), file)["layers"];
    } catch (const Error& error) {
      findings.add(Code::bad_layout, {file}, "_quantization_metadata holds {}", error.what());
    }
  }
  for (const StoredTensor* tensor :
       std::span(about.weights.tensors).first(about.weights.model_count))
    about.labels_layers |= is_marker(tensor->name);
}

/// What the header, or else a marker, says of `module`; null if neither does.
Json find_label(const Description& about, std::string_view module) {
  if (!about.labels_layers) return {};
  // Files are repacked with and without these in the tensors' names, and the metadata left as is.
  const Json& labels = about.layer_labels;
  const Json* label = &labels[module];
  for (const std::string_view outer :
       {"model.diffusion_model.", "diffusion_model.", "transformer.", "net."}) {
    if (!label->is_null() || labels.is_null()) break;
    label = module.starts_with(outer) ? &labels[module.substr(outer.size())]
                                      : &labels[fmt::format("{}{}", outer, module)];
  }
  if (!label->is_null()) return *label;
  const StoredTensor* marker = about.weights.find(fmt::format("{}.comfy_quant", module));
  return marker ? read_json(*marker) : Json();
}

std::string_view format_of(const Json& label) { return label["format"].otherwise(label).string(); }

void describe_layer(const Scope& scope, std::string_view module, LayerSpec& spec) {
  const Json label = find_label(scope.about, module);
  const std::string_view format = format_of(label);
  spec.labelled = !format.empty();
  if (is_one_of(format, {"float8_e4m3fn", "mxfp8"})) spec.fp8_element = DType::F8_E4M3;
  if (format == "float8_e5m2") spec.fp8_element = DType::F8_E5M2;
  spec.swizzled_mx_scales = format == "mxfp8";

  // Another exporter writes these labels too, beside this key, and does not keep to the layout.
  const bool exported = scope.about.metadata.contains("quantization_config");
  const std::string_view assumed = scope.options.assumed("nvfp4");
  if (assumed.empty() ? format == "nvfp4" && !exported : assumed == "comfy")
    spec.nvfp4 = nvfp4_layout;
}

void refuse_other_formats(Weight& weight) {
  const auto module = weight.about().labels_layers ? weight.module(".weight") : std::nullopt;
  if (!module) return;
  const Json label = find_label(weight.about(), *module);
  if (is_one_of(format_of(label), {"", "float8_e4m3fn", "float8_e5m2", "mxfp8", "nvfp4"})) return;
  weight.begin(weight.codes().name);
  weight.refuse(Code::unsupported, "ComfyUI's format {} is not supported", quote(format_of(label)));
}

}  // namespace

Family family() {
  return {
      .name = "ComfyUI",
      .summary = "scaled FP8, MXFP8 and NVFP4",
      .metadata_keys = {{"_quantization_metadata"}},
      .parts = {"scale_weight"},
      .run_time_extras = {"comfy_quant"},
      .assumptions = {"nvfp4=comfy"},
      .describe = describe,
      .describe_layer = describe_layer,
      .recognize = refuse_other_formats,
      .is_run_time_extra = [](const Scope&,
                              const StoredTensor& tensor) { return is_marker(tensor.name); },
  };
}

}  // namespace unquant::comfyui
