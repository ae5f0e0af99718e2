"""unquant knows every key that the libraries write by default, so that a new one fails here."""

import json

import test_auto_round
import test_gptqmodel
import test_llm_compressor
import test_modelopt
import test_quark
import transformers
from libraries import with_auto_round, with_autoawq, with_bitsandbytes, with_torch
from libraries import with_compressed_tensors as ct
from libraries.sample import random_weight
from mlx_lm import convert as convert_with_mlx
from producers import BF16, F16, save_tiny_model
from program import run
from pytest import mark


def unknown_options(source):
    report = run("convert", source, source.parent / "out", "--dry-run")
    return [f["message"] for f in report["findings"] if f["code"] == "unknown-option"]


def assert_every_key_is_known(source):
    assert unknown_options(source) == []
    run("convert", source, source.parent / "out", "--dry-run", "--strict")

    # The silence above proves something only if an unknown key in the same place would break it.
    config = json.loads((source / "config.json").read_text())
    for name in config.keys() & {"quantization_config", "quantization"}:
        config[name]["newly_invented"] = True
    (source / "config.json").write_text(json.dumps(config))
    messages = unknown_options(source)
    assert messages and all("newly_invented" in message for message in messages), messages


def export_with_mlx(folder):
    convert_with_mlx(str(save_tiny_model(folder / "dense")), folder / "quantized", quantize=True)
    return folder / "quantized"


def export_with_bitsandbytes(folder, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_tiny_model(folder / "dense"),
        quantization_config=transformers.BitsAndBytesConfig(**settings),
        device_map="cpu",
    )
    model.save_pretrained(folder / "quantized")
    return folder / "quantized"


PRODUCERS = {
    "auto-round": lambda folder: test_auto_round.export_llama(
        folder, iters=2, disable_opt_rtn=None
    ),
    "bitsandbytes-4bit": lambda folder: export_with_bitsandbytes(folder, load_in_4bit=True),
    "bitsandbytes-8bit": lambda folder: export_with_bitsandbytes(folder, load_in_8bit=True),
    "gptqmodel": test_gptqmodel.export_llama,
    "llm-compressor": test_llm_compressor.export,
    "mlx-lm": export_with_mlx,
    "modelopt": test_modelopt.export_llama,
    "quark": test_quark.export_llama,
}


@mark.parametrize("producer", PRODUCERS)
def test_producer(tmp_path, producer):
    assert_every_key_is_known(PRODUCERS[producer](tmp_path))


# Each class with the arguments that it requires, and a weight that it could describe: the keys of a
# config that describes no weight are not checked.
CLASSES = {
    "AutoRoundConfig": ({}, lambda weight: with_auto_round.gptq(weight, 4, 128)),
    "AwqConfig": ({}, lambda weight: with_autoawq.gemm(weight, 128)),
    "BitsAndBytesConfig": (
        {"load_in_4bit": True},
        lambda weight: with_bitsandbytes.four_bit(weight, "fp4"),
    ),
    "FbgemmFp8Config": ({}, lambda weight: ct.fp8(weight, strategy="channel")),
    "FineGrainedFP8Config": ({}, with_torch.block_fp8),
    "GPTQConfig": ({"bits": 4}, lambda weight: with_auto_round.gptq(weight, 4, 128)),
    "Mxfp4Config": ({}, lambda weight: with_torch.gpt_oss(weight.to(BF16))),
}


@mark.parametrize("name", CLASSES)
def test_transformers_config_class(tmp_path, name):
    arguments, quantize = CLASSES[name]
    sample = quantize(random_weight(192, 256, F16))
    sample.quantization_config = getattr(transformers, name)(**arguments).to_dict()
    assert_every_key_is_known(sample.save(tmp_path / "quantized"))


def test_transformers_compressed_tensors_config(tmp_path):
    sample = ct.integers(random_weight(192, 256, F16), 4, group_size=128)
    config = transformers.CompressedTensorsConfig.from_dict(sample.quantization_config)
    sample.quantization_config = config.to_dict()
    assert_every_key_is_known(sample.save(tmp_path / "quantized"))
