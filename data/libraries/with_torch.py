"""Block FP8, decoded by torch; gpt-oss's MXFP4, decoded by transformers."""

import torch
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from .sample import Sample

BLOCK = 128
FP8_CONFIG = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
}
MXFP4_CONFIG = {"quant_method": "mxfp4"}


def block_fp8(weight: torch.Tensor, element: torch.dtype = torch.float8_e4m3fn) -> Sample:
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    largest = torch.finfo(element).max
    scales = blocks.abs().amax((1, 3)) / largest
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]
    codes = (weight.float() / spread).clamp(-largest, largest).to(element)
    return Sample(
        {"weight": codes, "weight_scale_inv": scales},
        {"weight": (codes.float() * spread).to(weight.dtype)},
        FP8_CONFIG,
    )


def pack_experts(experts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Dense [experts, in, out] to gpt-oss's blocks and scales."""
    groups = experts.float().transpose(1, 2).unflatten(2, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    scaled = groups / exponents.exp2()
    nearest = (scaled.abs().unsqueeze(-1) - torch.tensor(FP4_VALUES[:8])).abs().argmin(-1)
    codes = (nearest + 8 * (scaled < 0)).to(torch.uint8)
    blocks = codes[..., 0::2] | codes[..., 1::2] << 4
    return blocks, (exponents.squeeze(-1) + 127).to(torch.uint8)


def gpt_oss(weight: torch.Tensor) -> Sample:
    """Two experts, each half of the rows."""
    blocks, scales = pack_experts(weight.unflatten(0, (2, -1)).transpose(1, 2))
    return Sample(
        {"down_proj_blocks": blocks, "down_proj_scales": scales},
        {"down_proj": convert_moe_packed_tensors(blocks, scales, dtype=weight.dtype)},
        MXFP4_CONFIG,
        module="model.layers.0.mlp.experts",
        config={"model_type": "gpt_oss"},
    )
