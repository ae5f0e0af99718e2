#include "model/gguf_table.h"

namespace unquant {
namespace {

using GgufModules = std::vector<GgufModule>;

GgufModules operator+(GgufModules first, const GgufModules& more) {
  first.insert(first.end(), more.begin(), more.end());
  return first;
}

GgufModules with_norms_plus_one(GgufModules modules) {
  for (GgufModule& module : modules) {
    if (module.stored.ends_with("norm")) module.edit = GgufModule::Edit::norm_plus_one;
  }
  return modules;
}

std::vector<GgufArchitecture> make_gguf_table() {
  using enum GgufModule::Edit;
  const GgufModules outer{
      {"token_embd", "model.embed_tokens"}, {"output_norm", "model.norm"}, {"output", "lm_head"}};
  const GgufModules layer{
      {"attn_norm", "input_layernorm"}, {"ffn_norm", "post_attention_layernorm"},
      {"attn_q", "self_attn.q_proj"},   {"attn_k", "self_attn.k_proj"},
      {"attn_v", "self_attn.v_proj"},   {"attn_output", "self_attn.o_proj"},
      {"ffn_gate", "mlp.gate_proj"},    {"ffn_up", "mlp.up_proj"},
      {"ffn_down", "mlp.down_proj"}};
  const GgufModules head_norms{{"attn_q_norm", "self_attn.q_norm"},
                               {"attn_k_norm", "self_attn.k_norm"}};
  const GgufModules gemma_norms{{"post_attention_norm", "post_attention_layernorm"},
                                {"ffn_norm", "pre_feedforward_layernorm"},
                                {"post_ffw_norm", "post_feedforward_layernorm"}};
  const GgufModules llama_heads{{"attn_q", "self_attn.q_proj", query_pairs},
                                {"attn_k", "self_attn.k_proj", key_pairs}};
  const GgufModules qwen_experts{{"ffn_gate_inp", "mlp.gate"},
                                 {"ffn_gate_exps", "mlp.experts.*.gate_proj", each_expert},
                                 {"ffn_up_exps", "mlp.experts.*.up_proj", each_expert},
                                 {"ffn_gate_up_exps", "mlp.experts.*.gate_proj", each_gate_and_up},
                                 {"ffn_down_exps", "mlp.experts.*.down_proj", each_expert}};
  const GgufModules phi_factors{{"rope_factors_long", {}, drop}, {"rope_factors_short", {}, drop}};
  const GgufModules phi_fused{{"attn_qkv", "self_attn.qkv_proj"}, {"ffn_up", "mlp.gate_up_proj"}};
  const GgufModules gpt_oss{{"post_attention_norm", "post_attention_layernorm"},
                            {"attn_sinks", "self_attn.sinks", parameter},
                            {"ffn_gate_inp", "mlp.router"},
                            {"ffn_gate_exps", "mlp.experts.gate_up_proj", even_columns},
                            {"ffn_up_exps", "mlp.experts.gate_up_proj", odd_columns},
                            {"ffn_down_exps", "mlp.experts.down_proj", turned_stack}};
  return {
      {"llama",
       {"llama", "mistral"},
       outer + GgufModules{{"rope_freqs", {}, drop}},
       layer + llama_heads},
      {"qwen2", {"qwen2"}, outer, layer},
      {"qwen3", {"qwen3"}, outer, layer + head_norms},
      {"qwen3moe", {"qwen3_moe"}, outer, layer + head_norms + qwen_experts},
      {"gemma2", {"gemma2"}, with_norms_plus_one(outer), with_norms_plus_one(layer + gemma_norms)},
      // The config of a whole `gemma3` has by now given way to that of its text model.
      {"gemma3",
       {"gemma3_text"},
       with_norms_plus_one(outer),
       with_norms_plus_one(layer + gemma_norms + head_norms)},
      {"phi3", {"phi3"}, outer + phi_factors, layer + phi_fused},
      {"gpt-oss", {"gpt_oss"}, outer, layer + gpt_oss},
  };
}

}  // namespace

const std::vector<GgufArchitecture>& gguf_architectures() {
  static const std::vector<GgufArchitecture> table = make_gguf_table();
  return table;
}

}  // namespace unquant
