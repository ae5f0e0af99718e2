"""Checkpoints that are large enough for the way in which they are read to show."""

import os
import random
import struct
import unittest
from pathlib import Path

from cli.samples import checkpoint
from support.program import ProgramTest, start
from support.tensors import Tensor, filled

INPUTS, OUTPUTS, GROUPS = 2048, 4096, 16


def noise(dtype, shape, mask=0xFF):
    size = {"I32": 4}.get(dtype, 1)
    for length in shape:
        size *= length
    table = bytes(byte & mask for byte in range(256))
    return Tensor(dtype, shape, random.Random(size).randbytes(size).translate(table))


def gptq():
    order = [i * 37 % INPUTS // 128 for i in range(INPUTS)]
    tensors = {
        "a.qweight": noise("I32", [INPUTS // 8, OUTPUTS]),
        "a.qzeros": noise("I32", [GROUPS, OUTPUTS // 8], 0x77),
        "a.scales": filled("F16", [GROUPS, OUTPUTS], 0.25),
        "a.g_idx": Tensor("I32", [INPUTS], struct.pack(f"<{INPUTS}i", *order)),
    }
    return tensors, {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}


def awq():
    tensors = {
        "a.qweight": noise("I32", [INPUTS, OUTPUTS // 8]),
        "a.qzeros": noise("I32", [GROUPS, OUTPUTS // 8]),
        "a.scales": filled("F16", [GROUPS, OUTPUTS], 0.25),
    }
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}


def gpt_oss():
    tensors = {
        "a.mlp.experts.down_proj_blocks": noise("U8", [2, 2048, 64, 16]),
        "a.mlp.experts.down_proj_scales": noise("U8", [2, 2048, 64], 0x7F),
    }
    return tensors, {"quant_method": "mxfp4"}


def fp8():
    tensors = {
        "a.weight": noise("F8_E4M3", [4095, 2047], 0xF7),
        "a.weight_scale_inv": filled("F32", [32, 16], 0.5),
    }
    return tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]}


def small_tensors():
    tensors = {f"t{i}.weight": noise("F8_E4M3", [48, 100 + i % 7], 0xF7) for i in range(2000)}
    return tensors | {f"{name}_scale": filled("F32", [], 2) for name in tensors}, {
        "quant_method": "fp8"
    }


counts_reads = unittest.skipUnless(Path("/proc/self/io").exists(), "this kernel counts no reads")


def evict(folder):
    """Drops a checkpoint from the page cache."""
    for path in folder.glob("*.safetensors"):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class StorageTest(ProgramTest):
    def source(self, make):
        tensors, quantization = make()
        return self.folder(checkpoint(tensors, {"quantization_config": quantization}))

    def reads_of(self, *arguments):
        """The kernel's count of a run's read calls, and of their bytes."""
        with start(*arguments) as process:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            lines = Path(f"/proc/{process.pid}/io").read_text().splitlines()
            self.assertEqual(process.wait(), 0, process.stderr.read())
        counts = dict(line.split(": ") for line in lines)
        return int(counts["syscr"]), int(counts["rchar"])
