"""What training leaves, beside the copy floor and the tools that come with each container."""

import math
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from groups import FEW_ROUNDS, Row
from harness import BUILD, Bench, Run, interleave, remove, shards_in, steady_memory, time_process
from peer_process import start_peer


@contextmanager
def saved(bench: Bench, form: str, layers: int, ranks: int, width: int) -> Iterator[Path]:
    """Yields a folder with a `source` of Llama's layers in F32."""
    folder = bench.tmpfs / "training"
    script = Path(__file__).with_name("training_files.py")
    sizes = [str(number) for number in (math.ceil(layers * bench.scale), ranks, width)]
    try:
        subprocess.run(
            [sys.executable, script, form, folder / "source", *sizes],
            check=True,
            capture_output=True,
        )
        yield folder
    finally:
        remove(folder)


def convert(bench: Bench, folder: Path) -> Run:
    remove(folder / "output")
    return bench.unquant("convert", folder / "source", folder / "output", "--max-shard-size=350MB")


def copy(folder: Path) -> Run:
    """The floor reads the latest conversion, which has as many bytes as the source's weights."""
    remove(folder / "copy")
    shards = shards_in(folder / "output")
    return time_process(
        BUILD / "tools/bench/copy-floor",
        *("--inputs", *shards, "--folder", folder / "copy", "--threads", 2),
        *("--sizes", *(shard.stat().st_size for shard in shards)),
    )


def training(bench: Bench) -> Iterator[Row]:
    """Training's containers beside the copy floor and their own tools, on tmpfs"""
    for title, form, name in (
        ("`torch.save`", "file", "torch-load"),
        ("`torch.save`, transposed views", "transposed", "torch-load"),
        ("DCP, cut by rows", "rows", "merge-fsdp"),
        ("DCP, cut by columns", "columns", "merge-fsdp"),
        ("ZeRO-3", "zero3", "zero-to-fp32"),
    ):
        with (
            saved(bench, form, layers=6, ranks=8, width=2048) as folder,
            start_peer(name, folder / "source", folder / "peer") as peer,
            steady_memory(),
        ):
            ours, floor = interleave(
                bench.rounds, partial(convert, bench, folder), partial(copy, folder)
            )
            beside, theirs = interleave(
                min(bench.rounds, FEW_ROUNDS), partial(convert, bench, folder), peer.convert
            )
            yield {
                "Source": title,
                "Output GB": sum(s.stat().st_size for s in shards_in(folder / "output")) / 1e9,
                "× floor time": ours.seconds / floor.seconds,
                "Peer": peer.title,
                "× faster": theirs.seconds / beside.seconds,
                "unquant MiB": ours.peak_mib,
                "Peer MiB": theirs.peak_mib,
                "Output": peer.compare(folder / "output"),
                "runs": {"unquant": ours.times, "floor": floor.times, "peer": theirs.times},
            }


def ranks(bench: Bench) -> Iterator[Row]:
    """Training's containers with more layers and more ranks, on tmpfs"""
    for title, form in (("DCP, cut by rows", "rows"), ("ZeRO-3", "zero3")):
        for layers, count in ((4, 8), (40, 8), (40, 512)):
            with saved(bench, form, layers, count, width=1024) as folder:
                ours, floor = interleave(
                    FEW_ROUNDS, partial(convert, bench, folder), partial(copy, folder)
                )
                yield {
                    "Source": title,
                    "Ranks": count,
                    "Output GB": sum(s.stat().st_size for s in shards_in(folder / "output")) / 1e9,
                    "× floor time": ours.seconds / floor.seconds,
                    "Peak MiB": ours.peak_mib,
                    "runs": {"unquant": ours.times, "floor": floor.times},
                }
