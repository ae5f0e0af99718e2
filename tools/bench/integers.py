"""ComfyUI's integers, with and without a rotation to undo."""

import json
from collections.abc import Iterator
from functools import partial

from checkpoints import GROUP, Format, Matrix, Tensor, codes, floats
from groups import Row, beside_floor
from harness import Bench
from workloads import LLAMA_8B, Workload


def store_comfy(label: dict[str, object], m: Matrix) -> Iterator[Tensor]:
    per_byte = 2 if label["format"] == "convrot_w4a4" else 1
    by_block = label["format"] == "int8_blockwise"
    grid = (m.rows // GROUP, m.columns // GROUP) if by_block else (m.rows, 1)
    text = json.dumps(label).encode()
    yield Tensor(f"{m.name}.weight", "I8", (m.rows, m.columns // per_byte), codes())
    yield Tensor(f"{m.name}.weight_scale", "F32", grid, floats("F32", 1e-4, 1e-3))
    yield Tensor(f"{m.name}.comfy_quant", "U8", (len(text),), text)


def integers(bench: Bench) -> Iterator[Row]:
    """ComfyUI's integers beside the copy floor, on tmpfs"""
    labels: dict[str, dict[str, object]] = {
        "INT8 by row": {"format": "int8_tensorwise"},
        "INT8 by block": {"format": "int8_blockwise"},
        "INT8, ConvRot": {"format": "int8_tensorwise", "convrot": True},
        "INT4, ConvRot": {"format": "convrot_w4a4"},
    }
    for title, label in labels.items():
        with bench.job(Workload(title, Format(partial(store_comfy, label), None), LLAMA_8B)) as job:
            yield beside_floor(job, bench.rounds)
