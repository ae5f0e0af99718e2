"""Whole transformers models as block FP8 or MXFP4 checkpoints."""

from pathlib import Path
from typing import Any

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from .sample import save_json, save_tensors
from .with_torch import FP8_CONFIG, MXFP4_CONFIG, block_fp8, pack_experts

Tensors = dict[str, torch.Tensor]


def weights_of(model: Any) -> Tensors:
    """As a checkpoint holds them: a tied `lm_head` is left out."""
    return {name: parameter.data for name, parameter in model.named_parameters()}


def save_config(model: Any, quantization_config: object, folder: Path) -> None:
    config = model.config.to_diff_dict() | {
        "architectures": [type(model).__name__],
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization_config": quantization_config,
    }
    save_json(config, folder / "config.json")


def save_two_shards(tensors: Tensors, folder: Path) -> None:
    """Deals the tensors out in turn, which parts every weight from its scale."""
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for shard in range(2):
        file = f"model-{shard + 1:05}-of-00002.safetensors"
        names = list(tensors)[shard::2]
        save_tensors({name: tensors[name] for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
    save_json(
        {"metadata": metadata, "weight_map": weight_map}, folder / "model.safetensors.index.json"
    )


def save_block_fp8(model: Any, folder: Path) -> None:
    """Saves the model quantized, and leaves torch's decoding of that in its weights."""
    stored: Tensors = {}
    for name, weight in weights_of(model).items():
        if not name.endswith("_proj.weight"):
            stored[name] = weight
            continue
        sample = block_fp8(weight)
        stored |= {name.removesuffix("weight") + part: t for part, t in sample.stored.items()}
        weight.copy_(sample.dense["weight"])
    save_two_shards(stored, folder)
    save_config(model, FP8_CONFIG, folder)


def save_gpt_oss(model: Any, folder: Path) -> None:
    """Saves the model quantized, and leaves transformers' decoding of that in its weights."""
    stored: Tensors = {}
    for name, weight in weights_of(model).items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored[name] = weight
            continue
        blocks, scales = pack_experts(weight)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=weight.dtype))
    save_two_shards(stored, folder)
    save_config(model, MXFP4_CONFIG, folder)
