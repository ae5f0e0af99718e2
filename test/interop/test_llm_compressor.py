"""Checkpoints that llm-compressor saved, against the decompressor of compressed-tensors."""

from unittest import mock

import torch
from checks import load_cleanly, read_tensors
from datasets import Dataset
from producers import (
    BF16,
    SIZES,
    assert_converts,
    assert_refused,
    calibration_tokens,
    decompressed,
    modules_with,
    tiny_model,
    with_decoded,
)
from pytest import mark
from transformers import Gemma4TextConfig, Qwen3MoeConfig

# llm-compressor imports three functions that the pinned compressed-tensors no longer has. They move
# offloaded layers between devices, and these models are never offloaded.
MISSING = {
    f"subgraph_{verb}_modules": lambda *_, **__: {} for verb in ("offload", "onload", "stage")
}
with mock.patch.multiple("compressed_tensors.offload.module", create=True, **MISSING):
    from llmcompressor import model_free_ptq, oneshot  # noqa: F401
    from llmcompressor.modeling import repack_moe
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import QuIPModifier


def rounding(scheme):
    return QuantizationModifier(
        targets="Linear", scheme=scheme, ignore=["lm_head", "re:.*router.*"]
    )


def quantize(folder, recipe, config=None):
    tokens = calibration_tokens()
    samples = Dataset.from_dict({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})
    model = tiny_model(folder / "dense", config=config)
    oneshot(model=model, recipe=recipe, dataset=samples, num_calibration_samples=len(tokens))
    return model


def export(folder, recipe=None, config=None):
    model = quantize(folder, recipe or rounding("W4A16"), config)
    model.save_pretrained(folder / "quantized", save_compressed=True)
    return folder / "quantized"


def check(folder, recipe, config=None, modules=7):
    quantized = export(folder, recipe, config)
    assert len(modules_with("weight_scale", read_tensors(quantized))) == modules
    expected = with_decoded(folder / "dense", quantized, decompressed(quantized))
    load_cleanly(assert_converts(quantized, expected, [BF16]))


@mark.parametrize(
    "scheme",
    [
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W8A8",
        "NVFP4",
        "NVFP4A16",
        "MXFP4",
        "MXFP8",
    ],
)
def test_scheme(tmp_path, scheme):
    check(tmp_path, rounding(scheme))


def test_gptq(tmp_path):
    check(tmp_path, GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head"]))


def test_seven_and_eight_bits(tmp_path):
    def group(target, bits):
        weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 128}
        return {"targets": [f"re:.*{target}.*_proj$"], "weights": weights}

    groups = {"group_0": group("mlp", 7), "group_1": group("self_attn", 8)}
    check(tmp_path, QuantizationModifier(config_groups=groups))


def test_fp8_and_nvfp4(tmp_path):
    schemes = {"FP8_DYNAMIC": ["re:.*self_attn.*_proj$"], "NVFP4": ["re:.*mlp.*_proj$"]}
    check(tmp_path, QuantizationModifier(scheme=schemes))


def test_fp8_with_a_quantized_cache(tmp_path):
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    check(
        tmp_path,
        QuantizationModifier(
            targets="Linear", scheme="FP8", ignore=["lm_head"], kv_cache_scheme=cache
        ),
    )
    assert modules_with("k_scale", read_tensors(tmp_path / "quantized"))


def test_rotation_at_run_time_is_refused(tmp_path):
    rotation = QuIPModifier(transform_block_size=64, transform_type="hadamard")
    assert_refused(export(tmp_path, [rotation, rounding("W4A16")]), "unsupported", "transform")


@mark.parametrize("scheme", ["W4A16", "NVFP4A16"])
def test_experts_one_by_one(tmp_path, scheme):
    config = Qwen3MoeConfig(
        **SIZES, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=128
    )
    check(tmp_path, rounding(scheme), config, modules=4 + 3 * 3)


@mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16"])
def test_stacked_experts(tmp_path, scheme):
    """Nothing decodes the stacks, so the same experts are first saved and decoded one by one."""
    config = Gemma4TextConfig(
        **SIZES,
        head_dim=64,
        global_head_dim=64,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=3,
        top_k_experts=2,
        moe_intermediate_size=128,
    )
    model = quantize(tmp_path, rounding(scheme), config)
    model.save_pretrained(tmp_path / "apart", save_compressed=True)
    quantized = tmp_path / "quantized"
    repack_moe(model).save_pretrained(quantized)
    experts = "model.layers.0.experts"
    assert read_tensors(quantized)[f"{experts}.gate_up_proj.weight_packed"].ndim == 3

    decoded = decompressed(tmp_path / "apart")
    gate, up, down = (
        torch.stack([decoded.pop(f"{experts}.{expert}.{name}.weight") for expert in range(3)])
        for name in ("gate_proj", "up_proj", "down_proj")
    )
    decoded |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    expected = with_decoded(tmp_path / "dense", quantized, decoded)
    load_cleanly(assert_converts(quantized, expected, [BF16]))
