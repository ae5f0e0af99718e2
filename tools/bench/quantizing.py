"""Measurements of `quantize`, from a checkpoint in which every weight has been nudged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import checkpoints
import numpy as np
import workloads
from checkpoints import Matrix, Tensor
from groups import FEW_ROUNDS, Row
from harness import BUILD, Bench, Job, Run, interleave, remove, shards_in, time_process
from peer_process import start_peer


def store_mxfp4_rows(m: Matrix) -> Iterator[Tensor]:
    yield Tensor(f"{m.name}.weight_packed", "U8", (m.rows, m.columns // 2), checkpoints.codes())
    grid = (m.rows, m.columns // 32)
    yield Tensor(f"{m.name}.weight_scale", "U8", grid, checkpoints.codes(118, 124))


MXFP4_ROWS = checkpoints.Format(
    store_mxfp4_rows,
    checkpoints.compressed_tensors(
        "mxfp4-pack-quantized", type="float", strategy="group", group_size=32
    ),
)

FP8 = replace(workloads.FP8, title="Block FP8")
MXFP4 = workloads.Workload("MXFP4", MXFP4_ROWS, workloads.LLAMA_8B)
GPT_OSS = replace(workloads.MXFP4, title="gpt-oss MXFP4, transposed")


def nudge(folder: Path) -> None:
    """Moves three in four BF16 values by up to 2%, as a little fine-tuning would."""
    noise = checkpoints.random().integers(0, 4, checkpoints.PATTERN_ELEMENTS, np.uint16)
    for path in shards_in(folder):
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
        values = np.memmap(path, np.uint16, "r+", start)
        for at in range(0, len(values), len(noise)):
            piece = values[at : at + len(noise)]
            piece ^= noise[: len(piece)] * (piece << 1 != 0)  # Zeros would become subnormal.


@dataclass
class WayBack:
    """From a job's output, once nudged, back to the layout of its source."""

    job: Job

    def __post_init__(self) -> None:
        self.job.convert()
        nudge(self.job.output)
        self.output = self.job.output.with_name("quantized")

    def quantize(self, scales: str = "auto") -> Run:
        remove(self.output)
        limit = max(path.stat().st_size for path in shards_in(self.job.source))
        flags = ("--like", self.job.source, "--scales", scales, "--max-shard-size", limit)
        # The nudges are too small to survive rounding, which does not change the work.
        allow = "--allow=update-lost"
        return self.job.bench.unquant("quantize", self.job.output, self.output, *flags, allow)

    def copy(self) -> Run:
        """Reads both inputs, and writes as many bytes as the reference has."""
        remove(self.output)
        reference = shards_in(self.job.source)
        return time_process(
            BUILD / "tools/bench/copy-floor",
            *("--inputs", *shards_in(self.job.output), *reference),
            *("--folder", self.output, "--sizes", *(path.stat().st_size for path in reference)),
        )


def quantize(bench: Bench) -> Iterator[Row]:
    """`quantize` beside its copy floor, on tmpfs"""
    for workload in (FP8, MXFP4, GPT_OSS, workloads.NVFP4, workloads.INT4):
        with bench.job(workload) as job:
            back = WayBack(job)
            ours, fresh, floor = interleave(
                bench.rounds, back.quantize, partial(back.quantize, "fresh"), back.copy
            )
            yield {
                "Job": workload.title,
                "Dense GB": job.gigabytes,
                "unquant GB/s": job.gigabytes / ours.seconds,
                "Floor GB/s": job.gigabytes / floor.seconds,
                "× floor time": ours.seconds / floor.seconds,
                "With `--scales fresh`": fresh.seconds / floor.seconds,
                "Peak MiB": max(ours.peak_mib, fresh.peak_mib),
                "runs": {"unquant": ours.times, "fresh": fresh.times, "floor": floor.times},
            }


def by_scheme(job: Job, scheme: str, *flags: str) -> Run:
    remove(job.output)
    job.output.mkdir()
    dest = job.output / "model.safetensors" if scheme == "fp8-comfy" else job.output
    limit = job.workload.shard_bytes // (4 if scheme.endswith("4") else 2)
    options = ("--scheme", scheme, "--max-shard-size", limit, *flags)
    run = job.bench.unquant("quantize", job.source, dest, *options)
    job.output_sizes = [path.stat().st_size for path in shards_in(job.output)]
    return run


def schemes(bench: Bench) -> Iterator[Row]:
    """`quantize --scheme` from BF16, beside its copy floor, on tmpfs"""
    plain = [(scheme, "--scales=fresh") for scheme in (*workloads.PRESETS, "fp8-comfy")]
    with bench.job(workloads.CAST) as job:
        dense = sum(matrix.dense_bytes for matrix in job.workload.matrices) / 1e9
        for scheme, flag in (*plain, ("int4", "--scales=auto"), ("nvfp4", "--scales=auto")):
            ours, floor = interleave(bench.rounds, partial(by_scheme, job, scheme, flag), job.copy)
            yield {
                "Scheme": f"`{scheme}`" + ", with the search" * flag.endswith("auto"),
                "Dense GB/s": dense / ours.seconds,
                "× floor time": ours.seconds / floor.seconds,
                "Peak MiB": ours.peak_mib,
                "runs": {"unquant": ours.times, "floor": floor.times},
            }


def quantizers(bench: Bench) -> Iterator[Row]:
    """`quantize --scheme`, with its search, beside the peers' model-free routes, on tmpfs"""
    peers = [(scheme, f"to-{scheme}") for scheme in workloads.PRESETS]
    peers += [(scheme, f"round-{scheme}") for scheme in workloads.AUTO_ROUND_PRESETS]
    with bench.job(workloads.for_peers(workloads.CAST)) as job:
        for scheme, name in sorted(peers):
            with start_peer(name, job.source, job.output.with_name("peer")) as peer:
                # auto-round takes most of a minute for one run in MX.
                rounds = 1 if name.startswith("round-mx") else min(bench.rounds, FEW_ROUNDS)
                ours, theirs = interleave(rounds, partial(by_scheme, job, scheme), peer.convert)
            yield {
                "Scheme": f"`{scheme}`",
                "Peer": peer.title,
                "× faster": theirs.seconds / ours.seconds,
                "unquant MiB": ours.peak_mib,
                "Peer MiB": theirs.peak_mib,
                "runs": {"unquant": ours.times, "peer": theirs.times},
            }
