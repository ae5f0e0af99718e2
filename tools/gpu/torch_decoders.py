"""The decodings of the kernel benchmark as people write them in eager torch, to BF16.

Each function makes random input of a shape, and returns the work to time.
"""

from collections.abc import Callable
from functools import partial

import torch

Work = Callable[[], torch.Tensor]


def random_bytes(rows: int, columns: int) -> torch.Tensor:
    return torch.randint(0, 256, (rows, columns), dtype=torch.uint8)


def random_words(rows: int, columns: int) -> torch.Tensor:
    return random_bytes(rows, 4 * columns).view(torch.int32)


def cast(dtype: torch.dtype, rows: int, columns: int) -> Work:
    values = torch.randn(rows, columns).to(dtype)
    return lambda: values.to(torch.bfloat16)


def fp8_block(rows: int, columns: int) -> Work:
    codes = random_bytes(rows, columns).view(torch.float8_e4m3fn)
    blocks = codes.view(rows // 128, 128, columns // 128, 128)
    scales = torch.rand(rows // 128, 1, columns // 128, 1)
    return lambda: (blocks.float() * scales).bfloat16()


def nibble_table(group: int, rows: int, columns: int, transposed: bool = False) -> Work:
    codes = random_bytes(rows, columns // 2)
    table = torch.rand(16)
    scales = torch.rand(rows, columns // group, 1)

    def work() -> torch.Tensor:
        indices = torch.stack((codes & 15, codes >> 4), dim=-1).view(rows, -1, group)
        values = (table[indices.int()] * scales).bfloat16().view(rows, columns)
        return values.T.contiguous() if transposed else values

    return work


def int8(rows: int, columns: int) -> Work:
    codes = random_bytes(rows, columns).view(torch.int8)
    scales = torch.rand(rows, 1)
    return lambda: (codes * scales).bfloat16()


def int4(rows: int, columns: int) -> Work:
    words = random_words(rows, columns // 8).unsqueeze(-1)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    scales = torch.rand(rows, columns // 32, 1)
    return lambda: (((words >> shifts & 15) - 8).view(rows, -1, 32) * scales).bfloat16()


def awq(rows: int, columns: int) -> Work:
    words = random_words(rows, columns // 8).unsqueeze(-1)
    shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32)
    zeros, scales = torch.rand(2, rows // 128, 1, columns)

    def work() -> torch.Tensor:
        codes = (words >> shifts & 15).view(-1, 128, columns)
        return ((codes - zeros) * scales).bfloat16().view(rows, columns).T.contiguous()

    return work


def gptq4_act_order(rows: int, columns: int) -> Work:
    words = random_words(rows // 8, columns).unsqueeze(1)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32).view(8, 1)
    zeros, scales = torch.rand(2, rows // 64, columns)
    groups = torch.randint(0, rows // 64, (rows,))

    def work() -> torch.Tensor:
        codes = (words >> shifts & 15).view(rows, columns)
        return ((codes - zeros[groups]) * scales[groups]).bfloat16().T.contiguous()

    return work


# By the names in src/kernels/samples.cpp.
DECODERS: dict[str, Callable[[int, int], Work]] = {
    "f32": partial(cast, torch.float32),
    "f16": partial(cast, torch.float16),
    "fp8": partial(cast, torch.float8_e4m3fn),
    "fp8-block": fp8_block,
    "mxfp4": partial(nibble_table, 32),
    "mxfp4-transposed": partial(nibble_table, 32, transposed=True),
    "nvfp4": partial(nibble_table, 16),
    "nf4": partial(nibble_table, 64),
    "int8": int8,
    "int4": int4,
    "interleaved4": awq,
    "columns4-act-order": gptq4_act_order,
}
