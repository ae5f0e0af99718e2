// Scales for activations and for the KV cache. Many producers write them, under a few common names.
// They were calibrated for kernels that a dense model does not run, so conversion drops them.
#include "formats/weight.h"

namespace unquant::activations {
namespace {

/// Some models have real vectors of these names, so any tensor but a scalar needs more evidence.
bool is_run_time_extra(const Scope& scope, const StoredTensor& tensor) {
  const std::string_view name = tensor.name;
  const std::string_view last = last_component(name);
  const bool single = tensor.elements() == 1;
  if (is_one_of(last, {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "q_zero_point",
                       "k_zero_point", "v_zero_point"})) {
    return single || !scope.about.setting("kv_cache_scheme").is_null() ||
           (scope.about.declared &&
            ends_with_any(module_of(name), {"self_attn.", "k_proj.", "v_proj."}));
  }
  if (last == "output_scale")
    return single || scope.weights.find(fmt::format("{}weight_scale", module_of(name)));
  if (const auto experts = strip_suffix(name, "_input_scale"))
    return single || scope.weights.find(*experts) || experts->ends_with("_proj");
  return ends_with_any(
      name, {"_activation_scale", "_input_global_scale", "k_proj.k_bias", "v_proj.v_bias"});
}

}  // namespace

Family family() {
  return {
      .run_time_extras = {"input_scale", "input_scale_2", "input_scale_ub", "input_global_scale",
                          "output_global_scale", "input_zero_point", "output_zero_point",
                          "activation_scale", "qscale_act", "scale_input"},
      .is_run_time_extra = is_run_time_extra,
  };
}

}  // namespace unquant::activations
