"""MLX's four modes."""

from typing import Any

import mlx.core as mx
import numpy as np
import torch

from .sample import Sample

FLOATS = {torch.float32: mx.float32, torch.float16: mx.float16, torch.bfloat16: mx.bfloat16}


def to_torch(array: Any) -> torch.Tensor:
    for torch_type, mlx_type in FLOATS.items():
        if array.dtype == mlx_type:
            return torch.from_numpy(np.array(array.astype(mx.float32))).to(torch_type)
    return torch.from_numpy(np.array(array))


def quantize(
    weight: torch.Tensor, mode: str, bits: int, group: int, widen_scales: bool = True
) -> Sample:
    """`affine` rounds twice in its scales' type. With `widen_scales` MLX decodes it in F32."""
    settings: dict[str, Any] = {"mode": mode, "bits": bits, "group_size": group}
    float_type = FLOATS[weight.dtype]
    codes, *grids = mx.quantize(mx.array(weight.float().numpy()).astype(float_type), **settings)
    stored = dict(zip(("weight", "scales", "biases"), map(to_torch, (codes, *grids)), strict=False))
    if mode == "affine" and widen_scales:
        grids, float_type = [grid.astype(mx.float32) for grid in grids], mx.float32
    dense = to_torch(mx.dequantize(codes, *grids, dtype=float_type, **settings))
    return Sample(
        stored,
        {"weight": dense.to(weight.dtype)},
        settings,
        config={"model_type": "llama", "quantization": settings},
        file_format="mlx",
    )
