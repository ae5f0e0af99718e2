"""What must hold of a converted folder."""

import torch
from program import run
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def read_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def bits_of(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def assert_same_bits(folder, expected):
    """Stricter than ==, for which -0 is 0."""
    actual = read_tensors(folder)
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape), name
        differing = int((bits_of(actual[name]) != bits_of(wanted)).sum())
        assert differing == 0, f"{name}: {differing} of {wanted.numel()} values differ"


def load_cleanly(folder, dtype="auto"):
    """As a user would; every weight must be there, and nothing else."""
    run("validate", folder, "--strict")
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    assert not any(report.values()), report
    assert not hasattr(model.config, "quantization_config")
    return model


@torch.no_grad()
def logits_of(model, tokens):
    return model(tokens).logits


def generate(model, tokens):
    return model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=12, do_sample=False
    ).tolist()
