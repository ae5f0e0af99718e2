// AMD's Quark, which writes FP8, MXFP4, NVFP4 and AWQ under their common names.
//
// The config gives each weight a spec: that of the first glob in `layer_quant_config` that matches
// its module, else that of `Linear` in `layer_type_quant_config`, else `global_quant_config`. Only
// the spec tells these from the usual layouts:
//
//   fp4, scale_format e5m3       the U8 scales are unsigned E5M3, one for each `group_size`
//   fp8, per_channel, ch_axis 1  a scale for each column, also in a square matrix
//   [fp4, then fp8_e4m3]         NVFP4, with the low nibble first and plain scales
//
// Defined by amd/Quark, quark/torch/export/.

#include "formats/weight.h"

namespace unquant::quark {
namespace {

void for_each_layer_config(const Description& about, const auto& visit) {
  visit(about.setting("global_quant_config"));
  for (const char* table : {"layer_quant_config", "layer_type_quant_config"}) {
    for (const auto& [name, layer] : about.setting(table).members()) visit(layer);
  }
}

std::string word(const Json& spec, std::string_view key) { return stated_word(spec[key], key); }

/// A spec may be a list of stages, of which the first quantizes the weight.
const Json& first_stage(const Json& spec) {
  return spec.items().empty() ? spec : spec.items().front();
}

bool is_nvfp4(const Json& spec) {
  const auto stages = spec.items();
  return stages.size() == 2 && word(stages[0], "dtype") == "fp4" &&
         word(stages[1], "dtype") == "fp8_e4m3" && stages[1]["is_scale_quant"].is_set();
}

void describe(Description& about, Findings& /*findings*/) {
  for_each_layer_config(about, [&](const Json& layer) {
    const Json& spec = first_stage(layer["weight"]);
    about.add_block_size("block_size", spec["block_size"]);
    if (layer["weight"].items().size() == 2 && spec["group_size"].count())
      about.fp4_groups.insert(*spec["group_size"].count());
  });
  about.stored_dense |=
      lowercase(about.setting("export")["weight_format"].string()) == "fake_quantized";
}

std::string layer_refusal(const Json& layer) {
  const Json& stages = layer["weight"];
  if (stages.is_array() && stages.is_set() && !is_nvfp4(stages))
    return "Quark's staged weight with " + quote(word(stages.items().back(), "dtype"));
  const Json& spec = first_stage(stages);
  const std::string dtype = word(spec, "dtype");
  if (dtype.starts_with("fp6")) return "MXFP6";
  if (!dtype.empty() && !dtype.starts_with("fp8") && dtype != "fp4")
    return "Quark's " + quote(dtype);
  if (word(spec, "qscheme") == "per_group" &&
      (spec["ch_axis"].number() == 0 || spec["ch_axis"].number() == -2))
    return "Quark's per_group with ch_axis 0";
  if (word(spec, "scale_format") == "e5m3" && dtype != "fp4")
    return "Quark's scale_format e5m3 with " + quote(dtype);
  if (layer["bias"].is_set() && !word(layer["bias"], "dtype").starts_with("fp8"))
    return "Quark's quantized bias, unless FP8,";
  return {};
}

/// R1 and R2 are folded into the weights unless R1 is online, and R3 cancels out.
std::string algorithm_refusal(const Json& algorithm) {
  const std::string name = lowercase(algorithm["name"].string());
  if (name == "svdquant") return "SVDQuant (algo_config)";
  if (!is_one_of(name, {"rotation", "quarot"})) return {};
  const bool online = stated_flag(algorithm["online_r1_rotation"], "online_r1_rotation") == true ||
                      stated_flag(algorithm["r4"], "r4").value_or(name == "quarot");
  return online ? fmt::format("a run-time rotation ({} in algo_config)", name) : "";
}

std::string refusal(const Description& about) {
  const Json& algorithms = about.setting("algo_config");
  std::string reason = algorithm_refusal(algorithms);
  for (const Json& algorithm : algorithms.items()) {
    if (reason.empty()) reason = algorithm_refusal(algorithm);
  }
  if (!reason.empty() || about.stored_dense) return reason;
  if (about.method == "awq" && about.setting("pack_method").is_set()) {
    if (about.word("pack_method") == "order") return "Quark's AWQ with pack_method 'order'";
    if (stated_flag(about.setting("zero_point"), "zero_point") == false)
      return "Quark's signed AWQ (zero_point is false)";
  }
  if (about.method != "quark") return {};
  for_each_layer_config(about, [&](const Json& layer) {
    if (reason.empty()) reason = layer_refusal(layer);
  });
  return reason;
}

/// Finds a module's spec. Some configs name thousands of modules, so only true globs are searched.
class LayerConfigs {
 public:
  explicit LayerConfigs(const Description& about)
      : named_(about.setting("layer_quant_config")),
        fallback_(about.setting("layer_type_quant_config")["Linear"].otherwise(
            about.setting("global_quant_config"))) {
    for (const Json::Member* entry : named_.members_in_order()) {
      const bool counts = &named_[entry->first] == &entry->second;
      if (counts && entry->first.find_first_of("*?[") != std::string::npos) globs_.push_back(entry);
    }
  }

  const Json& weight_spec(std::string_view module) const {
    const Json& exact = named_[module];
    for (const Json::Member* glob : globs_) {
      if (!exact.is_null() && exact.precedes(glob->second)) break;
      if (matches_glob(std::string(module), glob->first)) return glob->second["weight"];
    }
    return exact.otherwise(fallback_)["weight"];
  }

 private:
  const Json& named_;
  const Json& fallback_;
  std::vector<const Json::Member*> globs_;
};

void describe_layer(const Scope& scope, std::string_view module, LayerSpec& spec) {
  const Json& weight = scope.about.derived<LayerConfigs>().weight_spec(module);
  if (weight.is_null()) return;
  if (is_nvfp4(weight) && scope.options.assumed("nvfp4").empty())
    spec.nvfp4 = {.producer = "Quark"};
  if (word(weight, "scale_format") == "e5m3") {
    spec.e5m3_group = stated_count(weight["group_size"], "group_size");
    if (!spec.e5m3_group)
      fail(Code::unsupported, {}, "its spec has scale_format e5m3, but no group_size");
  }
  const auto axis = weight["ch_axis"].number();
  spec.column_scales = word(weight, "qscheme") == "per_channel" && (axis == 1 || axis == -1);
}

/// X_output_scale is an extra only beside a quantized X: Gemma 3n has a real correct_output_scale.
bool is_run_time_extra(const Scope& scope, const StoredTensor& tensor) {
  const auto name = strip_suffix(tensor.name, "_output_scale");
  const StoredTensor* weight = name ? scope.weights.find(*name) : nullptr;
  return weight && !is_dense_float(weight->dtype);
}

}  // namespace

Family family() {
  return {
      .name = "Quark",
      .summary = "FP8, MXFP4, FP4 with E5M3 scales, NVFP4 and AWQ",
      .methods = {"quark"},
      .keys =
          {
              .read = {"global_quant_config", "weight", "bias", "dtype", "qscheme", "ch_axis",
                       "block_size", "scale_format", "is_scale_quant", "export", "weight_format",
                       "pack_method"},
              .tables = {"layer_quant_config", "layer_type_quant_config"},
              .harmless = {"algo_config", "exclude", "*put_tensors", "softmax_quant_spec",
                           "quant_mode", "target_device", "is_dynamic", "round_method",
                           "scale_type", "zero_point_type", "scale_calculation_mode",
                           "mx_element_dtype", "max_input_numel", "min_kv_scale",
                           "weight_merge_groups"},
              .values = {{{"qscheme"}, {"per_tensor", "per_channel", "per_group", "per_block"}},
                         {{"scale_format"}, {"e8m0", "e5m3", "e4m3", "float32"}},
                         {{"weight_format"}, {"real_quantized", "fake_quantized"}},
                         {{"pack_method"}, {"reorder", "order"}}},
          },
      .run_time_extras = {"prob_output_scale", "output_scale_2", "input_zero_point_2",
                          "output_zero_point_2"},
      .describe = describe,
      .refusal = refusal,
      .describe_layer = describe_layer,
      .is_run_time_extra = is_run_time_extra,
  };
}

}  // namespace unquant::quark
