"""Times whole conversions on the CPU, on the GPU and by Triton, and compares our two outputs."""

import argparse
import json
import mmap
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from checkpoints import FORMATS, write_checkpoint

CPUS = len(os.sched_getaffinity(0))


class Run(NamedTuple):
    seconds: float
    chunks: dict[str, int]
    checksums: list[int]


def checksums(folder: Path) -> list[int]:
    step = 64 << 20
    with ExitStack() as stack, ThreadPoolExecutor(CPUS) as pool:
        pieces = []
        for shard in sorted(folder.glob("*.safetensors")):
            with shard.open("rb") as file:
                data = stack.enter_context(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
            view = stack.enter_context(memoryview(data))
            pieces += [stack.enter_context(view[i : i + step]) for i in range(0, len(view), step)]
        return list(pool.map(zlib.crc32, pieces))


def remove(folder: Path) -> None:
    """Freeing gigabytes of tmpfs is slow enough to be worth threads."""
    with ThreadPoolExecutor(CPUS) as pool:
        list(pool.map(Path.unlink, list(folder.glob("*.safetensors"))))
    shutil.rmtree(folder)


def convert(program: str, source: Path, device: str, threads: int) -> Run:
    out = source.with_name("out")
    command = [program, "convert", str(source), str(out), "--json", "--quiet", "--no-sync"]
    command += ["--device", device, "--threads", str(threads)]
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if result.returncode != 0:
        sys.exit(f"--device {device} exited with {result.returncode}: {result.stderr[-600:]}")
    run = Run(seconds, json.loads(result.stdout).get("chunks", {}), checksums(out))
    remove(out)
    return run


def triton_seconds(source: Path) -> float:
    out = source.with_name("out")
    start = time.perf_counter()
    peer = Path(__file__).with_name("triton_peer.py")
    subprocess.run([sys.executable, peer, source, out], check=True)
    seconds = time.perf_counter() - start
    remove(out)
    return seconds


def roomy_folder(needed: float) -> str:
    for folder in ("/dev/shm", tempfile.gettempdir()):
        if os.path.isdir(folder) and shutil.disk_usage(folder).free > needed:
            return folder
    sys.exit(f"neither /dev/shm nor TMPDIR has {needed / 1e9:.0f} GB free")


def sources(sizes: list[float]) -> Iterator[tuple[str, float, Path]]:
    """Each checkpoint's format, size and folder. It lasts until the next is asked for."""
    for size in sizes:
        for layout in FORMATS:
            with tempfile.TemporaryDirectory(dir=roomy_folder(1.7e9 * size)) as scratch:
                write_checkpoint(Path(scratch, "source"), layout, 1e9 * size)
                yield layout.name, size, Path(scratch, "source")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the unquant program")
    parser.add_argument("--sizes", type=float, nargs="+", default=[2, 16], help="GB of output")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({2, CPUS}))
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--seconds", type=float, default=400, help="start no row after this long")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    deadline = time.monotonic() + options.seconds
    print(f"Whole-process seconds; medians of {options.repeats} runs, and Triton's one.\n")
    print("| Format | GB out | In | Threads | cpu | cuda | Triton | Chunks | Redone | Same bytes |")
    print("|---|--:|---" + "|--:" * 6 + "|---|")
    status = 0
    for name, size, source in sources(options.sizes):
        triton = f"{triton_seconds(source):.2f}" if name == "Block FP8" else "-"
        for threads in options.threads:
            if time.monotonic() > deadline:
                print(f"\nThe remaining rows were left out after {options.seconds:g} s.")
                return status
            rounds = [
                [convert(options.program, source, device, threads) for device in ("cpu", "cuda")]
                for _ in range(options.repeats)
            ]
            expected = rounds[0][0].checksums
            same = bool(expected) and all(r.checksums == expected for runs in rounds for r in runs)
            on_gpu = min(gpu.chunks["on_gpu"] for _, gpu in rounds)
            redone = max(gpu.chunks["redone"] for _, gpu in rounds)
            status |= not same or on_gpu == 0 or redone > 0
            times = " | ".join(
                f"{statistics.median(run.seconds for run in runs):.2f}"
                for runs in zip(*rounds, strict=True)
            )
            print(
                f"| {name} | {size:g} | {source.parents[1]} | {threads} | {times} | {triton} "
                f"| {on_gpu} | {redone} | {'yes' if same else '**no**'} |",
                flush=True,
            )
    return status


if __name__ == "__main__":
    sys.exit(main())
