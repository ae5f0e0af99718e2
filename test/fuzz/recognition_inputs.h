// What the recognition fuzzer builds its checkpoints from. A new format adds its layout and keys.
#pragma once

#include <numeric>

#include "support/memory_store.h"

namespace unquant::test {

inline TensorData text_tensor(std::string name, const std::string& text) {
  return {std::move(name), DType::U8, {text.size()}, text};
}

template <class T>
TensorData numbers(std::string name, DType dtype, const std::vector<T>& values) {
  return {std::move(name), dtype, {values.size()}, raw_bytes(values)};
}

/// Valid weights of `n` by `k`, `e` of them where a layout stacks experts. Names lack their module,
/// and tensors with no bytes get a pattern.
inline std::vector<std::vector<TensorData>> layouts_of(u64 e, u64 n, u64 k) {
  using enum DType;
  const auto t = [](std::string name, DType dtype, Shape shape) {
    return TensorData{std::move(name), dtype, std::move(shape), {}};
  };
  const u64 g = k / 32;
  std::vector<i32> order(k);
  std::iota(order.rbegin(), order.rend(), 0);
  std::vector<i32> groups = order;
  for (i32& group : groups) group %= static_cast<i32>(g);
  const auto shape = numbers<u64>(".weight_shape", I64, {n, k});
  const auto state = [&](std::string_view more) {
    return text_tensor(".weight.quant_state.bitsandbytes__nf4",
                       fmt::format(R"({{"shape": [{}, {}], "blocksize": 64{}}})", n, k, more));
  };
  const auto label = [&](std::string_view format) {
    return text_tensor(".comfy_quant", fmt::format(R"({{"format": "{}"}})", format));
  };
  const u64 blocks = ceil_div(n * k, 64);
  const u64 tall = round_up(n, 128);
  return {
      {t(".weight", F8_E4M3, {n, k}),
       t(".weight_scale_inv", F32, {ceil_div(n, 128), ceil_div(k, 128)})},
      {t(".weight", F8_E5M2, {n, k}), t(".weight_scale", BF16, {n, 1}), t(".input_scale", F32, {})},
      {t(".weight", F8_E4M3, {n, k}), t(".weight_scale", U8, {n, g}),
       t(".pre_quant_scale", F16, {k})},
      {t(".weight", U8, {n, k}), t(".weight_scale", U8, {tall, round_up(g, 4)}), label("mxfp8")},
      {t(".down_proj", F8_E4M3, {e, k, n}), t(".down_proj_scale", F32, {e, 1, n})},
      {t(".weight", F8_E4M3FNUZ, {n, k}), t(".bias", F32, {n})},
      {t("_blocks", U8, {e, n, g, 16}), t("_scales", U8, {e, n, g})},
      {t(".weight", I8, {n, k / 2}), t(".scale", F8_E8M0, {n, g})},
      {t(".weight", U8, {n, k / 2}), t(".weight_scale", F8_E4M3, {n, 2 * g}),
       t(".weight_scale_2", F32, {})},
      {t(".weight", U8, {n, k / 2}), t(".weight_scale", F8_E4M3, {tall, round_up(2 * g, 4)}),
       t(".weight_scale_2", F32, {}), label("nvfp4")},
      {t(".weight_packed", U8, {e, n, k / 2}), t(".weight_scale", F8_E4M3, {e, n, 2 * g}),
       t(".weight_global_scale", F32, {e})},
      {t(".qweight", I32, {k / 8, n}),
       t(".qzeros", I32, {g, n / 8}),
       t(".scales", F16, {g, n}),
       numbers(".g_idx", I32, groups),
       {".bias", F16, {n}}},
      {t(".qweight", I16, {3 * k / 16, n}), t(".qzeros", I16, {g, ceil_div(3 * n, 16)}),
       t(".scales", F16, {g, n})},
      {t(".qweight", I32, {k, n / 8}), t(".qzeros", I32, {g, n / 8}), t(".scales", F16, {g, n})},
      {t(".q_weight", I32, {5 * g, n}), numbers<i16>(".q_groups", I16, {5, 0}),
       t(".q_scale", I32, {1, n / 8}), t(".q_scale_max", F16, {1}),
       numbers(".q_invperm", I32, order), t(".bias", F16, {n})},
      {t(".weight_packed", I32, {n, k / 8}), t(".weight_scale", BF16, {n, g}), shape,
       t(".weight_zero_point", I32, {n / 8, g}), numbers(".weight_g_idx", I32, groups)},
      {t(".weight_packed", I32, {e, n, ceil_div(k, 10)}), t(".weight_scale", F32, {e, n, 1}),
       shape},
      {t(".weight", I8, {n, k}), t(".weight_scale", F32, {n, 1}),
       t(".weight_zero_point", I8, {n, 1})},
      {t(".weight", I8, {n, k}), t(".SCB", F32, {n})},
      {t(".weight", U8, {n * k / 2, 1}), state(""), t(".weight.quant_map", F32, {16}),
       t(".weight.absmax", F32, {blocks})},
      {t(".weight", U8, {n * k / 2, 1}), state(R"(, "nested_blocksize": 4, "nested_offset": 0.5)"),
       t(".weight.quant_map", F32, {16}), t(".weight.absmax", U8, {blocks}),
       t(".weight.nested_absmax", F32, {ceil_div(blocks, 4)}),
       t(".weight.nested_quant_map", F32, {256})},
      {t(".weight", U32, {n, k / 8}), t(".scales", F16, {n, g}), t(".biases", F16, {n, g})},
      {t(".weight", U32, {e, n, k / 8}), t(".scales", U8, {e, n, g})},
      {t(".weight", BF16, {n, k})},
      {t(".weight", U8, {n, k / 2}), t(".weight_scale", F8_E4M3, {tall, round_up(2 * g, 4)}),
       t(".weight_scale_2", F32, {}),
       text_tensor(".comfy_quant", R"({"format": "nvfp4", "orig_shape": [5, 17]})")},
      {t(".weight", F8_E4M3, {n, k}), t(".weight_scale", F32, {n}), label("float8_e4m3fn_rowwise")},
      {t(".weight", F8_E4M3, {n, k}), t(".weight_scale_inv", F32, {2 * ceil_div(n, 16), k / 8})},
      {t(".shard_0.weight", F8_E4M3, {n, k}), t(".weight_scale", BF16, {1})},
      {t(".weight", U8, {n, k / 2}), t(".weight_scale", U8, {n, 2 * g})},
      {t(".weight", U8, {n, k / 2}), t(".weight_scale", BF16, {n, g})},
      {t(".w", U8, {e, n, k / 2}), t(".w.scale", F8_E4M3, {e, n, 2 * g}), t(".w.scale2", F32, {e})},
      {t(".w", U8, {e, n, k / 2}), t(".w_scale", F8_E4M3, {e, n, 2 * g}), t(".w_amax", F32, {e}),
       t(".w_outer_scale_denominator", F32, {1})},
      {t(".down_proj_packed", I32, {e, n, k / 8}), t(".down_proj_scale", F16, {e, n, g})},
      {t(".weight", I8, {n, k}), t(".weight_scale", F32, {n})},
      {t(".weight", I8, {e, n, k}), t(".weight_scale", F32, {e, n, 1}),
       t(".pre_quant_scale", F16, {k}),
       text_tensor(".comfy_quant", R"({"convrot": true, "convrot_groupsize": 16})")},
      {t(".weight", I8, {n, 4 * k}), t(".weight_scale", F32, {n}), label("convrot_w4a4")},
      {t(".weight", I8, {n, k}), t(".weight_scale", F32, {ceil_div(n, 128), ceil_div(k, 128)}),
       label("int8_blockwise")},
      {t("._weight_qdata", F8_E4M3, {n, k}), t("._weight_scale", F32, {n, g})},
      {t("._weight_qdata", I8, {n, k}), t("._weight_scale", BF16, {n, g}),
       t("._weight_zero_point", I8, {n, g})},
      {t("._weight_qdata", I8, {e, n, k / 2}), t("._weight_scale", BF16, {e, g, n}),
       t("._weight_zero_point", BF16, {e, g, n})},
      {t("._weight_qdata", U8, {e, n, k / 2}),
       t("._weight_scale", U8, {round_up(e * n, 128), round_up(g, 4)})},
      {t("._weight_qdata", U8, {e, n, k / 2}), t("._weight_scale", F8_E4M3, {e, n, g}),
       t("._weight_per_tensor_scale", F32, {e, 1, 1}), t("._weight_act_pre_scale", F16, {k})},
      {t(".switch_mlp.up_proj.weight", U32, {e, n, k / 8}),
       t(".switch_mlp.up_proj.scales", F16, {e, n, g}),
       t(".switch_mlp.up_proj.biases", F16, {e, n, g}),
       t(".switch_mlp.down_proj.weight", BF16, {e, k, n})},
      {t(".embed_q.weight", BF16, {e, k, n}), t(".unembed_out.weight", U32, {e, n, k / 8}),
       t(".unembed_out.scales", F16, {e, n, g}), t(".unembed_out.biases", F16, {e, n, g})},
  };
}

inline constexpr std::string_view modules[]{
    "p",
    "lm_head",
    "h.0.attn.c_attn",
    "layers.0.mlp.down_proj",
    "layers.0.self_attn.k_proj",
    "layers.0.self_attn.v_proj",
    "layers.0.self_attn.qkv_proj",
    "layers.0.self_attn.q_norm",
    "layers.0.mlp.experts",
};

inline constexpr std::string_view part_names[]{
    "weight",
    "weight_packed",
    "qweight",
    "scale",
    "scales",
    "biases",
    "bias",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_zero_point",
    "weight_g_idx",
    "weight_shape",
    "g_idx",
    "pre_quant_scale",
    "comfy_quant",
    "weight_format",
    "q_perm",
    "k_scale",
    "my_scale",
    "_weight_zero_point",
    "_weight_act_quant_scale",
};

inline constexpr std::string_view model_pieces[]{
    R"("model_type": "llama")",
    R"("model_type": "gpt2")",
    R"("model_type": "qwen3")",
    R"("model_type": "deepseek_v3", "quantization": {"bits": 4, "group_size": 32})",
    R"("model_type": "mimo_v2", "num_key_value_heads": 2)",
    R"("model_type": "llama", "vocab_size": 13, "hidden_size": 40, "num_attention_heads": 2)",
};

inline constexpr std::string_view setting_pieces[]{
    R"("quant_method": "fp8")",
    R"("quant_method": "fbgemm_fp8")",
    R"("quant_method": "gptq", "desc_act": true)",
    R"("quant_method": "awq")",
    R"("quant_method": "compressed-tensors")",
    R"("quant_method": "quark")",
    R"("quant_method": "torchao")",
    R"("quant_algo": "NVFP4")",
    R"("checkpoint_format": "gptq_v2")",
    R"("format": "dense")",
    R"("bits": 4, "group_size": 32)",
    R"("bits": null, "group_size": null, "mode": "mxfp4")",
    R"("weight_block_size": [128, 128])",
    R"("weight_block_size": [8, 8])",
    R"("weight_scale_semantics": "inverse")",
    R"("store_dtype": "mxfp4")",
    R"("quant_algo": "NVFP4", "group_size": 32, "checkpoint_weight_scale_layout": "swizzled")",
    R"("global_quant_config": {"weight": {"dtype": "fp4", "scale_format": "e5m3", "group_size": 16}})",
    R"("layer_quant_config": {"*": {"weight": {"qscheme": "per_channel", "ch_axis": 1}}})",
    R"("version": "0.12")",
    R"("config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32, "symmetric": false}}})",
    R"("config_groups": {"a": {"weights": {"num_bits": 3}}, "b": {"weights": {"type": "float", "num_bits": 8, "group_size": 32}}})",
};

/// These get values straight from the input.
inline constexpr std::string_view setting_keys[]{
    "quant_method",
    "bits",
    "group_size",
    "weight_block_size",
    "config_groups",
    "meta",
    "version",
    "global_quant_config",
    "p",
};

/// What torchao's header says of a weight, but for the list of its parts.
inline constexpr std::string_view subclass_pieces[]{
    R"("_type": "Float8Tensor", "_data": {"block_size": [1, 32]})",
    R"("_type": "Float8Tensor", "_data": {"block_size": [2, 200, 200]})",
    R"("_type": "Int8Tensor", "_data": {"block_size": 32})",
    R"("_type": "Int4Tensor", "_data": {"block_size": [1, 1, 32]})",
    R"("_type": "MXTensor", "_data": {"block_size": 32, "is_swizzled_scales": true, "elem_dtype": "float4_e2m1fn_x2"})",
    R"("_type": "NVFP4Tensor", "_data": {"block_size": 32})",
};

inline const std::pair<std::string, std::string> metadata_pieces[]{
    {"_quantization_metadata",
     R"({"layers": {"p": {"format": "nvfp4"}, "lm_head": "float8_e5m2"}})"},
    {"quantization_config", "{}"},
    {"quantization", "nvfp4"},
    {"gptq_group_size", "32"},
};

}  // namespace unquant::test
