"""The real llama.cpp: conda-forge's programs, and the converter that auto-round ships."""

import ctypes
import functools
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import auto_round
import gguf
import numpy
from program import ROOT
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers.convert_slow_tokenizer import bytes_to_unicode

# A tiny model's vocabulary is the 256 bytes, and one token that joins two of them.
TINY_TOKENS = [bytes_to_unicode()[byte] for byte in range(256)] + ["qz"]


@functools.cache
def prefix():
    return Path(subprocess.check_output([ROOT / "tools/llama-cpp"], text=True).strip())


def call(program, *arguments):
    command = [prefix() / "bin" / program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, timeout=600, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, f"{command}\n{result.stderr.decode(errors='replace')[-3000:]}"
    return result.stdout.decode()


@functools.cache
def converters():
    folder = Path(auto_round.__file__).parent / "export/export_to_gguf"
    os.environ["NO_LOCAL_GGUF"] = "1"
    sys.path.append(str(folder))
    # The converter is newer than the package, and names some models and tensors that it lacks.
    for source in folder.glob("conversion/*.py"):
        for table, name in re.findall(
            r"gguf\.(MODEL_ARCH|MODEL_TENSOR)\.(\w+)", source.read_text()
        ):
            if not hasattr(getattr(gguf, table), name):
                setattr(getattr(gguf, table), name, object())
    for tensors in gguf.MODEL_TENSORS.values():
        tensors.append(gguf.MODEL_TENSOR.FFN_GATE_UP_EXP)
    conversion = importlib.import_module("conversion")
    conversion.ModelBase.no_mtp = True  # transformers saves no layers that predict further tokens.
    return conversion


def save_tiny_tokenizer(folder):
    vocabulary = {token: number for number, token in enumerate(TINY_TOKENS)}
    Tokenizer(BPE(vocabulary, [("q", "z")])).save(str(folder / "tokenizer.json"))


def run_converter(folder, path, file_type="ALL_F32", **options):
    """As convert_hf_to_gguf.py does. It knows tokenizers by hash, so is told of the tiny one."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    converter = converters().get_model_class(name)(
        folder, gguf.LlamaFileType[file_type], path, **options
    )

    def set_tiny_vocabulary(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(TINY_TOKENS)
        writer.add_token_merges(["q z"])

    if converter.hparams["vocab_size"] < 1000:
        for each in (converter, getattr(converter, "impl", converter)):
            each.set_vocab = functools.partial(set_tiny_vocabulary, each.gguf_writer)
    converter.write()
    return path


def run_quantizer(source, path, kind, *options):
    call("llama-quantize", *options, source, path, kind, 2)
    return path


def last_logits(path, text):
    """Returns the tokens of the text too."""
    folder = path.with_suffix(".logits")
    exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
    saving = ("--save-logits", "--logits-output-dir", folder)
    call("llama-debug", "-m", path, "-p", text, "-c", 256, "-t", 1, *exact, *saving)
    stem = folder / f"llamacpp-{path.stem}"
    return numpy.fromfile(f"{stem}-tokens.bin", "<i4"), numpy.fromfile(f"{stem}.bin", "<f4")


def encode(values, kind):
    """ggml's own encoder, on rows of F32."""
    function = ctypes.CDLL(str(next(prefix().glob("lib/libggml-base.*")))).ggml_quantize_chunk
    function.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    blocks = numpy.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), numpy.uint8)
    function(kind, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, None)
    return blocks


def tensors_in(path):
    """The type, shape and bytes of each, in the order of the header."""
    return {
        tensor.name: (tensor.tensor_type.name, tensor.shape.tolist(), tensor.data.tobytes())
        for tensor in gguf.GGUFReader(path).tensors
    }


def keys_in(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
