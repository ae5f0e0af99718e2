"""torchao's classes as it flattens them, against their own `dequantize`, and whole models."""

import torch
from checks import load_cleanly, logits_of
from libraries.sample import random_weight
from producers import BF16, F32, assert_converts, calibration_tokens, save_tiny_model
from program import run
from pytest import mark
from safetensors.torch import save_file
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from transformers import AutoModelForCausalLM, TorchAoConfig

MATRIX, EXPERTS = (200, 96), (3, 128, 64)


def check(folder, quantized, expected):
    tensors, metadata = flatten_tensor_state_dict({"layer.weight": quantized})
    source = folder / "model.safetensors"
    save_file({name: part.contiguous() for name, part in tensors.items()}, source, metadata)
    dest = assert_converts(source, {"layer.weight": expected}, [F32, BF16])
    run("diff", source, dest, "--chunk-rows", 7)


def weight_of(shape):
    return random_weight(torch.Size(shape[:-1]).numel(), shape[-1], F32).reshape(shape)


@mark.parametrize("element", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@mark.parametrize(
    ("shape", "granularity"),
    [
        (MATRIX, ao.PerTensor()),
        (MATRIX, ao.PerRow()),
        (EXPERTS, ao.PerTensor()),
        (EXPERTS, ao.PerRow()),
        (EXPERTS, ao.PerRow(1)),
    ],
    ids=str,
)
def test_float8(tmp_path, element, shape, granularity):
    quantized = ao.Float8Tensor.from_hp(weight_of(shape), element, granularity)
    check(tmp_path, quantized, quantized.dequantize())


@mark.parametrize("mapping", [ao.MappingType.SYMMETRIC, ao.MappingType.ASYMMETRIC], ids=str)
@mark.parametrize("granularity", [ao.PerTensor(), ao.PerRow(), ao.PerGroup(32)], ids=str)
@mark.parametrize("shape", [MATRIX, EXPERTS], ids=str)
def test_int8(tmp_path, shape, granularity, mapping):
    quantized = ao.Int8Tensor.from_hp(weight_of(shape), granularity, mapping_type=mapping)
    check(tmp_path, quantized, quantized.dequantize())


def test_an_input_scale_is_folded_in(tmp_path):
    """The layer's outputs for one input at a time are the columns of the weight that it applies."""
    quantized = ao.Int8Tensor.from_hp(weight_of(MATRIX), ao.PerRow())
    quantized.act_pre_scale = 2.0 ** torch.randint(-3, 4, MATRIX[1:])
    check(tmp_path, quantized, torch.nn.functional.linear(torch.eye(MATRIX[1]), quantized).T)


@mark.parametrize("width", [torch.int2, torch.int4, torch.int8], ids=str)
def test_intx(tmp_path, width):
    quantized = ao.IntxUnpackedToInt8Tensor.from_hp(
        weight_of(MATRIX), (1, 32), width, mapping_type=ao.MappingType.ASYMMETRIC
    )
    check(tmp_path, quantized, quantized.dequantize())


@mark.parametrize("tiled", [False, True], ids=["rows", "tiled"])
@mark.parametrize("shape", [MATRIX, EXPERTS], ids=str)
@mark.parametrize(
    "element", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2], ids=str
)
def test_mx(tmp_path, element, shape, tiled):
    quantized = MXTensor.to_mx(weight_of(shape), element, 32, is_swizzled_scales=tiled)
    check(tmp_path, quantized, quantized.dequantize())


@mark.parametrize("tiled", [False, True], ids=["rows", "tiled"])
@mark.parametrize("shape", [MATRIX, EXPERTS], ids=str)
@mark.parametrize("two_levels", [False, True])
def test_nvfp4(tmp_path, two_levels, shape, tiled):
    weight = weight_of(shape)
    scale = per_tensor_amax_to_scale(weight.abs().max()) if two_levels else None
    quantized = NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=scale, is_swizzled_scales=tiled)
    check(tmp_path, quantized, quantized.dequantize())


@mark.parametrize(
    "scheme",
    [
        ao.Float8WeightOnlyConfig(),
        ao.Int8WeightOnlyConfig(),
        ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    ],
    ids=lambda scheme: type(scheme).__name__,
)
def test_a_model_that_transformers_saved(tmp_path, scheme):
    theirs = AutoModelForCausalLM.from_pretrained(
        save_tiny_model(tmp_path / "dense", F32), quantization_config=TorchAoConfig(scheme)
    )
    theirs.save_pretrained(tmp_path / "quantized", max_shard_size="200KB")
    state = theirs.state_dict()
    assert any(type(tensor) is not torch.Tensor for tensor in state.values())
    expected = {name: tensor.dequantize() for name, tensor in state.items()}
    ours = load_cleanly(assert_converts(tmp_path / "quantized", expected, [F32], "--strict"))
    tokens = calibration_tokens()
    torch.testing.assert_close(
        logits_of(ours, tokens), logits_of(theirs, tokens), rtol=0, atol=1e-3
    )
