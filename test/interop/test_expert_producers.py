"""Experts that a real producer split and quantized give that producer's logits once converted."""

import re
import shutil

import torch
from architectures import build, stacks_of, tiny_config
from auto_round import AutoRound
from checks import logits_of, read_tensors
from producers import calibration_tokens, tiny_tokenizer
from program import convert
from pytest import mark
from test_llm_compressor import QuantizationModifier, oneshot

TOKENS = calibration_tokens()
TOLERANCE = 1e-4


@torch.no_grad()
def save_dense(folder, model_type):
    """With experts large enough to decide the logits. No bias is zero, as in a trained model."""
    model = build(tiny_config(model_type, layers=4))
    for stack in stacks_of(model).values():
        for parameter in stack.parameters(recurse=False):
            parameter.normal_(std=0.2)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.normal_(std=0.02)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return type(model).from_pretrained(folder)


def with_llm_compressor(model, folder):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    group = {"targets": [r"re:.*\.experts\.\d+\.\w+_proj$"], "weights": weights}
    recipe = QuantizationModifier(config_groups={"group_0": group})
    oneshot(model=model, processor=model.name_or_path, recipe=recipe)
    logits = logits_of(model, TOKENS)
    model.save_pretrained(folder, save_compressed=True)
    return logits


def with_auto_round(model, folder):
    quantizer = AutoRound(
        model,
        tokenizer=tiny_tokenizer(),
        scheme="W4A16",
        group_size=32,
        iters=0,
        disable_opt_rtn=True,
        disable_model_free=True,
        amp=False,
        device_map="cpu",
        low_cpu_mem_usage=False,
    )
    quantized, _ = quantizer.quantize()
    logits = logits_of(quantized, TOKENS)
    _, saved = quantizer.save_quantized(str(folder.parent / "saved"), return_folders=True)
    shutil.move(saved, folder)
    return logits


def check(folder, model_type, producer, *options):
    model = save_dense(folder / "dense", model_type)
    unquantized = logits_of(model, TOKENS)
    expected = producer(model, folder / "quantized")
    stored = read_tensors(folder / "quantized")
    assert any(re.search(r"experts\.\d+\.\w+\.(qweight|weight_packed)$", name) for name in stored)
    assert (expected - unquantized).abs().max() > 10 * TOLERANCE

    dest = convert(folder / "quantized", folder / "out", "--dtype", "float32", *options)
    loaded, loading = type(model).from_pretrained(dest, output_loading_info=True)
    assert not any(loading.values()), loading
    torch.testing.assert_close(logits_of(loaded, TOKENS), expected, rtol=0, atol=TOLERANCE)


# llm-compressor cannot split or cannot run the experts of Aria, Inkling 2, MiniMax-M3 and ergo, and
# it loses the norm inside Muse Spark's.
WITH_LLM_COMPRESSOR = """
    deepseek_v4 gemma4_text gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared
    hy_v4 inkling_text kimi_linear lara_mini lfm2_moe llama4_text minimax minimax_m2 mistral4
    mistral_large4 mixtral openai_privacy_filter phimoe qwen3_vl_moe step3p7 zaya
""".split()

# auto-round takes seconds for each model, so it gets one or two of each layout. It runs Muse
# Spark's experts without their norm, so its logits for that model are no reference.
WITH_AUTO_ROUND = """
    aria_text deepseek_v4 gemma4_text gpt_oss granitemoe inkling2_text minimax_m3_vl mixtral
    openai_privacy_filter qwen3_vl_moe step3p7
""".split()


def assumptions(model_type):
    """What the message of `ambiguous-layout` advises for the pinned producers."""
    return ["--assume", "gate-up=split"] if model_type == "gpt_oss" else []


@mark.parametrize("model_type", WITH_LLM_COMPRESSOR)
def test_llm_compressor(tmp_path, model_type):
    check(tmp_path, model_type, with_llm_compressor, *assumptions(model_type))


@mark.parametrize("model_type", WITH_AUTO_ROUND)
def test_auto_round(tmp_path, model_type):
    check(tmp_path, model_type, with_auto_round, *assumptions(model_type))
