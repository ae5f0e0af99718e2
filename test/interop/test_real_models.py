"""Real models, quantized by the real libraries, converted, and run by transformers."""

from pathlib import Path

import pytest
import torch
from auto_round import AutoRound
from bitsandbytes.functional import dequantize_4bit
from checks import assert_same_bits, generate, load_cleanly, logits_of, read_tensors
from compressed_tensors.quantization import QuantizationArgs
from libraries import with_compressed_tensors as ct
from libraries.models import save_block_fp8, weights_of
from libraries.with_auto_round import decoded_weight, stored_layer
from program import convert, run
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

pytestmark = pytest.mark.hub

load = AutoModelForCausalLM.from_pretrained


def prompt(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.encode("The capital of France is", return_tensors="pt")


def with_weights(original, decoded):
    """The original's tensors, with some layers' weights replaced by [out, in] matrices."""
    assert decoded
    model = load(original)
    return weights_of(model) | {
        f"{name}.weight": weight.T if isinstance(model.get_submodule(name), Conv1D) else weight
        for name, weight in decoded.items()
    }


def assert_close_logits(ours, theirs, tokens):
    """For layers that multiply in another order than torch's own, in F32."""
    torch.testing.assert_close(
        logits_of(ours, tokens), logits_of(theirs, tokens), rtol=1e-4, atol=1e-3
    )


def test_block_fp8(tmp_path, either_model):
    decoded = load(either_model, dtype=torch.bfloat16)
    save_block_fp8(decoded, tmp_path / "fp8")

    out = convert(tmp_path / "fp8", tmp_path / "out", "--max-shard-size", "100MB")
    assert_same_bits(out, weights_of(decoded))
    tokens = prompt(either_model)
    assert generate(load_cleanly(out), tokens) == generate(decoded, tokens)
    run("diff", tmp_path / "fp8", out)


def test_straight_from_the_hub(tmp_path, gpt2, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    out = convert("hf://distilbert/distilgpt2", tmp_path / "out", "--dtype", "bf16")
    assert_same_bits(out, {name: t.bfloat16() for name, t in read_tensors(gpt2).items()})
    tokens = prompt(out)
    assert generate(load_cleanly(out), tokens) == generate(load(gpt2, dtype=torch.bfloat16), tokens)
    assert not (tmp_path / "empty").exists()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_f32_cast(tmp_path, gpt2, dtype):
    out = convert(gpt2, tmp_path / "out", "--dtype", dtype)
    dtype_of = getattr(torch, dtype)
    assert_same_bits(out, {name: t.to(dtype_of) for name, t in read_tensors(gpt2).items()})

    # The tokenizer must have come along.
    tokens = prompt(out)
    ours = load_cleanly(out)
    assert ours.dtype == dtype_of
    assert torch.equal(logits_of(ours, tokens), logits_of(load(gpt2, dtype=dtype_of), tokens))


@pytest.mark.parametrize(
    ("args", "file_format"),
    [
        pytest.param(QuantizationArgs(num_bits=4, group_size=32), "pack-quantized", id="int4"),
        pytest.param(ct.preset("NVFP4A16"), "nvfp4-pack-quantized", id="nvfp4"),
    ],
)
def test_compressed_tensors(tmp_path, llama, args, file_format):
    model = load(llama)
    names = list(weights_of(model))
    compressor = ct.compress(model, args, file_format)
    model.save_pretrained(tmp_path / "packed")
    compressor.update_config(tmp_path / "packed")
    assert any(name.endswith("weight_packed") for name in read_tensors(tmp_path / "packed"))
    compressor.decompress_model(model)

    out = convert(tmp_path / "packed", tmp_path / "out")
    assert_same_bits(out, {name: model.get_parameter(name).data for name in names})
    tokens = prompt(llama)
    assert torch.equal(logits_of(load_cleanly(out), tokens), logits_of(model, tokens))


def test_gptq(tmp_path, either_model):
    quantizer = AutoRound(
        load(either_model, dtype=torch.float16),
        AutoTokenizer.from_pretrained(either_model),
        scheme="W4A16",
        group_size=64,
        iters=0,
        disable_opt_rtn=True,
        amp=False,
        device_map="cpu",
        low_cpu_mem_usage=False,
    )
    _, packed = quantizer.quantize_and_save(str(tmp_path / "packed"), format="auto_gptq")
    stored = read_tensors(Path(packed))
    model = load(either_model, dtype=torch.float16).float()
    decoded = {}
    for name in (key.removesuffix(".qweight") for key in stored if key.endswith(".qweight")):
        layer = stored_layer(stored, name, bits=4, group=64)
        model.set_submodule(name, layer)
        decoded[name] = decoded_weight(layer)
    expected = with_weights(either_model, decoded)
    # auto-round chooses the types of the tensors that it leaves dense, and writes a tied head too.
    expected |= {name: stored[name] for name in [*expected, "lm_head.weight"] if name in stored}

    out = convert(packed, tmp_path / "out")
    assert_same_bits(out, expected)
    assert_close_logits(load_cleanly(out, torch.float32), model, prompt(either_model))


def test_nf4(tmp_path, either_model):
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = load(either_model, dtype=torch.float32, quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path / "packed")
    decoded = {
        name.removesuffix(".weight"): dequantize_4bit(weight.data, weight.quant_state)
        for name, weight in model.named_parameters()
        if hasattr(weight, "quant_state")
    }
    expected = {name: t.float() for name, t in with_weights(either_model, decoded).items()}

    out = convert(tmp_path / "packed", tmp_path / "out", "--dtype", "fp32")
    assert_same_bits(out, expected)
    theirs = model.dequantize(dtype=torch.float32)
    assert_close_logits(load_cleanly(out), theirs, prompt(either_model))
