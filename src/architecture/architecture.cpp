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
  static constexpr Rule::Form parameter = Rule::Form::parameter;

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
  const Rules rope_factors{{"rope_freqs", {}, Edit::drop}};
  const Rules llama_outer = outer + rope_factors;
  const Rules post_attention{{"post_attention_norm", "post_attention_layernorm"}};
  const Rules qwen_stacks{
      {"ffn_gate_inp", "mlp.gate"},
      {"ffn_gate_exps", "mlp.experts.*.gate_proj", Edit::each_expert},
      {"ffn_up_exps", "mlp.experts.*.up_proj", Edit::each_expert},
      {"ffn_gate_up_exps", "mlp.experts.*.gate_proj", Edit::each_gate_and_up, {}, "up_proj"},
      {"ffn_down_exps", "mlp.experts.*.down_proj", Edit::each_expert}};
  const Rules mixtral_stacks{
      {"ffn_gate_inp", "block_sparse_moe.gate"},
      {"ffn_gate_exps", "block_sparse_moe.experts.*.w1", Edit::each_expert},
      {"ffn_up_exps", "block_sparse_moe.experts.*.w3", Edit::each_expert},
      {"ffn_gate_up_exps", "block_sparse_moe.experts.*.w1", Edit::each_gate_and_up, {}, "w3"},
      {"ffn_down_exps", "block_sparse_moe.experts.*.w2", Edit::each_expert}};
  const Rules phi_factors{{"rope_factors_long", {}, Edit::drop},
                          {"rope_factors_short", {}, Edit::drop}};
  const Rules phi_fused{{"attn_qkv", "self_attn.qkv_proj"}, {"ffn_up", "mlp.gate_up_proj"}};
  const Rules gpt_oss_layer{{"attn_sinks.weight", "self_attn.sinks", {}, parameter},
                            {"ffn_gate_inp", "mlp.router"},
                            {"ffn_gate_exps", "mlp.experts.gate_up_proj", Edit::even_columns},
                            {"ffn_up_exps", "mlp.experts.gate_up_proj", Edit::odd_columns},
                            {"ffn_down_exps", "mlp.experts.down_proj", Edit::transposed_stack}};
  const Rules linear_attention{
      {"attn_qkv", "linear_attn.in_proj_qkv", Edit::last_value_rows},
      {"attn_gate", "linear_attn.in_proj_z", Edit::value_rows},
      {"ssm_alpha", "linear_attn.in_proj_a", Edit::value_rows},
      {"ssm_beta", "linear_attn.in_proj_b", Edit::value_rows},
      {"ssm_a", "linear_attn.A_log", Edit::value_decays, parameter},
      {"ssm_dt.bias", "linear_attn.dt_bias", Edit::value_rows, parameter},
      {"ssm_conv1d", "linear_attn.conv1d", Edit::last_value_rows, Rule::Form::kernel},
      {"ssm_out", "linear_attn.out_proj", Edit::value_columns},
      {"ssm_norm", "linear_attn.norm"}};
  const Rules qwen35_layer =
      with_norms_plus_one(layer + head_norms + post_attention) + linear_attention;
  const Rules qwen35_predicting = with_norms_plus_one({{"nextn.eh_proj", "fc"},
                                                       {"nextn.enorm", "pre_fc_norm_embedding"},
                                                       {"nextn.hnorm", "pre_fc_norm_hidden"},
                                                       {"nextn.shared_head_norm", "norm"}});
  const Rules qwen_shared{
      {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
      {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
      {"ffn_down_shexp", "mlp.shared_expert.down_proj"},
      {"ffn_gate_inp_shexp", "mlp.shared_expert_gate", {}, Rule::Form::one_row}};
  const Rules gemma4_outer{{"per_layer_token_embd", "model.embed_tokens_per_layer"},
                           {"per_layer_model_proj", "model.per_layer_model_projection"},
                           {"per_layer_proj_norm", "model.per_layer_projection_norm"}};
  const Rules gemma4_layer{{"post_ffw_norm_1", "post_feedforward_layernorm_1"},
                           {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
                           {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
                           {"layer_output_scale.weight", "layer_scalar", {}, parameter},
                           {"inp_gate", "per_layer_input_gate"},
                           {"proj", "per_layer_projection"},
                           {"post_norm", "post_per_layer_input_norm"},
                           {"ffn_gate_inp", "router.proj"},
                           {"ffn_gate_inp.scale", "router.scale", {}, parameter},
                           {"ffn_gate_exps", "experts.gate_up_proj", Edit::upper_rows},
                           {"ffn_up_exps", "experts.gate_up_proj", Edit::lower_rows},
                           {"ffn_gate_up_exps.weight", "experts.gate_up_proj", {}, parameter},
                           {"ffn_down_exps.weight", "experts.down_proj", {}, parameter},
                           {"ffn_down_exps.scale", "router.per_expert_scale", {}, parameter}};
  const Rules deepseek_experts =
      qwen_stacks + Rules{{"ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
                          {"ffn_up_shexp", "mlp.shared_experts.up_proj"},
                          {"ffn_down_shexp", "mlp.shared_experts.down_proj"},
                          {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias", {}, parameter}};
  const Rules deepseek_predicting{{"nextn.eh_proj", "eh_proj"},
                                  {"nextn.embed_tokens", "embed_tokens"},
                                  {"nextn.enorm", "enorm"},
                                  {"nextn.hnorm", "hnorm"},
                                  {"nextn.shared_head_head", "shared_head.head"},
                                  {"nextn.shared_head_norm", "shared_head.norm"}};
  const Rules latent_attention{{"attn_q_a", "self_attn.q_a_proj"},
                               {"attn_q_b", "self_attn.q_b_proj"},
                               {"attn_q_a_norm", "self_attn.q_a_layernorm"},
                               {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
                               {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
                               {"attn_k_b", "self_attn.kv_b_proj", Edit::head_keys},
                               {"attn_v_b", "self_attn.kv_b_proj", Edit::head_values},
                               {"attn_kv_b", "self_attn.kv_b_proj"}};
  const Rules llama4_layer{
      {"ffn_gate", "feed_forward.gate_proj"},
      {"ffn_up", "feed_forward.up_proj"},
      {"ffn_down", "feed_forward.down_proj"},
      {"ffn_gate_shexp", "feed_forward.shared_expert.gate_proj"},
      {"ffn_up_shexp", "feed_forward.shared_expert.up_proj"},
      {"ffn_down_shexp", "feed_forward.shared_expert.down_proj"},
      {"ffn_gate_inp", "feed_forward.router"},
      {"ffn_gate_exps", "feed_forward.experts.gate_up_proj", Edit::left_columns},
      {"ffn_up_exps", "feed_forward.experts.gate_up_proj", Edit::right_columns},
      {"ffn_gate_up_exps", "feed_forward.experts.gate_up_proj", Edit::transposed_stack},
      {"ffn_down_exps", "feed_forward.experts.down_proj", Edit::transposed_stack}};
  const Rules lfm2_layer{{"attn_norm", "operator_norm"},
                         {"ffn_norm", "ffn_norm"},
                         {"ffn_gate", "feed_forward.w1"},
                         {"ffn_up", "feed_forward.w3"},
                         {"ffn_down", "feed_forward.w2"},
                         {"shortconv.conv", "conv.conv", {}, Rule::Form::kernel},
                         {"shortconv.in_proj", "conv.in_proj"},
                         {"shortconv.out_proj", "conv.out_proj"},
                         {"attn_output", "self_attn.out_proj"},
                         {"attn_q_norm", "self_attn.q_layernorm"},
                         {"attn_k_norm", "self_attn.k_layernorm"}};

  const GgufLayout llama_gguf{{"llama"}, llama_outer, layer + llama_heads};
  const GgufLayout mistral_gguf{{"llama", "mistral3"}, llama_outer, layer + llama_heads};
  const GgufLayout mixtral_gguf{{"llama"}, llama_outer, layer + llama_heads + mixtral_stacks};
  const GgufLayout granite_gguf{{"granite"}, llama_outer, layer + llama_heads};
  const GgufLayout smollm3_gguf{{"smollm3"}, llama_outer, layer + llama_heads};
  const GgufLayout llama4_gguf{
      {"llama4"}, llama_outer, layer + llama4_layer, {"intermediate_size"}};
  const GgufLayout qwen2_gguf{{"qwen2", "qwen2vl"}, outer, layer};
  const GgufLayout qwen3_gguf{{"qwen3", "qwen3vl"}, outer, layer + head_norms};
  const GgufLayout qwen3_moe_gguf{
      {"qwen3moe", "qwen3vlmoe"}, outer, layer + head_norms + qwen_stacks};
  const GgufLayout qwen35_gguf{.names = {"qwen35"},
                               .outer = with_norms_plus_one(outer),
                               .in_layers = qwen35_layer,
                               .predicting = qwen35_predicting,
                               .gates_queries = true};
  const GgufLayout qwen35_moe_gguf{.names = {"qwen35moe"},
                                   .outer = with_norms_plus_one(outer),
                                   .in_layers = qwen35_layer + qwen_stacks + qwen_shared,
                                   .predicting = qwen35_predicting,
                                   .gates_queries = true};
  const GgufLayout gemma2_gguf{.names = {"gemma2"},
                               .outer = with_norms_plus_one(outer),
                               .in_layers = with_norms_plus_one(layer + gemma_norms),
                               .is_always_tied = true,
                               .has_gelu = true};
  const GgufLayout gemma3_gguf{.names = {"gemma3"},
                               .outer = with_norms_plus_one(outer),
                               .in_layers = with_norms_plus_one(layer + gemma_norms + head_norms),
                               .trims_vocabulary = true,
                               .has_gelu = true};
  const GgufLayout gemma4_gguf{.names = {"gemma4"},
                               .outer = llama_outer + gemma4_outer,
                               .in_layers = layer + gemma_norms + head_norms + gemma4_layer,
                               .uncompared = {"head_dim"},
                               .has_gelu = true};
  const GgufLayout phi3_gguf{{"phi3"}, outer + phi_factors, layer + phi_fused};
  const GgufLayout gpt_oss_gguf{{"gpt-oss"}, outer, layer + post_attention + gpt_oss_layer};
  const GgufLayout glm4_moe_gguf{
      {"glm4moe"},
      outer,
      layer + head_norms + post_attention + deepseek_experts + deepseek_predicting};
  const GgufLayout deepseek_gguf{{"deepseek2"},
                                 outer,
                                 layer + latent_attention + deepseek_experts + deepseek_predicting,
                                 {"num_key_value_heads", "head_dim"}};
  const GgufLayout lfm2_gguf{{"lfm2"},
                             outer + Rules{{"token_embd_norm", "model.embedding_norm"}},
                             layer + lfm2_layer,
                             {"intermediate_size"}};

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
  const Rules mlx_gemma4{{"switch_glu.gate_proj", "gate_up_proj", Edit::upper_rows},
                         {"switch_glu.up_proj", "gate_up_proj", Edit::lower_rows},
                         {"switch_glu.down_proj.weight", "down_proj", {}, parameter}};
  const Rules mlx_lfm2{{"conv.conv", "conv.conv", {}, Rule::Form::kernel}};

  const std::vector<Architecture> rows{
      {.model_type = "aria", .experts = &aria_experts},
      {.model_type = "cohere", .mlx = &unchanged},
      {.model_type = "cohere2", .mlx = &unchanged},
      {.model_type = "dbrx", .exl2_renames = true},
      {.model_type = "decision_transformer", .has_conv1d = true},
      {.model_type = "deepseek_v2", .gguf = &deepseek_gguf, .mlx = &mlx_experts},
      {.model_type = "deepseek_v3",
       .gguf = &deepseek_gguf,
       .mlx = &mlx_deepseek,
       .unsloth_groups_experts = true},
      {.model_type = "deepseek_v4", .experts = &numbered_experts},
      {.model_type = "diffusion_gemma", .experts = &fused_experts},
      {.model_type = "ergo", .experts = &unknown_experts},
      {.model_type = "ernie4_5_moe", .unsloth_groups_experts = true},
      {.model_type = "ernie4_5_vl_moe",
       .experts = &ernie_vl_experts,
       .unsloth_groups_experts = true},
      {.model_type = "falcon", .has_own_linear = true},
      {.model_type = "gemma", .mlx = &unchanged},
      {.model_type = "gemma2", .gguf = &gemma2_gguf, .mlx = &unchanged},
      {.model_type = "gemma3",
       .text_type = "gemma3_text",
       .text_class = "Gemma3ForCausalLM",
       .gguf = &gemma3_gguf,
       .exl2_repeats_head_norms = true,
       .exl2_renames_projector = true},
      {.model_type = "gemma3_text",
       .gguf = &gemma3_gguf,
       .mlx = &unchanged,
       .exl2_repeats_head_norms = true},
      {.model_type = "gemma4",
       .experts = &gemma4_experts,
       .text_type = "gemma4_text",
       .text_class = "Gemma4ForCausalLM",
       .gguf = &gemma4_gguf,
       .unsloth_groups_experts = true},
      {.model_type = "gemma4_text",
       .experts = &gemma4_experts,
       .text_type = "gemma4_text",
       .text_class = "Gemma4ForCausalLM",
       .gguf = &gemma4_gguf,
       .mlx = &mlx_gemma4,
       .unsloth_groups_experts = true},
      {.model_type = "glm4", .mlx = &unchanged, .exl2_renames = true},
      {.model_type = "glm4_moe",
       .gguf = &glm4_moe_gguf,
       .mlx = &mlx_experts,
       .unsloth_groups_experts = true},
      {.model_type = "glm4_moe_lite",
       .gguf = &deepseek_gguf,
       .mlx = &mlx_deepseek,
       .unsloth_groups_experts = true},
      {.model_type = "glm4v_moe", .text_experts = &fused_experts},
      {.model_type = "gpt2", .has_conv1d = true, .exl2_renames = true},
      {.model_type = "gpt_bigcode", .exl2_renames = true},
      {.model_type = "gpt_oss",
       .experts = &gpt_oss_experts,
       .gguf = &gpt_oss_gguf,
       .unsloth_groups_experts = true},
      {.model_type = "granite", .gguf = &granite_gguf, .mlx = &unchanged},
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
      {.model_type = "lfm2", .gguf = &lfm2_gguf, .mlx = &mlx_lfm2},
      {.model_type = "lfm2_moe", .experts = &numbered_experts, .unsloth_groups_experts = true},
      {.model_type = "llama", .gguf = &llama_gguf, .mlx = &unchanged},
      {.model_type = "llama4",
       .experts = &llama4_experts,
       .text_type = "llama4_text",
       .text_class = "Llama4ForCausalLM",
       .gguf = &llama4_gguf},
      {.model_type = "mimo_v2*", .attention_quantized_by_head = true},
      {.model_type = "minimax", .experts = &mixtral_experts},
      {.model_type = "minimax_m2", .experts = &mixtral_experts},
      {.model_type = "minimax_m3_vl", .experts = &mixtral_experts, .text_experts = &fused_experts},
      {.model_type = "ministral3",
       .text_type = "ministral3",
       .text_class = "Ministral3ForCausalLM",
       .gguf = &mistral_gguf,
       .mlx = &unchanged},
      {.model_type = "mistral", .gguf = &mistral_gguf, .mlx = &unchanged},
      {.model_type = "mistral3",
       .text_type = "mistral",
       .text_class = "MistralForCausalLM",
       .gguf = &mistral_gguf},
      {.model_type = "mistral4", .experts = &fused_experts},
      {.model_type = "mistral_large4", .experts = &numbered_experts},
      {.model_type = "mixtral",
       .experts = &mixtral_experts,
       .gguf = &mixtral_gguf,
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
      {.model_type = "qwen2_5_vl",
       .text_type = "qwen2",
       .text_class = "Qwen2ForCausalLM",
       .has_mrope = true,
       .gguf = &qwen2_gguf},
      {.model_type = "qwen2_moe", .mlx = &mlx_experts},
      {.model_type = "qwen3",
       .gguf = &qwen3_gguf,
       .mlx = &unchanged,
       .exl2_repeats_head_norms = true},
      {.model_type = "qwen3_5",
       .text_type = "qwen3_5_text",
       .text_class = "Qwen3_5ForCausalLM",
       .gguf = &qwen35_gguf},
      {.model_type = "qwen3_5_moe",
       .text_type = "qwen3_5_moe_text",
       .text_class = "Qwen3_5MoeForCausalLM",
       .gguf = &qwen35_moe_gguf,
       .unsloth_groups_experts = true},
      {.model_type = "qwen3_moe",
       .gguf = &qwen3_moe_gguf,
       .mlx = &mlx_experts,
       .exl2_repeats_head_norms = true,
       .unsloth_groups_experts = true},
      {.model_type = "qwen3_next", .unsloth_groups_experts = true},
      {.model_type = "qwen3_vl",
       .text_type = "qwen3",
       .text_class = "Qwen3ForCausalLM",
       .has_mrope = true,
       .gguf = &qwen3_gguf},
      {.model_type = "qwen3_vl_moe",
       .experts = &qwen3_vl_experts,
       .text_type = "qwen3_moe",
       .text_class = "Qwen3MoeForCausalLM",
       .has_mrope = true,
       .gguf = &qwen3_moe_gguf,
       .unsloth_groups_experts = true},
      {.model_type = "smollm3", .gguf = &smollm3_gguf, .mlx = &unchanged},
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

const Rules& stacked_expert_rules(bool transposed) {
  using enum Rule::Edit;
  constexpr std::string_view gate_up = "mlp.experts.gate_up_proj";
  constexpr std::string_view down = "mlp.experts.down_proj";
  static const Rules as_stored{{"ffn_gate_exps", gate_up, upper_rows},
                               {"ffn_up_exps", gate_up, lower_rows},
                               {"ffn_gate_up_exps.weight", gate_up, none, Rule::Form::parameter},
                               {"ffn_down_exps.weight", down, none, Rule::Form::parameter}};
  static const Rules swapped{{"ffn_gate_exps", gate_up, left_columns},
                             {"ffn_up_exps", gate_up, right_columns},
                             {"ffn_gate_up_exps", gate_up, transposed_stack},
                             {"ffn_down_exps", down, transposed_stack}};
  return transposed ? swapped : as_stored;
}

bool is_conv1d_name(std::string_view module) {
  return is_one_of(last_component(module), {"c_attn", "q_attn", "c_proj", "c_fc", "c_fc2"});
}

}  // namespace unquant
