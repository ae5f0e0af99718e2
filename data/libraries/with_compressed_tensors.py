"""compressed-tensors: integers, FP8, NVFP4, MXFP4 and MXFP8."""

from typing import Any

import torch
from compressed_tensors import ModelCompressor, __version__
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from .sample import Sample, as_linear


def observed_groups(weight: torch.Tensor, args: Any) -> torch.Tensor:
    """The weight with the values that share a scale along the last axis."""
    if args.strategy == "tensor":
        return weight.reshape(1, -1)
    if args.strategy == "block":
        rows, columns = args.block_structure
        padding = (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows)
        padded = torch.nn.functional.pad(weight, padding)
        return padded.unfold(0, rows, rows).unfold(1, columns, columns).flatten(2)
    return weight.unflatten(
        1, (-1, weight.shape[1] if args.strategy == "channel" else args.group_size)
    )


def calibrate(layer: Any, args: Any) -> None:
    """Min-max calibration, which the library leaves to its callers."""
    weight = layer.weight.data
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = generate_gparam(weight.min().float(), weight.max().float())
        layer.weight_global_scale.data.copy_(global_scale)
    groups = observed_groups(weight, args)
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), args, global_scale)
    layer.weight_scale.data.copy_(scales)
    if not args.symmetric:
        layer.weight_zero_point.data.copy_(zeros)


def compress(model: torch.nn.Module, args: Any, file_format: str) -> Any:
    """Quantizes every Linear but `lm_head` in place, and returns the library's compressor."""
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer, args)
    compressor = ModelCompressor.from_pretrained_model(model, file_format)
    compressor.compress_model(model)
    return compressor


def preset(name: str) -> Any:
    return preset_name_to_scheme(name, ["Linear"]).weights


def round_trip(weight: torch.Tensor, args: Any, file_format: str) -> Sample:
    layer = as_linear(weight)
    model = torch.nn.Sequential(layer)
    compressor = compress(model, args, file_format)
    stored = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    config = compressor.quantization_config.model_dump(mode="json") | {"version": __version__}
    compressor.decompress_model(model)
    return Sample(stored, {"weight": layer.weight.data}, config)


def integers(weight: torch.Tensor, bits: int, packed: bool = True, **settings: Any) -> Sample:
    args = QuantizationArgs(num_bits=bits, type="int", **settings)
    return round_trip(weight, args, "pack-quantized" if packed else "int-quantized")


def fp8(weight: torch.Tensor, **settings: Any) -> Sample:
    args = QuantizationArgs(num_bits=8, type="float", **settings)
    return round_trip(weight, args, "float-quantized")


def nvfp4(weight: torch.Tensor) -> Sample:
    return round_trip(weight, preset("NVFP4A16"), "nvfp4-pack-quantized")


def mxfp4(weight: torch.Tensor) -> Sample:
    return round_trip(weight, preset("MXFP4A16"), "mxfp4-pack-quantized")


def mxfp8(weight: torch.Tensor) -> Sample:
    return round_trip(weight, preset("MXFP8A16"), "mxfp8-quantized")
