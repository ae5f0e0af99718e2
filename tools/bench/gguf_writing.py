"""Writing GGUF, beside the copy floor and llama-quantize."""

import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFWriter, get_tensor_name_map
from gguf_blocks import llama_cpp
from groups import FEW_ROUNDS, Row
from harness import BUILD, Bench, Run, interleave, remove, steady_memory, time_process
from safetensors.numpy import save_file

LAYERS, WIDTH, HEADS, KEY_HEADS = 2, 4096, 32, 8


def write_llama(folder: Path, scale: float) -> int:
    """Two layers of Llama 3 8B in BF16, as safetensors and as GGUF. Returns how many weights."""
    inner, tokens = (256 * math.ceil(size * scale / 256) for size in (14336, 16384))
    keys = WIDTH // HEADS * KEY_HEADS
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens": (tokens, WIDTH),
        "lm_head": (tokens, WIDTH),
        "model.norm": (WIDTH,),
    }
    for layer in range(LAYERS):
        own: dict[str, tuple[int, ...]] = {
            f"self_attn.{x}_proj": (keys if x in "kv" else WIDTH, WIDTH) for x in "qkvo"
        }
        own |= {
            "mlp.gate_proj": (inner, WIDTH),
            "mlp.up_proj": (inner, WIDTH),
            "mlp.down_proj": (WIDTH, inner),
        }
        own |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    pattern = (np.random.default_rng(0).standard_t(6, 2**22 + 1) / 50).astype(ml_dtypes.bfloat16)
    tensors = {f"{name}.weight": np.resize(pattern, shape) for name, shape in shapes.items()}

    (folder / "dense").mkdir()
    save_file(tensors, folder / "dense/model.safetensors")
    config = {
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH,
        "intermediate_size": inner,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "vocab_size": tokens,
    }
    (folder / "dense/config.json").write_text(json.dumps(config))

    # The rows keep their order, which changes the bytes but not the work.
    writer, names = (
        GGUFWriter(folder / "dense.gguf", "llama"),
        get_tensor_name_map(MODEL_ARCH.LLAMA, LAYERS),
    )
    writer.add_block_count(LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, values in tensors.items():
        stored = str(names.get_name(name, try_suffixes=[".weight"]))
        if values.ndim == 1:
            writer.add_tensor(stored, values.astype(np.float32))
        else:
            writer.add_tensor(stored, values.view(np.uint8), raw_dtype=GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sum(values.size for values in tensors.values())


def run_peer(folder: Path, kind: str) -> Run:
    """Its output is our reference."""
    (folder / "peer.gguf").unlink(missing_ok=True)
    return time_process(
        llama_cpp() / "bin/llama-quantize", folder / "dense.gguf", folder / "peer.gguf", kind, 2
    )


def run_ours(bench: Bench, folder: Path, scales: str) -> Run:
    remove(folder / "out")
    flags = ("--like", folder / "peer.gguf", "--scales", scales)
    return bench.unquant("quantize", folder / "dense", folder / "out/tuned.gguf", *flags)


def run_floor(folder: Path) -> Run:
    remove(folder / "out")
    return time_process(
        *(BUILD / "tools/bench/copy-floor", "--inputs", folder / "dense/model.safetensors"),
        *("--folder", folder / "out", "--sizes", (folder / "peer.gguf").stat().st_size),
    )


def to_gguf(bench: Bench) -> Iterator[Row]:
    """`quantize --scales fresh` to GGUF, beside its floor and llama-quantize, on tmpfs"""
    folder = bench.tmpfs / "job"
    folder.mkdir()
    try:
        weights = write_llama(folder, bench.scale)
        for kind in ("Q8_0", "Q4_0", "Q4_K_M", "Q6_K"):
            with steady_memory():
                (peer,) = interleave(min(bench.rounds, FEW_ROUNDS), partial(run_peer, folder, kind))
                fresh, auto, floor = interleave(
                    bench.rounds,
                    partial(run_ours, bench, folder, "fresh"),
                    partial(run_ours, bench, folder, "auto"),
                    partial(run_floor, folder),
                )
            yield {
                "Type": kind,
                "Dense GB/s": 2 * weights / 1e9 / fresh.seconds,
                "× floor time": fresh.seconds / floor.seconds,
                "× faster": peer.seconds / fresh.seconds,
                "× faster under `auto`": peer.seconds / auto.seconds,
                "unquant MiB": max(fresh.peak_mib, auto.peak_mib),
                "Peer MiB": peer.peak_mib,
                "runs": {
                    "fresh": fresh.times,
                    "auto": auto.times,
                    "floor": floor.times,
                    "peer": peer.times,
                },
            }
    finally:
        remove(folder)
