// NVIDIA's Model Optimizer, which writes FP8, MXFP8, MXFP4 and NVFP4 under their common names, and
// SGLang's repacks of its files.
//
//   hf_quant_config.json               {"quantization": {"quant_algo": ...}}; may be the only one
//   __metadata__.quantization_config   the config again, from the exporter for diffusion models
//   P.pre_quant_scale                  [K], optional: a factor for each input, and so each column
//   P.*_quantizer._*                   calibration state that was saved by mistake
//
// Defined by NVIDIA/Model-Optimizer, modelopt/torch/export/, and sgl-project/sglang,
// multimodal_gen/runtime/layers/quantization/modelopt_quant.py.
#include <algorithm>

#include "formats/weight.h"
#include "tensor/grids.h"

namespace unquant::modelopt {
namespace {

using Order = Nvfp4Layout::ScaleOrder;

constexpr std::string_view settings_file = "hf_quant_config.json";
constexpr std::string_view header_key = "quantization_config";

bool is_its_method(const Description& about) { return about.method.starts_with("modelopt"); }

void describe(Description& about, Findings& /*findings*/) {
  const std::string algorithm = about.word("quant_algo");
  if (about.method == "modelopt")
    about.stored_dense |= algorithm.empty() && !about.word("kv_cache_quant_algo").empty();
  about.quantizes_every_linear |= is_its_method(about) && algorithm != "mixed_precision";
  if (is_one_of(algorithm, {"fp8", "nvfp4"}) &&
      about.activation_scales == ActivationScales::unstated)
    about.activation_scales = ActivationScales::all_or_none;

  const auto add_group = [&](const Json& layer) {
    const bool fp4 = contains_any(
        lowercase(layer["quant_algo"].string()) + lowercase(layer["moe_quant_algo"].string()),
        {"nvfp4", "mixed_precision"});
    if (fp4 && layer["group_size"].count()) about.fp4_groups.insert(*layer["group_size"].count());
  };
  for (const auto& [settings, file] : about.settings()) {
    add_group(*settings);
    for (const auto& [module, layer] : (*settings)["quantized_layers"].members()) add_group(layer);
  }
}

/// What the whole set says of its NVFP4 layout.
struct StatedLayout {
  std::optional<Nvfp4Layout> explicit_layout;  ///< From SGLang's keys.
  bool exported = false;                       ///< By the exporter for diffusion models.
  bool wrote_nvfp4 = false;

  explicit StatedLayout(const Description& about) : exported(about.metadata.contains(header_key)) {
    // Repacks keep another `quant_method`, and some files for diffusion models have only a header.
    wrote_nvfp4 = is_its_method(about) || about.has_settings_file(settings_file) ||
                  about.setting("quant_algo").is_set() ||
                  about.setting("moe_quant_algo").is_set() ||
                  about.metadata_value("quantization") == "nvfp4";
    const Json header = exported ? parse_header(about) : Json();
    const auto key = [&](std::string_view name) -> const Json& {
      return about.setting(name).otherwise(header[name]);
    };
    const auto swap = stated_flag(key("swap_weight_nibbles"), "swap_weight_nibbles");
    const auto packed_qkv =
        stated_flag(key("checkpoint_uses_packed_qkv"), "checkpoint_uses_packed_qkv");
    const Json& order = key("checkpoint_weight_scale_layout");
    if (!swap && !packed_qkv && order.is_null()) return;
    const std::string word = stated_word(order, "checkpoint_weight_scale_layout");
    if (!is_one_of(word, {"", "linear", "swizzled"}))
      fail(Code::unsupported, {}, "checkpoint_weight_scale_layout is {}, which is not supported",
           order.text());
    explicit_layout = {"SGLang", swap.value_or(packed_qkv.value_or(false)),
                       word == "swizzled" ? Order::swizzled : Order::rows};
  }

  static Json parse_header(const Description& about) {
    try {
      return Json::parse(std::string(about.metadata_value(header_key)), {});
    } catch (const Error& error) {
      fail(Code::bad_layout, {}, "the header's {} holds {}", header_key, error.what());
    }
  }
};

void describe_nvfp4(const Scope& scope, LayerSpec& spec) {
  if (const std::string_view assumed = scope.options.assumed("nvfp4"); !assumed.empty()) {
    if (assumed == "modelopt") spec.nvfp4 = {.producer = "ModelOpt"};
    if (assumed == "tiled") spec.nvfp4 = {.producer = "ModelOpt", .scales = Order::swizzled};
    return;
  }
  const auto& stated = scope.about.derived<StatedLayout>();
  if (stated.explicit_layout) {
    spec.nvfp4 = stated.explicit_layout;
  } else if (stated.wrote_nvfp4 && !spec.labelled && scope.about.layer_labels.is_null()) {
    // The diffusion exporter writes its key if it pads, merges or tiles, but never says which.
    spec.nvfp4 = {.producer = "ModelOpt",
                  .scales = stated.exported ? Order::unstated : Order::rows};
    spec.nvfp4_hint = "if you know, pass --assume nvfp4=modelopt (untiled) or --assume nvfp4=tiled";
  } else if (!scope.about.declared) {
    spec.nvfp4_hint = " (is hf_quant_config.json missing?)";
  }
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

/// The exporter for diffusion models may pad an NVFP4 weight to a multiple of this many rows.
constexpr u64 padded_rows = 16;

/// Enough of the end of a grid for the rows that may be padding, or for its last band of tiles.
u64 tail_bytes(const StoredTensor& scales) {
  return std::min(scales.bytes, swizzle_rows * scales.shape.back());
}

/// Trims padded rows. No file records them, but the quantizer gives no real row a scale of zero.
void trim_padded_rows(Weight& weight) {
  Recipe& recipe = weight.recipe;
  if (!weight.about().metadata.contains(header_key) || recipe.coding.element != Element::e2m1 ||
      !recipe.has(Role::scale_multiplier) || weight.shape.size() != 2 || recipe.units() == 0 ||
      recipe.rows % padded_rows != 0 || recipe.rows != recipe.find(Role::scale)->rows)
    return;
  const Parameter& grid = *recipe.find(Role::scale);
  const StoredTensor& scales = *grid.tensor;
  const u64 start = scales.bytes - tail_bytes(scales);
  const std::string tail = scales.file->read_text(scales.offset + start, scales.bytes - start);
  const auto is_padding = [&](u64 row) {
    for (u64 column = 0; column < grid.columns; ++column) {
      if (tail[cell_offset(grid, 0, row, column) - start] != 0) return false;
    }
    return true;
  };

  u64 padding = 0;
  while (padding < padded_rows && is_padding(recipe.rows - 1 - padding)) ++padding;
  if (padding < padded_rows) weight.shape[0] = recipe.rows -= padding;
}

void amend(Weight& weight, std::string_view module) {
  trim_padded_rows(weight);
  fold_input_scale(weight, module);
}

u64 last_bytes_inspected(const Description& about, const StoredTensor& tensor) {
  const bool is_grid = tensor.dtype == DType::F8_E4M3 && tensor.rank() == 2 &&
                       tensor.name.ends_with(".weight_scale");
  return is_grid && about.metadata.contains(header_key) ? tail_bytes(tensor) : 0;
}

/// P.weight, if `name` is a scale of P.weight_quantizer; or X, for X_weight_quantizer.
std::optional<std::string> weight_of_quantizer_scale(std::string_view name) {
  if (!ends_with_any(name, {"weight_quantizer._scale", "weight_quantizer._double_scale"}))
    return std::nullopt;
  const std::string_view weight = name.substr(0, name.rfind("_quantizer."));
  return strip_suffix(weight, "_weight").value_or(std::string(weight));
}

/// The quantizer's copy of a scale is spare only if the weight has its usual one.
std::optional<std::string> owner_of(const Scope& scope, const StoredTensor& tensor) {
  auto weight = weight_of_quantizer_scale(tensor.name);
  if (!weight || !scope.has_quantized_weights()) return std::nullopt;
  const auto has = [&](std::string_view ending) {
    return scope.weights.position.find(*weight, ending).has_value();
  };
  if (has("_scale") || has("_scale_inv") || has("_weight_scale")) return std::nullopt;
  return weight;
}

bool is_run_time_extra(const Scope& scope, const StoredTensor& tensor) {
  return (tensor.name.ends_with("_quantizer._amax") || weight_of_quantizer_scale(tensor.name)) &&
         scope.has_quantized_weights();
}

}  // namespace

Family family() {
  return {
      .name = "ModelOpt",
      .summary = "FP8, MXFP8, MXFP4 and NVFP4",
      .methods = {"modelopt", "modelopt*"},
      .method_keys = {"quant_algo"},
      .keys =
          {
              .read = {"quantization", "quant_algo", "moe_quant_algo", "exclude_modules",
                       "swap_weight_nibbles", "checkpoint_weight_scale_layout",
                       "checkpoint_uses_packed_qkv"},
              .tables = {"quantized_layers"},
              .harmless = {"producer", "has_zero_point", "pre_quant_scale", "modelopt_quant_config",
                           "model", "packed_modules_mapping"},
              .refused = {"packing", "lora_rank"},
              .values = {{{"quant_algo", "moe_quant_algo"},
                          {"fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "fp8_pb_real",
                           "fp8_block_scales", "mxfp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8",
                           "w4a8_mxfp4_mxfp8", "nvfp4", "nvfp4_awq", "w4a16_nvfp4",
                           "w4a8_nvfp4_fp8", "mixed_precision", "no_quant"}},
                         {{"checkpoint_weight_scale_layout"}, {"linear", "swizzled"}}},
          },
      .settings_files = {{settings_file, "quantization", false, {"producer"}}},
      .metadata_keys = {{header_key}},
      .parts = {"pre_quant_scale"},
      .input_scalings = {".pre_quant_scale"},
      .assumptions = {"nvfp4=modelopt", "nvfp4=tiled"},
      .describe = describe,
      .last_bytes_inspected = last_bytes_inspected,
      .describe_nvfp4 = describe_nvfp4,
      .amend = amend,
      .owner_of = owner_of,
      .is_run_time_extra = is_run_time_extra,
  };
}

}  // namespace unquant::modelopt
