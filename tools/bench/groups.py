"""The measurements. Each group yields the rows of one table, keyed by column heading."""

import math
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import checkpoints
import list_shapes
import workloads
from harness import (
    BUILD,
    Bench,
    Job,
    Run,
    Runs,
    interleave,
    remove,
    shards_in,
    steady_memory,
    time_process,
)
from peer_process import start_peer
from workloads import CAST, FP8, GPTQ, INT4, MXFP4, NF4, NVFP4, PACKED, PACKED_70B, Workload

Row = dict[str, Any]

# For the peers, which take seconds a run.
FEW_ROUNDS = 3


def floor_row(job: Job, ours: Runs, copy: Runs) -> Row:
    return {
        "Job": job.workload.title,
        "Output GB": job.gigabytes,
        "Files": len(job.output_sizes),
        "unquant GB/s": job.gigabytes / ours.seconds,
        "Floor GB/s": job.gigabytes / copy.seconds,
        "× floor time": ours.seconds / copy.seconds,
        "Peak MiB": ours.peak_mib,
        "runs": {"unquant": ours.times, "floor": copy.times},
    }


def peer_row(job: Job, peer: str, ours: Runs, theirs: Runs) -> Row:
    return {
        "Job": job.workload.title,
        "Peer": peer,
        "unquant GB/s": job.gigabytes / ours.seconds,
        "Peer GB/s": job.gigabytes / theirs.seconds,
        "× faster": theirs.seconds / ours.seconds,
        "unquant MiB": ours.peak_mib,
        "Peer MiB": theirs.peak_mib,
        "runs": {"unquant": ours.times, "peer": theirs.times},
    }


def beside_floor(job: Job, rounds: int, threads: int = 2, one_file: bool = False) -> Row:
    convert, copy = partial(job.convert, threads, one_file), partial(job.copy, min(threads, 2))
    return floor_row(job, *interleave(rounds, convert, copy))


def floor(bench: Bench) -> Iterator[Row]:
    """Beside the copy floor, on tmpfs"""
    for workload in (FP8, CAST, MXFP4, *PACKED, *PACKED_70B):
        with bench.job(workload) as job:
            yield beside_floor(job, bench.rounds)


def peers(bench: Bench) -> Iterator[Row]:
    """Beside other tools, on tmpfs"""
    for workload, name in (
        (FP8, "fp8"),
        (CAST, "cast"),
        (MXFP4, "gpt-oss"),
        (GPTQ, "gptq"),
        (INT4, "compressed-tensors"),
        (NVFP4, "compressed-tensors"),
        (NF4, "nf4"),
    ):
        with (
            bench.job(workloads.for_peers(workload)) as job,
            start_peer(name, job.source, job.output.with_name("peer")) as peer,
        ):
            ours, theirs = interleave(min(bench.rounds, FEW_ROUNDS), job.convert, peer.convert)
            yield peer_row(job, peer.title, ours, theirs) | {"Output": peer.compare(job.output)}


def variants(bench: Bench) -> Iterator[Row]:
    """Block FP8 in other ways, on tmpfs"""
    small = workloads.many_experts(math.ceil(45_000 * bench.scale), 64, 128)
    cases: list[tuple[Workload, dict[str, Any]]] = [
        (replace(FP8, title="To BF16, 2 threads"), {}),
        (replace(FP8, title="To BF16, 1 thread"), {"threads": 1}),
        (replace(FP8, title="To BF16, `--threads 64`"), {"threads": 64}),
        (replace(FP8, title="To BF16, one output file"), {"one_file": True}),
        (replace(FP8, title="To FP16", dtype="fp16"), {}),
        (replace(FP8, title="To FP32", dtype="fp32"), {}),
        (replace(FP8, title=f"{2 * len(small):,} small tensors", matrices=small), {}),
    ]
    for workload, options in cases:
        with bench.job(workload) as job:
            yield beside_floor(job, bench.rounds, **options)


def experts(bench: Bench) -> Iterator[Row]:
    """Fusing block FP8 experts, on tmpfs"""
    for title, model_type in (("Stacked", "gemma4"), ("Stacked and transposed", "llama4")):
        with bench.job(workloads.split_experts(title, model_type)) as job:
            yield beside_floor(job, bench.rounds)
    for title, layers in (("Llama 4's, one layer", 1), ("Llama 4's, four layers", 4)):
        with bench.job(workloads.llama4_experts(title, layers)) as job:
            yield beside_floor(job, bench.rounds, one_file=layers == 1)


def memory(bench: Bench) -> Iterator[Row]:
    """Peak memory with one large tensor"""
    for title, stored_as, rows, columns in (
        ("Block FP8", checkpoints.FP8, 18432, 7168),
        ("Block FP8, ten times as large", checkpoints.FP8, 184320, 7168),
        ("Block FP8, very wide", checkpoints.FP8, 2, math.ceil(200_000_000 * bench.scale)),
        ("GPTQ", checkpoints.GPTQ, 4096, 14336),
        ("GPTQ, ten times as large", checkpoints.GPTQ, 40960, 14336),
    ):
        workload = workloads.one_matrix(title, stored_as, rows, columns)
        with bench.job(workload, holes=["F8_E4M3"]) as job:
            (matrix,) = job.workload.matrices
            yield {
                "Tensor": title,
                "Shape": f"{matrix.rows:,} × {matrix.columns:,}",
                "`convert` MiB": job.convert().peak_mib,
                "`validate --deep` MiB": job.validate_deep().peak_mib,
                "`diff` MiB": job.diff().peak_mib,
            }


def time_listing(folder: Path) -> Run:
    start = time.perf_counter()
    list_shapes.list_shapes(folder)
    return Run(time.perf_counter() - start, math.nan)


def headers(bench: Bench) -> Iterator[Row]:
    """`validate` on many shards, beside listing their shapes with the safetensors package"""
    source = bench.tmpfs / "headers"
    for scale in (bench.scale, 10 * bench.scale):
        count = math.ceil(163 * scale)
        matrices = workloads.many_experts(math.ceil(46_000 * scale), 2048, 7168)
        cuts = [len(matrices) * i // count for i in range(count + 1)]
        shards = [matrices[cuts[i] : cuts[i + 1]] for i in range(count)]
        checkpoints.write_checkpoint(source, checkpoints.FP8, shards, holes=["F8_E4M3", "F32"])
        with steady_memory():
            ours, script, inside = interleave(
                bench.rounds,
                partial(bench.unquant, "validate", source),
                partial(time_process, sys.executable, list_shapes.__file__, source),
                partial(time_listing, source),
            )
        remove(source)
        yield {
            "Shards": count,
            "Tensors": 2 * len(matrices),
            "`validate` s": ours.seconds,
            "safetensors script s": script.seconds,
            "Without its start-up s": inside.seconds,
            "`validate` MiB": ours.peak_mib,
            "runs": {"unquant": ours.times, "script": script.times, "inside": inside.times},
        }


def deep(bench: Bench) -> Iterator[Row]:
    """`validate --deep`, and `diff` of a checkpoint and its conversion, on tmpfs"""
    for workload in (FP8, GPTQ):
        with bench.job(workload) as job:
            commands = {
                "convert": job.convert,
                "validate --deep": job.validate_deep,
                "diff": job.diff,
            }
            results = interleave(bench.rounds, *commands.values())
            for command, runs in zip(commands, results, strict=True):
                yield {
                    "Checkpoint": workload.title,
                    "Command": f"`{command}`",
                    "Seconds": runs.seconds,
                    "Peak MiB": runs.peak_mib,
                    "runs": {"unquant": runs.times},
                }


def equal(bench: Bench) -> Iterator[Row]:
    """`diff` of two equal checkpoints, beside reading both, on tmpfs"""
    with bench.job(replace(CAST, title="BF16", dtype="bf16")) as job:
        job.convert()
        inputs = ("--inputs", *shards_in(job.source), *shards_in(job.output))
        nothing = ("--folder", job.output.with_name("floor"), "--sizes", 4096, 4096)

        def read_both() -> Run:
            remove(job.output.with_name("floor"))
            return time_process(BUILD / "tools/bench/copy-floor", *inputs, *nothing)

        ours, floor = interleave(bench.rounds, job.diff, read_both)
        yield {
            "Checkpoint": job.workload.title,
            "GB/s of each side": job.gigabytes / ours.seconds,
            "× reading both": ours.seconds / floor.seconds,
            "runs": {"unquant": ours.times, "floor": floor.times},
        }


def non_finite(bench: Bench) -> Iterator[Row]:
    """With one value in 100,000 not finite, on tmpfs"""
    for workload, dtype, value in ((FP8, "F8_E4M3", b"\x7f"), (CAST, "BF16", b"\x80\x7f")):
        spoiled = replace(
            workload, stored_as=checkpoints.with_rare(workload.stored_as, dtype, value)
        )
        aside = replace(bench, tmpfs=bench.tmpfs / "spoiled")
        aside.tmpfs.mkdir()
        with bench.job(workload) as clean, aside.job(spoiled) as job:
            for command, run in (("convert", Job.convert), ("validate --deep", Job.validate_deep)):
                usual, rare = interleave(bench.rounds, partial(run, clean), partial(run, job))
                yield {
                    "Checkpoint": workload.title,
                    "Command": f"`{command}`",
                    "Seconds": rare.seconds,
                    "× time when all are finite": rare.seconds / usual.seconds,
                    "runs": {"finite": usual.times, "not finite": rare.times},
                }
        aside.tmpfs.rmdir()


def kernels(_: Bench) -> Iterator[Row]:
    """Each kernel alone: one thread, in cache, to BF16"""
    for line in subprocess.check_output(BUILD / "tools/bench/kernel-rates", text=True).splitlines():
        name, rate, memcpy = line.split()
        yield {
            "Kernel": name,
            "GB/s": float(rate),
            "memcpy GB/s": float(memcpy),
            "× memcpy time": float(memcpy) / float(rate),
        }
