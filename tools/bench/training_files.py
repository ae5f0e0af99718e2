"""Writes a model's layers as training leaves them: training_files.py FORM FOLDER LAYERS RANKS WIDTH

It is a process of its own, so that the benchmark does not hold torch and the weights in memory.
"""

import math
import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import workloads
from torch.distributed.checkpoint import metadata, planner

Weights = dict[str, torch.Tensor]


def save_file(weights: Weights, folder: Path, _: int) -> None:
    torch.save(weights, folder / "pytorch_model.bin")


def save_transposed(weights: Weights, folder: Path, ranks: int) -> None:
    save_file({name: each.T.contiguous().T for name, each in weights.items()}, folder, ranks)


def cut(tensor: torch.Tensor, axis: int, ranks: int) -> Any:
    """A tensor that tells PyTorch's writer of all ranks' chunks, so that one process saves them."""
    each = math.ceil(tensor.shape[axis] / ranks)
    chunks = {
        torch.Size([rank * each * (axis == 0), rank * each * (axis == 1)]): chunk
        for rank, chunk in enumerate(tensor.split(each, axis))
    }

    def write_items(name: str, _: object) -> list[planner.WriteItem]:
        properties = metadata.TensorProperties(tensor.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, origin),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    metadata.ChunkStorageMetadata(origin, chunk.shape), properties, tensor.shape
                ),
            )
            for origin, chunk in chunks.items()
        ]

    vars(tensor)["__create_write_items__"] = write_items
    vars(tensor)["__get_tensor_shard__"] = lambda index: chunks[index.offset].contiguous()
    return tensor


def save_dcp(axis: int, weights: Weights, folder: Path, ranks: int) -> None:
    state = {"model": {name: cut(each, axis, ranks) for name, each in weights.items()}}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=ranks), no_dist=True)


def save_zero3(weights: Weights, folder: Path, ranks: int) -> None:
    (folder / "latest").write_text("step")
    (folder / "step").mkdir()
    model = {
        "module": {name: torch.empty(0) for name in weights},
        "param_shapes": [OrderedDict((name, each.shape) for name, each in weights.items())],
        **{"buffer_names": [], "shared_params": {}, "dp_world_size": ranks},
    }
    for rank in range(ranks):
        masters = torch.cat([each.view(ranks, -1)[rank] for each in weights.values()])
        state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [masters]}
        start = folder / "step" / f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save({"optimizer_state_dict": state}, f"{start}_optim_states.pt")
        torch.save(model, f"{start}_model_states.pt")


FORMS: dict[str, Callable[[Weights, Path, int], None]] = {
    "file": save_file,
    "transposed": save_transposed,
    "rows": partial(save_dcp, 0),
    "columns": partial(save_dcp, 1),
    "zero3": save_zero3,
}


def main() -> None:
    form, folder = sys.argv[1], Path(sys.argv[2])
    layers, ranks, width = map(int, sys.argv[3:])
    weights = {
        f"{matrix.name}.weight": torch.empty(matrix.rows, matrix.columns).uniform_(-1, 1)
        for matrix in workloads.llama(layers, width, 7 * width // 2)
    }
    folder.mkdir(parents=True)
    FORMS[form](weights, folder, ranks)


if __name__ == "__main__":
    main()
