"""Converts block FP8 to BF16 by the method of DeepSeek-V3's inference/fp8_cast_bf16.py.

That is: load a shard onto the GPU, scale each 128 x 128 block in a Triton kernel, save the shard.

    triton_peer.py SOURCE DEST
"""

import sys
from pathlib import Path

import torch
import triton
import triton.language as tl
from safetensors.torch import load_file, save_file

BLOCK = 128


@triton.jit
def scale_block(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: int, columns: int, side: tl.constexpr
) -> None:
    down, across = tl.program_id(0), tl.program_id(1)
    row = (down * side + tl.arange(0, side))[:, None]
    column = (across * side + tl.arange(0, side))[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(codes + row * columns + column, mask=inside).to(tl.float32)
    scale = tl.load(scales + down * tl.num_programs(1) + across)
    tl.store(out + row * columns + column, values * scale, mask=inside)


def main() -> None:
    source, destination = map(Path, sys.argv[1:])
    destination.mkdir()
    for shard in sorted(source.glob("*.safetensors")):
        stored = load_file(shard, device="cuda")
        dense = {}
        for name, codes in stored.items():
            if (scales := stored.get(f"{name}_scale_inv")) is not None:
                dense[name] = torch.empty_like(codes, dtype=torch.bfloat16)
                scale_block[scales.shape](codes, scales, dense[name], *codes.shape, BLOCK)
        save_file(dense, destination / shard.name)


if __name__ == "__main__":
    main()
