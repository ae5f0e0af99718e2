"""Writes data/golden. Run it as `tools/python data/make_golden.py`."""

import shutil
from pathlib import Path

import torch
from libraries import with_auto_round as auto_round
from libraries import with_autoawq as autoawq
from libraries import with_bitsandbytes as bnb
from libraries import with_compressed_tensors as ct
from libraries import with_mlx as mlx
from libraries import with_modelopt as modelopt
from libraries import with_torch
from libraries.exl2_formula import exl2_head
from libraries.sample import Sample, random_weight, save_tensors


def samples() -> dict[str, Sample]:
    bf16, f16, f32 = (
        random_weight(32, 96, dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)
    )
    ragged = random_weight(13, 71, torch.float16)
    return {
        "torch-fp8-block": with_torch.block_fp8(random_weight(130, 133, torch.bfloat16)),
        "transformers-gpt-oss": with_torch.gpt_oss(bf16),
        "compressed-tensors-fp8-channel": ct.fp8(bf16, strategy="channel"),
        "compressed-tensors-int4": ct.integers(bf16, 4, group_size=32),
        "compressed-tensors-int3-zeros": ct.integers(f16, 3, group_size=32, symmetric=False),
        "compressed-tensors-int8": ct.integers(ragged, 8, packed=False, strategy="channel"),
        "compressed-tensors-nvfp4": ct.nvfp4(bf16),
        "compressed-tensors-mxfp4": ct.mxfp4(bf16),
        "compressed-tensors-mxfp8": ct.mxfp8(bf16),
        "modelopt-fp8": modelopt.fp8(f32),
        "modelopt-nvfp4": modelopt.nvfp4(bf16),
        "modelopt-mxfp4": modelopt.mxfp4(bf16),
        "auto-round-gptq2": auto_round.gptq(f16, 2, 32),
        "auto-round-gptq3": auto_round.gptq(f16, 3, 32),
        "auto-round-gptq4-act-order": auto_round.gptq(f16, 4, 32, act_order=True),
        "auto-round-gptq8-v2": auto_round.gptq(f16, 8, -1, version=2),
        "autoawq-gemm": autoawq.gemm(f16, 32),
        "bitsandbytes-nf4-nested": bnb.four_bit(bf16, "nf4", nested=True),
        "bitsandbytes-fp4": bnb.four_bit(ragged, "fp4"),
        "bitsandbytes-int8": bnb.int8(f32),
        "mlx-affine4": mlx.quantize(bf16, "affine", 4, 32),
        "mlx-affine5": mlx.quantize(f32, "affine", 5, 32),
        "mlx-mxfp4": mlx.quantize(bf16, "mxfp4", 4, 32),
        "mlx-nvfp4": mlx.quantize(bf16, "nvfp4", 4, 16),
        "mlx-mxfp8": mlx.quantize(bf16, "mxfp8", 8, 32),
        "numpy-exl2": exl2_head(27, [(8, 32), (6, 32), (5, 32), (4, 64), (3, 32), (2, 16)]),
    }


def main() -> None:
    made = samples()
    golden = Path(__file__).parent / "golden"
    shutil.rmtree(golden, ignore_errors=True)
    for name, sample in made.items():
        sample.save(golden / name / "in")
        save_tensors(sample.expected(), golden / name / "expected.safetensors")


if __name__ == "__main__":
    main()
