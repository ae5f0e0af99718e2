"""No mixture-of-experts architecture in transformers converts to a model with random experts.

Quantizers split each stack of experts into Linears. Here that is done to a tiny model of every
architecture, with weights that FP8 holds exactly, so transformers must load the same model back.
"""

import json
import re
from pathlib import Path

import torch
import transformers
from architectures import WIDTH, build, model_class, stacks_of, tiny_config
from checks import read_tensors
from program import run
from pytest import mark
from safetensors.torch import save_file
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

FP8 = torch.float8_e4m3fn
SCALE = 2**-10

# Their experts are Linears already, or are kept in a form that no quantizer splits.
WITHOUT_STACKS = {"dbrx", "doge", "jetmoe", "nllb-moe", "pi05", "switch_transformers"}

# unquant may refuse these as `foreign-names`. It must convert every other.
REFUSABLE = re.compile(r"ergo|ernie4_5_vl_moe|inkling.*")


def mentions_experts(module):
    folder = Path(transformers.__file__).parent / "models" / module
    pattern = re.compile(r"^class \w*(Expert|Mo[Ee])\w*\(|\.experts\b", re.MULTILINE)
    return any(pattern.search(file.read_text()) for file in folder.glob("modeling_*.py"))


def is_whole_model(model_type):
    """A tower with no head is walked inside the model that it belongs to."""
    found = model_class(model_type)
    return found and ("For" in found.__name__ or not re.search("_(text|vision|audio)$", model_type))


MODEL_TYPES = [
    model_type
    for model_type in CONFIG_MAPPING_NAMES
    if mentions_experts(model_type_to_module_name(model_type)) and is_whole_model(model_type)
]


def split(stack, interleaved):
    """Each value is `[experts, outputs, inputs]`, or a bias."""
    transposed = getattr(stack, "is_transposed", stack.down_proj.shape[1] != WIDTH)
    parts = {}
    for name, tensor in stack.named_parameters(recurse=False):
        projection = name.removesuffix("_bias")
        kind = "weight" if name == projection else "bias"
        tensor = tensor.mT if transposed and kind == "weight" else tensor
        if projection == "gate_up_proj":
            gate, up = (tensor[:, 0::2], tensor[:, 1::2]) if interleaved else tensor.chunk(2, 1)
            parts |= {f"gate_proj.{kind}": gate, f"up_proj.{kind}": up}
        else:
            parts[f"{projection}.{kind}"] = tensor
    return parts


def with_experts_apart(model):
    tensors = model.state_dict()
    for prefix, stack in stacks_of(model).items():
        for name, _ in stack.named_parameters(recurse=False):
            del tensors[f"{prefix}.{name}"]
        for name, part in split(stack, model.config.model_type == "gpt_oss").items():
            tensors |= {
                f"{prefix}.{e}.{name}": one.contiguous().clone() for e, one in enumerate(part)
            }
    return tensors


def quantize_experts(folder):
    tensors = read_tensors(folder)
    names = [name for name in tensors if re.search(r"\.experts\.\d+\.\w+\.weight$", name)]
    assert names, list(tensors)
    for name in names:
        tensors[name] = (tensors[name] / SCALE).to(FP8)
        tensors[f"{name}_scale_inv"] = torch.full((1, 1), SCALE)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))


def test_the_walk_finds_the_architectures():
    assert len(MODEL_TYPES) >= 85
    assert {"mixtral", "gpt_oss", "llama4", "ergo", "inkling_mm_model"} <= set(MODEL_TYPES)


@mark.parametrize("model_type", sorted(WITHOUT_STACKS))
def test_architecture_without_stacks(model_type):
    with torch.device("meta"):
        assert not stacks_of(build(tiny_config(model_type)))


@mark.parametrize("model_type", [name for name in MODEL_TYPES if name not in WITHOUT_STACKS])
@torch.no_grad()
def test_experts_come_back_or_are_refused(tmp_path, model_type):
    model = build(tiny_config(model_type, layers=4))
    for stack in stacks_of(model).values():
        for parameter in stack.parameters(recurse=False):
            parameter.copy_((32 * torch.randn(parameter.shape)).to(FP8).float() * SCALE)
    source, dest = tmp_path / "quantized", tmp_path / "out"
    model.save_pretrained(source, state_dict=with_experts_apart(model))
    quantize_experts(source)

    options = ["--assume", "gate-up=split"] if model_type == "gpt_oss" else []
    report = run(
        "convert", source, dest, "--no-sync", "--dtype", "float32", *options, statuses=(0, 1)
    )
    if errors := [f for f in report["findings"] if f["severity"] == "error"]:
        assert {error["code"] for error in errors} == {"foreign-names"}, errors
        assert REFUSABLE.fullmatch(model_type), errors
        assert not list(dest.glob("*.safetensors"))
        return

    loaded, loading = type(model).from_pretrained(dest, output_loading_info=True)
    assert not any(loading.values()), loading
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
