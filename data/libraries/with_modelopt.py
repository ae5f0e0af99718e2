"""NVIDIA ModelOpt: NVFP4, MXFP4, MXFP8 and FP8."""

import torch
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

from .sample import Sample


def described(algorithm: str) -> dict[str, str]:
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def nvfp4(weight: torch.Tensor, negative_zeros: bool = False) -> Sample:
    """ModelOpt alone reads code 8 as +0, so that code is written only with `negative_zeros`."""
    packed, scales, global_scale = NVFP4QTensor.quantize(weight, 16)
    codes = packed._quantized_data
    if not negative_zeros:
        codes[codes & 0x0F == 0x08] &= 0xF0
        codes[codes & 0xF0 == 0x80] &= 0x0F
    dense = packed.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})
    stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": global_scale}
    return Sample(stored, {"weight": dense}, described("NVFP4"))


def mxfp4(weight: torch.Tensor) -> Sample:
    packed, scales = MXFP4QTensor.quantize(weight, 32)
    dense = packed.dequantize(scale=scales, block_sizes={-1: 32})
    stored = {"weight": packed._quantized_data, "weight_scale": scales.reshape(len(weight), -1)}
    return Sample(stored, {"weight": dense}, described("mxfp4"))


def mxfp8(weight: torch.Tensor) -> Sample:
    packed, scales = MXFP8QTensor.quantize(weight)
    stored = {"weight": packed._quantized_data, "weight_scale": scales}
    return Sample(stored, {"weight": packed.dequantize(scale=scales)}, described("MXFP8"))


def fp8(weight: torch.Tensor) -> Sample:
    """Per tensor, with an F32 scale as in exported checkpoints."""
    packed, scale = FP8QTensor.quantize(weight.float())
    stored = {"weight": packed._quantized_data, "weight_scale": scale}
    dense = packed.dequantize(weight.dtype, scale=scale)
    return Sample(stored, {"weight": dense}, described("FP8"))
