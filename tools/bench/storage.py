"""Measurements in which the storage sets the pace: a disk, a slow server, and the size of reads."""

import importlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import workloads
from groups import FEW_ROUNDS, Row
from harness import (
    BUILD,
    ROOT,
    Bench,
    Job,
    Run,
    count_reads,
    interleave,
    remove,
    shards_in,
    time_process,
)
from peer_process import start_peer
from workloads import CAST, FP8, GPTQ, MXFP4, PACKED

REPOSITORY = "bench/model"
CONNECTIONS = 16
RANGE_BYTES = 4 * 2**20


def disk(bench: Bench) -> Iterator[Row]:
    """On disk, from a cold cache, synced"""
    for workload in (FP8, GPTQ):
        with bench.job(workload, on_disk=True) as job:
            stored = sum(path.stat().st_size for path in shards_in(job.source)) / 1e9
            for one_file in (False, True):
                convert = partial(job.convert, one_file=one_file)
                ours, floor, cp = interleave(bench.rounds, convert, job.copy, job.cp)
                yield {
                    "Job": workload.title,
                    "Files": len(job.output_sizes),
                    "unquant GB/s": job.gigabytes / ours.seconds,
                    "Device floor GB/s": job.gigabytes / floor.seconds,
                    "`cp` GB/s": stored / cp.seconds,
                    "× floor time": ours.seconds / floor.seconds,
                    "× floor CPU time": ours.cpu_seconds / floor.cpu_seconds,
                    "Peak MiB": ours.peak_mib,
                    "runs": {"unquant": ours.times, "floor": floor.times, "cp": cp.times},
                }


def serial(bench: Bench) -> Iterator[Row]:
    """The share of a conversion's CPU time that more cores cannot share, on disk"""
    layer = replace(FP8, title="DeepSeek-V3", matrices=tuple(workloads.deepseek_v3_layer(96)))
    matrix = workloads.one_matrix("One file of one matrix", FP8.stored_as, 589_824, 7168)
    for workload in (layer, matrix):
        with bench.job(workload, on_disk=True) as job:
            times = job.output.with_name("lock-times")
            preload = f"LD_PRELOAD={BUILD / 'tools/bench/liblock-times.so'}"
            command = (bench.program, "convert", job.source, job.output, "-q", "--device", "cpu")
            job.start_afresh()
            planning = time_process(*command, "--dry-run").cpu_seconds
            whole = time_process(*command).cpu_seconds
            job.start_afresh()
            # Through `env`, so that GNU time does not load the library and write the file too.
            time_process("env", preload, f"LOCK_TIMES={times}", *command)
            locked = [float(seconds) for seconds in times.read_text().split()]
            yield {
                "Job": workload.title,
                "Output GB": sum(path.stat().st_size for path in shards_in(job.output)) / 1e9,
                "CPU s": whole,
                "Starting and planning, %": 100 * planning / whole,
                "Under any lock, %": 100 * sum(locked) / whole,
                "Under the busiest lock, %": 100 * max(locked) / whole,
            }


def start_hub() -> Any:
    """The tests' own Hub, on loopback."""
    sys.path.append(str(ROOT / "test"))
    return importlib.import_module("support.hub").Hub(latency=0.03, rate=5_000_000)


def download_in_parallel(urls: dict[str, int], env: dict[str, str]) -> Run:
    """Fetches files of these sizes in ranges, and keeps nothing."""
    requests = [
        ("--next", "-sf", "-o", "/dev/null", "-r", f"{at}-{min(at + RANGE_BYTES, size) - 1}", url)
        for url, size in urls.items()
        for at in range(0, size, RANGE_BYTES)
    ]
    words = [word for request in requests for word in request][1:]
    parallel = ("--parallel", "--parallel-immediate", "--parallel-max", CONNECTIONS)
    return time_process("curl", *parallel, *words, env=env)


def convert_remote(job: Job, env: dict[str, str]) -> Run:
    job.start_afresh()
    flags = ("-q", "--threads", 2, "--device", "cpu")
    return time_process(
        job.bench.program, "convert", f"hf://{REPOSITORY}", job.output, *flags, env=env
    )


def download_then_convert(job: Job, env: dict[str, str]) -> Run:
    """What people do otherwise. The converter's start-up is not timed."""
    copy = job.output.with_name("downloaded")
    hf = Path(sys.executable).with_name("hf")
    download = time_process(hf, "download", REPOSITORY, "--local-dir", copy, env=env)
    with start_peer("fp8", copy, job.output.with_name("peer")) as peer:
        conversion = peer.convert()
    remove(copy)
    return Run(download.seconds + conversion.seconds, conversion.peak_mib)


def remote(bench: Bench) -> Iterator[Row]:
    """From a server with 30 ms of latency and 5 MB/s a connection"""
    for workload in (FP8, GPTQ):
        with bench.job(workloads.for_peers(workload)) as job, start_hub() as hub:
            hub.publish(REPOSITORY, job.source)
            env = hub.environment(job.output.with_name("home"))
            urls = {hub.put(f"/{p.name}", p): p.stat().st_size for p in shards_in(job.source)}
            ours, plain = interleave(
                min(bench.rounds, FEW_ROUNDS),
                partial(convert_remote, job, env),
                partial(download_in_parallel, urls, env),
            )
            peer = download_then_convert(job, env).seconds if workload is FP8 else None
            yield {
                "Job": workload.title,
                "Source MB": sum(urls.values()) / 1e6,
                "unquant s": ours.seconds,
                "Parallel download s": plain.seconds,
                "× download time": ours.seconds / plain.seconds,
                "`hf download`, then compressed-tensors s": peer or "",
                "Peak MiB": ours.peak_mib,
                "runs": {"unquant": ours.times, "download": plain.times},
            }


def reads(bench: Bench) -> Iterator[Row]:
    """The reads of a conversion from a disk"""
    at_start = count_reads(bench.program, "--help")
    for workload in (FP8, CAST, MXFP4, *PACKED):
        with bench.job(workload, on_disk=True) as job:
            job.start_afresh()
            flags = ("-q", "--threads", 2, "--device", "cpu", "--dtype", workload.dtype)
            counted = count_reads(bench.program, "convert", job.source, job.output, *flags)
            calls, size = (all_ - early for all_, early in zip(counted, at_start, strict=True))
            yield {
                "Job": workload.title,
                "Reads": calls,
                "Mean KiB": size / calls / 1024,
                "× source bytes": size / sum(p.stat().st_size for p in shards_in(job.source)),
            }
