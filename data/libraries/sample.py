"""A quantized weight beside its expected decoding, and the checkpoint folder that holds it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

MODULE = "model.layers.0.mlp.down_proj"


@dataclass
class Sample:
    """Tensor names are relative to `module`."""

    stored: dict[str, torch.Tensor]
    dense: dict[str, torch.Tensor]
    quantization_config: dict[str, Any]
    module: str = MODULE
    config: dict[str, Any] = field(default_factory=lambda: {"model_type": "llama"})
    file_format: str = "pt"

    def expected(self) -> dict[str, torch.Tensor]:
        return {f"{self.module}.{name}": tensor for name, tensor in self.dense.items()}

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {f"{self.module}.{name}": tensor for name, tensor in self.stored.items()}
        save_tensors(tensors, folder / "model.safetensors", self.file_format)
        config = self.config | {"quantization_config": self.quantization_config}
        save_json(config, folder / "config.json")
        return folder


def random_weight(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """Seeded. Magnitudes vary along both axes, so that a scale from the wrong group shows."""
    generator = torch.Generator().manual_seed(rows * 1000 + columns)
    values, by_row, by_column = (
        torch.randn(shape, generator=generator)
        for shape in ((rows, columns), (rows, 1), (1, columns))
    )
    return (0.05 * values * (0.5 * by_row).exp() * (0.5 * by_column).exp()).to(dtype)


def min_max_grid(weight: torch.Tensor, bits: int, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Asymmetric F16 scales and zero points, [rows, groups], for packers that bring none."""
    groups = weight.float().unflatten(1, (-1, group))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    # Two spare steps keep every code in range once the zero point has been rounded.
    scales = ((high - low) / (2**bits - 2)).half()
    return scales, (-low / scales).ceil().clamp(max=2**bits - 1)


def as_linear(weight: torch.Tensor) -> torch.nn.Linear:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    return layer


def save_tensors(tensors: Mapping[str, torch.Tensor], path: Path, file_format: str = "pt") -> None:
    plain = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    save_file(plain, path, {"format": file_format})


def save_json(value: object, path: Path) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")
