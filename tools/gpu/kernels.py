"""Tabulates kernel-bench's timings beside a device-to-device copy and torch."""

import argparse
import subprocess
import sys
from collections import defaultdict
from typing import NamedTuple

import torch
from torch_decoders import DECODERS, Work

ROWS, COLUMNS = 16384, 8192  # The large launch of kernel-bench.
TARGET = 0.8

# The kinds that fall to the one-element-a-thread kernel, which has no target.
GENERAL = {
    "f64",
    "e4m3fnuz",
    "e5m2fnuz",
    "nvfp4-factors",
    "nf4-transposed",
    "int4-act-order",
    "int3-words",
    "interleaved4-factors",
    "columns8-untransposed",
}


class Timing(NamedTuple):
    moved: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.moved / self.seconds


def run_bench(program: str) -> dict[str, dict[str, Timing]]:
    """Timings by kind of slice, then by size and output type, such as "chunk BF16"."""
    result = subprocess.run([program], stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit(result.returncode)
    timings: dict[str, dict[str, Timing]] = defaultdict(dict)
    for line in result.stdout.splitlines():
        size, kind, output, moved, seconds = line.split()
        timings[kind][f"{size} {output}"] = Timing(int(moved), float(seconds))
    return timings


def torch_seconds(work: Work, repeats: int = 20) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    start.record()
    for _ in range(repeats):
        work()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3 / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", help="the kernel-bench program")
    timings = run_bench(parser.parse_args().bench)
    copies = timings.pop("copy")
    copy = copies["large -"].rate
    torch.set_default_device("cuda")

    print(
        f"Rates count bytes read and written. A device-to-device copy runs at {copy / 1e9:.0f} "
        f"GB/s, and in pieces of a chunk's size at {copies['chunk -'].rate / copy:.0%} of that. "
        f"torch is {torch.__version__}.\n"
    )
    print(
        "| Slice | Microseconds a chunk | % of copy: chunk to BF16 | F16 | F32 | large to BF16 "
        "| Times eager torch's speed |"
    )
    print("|---" + "|--:" * 6 + "|")
    for kind, runs in timings.items():
        shares = " | ".join(f"{100 * timing.rate / copy:.0f}" for timing in runs.values())
        lead = "-"
        if kind in DECODERS:
            seconds = torch_seconds(DECODERS[kind](ROWS, COLUMNS))
            lead = f"{seconds / runs['large BF16'].seconds:.1f}"
        name = f"{kind} (general)" if kind in GENERAL else kind
        print(f"| {name} | {1e6 * runs['chunk BF16'].seconds:.1f} | {shares} | {lead} |")

    for size in ("chunk", "large"):
        short = [
            kind
            for kind, runs in timings.items()
            if kind not in GENERAL and runs[f"{size} BF16"].rate < TARGET * copy
        ]
        print(f"\nBelow the target of {TARGET:.0%}, {size} to BF16: {', '.join(short) or 'none'}.")


if __name__ == "__main__":
    main()
