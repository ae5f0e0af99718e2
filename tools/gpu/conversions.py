"""Times whole conversions with each --device, and checks that they write the same bytes."""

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

DEVICES = ("cpu", "cuda", "auto")
CPUS = len(os.sched_getaffinity(0))


class Run(NamedTuple):
    seconds: float
    device: str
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
    run = Run(seconds, str(json.loads(result.stdout).get("device")), checksums(out))
    remove(out)
    return run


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
    parser.add_argument("--devices", nargs="+", default=DEVICES)
    parser.add_argument("--repeats", type=int, default=1, help="runs to take the median of")
    parser.add_argument("--seconds", type=float, default=130, help="start no row after this long")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    deadline = time.monotonic() + options.seconds
    print(f"Whole-process seconds, and the device used; runs of each: {options.repeats}.\n")
    print(f"| Format | GB out | In | Threads | {' | '.join(options.devices)} | Same bytes |")
    print("|---|--:|---|--:|" + "--:|" * len(options.devices) + "---|")
    status = 0
    for name, size, source in sources(options.sizes):
        for threads in options.threads:
            if time.monotonic() > deadline:
                print(f"\nThe remaining rows were left out after {options.seconds:g} s.")
                return status
            rounds = [
                [convert(options.program, source, device, threads) for device in options.devices]
                for _ in range(options.repeats)
            ]
            expected = rounds[0][0].checksums
            same = bool(expected) and all(r.checksums == expected for runs in rounds for r in runs)
            status |= not same
            cells = " | ".join(
                f"{statistics.median(run.seconds for run in runs):.2f} ({runs[0].device})"
                for runs in zip(*rounds, strict=True)
            )
            row = f"| {name} | {size:g} | {source.parents[1]} | {threads} | {cells} |"
            print(row, "yes |" if same else "**no** |", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
