"""Each of auto-round's export formats, against the decoder that reads that format."""

import shutil

from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from checks import load_cleanly, read_tensors
from libraries.with_auto_round import decoded_weight
from producers import (
    BF16,
    F16,
    F32,
    assert_converts,
    assert_refused,
    calibration_tokens,
    decompressed,
    modules_with,
    quantization_config,
    save_tiny_model,
    with_decoded,
)
from pytest import mark
from transformers import AutoModelForCausalLM, FineGrainedFP8Config


def export_llama(folder, file_format="auto_round", scheme="W4A16", dtype=F16, **settings):
    settings = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True} | settings
    quantizer = AutoRound(
        str(save_tiny_model(folder / "dense", dtype)),
        scheme=scheme,
        dataset=list(calibration_tokens(8).split(1)),
        nsamples=8,
        seqlen=32,
        # Otherwise the saved types would depend on whether the CPU computes in BF16.
        amp=False,
        device_map="cpu",
        low_cpu_mem_usage=False,
        **settings,
    )
    _, saved = quantizer.quantize_and_save(str(folder / "saved"), format=file_format)
    return shutil.move(saved, folder / "quantized")


def gptq(parts, shape, library):
    outputs, inputs = shape
    bits, group = 32 * len(parts["qweight"]) // inputs, inputs // len(parts["scales"])
    layer = library.QuantLinear(bits, group, inputs, outputs, bias=False)
    layer.load_state_dict(parts, strict=False)
    return decoded_weight(layer)


def gptq_v1(parts, shape):
    return gptq(parts, shape, qlinear_torch_zp)


def gptq_v2(parts, shape):
    return gptq(parts, shape, qlinear_torch)


def awq(parts, shape):
    group = shape[1] // len(parts["scales"])
    return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], 4, group).T


def check_integers(folder, decoder):
    quantized = folder / "quantized"
    dense, stored = read_tensors(folder / "dense"), read_tensors(quantized)
    decoded = {}
    for module in modules_with("qweight", stored):
        parts = {part: stored[f"{module}.{part}"] for part in ("qweight", "qzeros", "scales")}
        decoded[f"{module}.weight"] = decoder(parts, dense[f"{module}.weight"].shape)
    expected = with_decoded(folder / "dense", quantized, decoded)
    load_cleanly(assert_converts(quantized, expected, [F16]))


@mark.parametrize(
    ("scheme", "symmetric", "packing", "decoder"),
    [
        ("W4A16", True, "auto_round:auto_gptq", gptq_v1),
        ("W4A16", False, "auto_round:auto_awq", awq),
        ("W2A16", False, "auto_round", gptq_v2),
        ("W3A16", True, "auto_round:auto_gptq", gptq_v1),
    ],
)
def test_own_format(tmp_path, scheme, symmetric, packing, decoder):
    quantized = export_llama(tmp_path, scheme=scheme, sym=symmetric)
    assert quantization_config(quantized)["packing_format"] == packing
    check_integers(tmp_path, decoder)


@mark.parametrize("file_format", ["auto_round", "auto_gptq"])
def test_tuned_with_a_width_for_each_layer(tmp_path, file_format):
    layers = {"down_proj": {"bits": 8, "group_size": 32}, "k_proj": {"bits": 16}}
    export_llama(tmp_path, file_format, iters=2, disable_opt_rtn=None, layer_config=layers)
    check_integers(tmp_path, gptq_v1)


@mark.parametrize(
    ("file_format", "symmetric", "decoder"),
    [("auto_gptq", True, gptq_v1), ("auto_awq", True, awq), ("auto_awq", False, awq)],
)
def test_gptq_and_awq(tmp_path, file_format, symmetric, decoder):
    export_llama(tmp_path, file_format, sym=symmetric)
    check_integers(tmp_path, decoder)


def test_without_loading_the_model(tmp_path):
    """Plain rounding takes this route unless told not to, and it writes a config of its own."""
    assert quantization_config(export_llama(tmp_path, disable_model_free=False))["model_free"]
    check_integers(tmp_path, gptq_v1)


@mark.parametrize(
    ("scheme", "dtype"),
    [("W4A16", F16), ("FP8_STATIC", F32), ("MXFP4", BF16), ("MXFP8", BF16), ("NVFP4", BF16)],
    ids=str,
)
def test_compressed_tensors(tmp_path, scheme, dtype):
    """The type is the one that compressed-tensors decodes these scales in."""
    quantized = export_llama(tmp_path, "llm_compressor", scheme, BF16)
    expected = with_decoded(tmp_path / "dense", quantized, decompressed(quantized))
    load_cleanly(assert_converts(quantized, expected, [dtype]))


def test_block_fp8(tmp_path):
    quantized = export_llama(tmp_path, "fp8", "FP8_BLOCK", BF16)
    assert modules_with("weight_scale_inv", read_tensors(quantized))
    theirs = AutoModelForCausalLM.from_pretrained(
        quantized, dtype=F32, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    load_cleanly(assert_converts(quantized, theirs.state_dict(), [F32, BF16]))


@mark.parametrize(("scheme", "name"), [("FP8_STATIC", "fp8_static"), ("FPW8A16", "'fp'")])
def test_floats_in_its_own_format_are_refused(tmp_path, scheme, name):
    assert_refused(export_llama(tmp_path, scheme=scheme), "unsupported", name)
