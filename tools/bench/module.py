"""The Python module beside safetensors and eager torch, in this process, on two threads each."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import workloads
from groups import Row
from harness import BUILD, ROOT, Bench, Run, interleave, shards_in

Get = Callable[[str], Any]


def copy_dense(get: Get, name: str) -> Any:
    return get(name).clone()


def decode_fp8(get: Get, name: str) -> Any:
    codes, scales = get(name), get(f"{name}_scale_inv")
    blocks = (
        codes.float().unflatten(1, (-1, 128))
        * scales.repeat_interleave(128, 0)[: len(codes), :, None]
    )
    return blocks.flatten(1).bfloat16()


def decode_mxfp4(get: Get, name: str) -> Any:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(get(f"{name}_blocks"), get(f"{name}_scales"))


def decode_gptq(get: Get, name: str) -> Any:
    import torch

    words, zeros, scales, groups = (
        get(name.removesuffix("weight") + part) for part in ("qweight", "qzeros", "scales", "g_idx")
    )
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    codes = ((words[:, None] >> shifts[:, None]) & 15).to(torch.int8).flatten(0, 1)
    zeros = (((zeros + 0x11111111)[..., None] >> shifts) & 15).to(torch.int8).flatten(1)
    return ((codes - zeros[groups]) * scales[groups]).T.contiguous()


def open_with_torch(folder: Path, decode: Callable[[Get, str], Any]) -> Get:
    from safetensors import safe_open

    files = [safe_open(path, "pt") for path in shards_in(folder)]
    places = {name: file for file in files for name in file.keys()}
    return partial(decode, lambda name: places[name].get_tensor(name))


def open_with_unquant(folder: Path) -> Get:
    import unquant

    get: Get = unquant.open(folder, threads=2).get_tensor
    return get


def time_reading(open_model: Callable[[], Get], names: list[str]) -> Run:
    """From opening the checkpoint to having read each tensor once."""
    start = time.perf_counter()
    get = open_model()
    for name in names:
        get(name)
    return Run(time.perf_counter() - start, 0)


def module(bench: Bench) -> Iterator[Row]:
    """`get_tensor` beside `safe_open` with a copy, or with decoding in eager torch, on tmpfs"""
    import torch

    sys.path.append(str(ROOT / "tools/module"))
    os.environ["UNQUANT_LIBRARY"] = str(BUILD / "tools/module/libunquant.so")
    import unquant

    torch.set_num_threads(2)
    for title, workload, decode in (
        ("BF16", workloads.CAST, copy_dense),
        ("Block FP8", workloads.FP8, decode_fp8),
        ("gpt-oss MXFP4", workloads.MXFP4, decode_mxfp4),
        ("GPTQ, act-order", workloads.GPTQ, decode_gptq),
    ):
        large = workloads.for_peers(workload)
        sizes = [large] + [
            replace(large, matrices=workloads.many_experts(count, rows, 512))
            for count, rows in ((300, 512), (3000, 32))
        ]
        for sized in sizes[: 1 if workload is workloads.MXFP4 else None]:
            # Steadying breaks up the huge pages into which large arrays are read.
            with bench.job(sized, steady=False) as job:
                names = unquant.open(job.source).keys()
                openers = (
                    partial(open_with_unquant, job.source),
                    partial(open_with_torch, job.source, decode),
                )
                if not torch.equal(*(each()(names[0]) for each in openers)):
                    raise RuntimeError(f"torch decodes {title} to other values")
                ours, peer = interleave(
                    bench.rounds, *(partial(time_reading, each, names) for each in openers)
                )
                size = sum(matrix.dense_bytes for matrix in job.workload.matrices)
            yield {
                "Format": title,
                "MB a tensor": size / len(names) / 1e6,
                "unquant GB/s": size / 1e9 / ours.seconds,
                "× faster": peer.seconds / ours.seconds,
                "runs": {"unquant": ours.times, "peer": peer.times},
            }
