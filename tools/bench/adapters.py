"""Merging an adapter into every linear layer of a Llama, beside the copy floor and beside peft."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import checkpoints
import workloads
from checkpoints import Format, Matrix, Tensor, floats
from groups import FEW_ROUNDS, Row, floor_row, peer_row
from harness import Bench, Job, Run, interleave, shards_in
from peer_process import start_peer
from workloads import Workload

LAYERS = 2
VOCABULARY = 1024  # Few, since an embedding is only copied.
HEAD_SIZE = 128


def with_dense_parts(stored_as: Format) -> Format:
    """A matrix of one column stands for a norm's vector."""

    def store(m: Matrix) -> Iterator[Tensor]:
        if m.columns == 1:
            yield Tensor(f"{m.name}.weight", "BF16", (m.rows,), floats("BF16", 0.5, 1.5))
        else:
            yield from (stored_as if m.name.endswith("_proj") else checkpoints.BF16).store(m)

    return replace(stored_as, store=store)


def write_adapter(folder: Path, layers: list[Matrix], rank: int, dora: bool) -> None:
    tensors = []
    for m in layers:
        shapes: dict[str, tuple[int, ...]] = {
            "lora_A.weight": (rank, m.columns),
            "lora_B.weight": (m.rows, rank),
        }
        if dora:
            shapes["lora_magnitude_vector"] = (m.rows,)
        for part, shape in shapes.items():
            name = f"base_model.model.{m.name}.{part}"
            tensors.append(Tensor(name, "F32", shape, floats("F32", -0.05, 0.05)))
    folder.mkdir()
    checkpoints.write_shard(folder / "adapter_model.safetensors", tensors, ())
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "use_dora": dora}
    config["target_modules"] = [m.name for m in layers]
    (folder / "adapter_config.json").write_text(json.dumps(config))


@contextmanager
def merge_job(bench: Bench, stored_as: Format, rank: int, dora: bool = False) -> Iterator[Job]:
    """Llama 3 8B's layers in a model that transformers loads, so it is scaled in all its sizes."""
    hidden, inner = (1024 * math.ceil(n * math.sqrt(bench.scale) / 1024) for n in (4096, 14336))
    layers = list(workloads.llama(LAYERS, hidden, inner))
    norms = [
        f"model.layers.{i}.{place}_layernorm"
        for i in range(LAYERS)
        for place in ("input", "post_attention")
    ]
    matrices = (
        *layers,
        *(Matrix(name, VOCABULARY, hidden) for name in ("model.embed_tokens", "lm_head")),
        *(Matrix(name, hidden, 1) for name in (*norms, "model.norm")),
    )
    with replace(bench, scale=1).job(Workload("", with_dense_parts(stored_as), matrices)) as job:
        config = job.source / "config.json"
        sizes = {
            "hidden_size": hidden,
            "intermediate_size": inner,
            "vocab_size": VOCABULARY,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": hidden // HEAD_SIZE,
            "num_key_value_heads": 1024 // HEAD_SIZE,
        }
        config.write_text(json.dumps(json.loads(config.read_text()) | sizes))
        write_adapter(job.source.with_name("adapter"), layers, rank, dora)
        yield job


def merge(job: Job) -> Run:
    job.start_afresh()
    flags = ("--adapter", job.source.with_name("adapter"))
    limit = ("--max-shard-size", job.workload.shard_bytes)
    run = job.bench.unquant("convert", job.source, job.output, *flags, *limit)
    job.output_sizes = [path.stat().st_size for path in shards_in(job.output)]
    return run


def merges(bench: Bench) -> Iterator[Row]:
    """Merging into every linear layer, beside the copy floor, on tmpfs"""
    for title, stored_as, rank, dora in (
        ("BF16, rank 16", checkpoints.BF16, 16, False),
        ("Block FP8, rank 16", checkpoints.FP8, 16, False),
        ("NF4, rank 16", checkpoints.NF4, 16, False),
        ("BF16, rank 16, DoRA", checkpoints.BF16, 16, True),
        ("BF16, rank 128", checkpoints.BF16, 128, False),
    ):
        with merge_job(bench, stored_as, rank, dora) as job:
            ours, floor = interleave(bench.rounds, partial(merge, job), job.copy)
            yield floor_row(job, ours, floor) | {"Job": title}


def peft(bench: Bench) -> Iterator[Row]:
    """Merging beside peft's load, merge and save, on tmpfs"""
    with (
        merge_job(bench, checkpoints.BF16, 16) as job,
        start_peer("peft", job.source, job.output.with_name("peer")) as peer,
    ):
        ours, theirs = interleave(min(bench.rounds, FEW_ROUNDS), partial(merge, job), peer.convert)
        row = peer_row(job, peer.title, ours, theirs)
        yield row | {"Job": "BF16, rank 16", "Output": peer.compare(job.output)}
