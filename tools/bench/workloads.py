"""What is converted: layers of real models, each in a format that it is published in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import checkpoints
from checkpoints import Format, Matrix


@dataclass(frozen=True)
class Workload:
    title: str
    stored_as: Format
    matrices: tuple[Matrix, ...]
    dtype: str = "bf16"

    def scaled(self, scale: float) -> "Workload":
        """The same with fewer rows."""
        if scale == 1:
            return self
        rows = [min(m.rows, 128 * math.ceil(m.rows * scale / 128)) for m in self.matrices]
        matrices = (replace(m, rows=n) for m, n in zip(self.matrices, rows, strict=True))
        return replace(self, matrices=tuple(matrices))

    @property
    def shard_bytes(self) -> int:
        """The limit on a shard of 16-bit values that gives about four."""
        return math.ceil(1.1 * sum(matrix.dense_bytes for matrix in self.matrices) / 4)

    def shards(self) -> list[list[Matrix]]:
        shards: list[list[Matrix]] = []
        room, limit = 0, self.shard_bytes
        for matrix in self.matrices:
            if matrix.dense_bytes > room:
                shards.append([])
                room = limit
            shards[-1].append(matrix)
            room -= matrix.dense_bytes
        return shards


def mlp(prefix: str, hidden: int, inner: int) -> Iterator[Matrix]:
    yield Matrix(f"{prefix}.gate_proj", inner, hidden)
    yield Matrix(f"{prefix}.up_proj", inner, hidden)
    yield Matrix(f"{prefix}.down_proj", hidden, inner)


def llama(layers: int, hidden: int, inner: int) -> Iterator[Matrix]:
    for layer in range(layers):
        for name, rows in {"q": hidden, "k": 1024, "v": 1024, "o": hidden}.items():
            yield Matrix(f"model.layers.{layer}.self_attn.{name}_proj", rows, hidden)
        yield from mlp(f"model.layers.{layer}.mlp", hidden, inner)


def deepseek_v3_layer(experts: int) -> Iterator[Matrix]:
    attention = "model.layers.3.self_attn"
    yield Matrix(f"{attention}.q_a_proj", 1536, 7168)
    yield Matrix(f"{attention}.q_b_proj", 24576, 1536)
    yield Matrix(f"{attention}.kv_a_proj_with_mqa", 576, 7168)
    yield Matrix(f"{attention}.kv_b_proj", 32768, 512)
    yield Matrix(f"{attention}.o_proj", 7168, 16384)
    for expert in range(experts):
        yield from mlp(f"model.layers.3.mlp.experts.{expert}", 7168, 2048)


def gpt_oss(layers: int, experts: int) -> Iterator[Matrix]:
    for layer in range(layers):
        yield Matrix(f"model.layers.{layer}.mlp.experts.gate_up_proj", 5760, 2880, experts)
        yield Matrix(f"model.layers.{layer}.mlp.experts.down_proj", 2880, 2880, experts)


def many_experts(count: int, rows: int, columns: int) -> tuple[Matrix, ...]:
    names = (f"model.layers.{i // 256}.mlp.experts.{i % 256}.up_proj" for i in range(count))
    return tuple(Matrix(name, rows, columns) for name in names)


def split_experts(title: str, model_type: str) -> Workload:
    """Four layers of block FP8 experts, which `convert` stacks."""
    prefixes = (f"model.layers.{i}.mlp.experts.{e}" for i in range(4) for e in range(4))
    matrices = tuple(matrix for prefix in prefixes for matrix in mlp(prefix, 7168, 2048))
    return Workload(title, replace(checkpoints.FP8, model_type=model_type), matrices)


def llama4_experts(title: str, layers: int) -> Workload:
    """Eight experts in all, whose matrices are too large to be held whole."""
    prefixes = (f"model.layers.{i % layers}.mlp.experts.{i // layers}" for i in range(8))
    matrices = tuple(matrix for prefix in prefixes for matrix in mlp(prefix, 5120, 8192))
    return Workload(title, replace(checkpoints.FP8, model_type="llama4"), matrices)


def one_matrix(title: str, stored_as: Format, rows: int, columns: int) -> Workload:
    return Workload(title, stored_as, (Matrix("model.layers.0.mlp.up_proj", rows, columns),))


def for_peers(workload: Workload) -> Workload:
    """About 0.45 GB of output in four shards, since the peers take many times longer."""
    if workload.stored_as is checkpoints.MXFP4:
        return replace(workload, matrices=tuple(gpt_oss(layers=4, experts=2)))
    matrices = (Matrix(f"model.layers.{i}.mlp.up_proj", 14336, 4096) for i in range(4))
    return replace(workload, matrices=tuple(matrices))


LLAMA_8B = tuple(llama(layers=3, hidden=4096, inner=14336))
LLAMA_70B = tuple(llama(layers=1, hidden=8192, inner=28672))

FP8 = Workload("Block FP8 to BF16", checkpoints.FP8, tuple(deepseek_v3_layer(experts=11)))
CAST = Workload("BF16 to FP16", checkpoints.BF16, LLAMA_8B, "fp16")
MXFP4 = Workload("gpt-oss MXFP4", checkpoints.MXFP4, tuple(gpt_oss(layers=4, experts=8)))
GPTQ = Workload("GPTQ 4-bit, act-order", checkpoints.GPTQ, LLAMA_8B, "fp16")
GPTQ_IN_ORDER = Workload("GPTQ 4-bit", checkpoints.GPTQ_IN_ORDER, LLAMA_8B, "fp16")
AWQ = Workload("AWQ", checkpoints.AWQ, LLAMA_8B, "fp16")
EXL2 = Workload("EXL2", checkpoints.EXL2, LLAMA_8B, "fp16")
INT4 = Workload("compressed-tensors int4", checkpoints.INT4, LLAMA_8B)
NVFP4 = Workload("NVFP4", checkpoints.NVFP4, LLAMA_8B)
NF4 = Workload("NF4", checkpoints.NF4, LLAMA_8B)

PACKED = (GPTQ_IN_ORDER, GPTQ, AWQ, EXL2, INT4, NVFP4, NF4)
PACKED_70B = tuple(
    replace(w, title=f"{w.title}, 70B shapes", matrices=LLAMA_70B) for w in (GPTQ, AWQ, EXL2)
)

# The names of unquant's schemes in llm-compressor, and of those that auto-round has too.
PRESETS = {"fp8": "FP8_BLOCK", "fp8-row": "FP8_DYNAMIC", "int8": "W8A16", "int4": "W4A16"}
PRESETS |= {"mxfp4": "MXFP4A16", "mxfp8": "MXFP8", "nvfp4": "NVFP4A16"}
AUTO_ROUND_PRESETS = {"int8": "W8A16", "int4": "W4A16", "mxfp4": "MXFP4", "mxfp8": "MXFP8"}
