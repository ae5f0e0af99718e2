"""A tiny model of each architecture, quantized by mlx-lm, comes back as transformers had it."""

import json

import torch
from architectures import EXPERTS, WIDTH, tiny_config
from checks import load_cleanly, read_tensors
from libraries.with_mlx import to_torch
from mlx import core as mx
from mlx.utils import tree_flatten
from mlx_lm import convert as convert_with_mlx
from mlx_lm.utils import load_model
from producers import F32, save_tiny_model
from program import convert, run
from pytest import mark

MODEL_TYPES = [
    *("gemma", "gemma2", "gemma3_text", "phi3", "smollm3", "glm4", "granite", "olmo2", "olmo3"),
    *("cohere", "cohere2", "starcoder2", "qwen2_moe", "qwen3_moe", "mixtral", "deepseek_v3"),
    *("ministral3", "deepseek_v2", "glm4_moe", "glm4_moe_lite", "lfm2", "gemma4_text"),
]
# mlx-lm gives some layers of granite and qwen3_moe groups of 64, whatever it is asked.
CHANGES = {
    "granite": {"hidden_size": 64, "intermediate_size": 128},
    "qwen3_moe": {"hidden_size": 64},
    "cohere2": {"head_dim": WIDTH // 2},
    "olmo3": {"layer_types": ["sliding_attention", "full_attention"]},
    "deepseek_v3": {"first_k_dense_replace": 1, "qk_nope_head_dim": 64, "v_head_dim": 96},
    "glm4_moe_lite": {"qk_nope_head_dim": 64, "v_head_dim": 96},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "gemma4_text": {
        "hidden_size": 64,
        "enable_moe_block": True,
        "num_experts": EXPERTS,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
}
OLDER_KEYS = {
    "glm4": {"partial_rotary_factor": 0.5},
    "qwen3_moe": {"head_dim": 32, "num_experts": EXPERTS},
    "deepseek_v2": {"rope_scaling": {"type": "yarn", "factor": 1.0}},
    "glm4_moe": {"head_dim": 16, "rope_scaling": None, "partial_rotary_factor": 0.5},
    "lfm2": {"block_dim": WIDTH},
    "gemma4_text": {"global_head_dim": 256},
}


def export(folder, model_type):
    dense = save_tiny_model(
        folder / "dense", F32, tiny_config(model_type, 2, **CHANGES.get(model_type, {}))
    )
    # mlx-lm reads these keys as published models have them, not as transformers now saves them.
    config = json.loads((dense / "config.json").read_text())
    older = {"rope_theta": 1e4} | OLDER_KEYS.get(model_type, {})
    (dense / "config.json").write_text(json.dumps(older | config))
    convert_with_mlx(str(dense), folder / "mlx", quantize=True, q_bits=8, q_group_size=32)
    return dense, folder / "mlx"


@mark.parametrize("model_type", MODEL_TYPES)
def test_architecture(tmp_path, model_type):
    dense, quantized = export(tmp_path, model_type)
    run("validate", quantized, "--deep")
    dest = convert(
        quantized, tmp_path / "out", "--dtype", "fp32", "--strict", "--allow", "misaligned"
    )
    original, ours = read_tensors(dense), read_tensors(dest)
    assert ours.keys() == original.keys()
    for name, wanted in original.items():
        torch.testing.assert_close(ours[name], wanted, rtol=0, atol=wanted.abs().max().item() / 100)
    load_cleanly(dest)

    # mlx-lm rearranges our result as it did the original, and must find what it had decoded.
    again = dict(tree_flatten(load_model(dest)[0].parameters()))
    stored = mx.load(str(quantized / "model.safetensors"))
    settings = json.loads((quantized / "config.json").read_text())["quantization"]
    for name, found in again.items():
        module, wanted = name.removesuffix(".weight"), stored[name]
        if f"{module}.scales" in stored:
            own = settings.get(module, settings)
            grids = (stored[f"{module}.{part}"] for part in ("scales", "biases"))
            wanted = mx.dequantize(wanted, *grids, group_size=own["group_size"], bits=own["bits"])
        assert torch.equal(to_torch(found), to_torch(wanted)), name
