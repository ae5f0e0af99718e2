"""GGUF: whole conversions beside the copy floor and the `gguf` package, and kernels beside ggml."""

import math
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import workloads
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter
from groups import Row
from harness import (
    BUILD,
    ROOT,
    Bench,
    Run,
    interleave,
    remove,
    shards_in,
    steady_memory,
    time_process,
)

TYPES = ("Q8_0", "Q4_K", "Q6_K", "Q4_0", "IQ4_XS", "IQ3_S", "IQ2_XXS", "IQ1_S", "MXFP4")


def write_gguf(path: Path, type_name: str, scale: float) -> int:
    """Three layers of Llama 3 8B in random blocks. Returns how many values they have."""
    kind = GGMLQuantizationType[type_name]
    values, size = GGML_QUANT_SIZES[kind]
    random, writer, total = np.random.default_rng(0), GGUFWriter(path, "bench"), 0
    for matrix in workloads.llama(3, 4096, 14336):
        rows = math.ceil(matrix.rows * scale)
        # Without this bit, every F16 scale is finite.
        blocks = random.integers(0, 256, (rows, matrix.columns // values, size), np.uint8) & 0xBF
        if type_name == "MXFP4":
            blocks[..., 0] = 120
        writer.add_tensor(f"{matrix.name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)
        total += rows * matrix.columns
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return total


@dataclass
class GgufJob:
    bench: Bench
    source: Path
    output: Path
    values: int

    def __post_init__(self) -> None:
        self.convert()
        self.output_sizes = [path.stat().st_size for path in shards_in(self.output)]

    def convert(self) -> Run:
        remove(self.output)
        about_four = ("--max-shard-size", math.ceil(1.1 * 2 * self.values / 4))
        return self.bench.unquant("convert", self.source, self.output, *about_four)

    def copy(self) -> Run:
        remove(self.output)
        return time_process(
            *(BUILD / "tools/bench/copy-floor", "--inputs", self.source, "--threads", 2),
            *("--folder", self.output, "--sizes", *self.output_sizes),
        )

    def peer(self) -> Run:
        remove(self.output)
        self.output.mkdir()
        script = Path(__file__).with_name("gguf_peer.py")
        command = [sys.executable, script, self.source, self.output / "model.safetensors"]
        words = ["/usr/bin/time", "-f", "%M", *map(str, command)]
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"the gguf package failed:\n{done.stderr}")
        return Run(float(done.stdout), int(done.stderr.split()[-1]) / 1024)


def gguf(bench: Bench) -> Iterator[Row]:
    """GGUF beside the copy floor and the `gguf` package, on tmpfs"""
    folder = bench.tmpfs / "job"
    for type_name in TYPES:
        folder.mkdir()
        try:
            values = write_gguf(folder / "source.gguf", type_name, bench.scale)
            job = GgufJob(bench, folder / "source.gguf", folder / "output", values)
            with steady_memory():
                ours, copy = interleave(bench.rounds, job.convert, job.copy)
            peer = job.peer()
        finally:
            remove(folder)
        yield {
            "Type": type_name,
            "unquant GB/s": 2 * values / 1e9 / ours.seconds,
            "× floor time": ours.seconds / copy.seconds,
            "× faster than `gguf`": peer.seconds / ours.seconds,
            "unquant MiB": ours.peak_mib,
            "`gguf` MiB": peer.peak_mib,
            "runs": {"unquant": ours.times, "floor": copy.times, "peer": [peer.seconds]},
        }


def llama_cpp() -> Path:
    return Path(subprocess.check_output([ROOT / "tools/llama-cpp"], text=True).strip())


def block_rates() -> Iterator[tuple[str, list[float]]]:
    command = [BUILD / "tools/bench/block-rates", llama_cpp() / "lib/libggml-base.so"]
    for line in subprocess.check_output(command, text=True).splitlines():
        name, *rates = line.split()
        yield name, [float(rate) for rate in rates]


def encoders(_bench: Bench) -> Iterator[Row]:
    """Each GGUF encoder alone, beside ggml's: one thread, in cache, millions of weights a second"""
    for name, (*_, ours, theirs) in block_rates():
        if ours > 0:
            yield {
                "Type": name,
                "unquant": 1e3 * ours,
                "ggml": 1e3 * theirs,
                "× faster": ours / theirs,
            }


def ggml(_bench: Bench) -> Iterator[Row]:
    """Each GGUF kernel alone, beside ggml's `dequantize_row`: one thread, in cache"""
    for name, (to_bf16, to_f32, theirs, *_) in block_rates():
        yield {
            "Type": name,
            "To BF16, GB/s": 2 * to_bf16,
            "To F32, GB/s": 4 * to_f32,
            "ggml, to F32, GB/s": 4 * theirs or "",
            "× faster": to_f32 / theirs if theirs else "",
        }
