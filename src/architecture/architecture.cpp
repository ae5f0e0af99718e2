#include "architecture/architecture.h"

#include <algorithm>

namespace unquant {
namespace {

Rules operator+(Rules first, const Rules& more) {
  first.insert(first.end(), more.begin(), more.end());
  return first;
}

Rules with_norms_plus_one(Rules rules) {
  for (Rule& rule : rules) {
    if (rule.stored.ends_with("norm")) rule.edit = Rule::Edit::norm_plus_one;
  }
  return rules;
}

/// The rows point at the layouts, so all of it is made once and stays where it is.
struct ArchitectureTable {
  using Form = ExpertLayout::Form;
  using Edit = Rule::Edit;

  // How experts are published.
  const Names numbered{"w1.weight", "w3.weight", "w2.weight"};
  const Names fused{"experts.gate_up_proj", "experts.down_proj"};
  const ExpertLayout numbered_experts{Form::one_by_one, numbered};
  const ExpertLayout mixtral_experts{.form = Form::one_by_one,
                                     .names = numbered,
                                     .block = {".mlp", ".block_sparse_moe"},
                                     .member = {"router.weight", "gate.weight"}};
  const ExpertLayout fused_experts{Form::two_stacks, fused};
  const ExpertLayout gemma4_experts{
      .form = Form::two_stacks, .names = fused, .block = {".moe", ""}};
  const ExpertLayout granite_experts{.form = Form::two_stacks,
                                     .names = {"input_linear.weight", "output_linear.weight"},
                                     .member = {"router.weight", "router.layer.weight"}};
  const ExpertLayout step_experts{
      .form = Form::three_stacks,
      .names = {"gate_proj.weight", "up_proj.weight", "down_proj.weight"},
      .block = {".mlp", ".moe"}};
  const ExpertLayout llama4_experts{.form = Form::two_stacks, .names = fused, .transposed = true};
  const ExpertLayout qwen3_vl_experts{
      .form = Form::two_stacks, .names = fused, .transposed = true, .oriented_by_shape = true};
  const ExpertLayout aria_experts{.form = Form::two_stacks,
                                  .names = {"experts.fc1.weight", "experts.fc2.weight"},
                                  .transposed = true};
  const ExpertLayout privacy_filter_experts{
      .form = Form::two_stacks, .names = fused, .transposed = true, .biases = true};
  const ExpertLayout gpt_oss_experts{.form = Form::two_stacks,
                                     .names = fused,
                                     .transposed = true,
                                     .biases = true,
                                     .alternating = true,
                                     .member = {"router.linear.", "router."}};
  const ExpertLayout unknown_experts{Form::unknown};
  const ExpertLayout ernie_vl_experts{.form = Form::unknown,
                                      .only_blocks = {".text_moe", ".vision_moe"}};

  // What llama.cpp's converter does.
  const Rules outer{
      {"token_embd", "model.embed_tokens"}, {"output_norm", "model.norm"}, {"output", "lm_head"}};
  const Rules layer{{"attn_norm", "input_layernorm"}, {"ffn_norm", "post_attention_layernorm"},
                    {"attn_q", "self_attn.q_proj"},   {"attn_k", "self_attn.k_proj"},
                    {"attn_v", "self_attn.v_proj"},   {"attn_output", "self_attn.o_proj"},
                    {"ffn_gate", "mlp.gate_proj"},    {"ffn_up", "mlp.up_proj"},
                    {"ffn_down", "mlp.down_proj"}};
  const Rules head_norms{{"attn_q_norm", "self_attn.q_norm"}, {"attn_k_norm", "self_attn.k_norm"}};
  const Rules gemma_norms{{"post_attention_norm", "post_attention_layernorm"},
                          {"ffn_norm", "pre_feedforward_layernorm"},
                          {"post_ffw_norm", "post_feedforward_layernorm"}};
  const Rules llama_heads{{"attn_q", "self_attn.q_proj", Edit::query_pairs},
                          {"attn_k", "self_attn.k_proj", Edit::key_pairs}};
  const Rules qwen_stacks{{"ffn_gate_inp", "mlp.gate"},
                          {"ffn_gate_exps", "mlp.experts.*.gate_proj", Edit::each_expert},
                          {"ffn_up_exps", "mlp.experts.*.up_proj", Edit::each_expert},
                          {"ffn_gate_up_exps", "mlp.experts.*.gate_proj", Edit::each_gate_and_up},
                          {"ffn_down_exps", "mlp.experts.*.down_proj", Edit::each_expert}};
  const Rules phi_factors{{"rope_factors_long", {}, Edit::drop},
                          {"rope_factors_short", {}, Edit::drop}};
  const Rules phi_fused{{"attn_qkv", "self_attn.qkv_proj"}, {"ffn_up", "mlp.gate_up_proj"}};
  const Rules gpt_oss_layer{{"post_attention_norm", "post_attention_layernorm"},
                            {"attn_sinks", "self_attn.sinks", Edit::parameter},
                            {"ffn_gate_inp", "mlp.router"},
                            {"ffn_gate_exps", "mlp.experts.gate_up_proj", Edit::even_columns},
                            {"ffn_up_exps", "mlp.experts.gate_up_proj", Edit::odd_columns},
                            {"ffn_down_exps", "mlp.experts.down_proj", Edit::transposed_stack}};

  const GgufLayout llama_gguf{"llama", outer + Rules{{"rope_freqs", {}, Edit::drop}},
                              layer + llama_heads};
  const GgufLayout qwen2_gguf{"qwen2", outer, layer};
  const GgufLayout qwen3_gguf{"qwen3", outer, layer + head_norms};
  const GgufLayout qwen3_moe_gguf{"qwen3moe", outer, layer + head_norms + qwen_stacks};
  const GgufLayout gemma2_gguf{"gemma2", with_norms_plus_one(outer),
                               with_norms_plus_one(layer + gemma_norms)};
  const GgufLayout gemma3_gguf{"gemma3", with_norms_plus_one(outer),
                               with_norms_plus_one(layer + gemma_norms + head_norms)};
  const GgufLayout phi3_gguf{"phi3", outer + phi_factors, layer + phi_fused};
  const GgufLayout gpt_oss_gguf{"gpt-oss", outer, layer + gpt_oss_layer};

  // What mlx-lm does.
  const Rules unchanged{};
  const Rules mlx_experts{{"switch_mlp.gate_proj", "experts.*.gate_proj", Edit::each_expert},
                          {"switch_mlp.up_proj", "experts.*.up_proj", Edit::each_expert},
                          {"switch_mlp.down_proj", "experts.*.down_proj", Edit::each_expert}};
  const Rules mlx_mixtral{{"switch_mlp.gate_proj", "experts.*.w1", Edit::each_expert},
                          {"switch_mlp.up_proj", "experts.*.w3", Edit::each_expert},
                          {"switch_mlp.down_proj", "experts.*.w2", Edit::each_expert}};
  const Rules mlx_deepseek = mlx_experts + Rules{{"embed_q", "kv_b_proj", Edit::head_keys},
                                                 {"unembed_out", "kv_b_proj", Edit::head_values}};

  const std::vector<Architecture> rows{
      {.model_type = "aria", .experts = &aria_experts},
      {.model_type = "cohere", .mlx = &unchanged},
      {.model_type = "cohere2", .mlx = &unchanged},
      {.model_type = "dbrx", .exl2_renames = true},
      {.model_type = "decision_transformer", .has_conv1d = true},
      {.model_type = "deepseek_v3", .mlx = &mlx_deepseek, .unsloth_groups_experts = true},
      {.model_type = "deepseek_v4", .experts = &numbered_experts},
      {.model_type = "diffusion_gemma", .experts = &fused_experts},
      {.model_type = "ergo", .experts = &unknown_experts},
      {.model_type = "ernie4_5_moe", .unsloth_groups_experts = true},
      {.model_type = "ernie4_5_vl_moe",
       .experts = &ernie_vl_experts,
       .unsloth_groups_experts = true},
      {.model_type = "gemma", .mlx = &unchanged},
      {.model_type = "gemma2", .gguf = &gemma2_gguf, .mlx = &unchanged},
      {.model_type = "gemma3",
       .text_type = "gemma3_text",
       .text_class = "Gemma3ForCausalLM",
       .exl2_repeats_head_norms = true,
       .exl2_renames_projector = true},
      {.model_type = "gemma3_text",
       .gguf = &gemma3_gguf,
       .mlx = &unchanged,
       .exl2_repeats_head_norms = true},
      {.model_type = "gemma4", .experts = &gemma4_experts, .unsloth_groups_experts = true},
      {.model_type = "glm4", .mlx = &unchanged, .exl2_renames = true},
      {.model_type = "glm4_moe", .unsloth_groups_experts = true},
      {.model_type = "glm4_moe_lite", .unsloth_groups_experts = true},
      {.model_type = "glm4v_moe", .text_experts = &fused_experts},
      {.model_type = "gpt2", .has_conv1d = true, .exl2_renames = true},
      {.model_type = "gpt_bigcode", .exl2_renames = true},
      {.model_type = "gpt_oss",
       .experts = &gpt_oss_experts,
       .gguf = &gpt_oss_gguf,
       .unsloth_groups_experts = true},
      {.model_type = "granite", .mlx = &unchanged},
      {.model_type = "granitemoe", .experts = &granite_experts},
      {.model_type = "granitemoe_swa", .experts = &fused_experts},
      {.model_type = "granitemoehybrid", .experts = &granite_experts},
      {.model_type = "granitemoeshared", .experts = &granite_experts},
      {.model_type = "hy_v4", .experts = &fused_experts},
      {.model_type = "hy_v4_vl", .experts = &fused_experts},
      {.model_type = "imagegpt", .has_conv1d = true},
      {.model_type = "inkling", .experts = &fused_experts},
      {.model_type = "inkling2", .experts = &fused_experts},
      {.model_type = "inkling2_loop", .experts = &fused_experts},
      {.model_type = "inkling_mm_model", .experts = &fused_experts},
      {.model_type = "internlm2", .exl2_renames = true},
      {.model_type = "jais", .has_conv1d = true},
      {.model_type = "kimi_linear", .experts = &mixtral_experts},
      {.model_type = "lara_mini", .experts = &fused_experts},
      {.model_type = "lfm2_moe", .experts = &numbered_experts, .unsloth_groups_experts = true},
      {.model_type = "llama", .gguf = &llama_gguf, .mlx = &unchanged},
      {.model_type = "llama4", .experts = &llama4_experts},
      {.model_type = "mimo_v2*", .attention_quantized_by_head = true},
      {.model_type = "minimax", .experts = &mixtral_experts},
      {.model_type = "minimax_m2", .experts = &mixtral_experts},
      {.model_type = "minimax_m3_vl", .experts = &mixtral_experts, .text_experts = &fused_experts},
      {.model_type = "mistral", .gguf = &llama_gguf, .mlx = &unchanged},
      {.model_type = "mistral4", .experts = &fused_experts},
      {.model_type = "mistral_large4", .experts = &numbered_experts},
      {.model_type = "mixtral",
       .experts = &mixtral_experts,
       .mlx = &mlx_mixtral,
       .unsloth_groups_experts = true},
      {.model_type = "muse_spark", .experts = &fused_experts},
      {.model_type = "olmo2", .mlx = &unchanged},
      {.model_type = "olmo3", .mlx = &unchanged},
      {.model_type = "openai-gpt", .has_conv1d = true},
      {.model_type = "openai_privacy_filter", .experts = &privacy_filter_experts},
      {.model_type = "phi3", .gguf = &phi3_gguf, .mlx = &unchanged, .exl2_renames = true},
      {.model_type = "phimoe", .experts = &mixtral_experts},
      {.model_type = "qwen2", .gguf = &qwen2_gguf, .mlx = &unchanged},
      {.model_type = "qwen2_moe", .mlx = &mlx_experts},
      {.model_type = "qwen3",
       .gguf = &qwen3_gguf,
       .mlx = &unchanged,
       .exl2_repeats_head_norms = true},
      {.model_type = "qwen3_5_moe", .unsloth_groups_experts = true},
      {.model_type = "qwen3_moe",
       .gguf = &qwen3_moe_gguf,
       .mlx = &mlx_experts,
       .exl2_repeats_head_norms = true,
       .unsloth_groups_experts = true},
      {.model_type = "qwen3_next", .unsloth_groups_experts = true},
      {.model_type = "qwen3_vl_moe", .experts = &qwen3_vl_experts, .unsloth_groups_experts = true},
      {.model_type = "smollm3", .mlx = &unchanged},
      {.model_type = "starcoder2", .mlx = &unchanged},
      {.model_type = "step3p5", .experts = &step_experts},
      {.model_type = "zaya", .experts = &fused_experts},
  };
};

}  // namespace

std::optional<ExpertName> ExpertLayout::parse(std::string_view name) const {
  const auto parsed = parse_expert_name(name);
  const auto ends_block = [&](std::string_view end) { return parsed->block.ends_with(end); };
  if (!parsed || only_blocks.empty() || std::ranges::any_of(only_blocks, ends_block)) return parsed;
  return std::nullopt;
}

bool ExpertLayout::is_split(std::string_view name) const {
  const auto parsed = parse(name);
  return parsed && (parsed->projection || form != Form::one_by_one);
}

std::span<const Architecture> architectures() {
  static const ArchitectureTable table;
  return table.rows;
}

const Architecture& find_architecture(std::string_view model_type) {
  for (const Architecture& row : architectures()) {
    if (matches_stars(model_type, row.model_type)) return row;
  }
  static const Architecture unknown;
  const auto whole = strip_suffix(model_type, "_text");
  return whole && !whole->ends_with("_text") ? find_architecture(*whole) : unknown;
}

bool is_conv1d_name(std::string_view module) {
  return is_one_of(last_component(module), {"c_attn", "q_attn", "c_proj", "c_fc", "c_fc2"});
}

}  // namespace unquant
