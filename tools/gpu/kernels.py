"""Tabulates kernel-bench's timings beside a device-to-device copy and torch."""

import argparse
import subprocess
import sys
from collections import defaultdict
from typing import NamedTuple

import torch
from torch_decoders import DECODERS, Work

ROWS, COLUMNS = 8192, 16384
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
    """Timings by kind of slice, then by output type."""
    result = subprocess.run([program, str(ROWS), str(COLUMNS)], stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit(result.returncode)
    timings: dict[str, dict[str, Timing]] = defaultdict(dict)
    for line in result.stdout.splitlines():
        kind, output, moved, seconds = line.split()
        timings[kind][output] = Timing(int(moved), float(seconds))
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
    copy = timings.pop("copy")["-"].rate
    torch.set_default_device("cuda")

    print(
        f"{ROWS} x {COLUMNS} values a launch. Rates count bytes read and written. "
        f"A device-to-device copy runs at {copy / 1e9:.0f} GB/s. torch is {torch.__version__}.\n"
    )
    print("| Slice | GB/s to BF16 | % of copy: BF16 | F16 | F32 | Times eager torch's speed |")
    print("|---|--:|--:|--:|--:|--:|")
    fast = {kind: outputs for kind, outputs in timings.items() if kind not in GENERAL}
    for kind, outputs in fast.items():
        ours = outputs["BF16"]
        shares = " | ".join(f"{100 * timing.rate / copy:.0f}" for timing in outputs.values())
        lead = "-"
        if kind in DECODERS:
            lead = f"{torch_seconds(DECODERS[kind](ROWS, COLUMNS)) / ours.seconds:.1f}"
        print(f"| {kind} | {ours.rate / 1e9:.0f} | {shares} | {lead} |")

    short = [kind for kind, outputs in fast.items() if outputs["BF16"].rate < TARGET * copy]
    print(f"\nBelow the target of {TARGET:.0%} to BF16: {', '.join(short) or 'none'}.")
    general = (f"{kind} {timings[kind]['BF16'].rate / 1e9:.0f}" for kind in sorted(GENERAL))
    print(f"\nThe general kernel, GB/s to BF16: {', '.join(general)}.")


if __name__ == "__main__":
    main()
