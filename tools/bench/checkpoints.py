"""Writes large checkpoints quickly: real layouts, filled with repeated random, finite values."""

import json
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

WIDTHS = {
    "U8": 1,
    "I8": 1,
    "F8_E4M3": 1,
    "I16": 2,
    "F16": 2,
    "BF16": 2,
    "I32": 4,
    "F32": 4,
    "I64": 8,
}

# A prime, so that the rows of a matrix differ.
PATTERN_ELEMENTS = 1_048_573

GROUP = 128


@dataclass(frozen=True)
class Matrix:
    """A dense weight, or one for each of several experts."""

    name: str
    rows: int
    columns: int
    experts: int = 1

    @property
    def dense_bytes(self) -> int:
        return 2 * self.experts * self.rows * self.columns


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    pattern: bytes  # Repeated to fill the tensor.

    @property
    def size(self) -> int:
        return math.prod(self.shape) * WIDTHS[self.dtype]


@dataclass(frozen=True)
class Format:
    store: Callable[[Matrix], Iterator[Tensor]]
    quantization_config: dict[str, Any] | None
    model_type: str = "llama"


def random() -> np.random.Generator:
    return np.random.default_rng(0)


def encode(values: Any, dtype: str) -> bytes:
    if dtype == "BF16":
        return bytes((values.astype("<f4").view("<u4") >> 16).astype("<u2"))
    return bytes(np.asarray(values).astype(f"<{dtype[0].lower()}{WIDTHS[dtype]}"))


@cache
def codes(low: int = 0, high: int = 255, mask: int = 255) -> bytes:
    return bytes(random().integers(low, high + 1, PATTERN_ELEMENTS, np.uint8) & mask)


@cache
def fp8_codes() -> bytes:
    return codes().replace(b"\x7f", b"\x7e").replace(b"\xff", b"\xfe")  # Those two are NaN.


@cache
def floats(dtype: str, low: float, high: float) -> bytes:
    return encode(random().uniform(low, high, PATTERN_ELEMENTS), dtype)


def store_bf16(m: Matrix) -> Iterator[Tensor]:
    yield Tensor(f"{m.name}.weight", "BF16", (m.rows, m.columns), floats("BF16", -0.1, 0.1))


def store_fp8(m: Matrix) -> Iterator[Tensor]:
    grid = (math.ceil(m.rows / GROUP), math.ceil(m.columns / GROUP))
    yield Tensor(f"{m.name}.weight", "F8_E4M3", (m.rows, m.columns), fp8_codes())
    yield Tensor(f"{m.name}.weight_scale_inv", "F32", grid, floats("F32", 1e-4, 1e-3))


def with_rare(stored_as: Format, dtype: str, value: bytes) -> Format:
    """The same, with `value` in place of one in 100,000 of the elements of a type."""

    @cache
    def spoiled(pattern: bytes) -> bytes:
        result = bytearray(pattern)
        for start in range(0, len(result), 100_000 * len(value)):
            result[start : start + len(value)] = value
        return bytes(result)

    def store(m: Matrix) -> Iterator[Tensor]:
        for tensor in stored_as.store(m):
            yield (
                replace(tensor, pattern=spoiled(tensor.pattern))
                if tensor.dtype == dtype
                else tensor
            )

    return replace(stored_as, store=store)


def store_mxfp4(m: Matrix) -> Iterator[Tensor]:
    grid = (m.experts, m.rows, m.columns // 32)
    yield Tensor(f"{m.name}_blocks", "U8", (*grid, 16), codes())
    yield Tensor(f"{m.name}_scales", "U8", grid, codes(118, 124))


def store_gptq(m: Matrix, act_order: bool = True) -> Iterator[Tensor]:
    groups = m.columns // GROUP
    order = random().permutation(m.columns) if act_order else np.arange(m.columns)
    yield Tensor(f"{m.name}.qweight", "I32", (m.columns // 8, m.rows), codes())
    yield Tensor(f"{m.name}.qzeros", "I32", (groups, m.rows // 8), codes(mask=0x77))
    yield Tensor(f"{m.name}.scales", "F16", (groups, m.rows), floats("F16", 1e-3, 1e-2))
    yield Tensor(f"{m.name}.g_idx", "I32", (m.columns,), encode(order // GROUP, "I32"))


def store_awq(m: Matrix) -> Iterator[Tensor]:
    groups = m.columns // GROUP
    yield Tensor(f"{m.name}.qweight", "I32", (m.columns, m.rows // 8), codes())
    yield Tensor(f"{m.name}.qzeros", "I32", (groups, m.rows // 8), codes())
    yield Tensor(f"{m.name}.scales", "F16", (groups, m.rows), floats("F16", 1e-3, 1e-2))


def store_exl2(m: Matrix) -> Iterator[Tensor]:
    """A mix of 6, 5, 4 and 3 bits, 4.25 on average."""
    groups = m.columns // GROUP
    bits = np.repeat([6, 5, 4, 4, 4, 4, 4, 3], groups // 8)
    word_rows = bits * GROUP // 32
    table = np.stack([bits, np.cumsum(word_rows) - word_rows], axis=1).ravel()
    permutation = encode(random().permutation(m.columns), "I32")
    yield Tensor(f"{m.name}.q_weight", "I32", (int(word_rows.sum()), m.rows), codes())
    yield Tensor(f"{m.name}.q_groups", "I16", (2 * groups,), encode(table, "I16"))
    yield Tensor(f"{m.name}.q_scale", "I32", (groups, m.rows // 8), codes())
    yield Tensor(f"{m.name}.q_scale_max", "F16", (groups,), floats("F16", 1e-2, 1e-1))
    yield Tensor(f"{m.name}.q_invperm", "I32", (m.columns,), permutation)


def store_int4(m: Matrix) -> Iterator[Tensor]:
    grid = (m.rows, m.columns // 32)
    yield Tensor(f"{m.name}.weight_packed", "I32", (m.rows, m.columns // 8), codes())
    yield Tensor(f"{m.name}.weight_scale", "BF16", grid, floats("BF16", 1e-3, 1e-2))
    yield Tensor(f"{m.name}.weight_shape", "I64", (2,), encode([m.rows, m.columns], "I64"))


def store_nvfp4(m: Matrix) -> Iterator[Tensor]:
    yield Tensor(f"{m.name}.weight_packed", "U8", (m.rows, m.columns // 2), codes())
    yield Tensor(f"{m.name}.weight_scale", "F8_E4M3", (m.rows, m.columns // 16), codes(96, 126))
    yield Tensor(f"{m.name}.weight_global_scale", "F32", (1,), encode([9000], "F32"))


# The quantiles of a normal distribution that define the format.
NF4_VALUES = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


def store_nf4(m: Matrix) -> Iterator[Tensor]:
    name, count = f"{m.name}.weight", m.rows * m.columns
    state = json.dumps(
        {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [m.rows, m.columns]}
    ).encode()
    yield Tensor(name, "U8", (count // 2, 1), codes())
    yield Tensor(f"{name}.absmax", "F32", (count // 64,), floats("F32", 1e-2, 1e-1))
    yield Tensor(f"{name}.quant_map", "F32", (16,), encode(NF4_VALUES, "F32"))
    yield Tensor(f"{name}.quant_state.bitsandbytes__nf4", "U8", (len(state),), state)


def compressed_tensors(layout: str, **weights: Any) -> dict[str, Any]:
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "symmetric": True, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": [],
    }


BF16 = Format(store_bf16, None)
FP8 = Format(store_fp8, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]})
MXFP4 = Format(store_mxfp4, {"quant_method": "mxfp4"}, "gpt_oss")
GPTQ = Format(
    store_gptq,
    {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True, "sym": False},
)
GPTQ_IN_ORDER = Format(
    partial(store_gptq, act_order=False),
    {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": False},
)
AWQ = Format(store_awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"})
EXL2 = Format(store_exl2, {"quant_method": "exl2", "bits": 4.25})
INT4 = Format(
    store_int4, compressed_tensors("pack-quantized", type="int", strategy="group", group_size=32)
)
NVFP4 = Format(
    store_nvfp4,
    compressed_tensors(
        "nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16
    ),
)
NF4 = Format(
    store_nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
)


def write_shard(path: Path, tensors: list[Tensor], holes: Sequence[str]) -> int:
    """Returns the tensors' bytes."""
    tensors = sorted(tensors, key=lambda tensor: -WIDTHS[tensor.dtype])  # Keeps them aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        offsets = (end, end := end + tensor.size)
        header[tensor.name] = dict(dtype=tensor.dtype, shape=tensor.shape, data_offsets=offsets)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    with path.open("wb") as file:
        start = file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(start + end)
        for tensor in tensors:
            if tensor.dtype in holes:
                continue
            file.seek(start + header[tensor.name]["data_offsets"][0])
            pattern = memoryview(tensor.pattern)
            for left in range(tensor.size, 0, -len(pattern)):
                file.write(pattern[:left])
    return end


def write_checkpoint(
    folder: Path, stored_as: Format, shards: Sequence[Sequence[Matrix]], holes: Sequence[str] = ()
) -> None:
    """Tensors of a dtype in `holes` are left as sparse zeros, which take no space."""
    folder.mkdir()
    weight_map: dict[str, str] = {}
    total = 0
    for number, matrices in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = [tensor for matrix in matrices for tensor in stored_as.store(matrix)]
        total += write_shard(folder / name, tensors, holes)
        weight_map |= {tensor.name: name for tensor in tensors}

    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps(index, indent=2, sort_keys=True)
    )
    config: dict[str, Any] = {"model_type": stored_as.model_type, "dtype": "bfloat16"}
    if stored_as.quantization_config:
        config["quantization_config"] = stored_as.quantization_config
    (folder / "config.json").write_text(json.dumps(config))
