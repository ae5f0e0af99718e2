"""The same conversions by other tools, in a process of their own so that imports are not timed.

    peers.py NAME SOURCE OUTPUT

It answers each line on stdin with a line of JSON. `run` converts; `compare FOLDER` checks the
result against that folder.
"""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from workloads import AUTO_ROUND_PRESETS, PRESETS

Tensors = dict[str, torch.Tensor]
Converter = Callable[[Path, Path, int], None]  # Source, output, workers.


def by_shard(decode: Callable[[Tensors], Tensors]) -> Converter:
    def convert(source: Path, output: Path, workers: int) -> None:
        def convert_shard(path: Path) -> None:
            with torch.no_grad():
                save_file(decode(load_file(path)), output / path.name, {"format": "pt"})

        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(convert_shard, sorted(source.glob("*.safetensors"))))

    return convert


def by_weight(suffix: str, decode: Callable[[Tensors, str], Tensors]) -> Converter:
    def decode_all(stored: Tensors) -> Tensors:
        prefixes = [name.removesuffix(suffix) for name in stored if name.endswith(suffix)]
        return {name: t for prefix in prefixes for name, t in decode(stored, prefix).items()}

    return by_shard(decode_all)


def torch_cast() -> Converter:
    return by_shard(lambda stored: {name: tensor.half() for name, tensor in stored.items()})


def block_fp8() -> Converter:
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer, convert_checkpoint

    return lambda source, output, workers: convert_checkpoint(
        source, output, FP8BlockDequantizer(), max_workers=workers, device="cpu"
    )


def compressed_tensors() -> Converter:
    from compressed_tensors.entrypoints.convert import (
        CompressedTensorsDequantizer,
        convert_checkpoint,
    )

    return lambda source, output, workers: convert_checkpoint(
        source, output, CompressedTensorsDequantizer(source), max_workers=workers, device="cpu"
    )


def gpt_oss() -> Converter:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def decode(stored: Tensors, name: str) -> Tensors:
        blocks, scales = stored[f"{name}_blocks"], stored[f"{name}_scales"]
        # Chunks that stay in cache are faster than the default, which takes a tensor whole.
        return {name: convert_moe_packed_tensors(blocks, scales, rows_per_chunk=1 << 15)}

    return by_weight("_blocks", decode)


def gptq() -> Converter:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear

    def decode(stored: Tensors, name: str) -> Tensors:
        words, rows = stored[f"{name}.qweight"].shape
        layer = TorchLinear(4, 128, False, True, 8 * words, rows, register_buffers=False)
        for part in ("qweight", "qzeros", "scales", "g_idx"):
            layer.register_buffer(part, stored[f"{name}.{part}"])
        layer.qzeros = layer.qzeros + 0x11111111  # As its loader does for version 1.
        layer.bias = None
        layer.post_init()  # Turns torch.compile on.
        return {f"{name}.weight": layer.eval().dequantize_weight().T.contiguous()}

    return by_weight(".qweight", decode)


def nf4() -> Converter:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    def decode(stored: Tensors, name: str) -> Tensors:
        parts = {key: tensor for key, tensor in stored.items() if key.startswith(f"{name}.")}
        return {name: dequantize_4bit(stored[name], QuantState.from_dict(parts, "cpu"))}

    return by_weight(".absmax", decode)


def lora() -> Converter:
    # Where it finds that package, peft demands another that a merge does not need.
    sys.modules["gptqmodel"] = None  # type: ignore[assignment]
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    def convert(source: Path, output: Path, _workers: int) -> None:
        base = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
        adapted = PeftModel.from_pretrained(base, source.with_name("adapter"))
        adapted.merge_and_unload().save_pretrained(output)

    return convert


def model_free(scheme: str) -> Converter:
    # It imports three functions for offloading that the pinned compressed-tensors lacks.
    missing: dict[str, Any] = {
        f"subgraph_{verb}_modules": None for verb in ("offload", "onload", "stage")
    }
    with mock.patch.multiple("compressed_tensors.offload.module", create=True, **missing):
        from llmcompressor import model_free_ptq

    return lambda source, output, workers: model_free_ptq(
        source, output, scheme, max_workers=workers, device="cpu"
    )


def auto_round(scheme: str) -> Converter:
    from auto_round.compressors.model_free import ModelFreeCompressor

    return lambda source, output, _: ModelFreeCompressor(str(source), str(output), scheme).run()


def torch_load() -> Converter:
    def convert(source: Path, output: Path, _: int) -> None:
        weights = torch.load(source / "pytorch_model.bin", mmap=True)
        save_file(
            {name: each.contiguous() for name, each in weights.items()},
            output / "model.safetensors",
        )

    return convert


def merge_fsdp() -> Converter:
    from accelerate import PartialState
    from accelerate.utils import merge_fsdp_weights

    PartialState(cpu=True)
    return lambda source, output, _: merge_fsdp_weights(source, output)


def zero_to_fp32() -> Converter:
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    return lambda source, output, _: convert_zero_checkpoint_to_fp32_state_dict(
        source, output, safe_serialization=True
    )


@dataclass(frozen=True)
class Peer:
    package: str
    load: Callable[[], Converter]
    settings: tuple[tuple[int, int], ...] = ((1, 2), (2, 1))  # Workers, and torch threads for each.


PEERS = {
    "cast": Peer("safetensors", torch_cast),
    # On a CPU its workers take turns, so that only torch's threads use the second core.
    "fp8": Peer("compressed-tensors", block_fp8, ((2, 2),)),
    "compressed-tensors": Peer("compressed-tensors", compressed_tensors, ((2, 2),)),
    "gpt-oss": Peer("transformers", gpt_oss),
    "gptq": Peer("gptqmodel", gptq, ((1, 2),)),
    "nf4": Peer("bitsandbytes", nf4),
    "peft": Peer("peft", lora, ((1, 2),)),
    "torch-load": Peer("torch", torch_load, ((1, 2),)),
    "merge-fsdp": Peer("accelerate", merge_fsdp, ((1, 2),)),
    "zero-to-fp32": Peer("deepspeed", zero_to_fp32, ((1, 2),)),
    **{
        f"to-{scheme}": Peer("llmcompressor", partial(model_free, preset), ((2, 2),))
        for scheme, preset in PRESETS.items()
    },
    **{
        f"round-{scheme}": Peer("auto-round", partial(auto_round, preset), ((1, 2),))
        for scheme, preset in AUTO_ROUND_PRESETS.items()
    },
}


def measure(convert: Converter, source: Path, output: Path, workers: int, threads: int) -> Any:
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    torch.set_num_threads(threads)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start = time.perf_counter()
    convert(source, output, workers)
    seconds = time.perf_counter() - start
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {"seconds": seconds, "peak_mib": int(peak_kib) / 1024}


def compare(left: Path, right: Path) -> str:
    ours, theirs = (
        {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
        for folder in (left, right)
    )
    layouts = [{name: (t.dtype, t.shape) for name, t in side.items()} for side in (ours, theirs)]
    if not ours or layouts[0] != layouts[1]:
        return "other tensors"
    different = sum(
        int(torch.count_nonzero(tensor.view(torch.int16) != theirs[name].view(torch.int16)))
        for name, tensor in ours.items()
    )
    share = different / sum(tensor.numel() for tensor in ours.values())
    return f"{100 * share:.2g}% of values differ" if different else "same bits"


def main() -> None:
    # The libraries print on stdout.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    peer, source, output = PEERS[sys.argv[1]], Path(sys.argv[2]), Path(sys.argv[3])
    convert = peer.load()
    trials = {s: measure(convert, source, output, *s)["seconds"] for s in peer.settings}
    best = min(trials, key=lambda setting: trials[setting])
    print(json.dumps(f"{peer.package} {version(peer.package)}"), file=answers)

    for line in sys.stdin:
        request, _, folder = line.strip().partition(" ")
        if request == "run":
            print(json.dumps(measure(convert, source, output, *best)), file=answers)
        else:
            print(json.dumps(compare(Path(folder), output)), file=answers)


if __name__ == "__main__":
    main()
