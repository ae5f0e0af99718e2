"""bitsandbytes: NF4, FP4 and LLM.int8."""

import torch
from bitsandbytes import functional

from .sample import Sample


def four_bit(
    weight: torch.Tensor,
    kind: str,
    block: int = 64,
    nested: bool = False,
    storage: torch.dtype = torch.uint8,
) -> Sample:
    codes, state = functional.quantize_4bit(
        weight, blocksize=block, compress_statistics=nested, quant_type=kind, quant_storage=storage
    )
    parts = {f"weight.{name}": part.clone() for name, part in state.as_dict(packed=True).items()}
    return Sample(
        {"weight": codes} | parts,
        {"weight": functional.dequantize_4bit(codes, state)},
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind},
    )


def int8(weight: torch.Tensor) -> Sample:
    codes, row_maxima, _ = functional.int8_vectorwise_quant(weight.half())
    return Sample(
        {"weight": codes, "SCB": row_maxima, "weight_format": torch.tensor(0, dtype=torch.uint8)},
        {"weight": functional.int8_vectorwise_dequant(codes, row_maxima).to(weight.dtype)},
        {"quant_method": "bitsandbytes", "load_in_8bit": True},
    )
