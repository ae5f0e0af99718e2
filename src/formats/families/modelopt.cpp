// NVIDIA's Model Optimizer, which writes FP8, MXFP8, MXFP4 and NVFP4 under their common names.
//
//   hf_quant_config.json   {"producer": ..., "quantization": {"quant_algo": ...}}; it may be the
//   only config P.pre_quant_scale      [K], optional: multiplies the layer's input, so W[n,k] *=
//   pre_quant_scale[k]
//
// Defined by NVIDIA/Model-Optimizer, modelopt/torch/export/quant_utils.py.
#include "formats/weight.h"

namespace unquant::modelopt {
namespace {

constexpr std::string_view settings_file = "hf_quant_config.json";

bool is_its_method(const Description& about) { return about.method.starts_with("modelopt"); }

void describe(Description& about, Findings& /*findings*/) {
  if (about.method != "modelopt") return;
  about.stored_dense |=
      about.word("quant_algo").empty() && !about.word("kv_cache_quant_algo").empty();
}

std::string refusal(const Description& about) {
  if (!is_its_method(about)) return {};
  const std::string algorithm = about.word("quant_algo");
  const bool known =
      !contains(algorithm, "svd") && !contains(algorithm, "int") && algorithm != "w4a8_awq";
  return known ? "" : "ModelOpt's " + quote(about.setting("quant_algo").string());
}

/// Repacks keep another `quant_method`, and files for diffusion models say it in their header.
bool wrote_nvfp4(const Description& about) {
  return is_its_method(about) || about.has_settings_file(settings_file) ||
         about.setting("quant_algo").is_set() || about.setting("moe_quant_algo").is_set() ||
         about.metadata_value("quantization") == "nvfp4";
}

void describe_layer(const Scope& scope, std::string_view /*module*/, LayerSpec& spec) {
  const std::string_view assumed = scope.options.assumed("nvfp4");
  const bool disputed = spec.labelled || !scope.about.layer_labels.is_null();
  if (assumed.empty() ? !disputed && wrote_nvfp4(scope.about) : assumed == "modelopt")
    spec.nvfp4 = {.producer = "ModelOpt"};
}

void fold_input_scale(Weight& weight, std::string_view module) {
  const StoredTensor* factors = weight.take(module, ".pre_quant_scale");
  if (!factors) return;
  weight.expect(*factors, is_dense_float, {weight.shape.empty() ? 1 : weight.shape.back()});
  if (weight.recipe.columns != factors->elements())
    weight.refuse(Code::unsupported, "pre_quant_scale cannot be folded into this layout");
  weight.recipe.format += ", pre_quant_scale folded in";
  weight.recipe.add_vector(Role::column_factor, *factors);
}

}  // namespace

Family family() {
  return {
      .name = "ModelOpt",
      .summary = "FP8, MXFP8, MXFP4 and NVFP4",
      .methods = {"modelopt", "modelopt*"},
      .method_keys = {"quant_algo"},
      .settings_files = {{settings_file, "quantization", false, {"producer"}}},
      .metadata_keys = {{"quantization_config"}},
      .parts = {"pre_quant_scale"},
      .input_scalings = {".pre_quant_scale"},
      .assumptions = {"nvfp4=modelopt"},
      .describe = describe,
      .refusal = refusal,
      .describe_layer = describe_layer,
      .amend = fold_input_scale,
  };
}

}  // namespace unquant::modelopt
