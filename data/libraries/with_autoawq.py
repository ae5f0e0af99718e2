"""AWQ's GEMM layout, packed and decoded by AutoAWQ."""

import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm

from .sample import Sample, as_linear, min_max_grid


def gemm(weight: torch.Tensor, group: int) -> Sample:
    scales, zeros = min_max_grid(weight, 4, group)
    layer = WQLinear_GEMM.from_linear(as_linear(weight), 4, group, scales=scales.T, zeros=zeros.T)
    dense = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group)
    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group,
        "zero_point": True,
        "version": "gemm",
    }
    return Sample(dict(layer.state_dict()), {"weight": dense.T}, config)
