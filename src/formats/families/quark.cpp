// AMD's Quark, which writes FP8 and MXFP4 under their common names.
//
// The config gives each weight a spec (dtype, qscheme, block_size and so on): the one in
// `global_quant_config`, unless `layer_quant_config` has one for its module.
//
// Defined by amd/Quark, quark/torch/export/.
#include "formats/weight.h"

namespace unquant::quark {
namespace {

void for_each_layer_config(const Description& about, const auto& visit) {
  visit(about.setting("global_quant_config"));
  for (const auto& [pattern, layer] : about.setting("layer_quant_config").members()) visit(layer);
}

void describe(Description& about, Findings& /*findings*/) {
  for_each_layer_config(about, [&](const Json& layer) {
    about.add_block_size("block_size", layer["weight"]["block_size"]);
  });
  about.stored_dense |= about.setting("export")["weight_format"].string() == "fake_quantized";
}

std::string weight_refusal(const Json& weight) {
  const std::string_view dtype = weight["dtype"].string();
  if (dtype.starts_with("fp6")) return "MXFP6";
  if (!weight.items().empty()) return "Quark's two-stage weights";
  return dtype.empty() || dtype.starts_with("fp8") || dtype == "fp4" ? ""
                                                                     : "Quark's " + quote(dtype);
}

std::string refusal(const Description& about) {
  std::string reason;
  if (about.method != "quark" || about.stored_dense) return reason;
  for_each_layer_config(about, [&](const Json& layer) {
    if (reason.empty()) reason = weight_refusal(layer["weight"]);
  });
  return reason;
}

void describe_layer(const Scope& scope, std::string_view /*module*/, LayerSpec& spec) {
  if (scope.about.method == "quark" && scope.options.assumed("nvfp4").empty())
    spec.nvfp4_refusal = "Quark's NVFP4 is not supported: its global scale is unverified";
}

}  // namespace

Family family() {
  return {
      .name = "Quark",
      .summary = "FP8 and MXFP4",
      .methods = {"quark"},
      .describe = describe,
      .refusal = refusal,
      .describe_layer = describe_layer,
  };
}

}  // namespace unquant::quark
