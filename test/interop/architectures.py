"""Tiny random models of any transformers architecture, shrunk from its default config."""

import re

import torch
import transformers
from producers import VOCABULARY, tiny_tokenizer
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

WIDTH, EXPERT_WIDTH, EXPERTS = 32, 96, 4

# The first pattern that matches a key gives its size. An expert's width is neither the model's
# nor half of it, so that a transposed matrix has another shape.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"\w*(intermediate|ffn|ff|inner|mlp)_(hidden_)?(size|dim)\w*|d_ff|d_inner|dff": EXPERT_WIDTH,
    r"(\w+_)?(hidden_size|embed_dim|hidden_dim)|d_model|n_embd|dim|emb_dim|embedding_size": WIDTH,
    r"(?!index)(\w+_)?(num_(attention_|key_value_|kv_)?heads|attention_heads)|n_heads?": 2,
    r"linear_num_(key|value)_heads|mamba_n_heads": 2,
    r"\w+_lora_rank|\w+_lowrank|projector_(in|out)put_dim|vision_output_dim": WIDTH,
    r"adapter_(in_dim|input_size|out_dim)": WIDTH,
    r"num_local_experts|num_experts|n_routed_experts|moe_num_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r"max_position_embeddings|n_positions": 64,
}

ROUTED = {"num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": EXPERT_WIDTH}
GEMMA4 = ROUTED | {"enable_moe_block": True}
QWEN4 = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}

# What a default config leaves unset, or sets so that no small model can be built.
CHANGES = {
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deepseek_ocr2": {
        "text_config": {"mlp_layer_types": ["sparse"] * 32, "num_experts_per_tok": 2},
    },
    "diffusion_gemma": {"text_config": ROUTED},
    "dots1": {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "ernie4_5_vl_moe": {
        "text_config": {
            "moe_intermediate_size": [EXPERT_WIDTH, 8],
            "rope_parameters": {"mrope_section": [3, 3, 2]},
        }
    },
    "gemma4": {"text_config": GEMMA4},
    "gemma4_text": GEMMA4,
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"] * 16,
        "mamba_d_head": WIDTH,
        "mamba_d_state": 8,
    },
    "hunyuan_v1_moe": {"head_dim": 16},
    "inkling_mm_model": {"vision_config": {"n_layers": 2, "patch_size": 4}},
    "kimi_linear": {"layer_types": ["full_attention"] + ["linear_attention"] * 26},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "muse_spark": {"audio_config": {"hidden_sizes": [8, 8, 8, 8]}},
    "qwen3_omni_moe": {
        "talker_config": {
            "spatial_merge_size": 2,
            "text_config": {"shared_expert_intermediate_size": EXPERT_WIDTH},
        }
    },
    "qwen4_exp": {"text_config": QWEN4},
    "qwen4_exp_text": QWEN4,
    "step3p7": {"text_config": {"sliding_window": 16}},
}

# A model with a head comes before its bare body, since that is how most are published.
CLASS_TABLES = [
    {"openai_privacy_filter": "OpenAIPrivacyFilterForTokenClassification"},
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]


def model_class(model_type):
    """None for a type that exists only as a part of another."""
    name = next((table[model_type] for table in CLASS_TABLES if model_type in table), None)
    return name and getattr(transformers, name if isinstance(name, str) else name[0])


def shrunk_value(key, value):
    if isinstance(value, dict):
        return shrunk(value)
    if isinstance(value, list) and key.endswith("token_id"):
        return [shrunk_value(key, each) for each in value]
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$|pad_index", key):
        return min(value, VOCABULARY - 1)
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), value)
    return min(size, value) if size <= 2 or value <= 0 else size


def shrunk(settings):
    return {key: shrunk_value(str(key), value) for key, value in settings.items()}


def merged(settings, changes):
    return settings | {
        key: merged(settings.get(key) or {}, value) if isinstance(value, dict) else value
        for key, value in changes.items()
    }


def shallow(settings, layers):
    """Cuts every stack to its first layers, and with it each list that describes them."""
    key = next((key for key in ("num_hidden_layers", "depth") if key in settings), None)
    depth = settings.get(key)
    cut = {k: shallow(v, layers) if isinstance(v, dict) else v for k, v in settings.items()}
    if type(depth) is not int or depth <= layers or settings.get("index_layers"):
        return cut
    cut |= {k: v[:layers] for k, v in cut.items() if isinstance(v, list) and len(v) == depth}
    if overrides := cut.get("per_layer_config"):
        cut["per_layer_config"] = {i: v for i, v in overrides.items() if int(i) < layers}
    return cut | {key: layers}


def tiny_config(model_type, layers=None, **changes) -> PreTrainedConfig:
    """Without `layers` it is as deep as the default, and has the same pattern of unlike layers."""
    config_class = CONFIG_MAPPING[model_type]
    settings = merged(shrunk(config_class().to_dict()), CHANGES.get(model_type, {}))
    return config_class.from_dict(
        merged(shallow(settings, layers) if layers else settings, changes)
    )


def build(config):
    torch.manual_seed(0)
    return model_class(config.model_type)(config).eval()


def save_release(folder, config, **options):
    """Saves a model with the tokenizer and the processors that its publisher would add."""
    model, tokenizer = build(config), tiny_tokenizer()
    if model.can_generate():
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    if type(config) in transformers.IMAGE_PROCESSOR_MAPPING or hasattr(config, "vision_config"):
        transformers.CLIPImageProcessorPil().save_pretrained(folder)
    if type(config) in transformers.FEATURE_EXTRACTOR_MAPPING:
        transformers.FEATURE_EXTRACTOR_MAPPING[type(config)]().save_pretrained(folder)


def stacks_of(model):
    return {
        name: module
        for name, module in model.named_modules()
        if name.endswith(".experts") and getattr(getattr(module, "down_proj", None), "ndim", 0) == 3
    }
