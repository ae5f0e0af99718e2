// Xiaomi's MiMo-V2, whose attention was quantized to block FP8 in T parts, one for each KV head.
//
// Each part is [Q|K|V], and its blocks start afresh at its first row. The rows keep their order.
//
//   qkv_proj.weight   the parts, one after another
//   k_proj.weight     (V2-Flash) each part's K. Its last block runs on into V,
//   v_proj.weight     so the first rows of each part's V use a scale that is stored with K.
//
// Defined by vllm-project/vllm, models/mimo_v2.py, and sgl-project/sglang-jax.
#include "formats/weight.h"

namespace unquant::mimo {
namespace {

void describe_layer(const Scope& scope, std::string_view module, LayerSpec& spec) {
  if (!scope.about.architecture.attention_quantized_by_head) return;
  const std::string_view name = last_component(module);
  if (!is_one_of(name, {"qkv_proj", "k_proj", "v_proj"})) return;
  // Without the count there is one part, and a scale that has more is refused for its shape.
  const u64 count =
      stated_count(scope.about.config.model_setting("num_key_value_heads"), "num_key_value_heads")
          .value_or(1);
  spec.row_parts = {.count = count, .even_if_one_grid_fits = name == "qkv_proj"};
  if (name == "v_proj") spec.row_parts.continues = std::string(module_of(module)) + "k_proj.weight";
}

}  // namespace

Family family() { return {.describe_layer = describe_layer}; }

}  // namespace unquant::mimo
