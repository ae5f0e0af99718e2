"""Times unquant beside the copy floor and beside other tools; docs/performance.md says how."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import adapters
import gguf_blocks
import gguf_writing
import groups
import integers
import module
import quantizing
import report
import storage
import training
from harness import BUILD, ROOT, Bench

WORK = BUILD / "bench"

GROUPS: dict[str, Callable[[Bench], Iterator[report.Row]]] = {
    group.__name__: group
    for group in (
        *(groups.floor, groups.peers, storage.disk, storage.serial, storage.remote, storage.reads),
        *(
            groups.variants,
            groups.experts,
            groups.memory,
            groups.headers,
            groups.deep,
            groups.equal,
        ),
        *(integers.integers, gguf_blocks.gguf, adapters.merges, adapters.peft),
        *(quantizing.quantize, quantizing.schemes, quantizing.quantizers, gguf_writing.to_gguf),
        *(training.training, training.ranks, module.module),
        *(groups.non_finite, groups.kernels, gguf_blocks.ggml, gguf_blocks.encoders),
    )
}

# The tables of docs/performance.md. The others are only in its data file.
SHOWN = (
    "floor",
    "peers",
    "variants",
    "merges",
    "quantize",
    "schemes",
    "to_gguf",
    "module",
    "serial",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/bench/run",
        description=__doc__,
        epilog="groups:\n" + "\n".join(f"  {name:12}{g.__doc__}" for name, g in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help="what to measure (default: all)")
    add("--scale", type=float, default=1, help="shrink the checkpoints; 0.02 is a quick trial")
    add("--rounds", type=int, default=5, help="runs of each contender; peers stop at 3")
    add("--program", type=Path, default=BUILD / "unquant", help="the unquant to measure")
    add("--tmpfs", type=Path, default=Path("/dev/shm"), help="a folder in memory, with 4 GB free")
    add("--disk", type=Path, default=WORK, help="a folder on the disk to measure")
    add("--report", action="store_true", help="measure nothing; use the saved results")
    add("--publish", action="store_true", help="rewrite the tables, data and chart in docs/")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    if arguments.publish and arguments.scale != 1:
        parser.error("only results at full size are published")
    return arguments


def describe_machine(bench: Bench) -> str:
    def file_system(folder: Path) -> str:
        return subprocess.check_output(["df", "--output=fstype", folder], text=True).split()[-1]

    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    version = subprocess.check_output([bench.program, "--version"], text=True)
    return (
        f"{models[0] if models else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory:.0f} GiB, Linux {platform.release()}, {file_system(bench.tmpfs)} and "
        f"{file_system(bench.disk)}; {'; '.join(' '.join(s.split()) for s in version.splitlines())}"
    )


def measure(bench: Bench, names: list[str], results: report.Results, saved: Path) -> bool:
    """Saves after each group, and goes on past one that fails. Returns whether none did."""
    machine = describe_machine(bench)
    complete = True
    for name in names:
        start = time.perf_counter()
        try:
            rows = list(GROUPS[name](bench))
        except RuntimeError as error:
            print(f"{name}: {error}", file=sys.stderr)
            complete = False
            continue
        results[name] = {"title": GROUPS[name].__doc__, "machine": machine, "rows": rows}
        saved.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
        print(f"{name}, in {time.perf_counter() - start:.0f} s\n{report.table(rows)}\n", flush=True)
    return complete


def write_reports(results: report.Results, saved: Path, publish: bool) -> None:
    results = {name: results[name] for name in GROUPS if name in results}
    saved.with_suffix(".md").write_text(report.markdown(results) + "\n")
    if "floor" in results:
        saved.with_suffix(".svg").write_text(report.chart(results))
    print(f"The results so far are in {saved.with_suffix('')}.*")
    if not publish:
        return
    if missing := GROUPS.keys() - results.keys():
        sys.exit(f"there is nothing to publish until these have run: {', '.join(sorted(missing))}")
    page = ROOT / "docs/performance.md"
    page.write_text(
        report.replace_tables(page.read_text(), {name: results[name] for name in SHOWN})
    )
    page.with_suffix(".json").write_text(report.data_file(results))
    page.with_suffix(".svg").write_text(report.chart(results))


def main() -> None:
    arguments = parse_arguments()
    WORK.mkdir(parents=True, exist_ok=True)
    saved = WORK / ("results.json" if arguments.scale == 1 else "trial.json")
    results = json.loads(saved.read_text()) if saved.exists() else {}
    complete = True
    if not arguments.report:
        with (
            TemporaryDirectory(prefix="unquant-bench-", dir=arguments.tmpfs.resolve()) as tmpfs,
            TemporaryDirectory(prefix="unquant-bench-", dir=arguments.disk.resolve()) as disk,
        ):
            program = arguments.program.resolve()
            bench = Bench(program, Path(tmpfs), Path(disk), arguments.scale, arguments.rounds)
            complete = measure(bench, arguments.groups or list(GROUPS), results, saved)
    write_reports(results, saved, arguments.publish)
    sys.exit(0 if complete else 1)


if __name__ == "__main__":
    main()
