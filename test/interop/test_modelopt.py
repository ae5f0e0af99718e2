"""Checkpoints that NVIDIA ModelOpt exported, against the decoders of its quantized tensors."""

import modelopt.torch.quantization as mtq
import torch
from checks import load_cleanly, read_tensors
from diffusers import FluxTransformer2DModel
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.diffusers_utils import generate_diffusion_dummy_forward_fn
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from producers import (
    BF16,
    F32,
    assert_converts,
    assert_refused,
    calibration_tokens,
    modules_with,
    tiny_model,
    vary,
    with_decoded,
)
from pytest import mark


def export_llama(folder, recipe="FP8_DEFAULT_CFG"):
    recipe = getattr(mtq, recipe) if isinstance(recipe, str) else recipe
    model = tiny_model(folder / "dense")
    mtq.quantize(model, recipe, lambda model: model(calibration_tokens()))
    export_hf_checkpoint(model, export_dir=folder / "quantized")
    return folder / "quantized"


def fp8(shape, parts):
    scale, blocks = parts["weight_scale"], None
    if scale.ndim == 4:
        scale, blocks = scale[:, 0, :, 0], {-2: 128, -1: 128}
    elif scale.ndim == 1:
        scale = scale[:, None]
    return FP8QTensor(shape, F32, parts["weight"]).dequantize(scale=scale, block_sizes=blocks)


def mxfp8(shape, parts):
    return MXFP8QTensor(shape, F32, parts["weight"]).dequantize(scale=parts["weight_scale"])


def mxfp4(shape, parts):
    scale = parts["weight_scale"].reshape(-1, 1)
    return MXFP4QTensor(shape, F32, parts["weight"]).dequantize(scale=scale, block_sizes={-1: 32})


def nvfp4(shape, parts, group=16):
    """Reads code 8 as +0, so its results are compared as numbers."""
    return NVFP4QTensor(shape, F32, parts["weight"]).dequantize(
        scale=parts["weight_scale"], double_scale=parts["weight_scale_2"], block_sizes={-1: group}
    )


def decoded_by(decoder, original, quantized):
    dense, stored = read_tensors(original), read_tensors(quantized)
    decoded = {}
    for module in modules_with("weight_scale", stored):
        parts = {
            p: stored.get(f"{module}.{p}") for p in ("weight", "weight_scale", "weight_scale_2")
        }
        decoded[f"{module}.weight"] = decoder(dense[f"{module}.weight"].shape, parts)
    return with_decoded(original, quantized, decoded)


def check_llama(folder, recipe, decoder, signed_zeros=True):
    quantized = export_llama(folder, recipe)
    expected = decoded_by(decoder, folder / "dense", quantized)
    load_cleanly(assert_converts(quantized, expected, [F32, BF16], signed_zeros=signed_zeros))


@mark.parametrize(
    ("recipe", "decoder"),
    [
        ("FP8_DEFAULT_CFG", fp8),
        ("FP8_PER_CHANNEL_PER_TOKEN_CFG", fp8),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", fp8),
        ("MXFP8_DEFAULT_CFG", mxfp8),
        ("MXFP4_DEFAULT_CFG", mxfp4),
        ("W4A8_MXFP4_FP8_CFG", mxfp4),
    ],
)
def test_fp8_and_mx(tmp_path, recipe, decoder):
    check_llama(tmp_path, recipe, decoder)


@mark.parametrize(
    ("recipe", "group"),
    [("NVFP4_DEFAULT_CFG", 16), ("W4A16_NVFP4_CFG", 16), ("W4A8_NVFP4_FP8_CFG", 32)],
)
def test_nvfp4(tmp_path, recipe, group):
    check_llama(tmp_path, recipe, lambda *args: nvfp4(*args, group), signed_zeros=False)


def test_fp8_with_a_quantized_cache(tmp_path):
    rules = mtq.FP8_DEFAULT_CFG["quant_cfg"] + mtq.FP8_KV_CFG["quant_cfg"]
    check_llama(tmp_path, mtq.FP8_DEFAULT_CFG | {"quant_cfg": rules}, fp8)
    assert modules_with("k_scale", read_tensors(tmp_path / "quantized"))


def test_mixed_precision(tmp_path):
    attention = {"quantizer_name": "*self_attn*weight_quantizer", "cfg": {"num_bits": (4, 3)}}
    inputs = {"quantizer_name": "*self_attn*input_quantizer", "cfg": {"num_bits": (4, 3)}}
    rules = [*mtq.NVFP4_DEFAULT_CFG["quant_cfg"], attention, inputs]

    def either(shape, parts):
        return (fp8 if parts["weight_scale_2"] is None else nvfp4)(shape, parts)

    check_llama(tmp_path, mtq.NVFP4_DEFAULT_CFG | {"quant_cfg": rules}, either, signed_zeros=False)
    assert "MIXED_PRECISION" in (tmp_path / "quantized" / "hf_quant_config.json").read_text()


@mark.parametrize(
    ("recipe", "name"), [("INT4_AWQ_CFG", "W4A16_AWQ"), ("W4A8_AWQ_BETA_CFG", "W4A8_AWQ")]
)
def test_integers_are_refused_by_name(tmp_path, recipe, name):
    assert_refused(export_llama(tmp_path, recipe), "unsupported", name)


def export_flux(folder, heads, text_width=64, **options):
    """Returns the export with these options, and ModelOpt's decoding of one without them.

    ModelOpt cannot read tiled scales back, but both exports have the same codes and scales.
    """
    for name, chosen in (("untiled", {}), ("quantized", options)):
        torch.manual_seed(0)
        model = FluxTransformer2DModel(
            num_layers=1,
            num_single_layers=0,
            attention_head_dim=32,
            num_attention_heads=heads,
            joint_attention_dim=text_width,
            pooled_projection_dim=64,
            axes_dims_rope=(8, 12, 12),
        )
        vary(model.parameters())
        model.to(BF16).save_pretrained(folder / "dense")
        mtq.quantize(
            model, mtq.NVFP4_DEFAULT_CFG, lambda m: generate_diffusion_dummy_forward_fn(m)()
        )
        export_hf_checkpoint(model, export_dir=folder / name, **chosen)
    return folder / "quantized", decoded_by(nvfp4, folder / "dense", folder / "untiled")


def check_flux(quantized, expected, *options):
    out = assert_converts(quantized, expected, [F32, BF16], *options, signed_zeros=False)
    model, report = FluxTransformer2DModel.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert "quantization_config" not in model.config


def scales_that_tiling_reshaped(folder):
    untiled, tiled = read_tensors(folder / "untiled"), read_tensors(folder / "quantized")
    names = [f"{module}.weight_scale" for module in modules_with("weight_scale", tiled)]
    return [untiled[name].shape != tiled[name].shape for name in names]


def test_diffusers(tmp_path):
    check_flux(*export_flux(tmp_path, heads=4))


def test_diffusers_tiles_that_show_in_every_shape(tmp_path):
    exported = export_flux(tmp_path, heads=3, enable_swizzle_layout=True)
    assert all(scales_that_tiling_reshaped(tmp_path))
    check_flux(*exported)


def test_diffusers_tiles_that_show_in_one_shape(tmp_path):
    exported = export_flux(tmp_path, heads=4, text_width=80, enable_swizzle_layout=True)
    assert sum(scales_that_tiling_reshaped(tmp_path)) == 1
    check_flux(*exported, "--assume", "nvfp4=tiled")


def test_diffusers_tiles_that_show_in_no_shape(tmp_path):
    quantized, expected = export_flux(tmp_path, heads=4, enable_swizzle_layout=True)
    assert not any(scales_that_tiling_reshaped(tmp_path))
    check_flux(quantized, expected, "--assume", "nvfp4=tiled")
    assert_refused(quantized, "unstated-layout", "nvfp4=tiled")


def test_diffusers_header_without_tiles(tmp_path):
    """Asking for padding writes the same header as asking for tiles, though no row needs any."""
    exported = export_flux(tmp_path, heads=4, padding_strategy="row")
    assert_refused(exported[0], "unstated-layout", "nvfp4=modelopt")
    check_flux(*exported, "--assume", "nvfp4=modelopt")


@mark.parametrize(("tiled", "layout"), [(False, "modelopt"), (True, "tiled")])
def test_diffusers_with_the_metadata_of_comfyui(tmp_path, tiled, layout):
    quantized, expected = export_flux(
        tmp_path, heads=4, enable_layerwise_quant_metadata=True, enable_swizzle_layout=tiled
    )
    assert_refused(quantized, "ambiguous-layout", "--assume")
    check_flux(quantized, expected, "--assume", f"nvfp4={layout}")
