"""Checkpoints that GPTQModel saved, against its converter to dense weights and its own layers."""

import contextlib

import torch
from checks import load_cleanly, read_tensors
from gptqmodel import BACKEND, GPTQModel
from gptqmodel.quantization.config import FORMAT, AWQConfig, FP8Config, GPTQConfig
from gptqmodel.quantization.dtype import dequantize_fp8
from gptqmodel.utils.model_dequant import dequantize_model
from producers import (
    BF16,
    F16,
    F32,
    assert_converts,
    calibration_tokens,
    modules_with,
    save_tiny_model,
    with_decoded,
)
from pytest import mark


def export_llama(folder, config=None, dtype=F16):
    config = config or GPTQConfig()
    config.offload_to_disk = False
    model = GPTQModel.load(str(save_tiny_model(folder / "dense", dtype)), config, device="cpu")
    samples = [
        {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        for tokens in calibration_tokens(16)
    ]
    # It writes logs into the working folder.
    with contextlib.chdir(folder):
        model.quantize(None if config.uses_weight_only_lifecycle() else samples)
    model.save(str(folder / "quantized"))
    return folder / "quantized"


def check_fp8(folder, config):
    quantized = export_llama(folder, config, BF16)
    assert len(modules_with("weight_scale_inv", read_tensors(quantized))) == 7
    dequantize_model(quantized, folder / "theirs", target_dtype=F32)
    load_cleanly(assert_converts(quantized, read_tensors(folder / "theirs"), [F32, BF16]))


def check_integers(folder, config, decoder):
    """The converter would not do: it ignores AWQ's order, and misreads a zero point of 0."""
    quantized = export_llama(folder, config)
    loaded = GPTQModel.load(str(quantized), device="cpu", backend=BACKEND.TORCH, dtype=F16).model
    decoded = {
        f"{module}.weight": decoder(loaded.get_submodule(module)).T
        for module in modules_with("qweight", read_tensors(quantized))
    }
    expected = with_decoded(folder / "dense", quantized, decoded)
    load_cleanly(assert_converts(quantized, expected, [F16]))


@mark.parametrize(
    "settings",
    [
        {"weight_scale_method": "tensor"},
        {"weight_scale_method": "row"},
        {"weight_scale_method": "block", "weight_block_size": [128, 128]},
        {"weight_scale_method": "block", "weight_block_size": [32, 64]},
        {"format": "float8_e5m2"},
    ],
    ids=["tensor", "row", "block128", "block32x64", "e5m2"],
)
def test_fp8_with_inverse_scales(tmp_path, settings):
    check_fp8(tmp_path, FP8Config(**settings))


def test_fp8_with_another_block_size_for_some_layers(tmp_path):
    config = FP8Config(
        weight_scale_method="block",
        weight_block_size=[128, 128],
        dynamic={r"+:.*\.mlp\..*": {"weight_block_size": [64, 64]}},
    )
    quantized = export_llama(tmp_path, config, BF16)
    stored = read_tensors(quantized)
    assert stored["model.layers.0.mlp.up_proj.weight_scale_inv"].shape == (6, 4)

    # The converter would apply the global block size everywhere, so its decoder is called directly.
    decoded = {
        f"{module}.weight": dequantize_fp8(
            stored[f"{module}.weight"],
            scale=stored[f"{module}.weight_scale_inv"].reciprocal(),
            axis=None,
            target_dtype=F32,
        )
        for module in modules_with("weight_scale_inv", stored)
    }
    expected = with_decoded(tmp_path / "dense", quantized, decoded)
    load_cleanly(assert_converts(quantized, expected, [F32, BF16]))


@mark.parametrize(
    "settings",
    [
        {},
        {"bits": 2, "group_size": 32, "sym": False},
        {"bits": 3, "group_size": 64, "sym": False},
        {"bits": 4, "group_size": 32, "sym": False, "desc_act": True},
        {"bits": 8, "group_size": -1, "act_group_aware": False},
        {"bits": 4, "sym": False, "format": FORMAT.GPTQ_V2},
    ],
    ids=["default", "2bit", "3bit", "act_order", "8bit_rows", "v2"],
)
def test_gptq(tmp_path, settings):
    check_integers(tmp_path, GPTQConfig(**settings), lambda layer: layer.dequantize_weight())


def test_awq(tmp_path):
    def decoder(layer):
        return layer._dequantize_weight_for_inference(torch.zeros(1), dtype=F16)

    check_integers(tmp_path, AWQConfig(), decoder)
