"""Random checkpoints with real models' shapes, of a given size once decoded to BF16."""

import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]


def random_bytes(*shape: int) -> torch.Tensor:
    # Unlike torch's one generator, NumPy's can run on many threads at once.
    words = np.random.default_rng().bit_generator.random_raw(math.prod(shape) // 8)
    return torch.from_numpy(words.view(np.uint8)).view(shape)


def fp8_layer(layer: int) -> Tensors:
    """One of DeepSeek-V3's dense projections."""
    name = f"model.layers.{layer}.mlp.up_proj.weight"
    codes = random_bytes(18432, 7168) & 0xF7  # With this bit clear, no code is a NaN.
    return {name: codes.view(torch.float8_e4m3fn), f"{name}_scale_inv": torch.rand(144, 56) + 0.01}


def mxfp4_layer(layer: int) -> Tensors:
    """Eight of gpt-oss's experts."""
    name = f"model.layers.{layer}.mlp.experts.gate_up_proj"
    return {
        f"{name}_blocks": random_bytes(8, 5760, 90, 16),
        f"{name}_scales": (random_bytes(8, 5760, 90) & 7) + 120,
    }


class Format(NamedTuple):
    name: str
    make_layer: Callable[[int], Tensors]
    layer_output_bytes: int
    quantization: dict[str, object]


FORMATS = (
    Format(
        "Block FP8",
        fp8_layer,
        2 * 18432 * 7168,
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    ),
    Format("MXFP4", mxfp4_layer, 2 * 8 * 5760 * 2880, {"quant_method": "mxfp4"}),
)


def write_checkpoint(folder: Path, layout: Format, output_bytes: float) -> None:
    layers = math.ceil(output_bytes / layout.layer_output_bytes)

    def write_shard(layer: int) -> dict[str, str]:
        shard = f"model-{layer + 1:05}-of-{layers:05}.safetensors"
        tensors = layout.make_layer(layer)
        save_file(tensors, folder / shard, metadata={"format": "pt"})
        return dict.fromkeys(tensors, shard)

    folder.mkdir()
    weight_map: dict[str, str] = {}
    with ThreadPoolExecutor(8) as pool:
        for entries in pool.map(write_shard, range(layers)):
            weight_map |= entries
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {"torch_dtype": "bfloat16", "quantization_config": layout.quantization}
    (folder / "config.json").write_text(json.dumps(config))
