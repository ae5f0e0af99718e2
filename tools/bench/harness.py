"""Runs and times whole processes."""

import math
import mmap
import os
import resource
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from checkpoints import write_checkpoint
from workloads import Workload

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("UNQUANT_BUILD_DIR", ROOT / "build"))


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float
    cpu_seconds: float = math.nan


@dataclass(frozen=True)
class Runs:
    runs: list[Run]

    @property
    def times(self) -> list[float]:
        return [round(run.seconds, 4) for run in self.runs]

    @property
    def seconds(self) -> float:
        return statistics.median(run.seconds for run in self.runs)

    @property
    def cpu_seconds(self) -> float:
        return statistics.median(run.cpu_seconds for run in self.runs)

    @property
    def peak_mib(self) -> float:
        return max(run.peak_mib for run in self.runs)


def interleave(rounds: int, *contenders: Callable[[], Run]) -> list[Runs]:
    """Takes turns, so that a slow spell of the machine falls on all contenders alike."""
    results = [[contender() for contender in contenders] for _ in range(rounds)]
    return [Runs(list(runs)) for runs in zip(*results, strict=True)]


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_process(*command: object, env: dict[str, str] | None = None) -> Run:
    # A child of this process would inherit its peak memory; a child of GNU time does not.
    words = [str(word) for word in command]
    cpu, start = children_cpu_seconds(), time.perf_counter()
    done = subprocess.run(
        ["/usr/bin/time", "-f", "%M", *words],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - start
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return Run(seconds, int(done.stderr.split()[-1]) / 1024, children_cpu_seconds() - cpu)


def count_reads(*command: object) -> tuple[int, int]:
    """The read calls of a process, and their bytes."""
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        lines = Path(f"/proc/{process.pid}/io").read_text().splitlines()
    if process.returncode != 0:
        raise RuntimeError(f"{command} failed")
    counts = dict(line.split(": ") for line in lines)
    return int(counts["syscr"]), int(counts["rchar"])


def shards_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


@contextmanager
def steady_memory() -> Iterator[None]:
    """A hypervisor may take back large free blocks, and the next run to use one pays dearly.

    Touching memory and then keeping a page of each block leaves the rest free, but ours.
    """
    block = 2**19
    free = os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE
    size = min(4 * 2**30, free // 2) // block * block
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE) as memory:
        for start in range(0, size, block):
            memory.madvise(mmap.MADV_DONTNEED, start + mmap.PAGESIZE, block - mmap.PAGESIZE)
        yield


def drop_from_cache(folder: Path) -> None:
    os.sync()
    for path in shards_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@dataclass(frozen=True)
class Bench:
    program: Path
    tmpfs: Path
    disk: Path
    scale: float
    rounds: int

    def unquant(self, *arguments: object, threads: int = 2) -> Run:
        return time_process(self.program, *arguments, "-q", "--threads", threads, "--device", "cpu")

    @contextmanager
    def job(
        self,
        workload: Workload,
        on_disk: bool = False,
        holes: Sequence[str] = (),
        steady: bool = True,
    ) -> Iterator["Job"]:
        workload = workload.scaled(self.scale)
        folder = (self.disk if on_disk else self.tmpfs) / "job"
        folder.mkdir()
        try:
            job = Job(self, workload, folder / "source", folder / "output", on_disk)
            write_checkpoint(job.source, workload.stored_as, workload.shards(), holes)
            with steady_memory() if steady else nullcontext():
                yield job
        finally:
            remove(folder)


@dataclass
class Job:
    """A checkpoint that has been written, and the ways to process it."""

    bench: Bench
    workload: Workload
    source: Path
    output: Path
    on_disk: bool
    output_sizes: Sequence[int] = ()

    @property
    def gigabytes(self) -> float:
        return sum(self.output_sizes) / 1e9

    def start_afresh(self) -> None:
        remove(self.output)
        if self.on_disk:
            drop_from_cache(self.source)

    def convert(self, threads: int = 2, one_file: bool = False) -> Run:
        dtype = self.workload.dtype
        limit = self.workload.shard_bytes * (2 if dtype == "fp32" else 1)
        options = ["--dtype", dtype, "--max-shard-size", "1000GB" if one_file else limit]
        self.start_afresh()
        run = self.bench.unquant("convert", self.source, self.output, *options, threads=threads)
        self.output_sizes = [path.stat().st_size for path in shards_in(self.output)]
        return run

    def copy(self, threads: int = 2) -> Run:
        """The copy floor of the latest conversion; on a disk, the device floor."""
        self.start_afresh()
        return time_process(
            BUILD / "tools/bench/copy-floor",
            *("--inputs", *shards_in(self.source)),
            *("--folder", self.output, "--sizes", *self.output_sizes),
            *(("--direct", "--threads", 4) if self.on_disk else ("--threads", threads)),
        )

    def cp(self) -> Run:
        """Copies the source, which is fewer bytes than a conversion writes, and syncs the copy."""
        self.start_afresh()
        script = 'cp -r --reflink=never "$1" "$2" && sync "$2"/*'
        return time_process("sh", "-c", script, "sh", self.source, self.output)

    def validate_deep(self) -> Run:
        return self.bench.unquant("validate", "--deep", "--allow=non-finite", self.source)

    def diff(self) -> Run:
        """Of the source and the latest conversion."""
        return self.bench.unquant("diff", self.source, self.output)
