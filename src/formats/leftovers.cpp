#include "formats/leftovers.h"

namespace unquant {
namespace {

bool is_numbered_expert(std::string_view name) {
  const size_t experts = name.find(".experts.");
  if (experts == std::string_view::npos) return false;
  for (size_t dot = experts; dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    if (is_digits(name.substr(dot + 1, 1))) return true;
  }
  return false;
}

}  // namespace

bool is_run_time_extra(const StoredTensor& tensor, const WeightSet& weights,
                       const Description& description) {
  const std::string_view name = tensor.name;
  const std::string_view last = last_component(name);
  if (name.ends_with("scaled_fp8") || last == "comfy_quant") return true;

  // Some models have real vectors of these names, so more than one value needs other evidence.
  const bool single = tensor.elements() == 1;
  if (is_one_of(last, {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "q_zero_point",
                       "k_zero_point", "v_zero_point"})) {
    return single || !description.config.setting("kv_cache_scheme").is_null() ||
           (description.declared &&
            ends_with_any(module_of(name), {"self_attn.", "k_proj.", "v_proj."}));
  }
  if (last == "output_scale")
    return single || weights.find(fmt::format("{}weight_scale", module_of(name)));
  if (const auto experts = strip_suffix(name, "_input_scale"))
    return single || weights.find(*experts) || experts->ends_with("_proj");

  return is_one_of(last, {"input_scale", "input_scale_2", "input_scale_ub", "input_global_scale",
                          "output_global_scale", "input_zero_point", "output_zero_point",
                          "weight_shape", "activation_scale", "qscale_act", "scale_input"}) ||
         ends_with_any(name, {"_activation_scale", "k_proj.k_bias", "v_proj.v_bias"});
}

std::optional<std::string> owner_of_part(const StoredTensor& tensor, const WeightSet& weights,
                                         const Description& description) {
  const std::string_view name = tensor.name;
  const std::string_view last = last_component(name);
  const std::string module(module_of(name));
  if (is_one_of(last, {"weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale",
                       "weight_zero_point", "weight_g_idx", "scale_weight", "qscale_weight",
                       "pre_quant_scale", "qzeros", "g_idx", "SCB", "q_invperm", "q_groups",
                       "q_scale_max"})) {
    return module + "weight";
  }
  for (const char* suffix :
       {"_scale_inv", "_weight_scale", "_weight_scale_2", ".nested_absmax", ".nested_quant_map",
        ".quant_map", ".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"}) {
    if (name.ends_with(suffix)) return strip_suffix(name, suffix);
  }
  if (name.ends_with(".weight.absmax")) return strip_suffix(name, ".absmax");

  // Real parameters have these names too, so the type or a sibling must agree.
  const bool exponents = tensor.dtype == DType::U8 || tensor.dtype == DType::F8_E8M0;
  if (exponents && ends_with_any(name, {".scales", "_scales"}))
    return std::string(name.substr(0, name.size() - 7));
  if (last == "scale" && tensor.dtype == DType::F8_E8M0) return module + "weight";
  if (last == "q_scale" && tensor.dtype == DType::I32) return module + "weight";
  if (last == "scales" &&
      (weights.find(module + "biases") || weights.find(module + "qzeros") ||
       (tensor.rank() == 2 && is_one_of(description.method, {"gptq", "awq"})))) {
    return module + "weight";
  }
  if (description.declared && is_one_of(last, {"gate_up_proj_scale", "down_proj_scale"}))
    return strip_suffix(name, "_scale");
  if (ends_with_any(name, {".act.scales", ".gelu_impl.scales"})) return std::string(name);
  return std::nullopt;
}

std::string_view why_foreign(std::string_view name, std::string_view format,
                             const Description& description) {
  const std::string& type = description.model_type;
  if (format == "exl2" &&
      is_one_of(type, {"phi3", "glm4", "gpt2", "gpt_bigcode", "dbrx", "internlm2"})) {
    return "EXL2 renames or splits this architecture's layers";
  }
  if (format.starts_with("mlx") && !is_one_of(type, {"llama", "mistral", "qwen2", "qwen3"})) {
    return "MLX renames or alters the tensors of many architectures, and only llama, mistral, "
           "qwen2 and qwen3 are known to be kept";
  }
  if (description.has_model_type(
          {"llama4", "llama4_text", "qwen3_vl_moe", "qwen3_vl_moe_text", "gpt_oss"}) &&
      is_numbered_expert(name)) {
    return "the experts are stored one by one, and the dense model wants them fused";
  }
  return {};
}

}  // namespace unquant
