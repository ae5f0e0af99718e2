"""GPTQ, packed and decoded by auto-round's torch layers."""

from typing import Any
from unittest import mock

import torch
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

from .sample import Sample, as_linear, min_max_grid


def decoded_weight(layer: Any) -> torch.Tensor:
    """The [out, in] matrix that the layer multiplies by.

    It exists only inside `forward`. Multiplying the identity by it would lose the sign of zeros.
    """
    with mock.patch("torch.matmul", wraps=torch.matmul) as matmul:
        layer(torch.zeros(1, layer.infeatures, dtype=torch.float16))
    weight: torch.Tensor = matmul.call_args.args[1]
    return weight.T.contiguous()


def stored_layer(tensors: dict[str, torch.Tensor], module: str, bits: int, group: int) -> Any:
    """The library's layer for one module of a GPTQ v1 checkpoint without act-order."""
    inputs, outputs = len(tensors[f"{module}.g_idx"]), tensors[f"{module}.scales"].shape[1]
    bias = f"{module}.bias" in tensors and bool(tensors[f"{module}.bias"].any())
    layer = qlinear_torch_zp.QuantLinear(bits, group, inputs, outputs, bias)
    layer.load_state_dict({part: tensors[f"{module}.{part}"] for part in layer.state_dict()})
    return layer


def gptq(
    weight: torch.Tensor, bits: int, group: int, version: int = 1, act_order: bool = False
) -> Sample:
    """Asymmetric. A `group` of -1 is the whole row."""
    outputs, inputs = weight.shape
    library = qlinear_torch_zp if version == 1 else qlinear_torch
    layer = library.QuantLinear(bits, group, inputs, outputs, bias=False, g_idx=act_order)
    layer.device = "cpu"
    scales, zeros = min_max_grid(weight, bits, layer.group_size)
    layer.pack(as_linear(weight.float()), scales.float(), zeros, device="cpu")
    if act_order:
        # The packer cannot reorder, but the decoder honours any g_idx, if outputs <= inputs.
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        layer.g_idx = layer.g_idx[order]
    config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group,
        "sym": False,
        "desc_act": act_order,
        "checkpoint_format": "gptq" if version == 1 else "gptq_v2",
    }
    return Sample(dict(layer.state_dict()), {"weight": decoded_weight(layer)}, config)
