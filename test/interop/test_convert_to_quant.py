"""ComfyUI files that convert_to_quant wrote, against its decoders and those of comfy-kitchen."""

import json

import torch
from checks import read_tensors
from comfy_kitchen.backends.eager.convrot_w4a4 import (
    dequantize_convrot_w4a4_weight,
    quantize_convrot_w4a4_weight,
)
from comfy_kitchen.backends.eager.quantization import (
    dequantize_int8_convrot_weight,
    dequantize_int8_simple,
    quantize_int8_rowwise,
    quantize_int8_tensorwise,
)
from convert_to_quant import quantize
from convert_to_quant.calibrate_activation_scales import dequantize_fp8_weight
from convert_to_quant.comfy.quant_ops import BlockWiseINT8Layout
from convert_to_quant.converters.mxfp8_converter import dequantize_mxfp8
from convert_to_quant.converters.nvfp4_converter import dequantize_nvfp4
from libraries.sample import random_weight
from producers import BF16, F32, assert_converts, modules_with, vary
from program import convert
from pytest import mark
from safetensors.torch import load_file, save_file

# Square, oblong, and a shape that no block divides.
WHOLE = {"blocks.0.attn.to_q": (256, 256), "blocks.0.ff.up": (384, 256)}
RAGGED = WHOLE | {"blocks.0.ff.down": (200, 136)}


def export(folder, shapes=WHOLE, **options):
    torch.manual_seed(0)
    tensors = {"blocks.0.norm.weight": torch.randn(256), "blocks.0.ff.up.bias": torch.randn(384)}
    for module, shape in shapes.items():
        tensors[f"{module}.weight"] = 0.05 * torch.randn(shape)
    vary(tensors.values())
    dense, quantized = folder / "dense.safetensors", folder / "quantized.safetensors"
    save_file({name: tensor.to(BF16) for name, tensor in tensors.items()}, dense)
    options = {"comfy_quant": True, "simple": True, "calib_samples": 8, "manual_seed": 0} | options
    quantize(str(dense), str(quantized), device="cpu", **options)
    return quantized


def formats_in(quantized):
    stored = load_file(quantized)
    markers = (stored[f"{module}.comfy_quant"] for module in modules_with("comfy_quant", stored))
    return {json.loads(bytes(marker))["format"] for marker in markers}


def check(quantized, decoder):
    dense, stored = load_file(quantized.with_name("dense.safetensors")), load_file(quantized)
    expected = {name: stored[name] for name in dense}
    for module in modules_with("weight_scale", stored):
        rows, columns = dense[f"{module}.weight"].shape
        parts = (
            stored.get(f"{module}.{part}") for part in ("weight", "weight_scale", "weight_scale_2")
        )
        expected[f"{module}.weight"] = decoder(*parts)[:rows, :columns]
    assert_converts(quantized, expected, [F32, BF16])


def fp8(codes, scales, _):
    return dequantize_fp8_weight(codes, scales, target_dtype=F32)


def nvfp4(codes, scales, global_scale):
    return dequantize_nvfp4(codes, scales, global_scale, F32)


def mxfp8(codes, scales, _):
    return dequantize_mxfp8(codes, scales.view(torch.float8_e8m0fnu), F32)


@mark.parametrize("in_header", [False, True], ids=["markers", "header"])
@mark.parametrize(
    ("options", "file_format"),
    [
        ({"scaling_mode": "tensor"}, "float8_e4m3fn"),
        ({"scaling_mode": "row"}, "float8_e4m3fn_rowwise"),
        ({"scaling_mode": "block", "block_size": 64}, "float8_e4m3fn_blockwise"),
        ({"scaling_mode": "block", "block_size": 128}, "float8_e4m3fn_blockwise"),
    ],
    ids=["tensor", "row", "block64", "block128"],
)
def test_fp8(tmp_path, options, file_format, in_header):
    quantized = export(tmp_path, RAGGED, save_quant_metadata=in_header, **options)
    assert formats_in(quantized) == {file_format}
    check(quantized, fp8)


@mark.parametrize("shapes", [WHOLE, RAGGED], ids=["whole", "padded"])
@mark.parametrize("decoder", [nvfp4, mxfp8])
def test_microscaled(tmp_path, decoder, shapes):
    quantized = export(tmp_path, shapes, **{decoder.__name__: True})
    assert formats_in(quantized) == {decoder.__name__}
    check(quantized, decoder)


@mark.parametrize("decoder", [nvfp4, mxfp8])
def test_microscaled_layer_among_fp8(tmp_path, decoder):
    """The tool describes such a layer with fewer keys."""
    kind = decoder.__name__
    quantized = export(tmp_path, custom_layers="to_q", custom_type=kind, custom_simple=True)
    assert formats_in(quantized) == {"float8_e4m3fn", kind}
    check(quantized, lambda *parts: (decoder if parts[1].ndim == 2 else fp8)(*parts))


def save_layer(folder, codes, scales, **label):
    marker = torch.tensor(list(json.dumps(label).encode()), dtype=torch.uint8)
    source = folder / "quantized.safetensors"
    save_file({"p.weight": codes, "p.weight_scale": scales, "p.comfy_quant": marker}, source)
    return source


@mark.parametrize("quantizer", [quantize_int8_tensorwise, quantize_int8_rowwise])
def test_int8(tmp_path, quantizer):
    """convert_to_quant needs triton for these, so comfy-kitchen quantizes them."""
    codes, scales = quantizer(random_weight(75, 203, BF16))
    source = save_layer(tmp_path, codes, scales, format="int8_tensorwise")
    assert_converts(source, {"p.weight": dequantize_int8_simple(codes, scales)}, [F32, BF16])


@mark.parametrize("side", [64, 128])
def test_int8_blocks(tmp_path, side):
    quantized = export(tmp_path, int8=True, scaling_mode="block", block_size=side)
    assert formats_in(quantized) == {"int8_blockwise"}
    check(
        quantized, lambda q, scales, _: BlockWiseINT8Layout.dequantize(q, scales, side, True, F32)
    )


def shorten_scales(quantized):
    """comfy-kitchen scales before it sums, so it is exact only if the products are short."""
    stored = load_file(quantized)
    for module in modules_with("weight_scale", stored):
        stored[f"{module}.weight_scale"] = stored[f"{module}.weight_scale"].to(BF16).to(F32)
    save_file(stored, quantized)


@mark.parametrize(("group", "in_header"), [(16, False), (64, True), (256, False)])
def test_convrot(tmp_path, group, in_header):
    quantized = export(
        tmp_path,
        int8=True,
        scaling_mode="row",
        convrot=True,
        convrot_group_size=group,
        save_quant_metadata=in_header,
    )
    stored, dense = load_file(quantized), load_file(tmp_path / "dense.safetensors")
    ours = read_tensors(convert(quantized, tmp_path / "long", "--dtype", "fp32"))
    for module in WHOLE:
        name = f"{module}.weight"
        theirs = dequantize_int8_convrot_weight(stored[name], stored[f"{name}_scale"], group)
        assert (ours[name] - theirs).norm() < 1e-6 * theirs.norm()
        assert (ours[name] - dense[name]).norm() < 0.02 * theirs.norm()
    shorten_scales(quantized)
    check(quantized, lambda codes, scales, _: dequantize_int8_convrot_weight(codes, scales, group))


@mark.parametrize("group", [64, 256, 1024])
def test_convrot_of_nibbles(tmp_path, group):
    codes, scales = quantize_convrot_w4a4_weight(random_weight(75, 2048, BF16), group)
    scales = scales.to(BF16).to(F32)
    source = save_layer(tmp_path, codes, scales, format="convrot_w4a4", convrot_groupsize=group)
    expected = dequantize_convrot_w4a4_weight(codes, scales, group)
    assert_converts(source, {"p.weight": expected}, [F32, BF16])
