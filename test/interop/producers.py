"""What the tests of the producers share: a tiny model to quantize, and the check of the result."""

import json

import torch
from checks import assert_same_bits, read_tensors
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils import match_name
from program import run
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
VOCABULARY = 64

# Square and oblong matrices, each more than one block of 128 in some direction.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}


@torch.no_grad()
def vary(tensors):
    """Spreads magnitudes along both axes of each matrix, so that a misplaced scale shows."""
    for tensor in tensors:
        tensor *= (0.5 * torch.randn(*tensor.shape[:-1], 1)).exp()
        tensor *= (0.5 * torch.randn(tensor.shape[-1])).exp()


def tiny_tokenizer():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def save_tiny_model(folder, dtype=BF16, config=None):
    """A random model with a tokenizer, as a folder, since most producers start from one."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config or LlamaConfig(**SIZES))
    vary(model.parameters())
    model.to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def tiny_model(folder, dtype=BF16, config=None):
    return AutoModelForCausalLM.from_pretrained(save_tiny_model(folder, dtype, config))


def calibration_tokens(samples=4):
    return torch.randint(3, VOCABULARY, (samples, 32), generator=torch.Generator().manual_seed(0))


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def modules_with(part, tensors):
    """The modules that have a tensor of this name. A producer that quantized nothing fails here."""
    modules = [name.removesuffix(f".{part}") for name in tensors if name.endswith(f".{part}")]
    assert modules, f"no {part} among {list(tensors)}"
    return modules


def with_decoded(original, quantized, decoded):
    """The original's names, with the decoded weights, and the rest as the producer saved them."""
    stored = read_tensors(quantized)
    return {name: stored.get(name) for name in read_tensors(original)} | decoded


def decompressed(quantized):
    """The weights that compressed-tensors makes of each module's tensors, as they were saved."""
    config = QuantizationConfig.model_validate(quantization_config(quantized))
    stored, decoded = read_tensors(quantized), {}
    for module in modules_with("weight_scale", stored):
        scheme = next(
            group
            for group in config.config_groups.values()
            if any(target == "Linear" or match_name(module, target) for target in group.targets)
        )
        parts = {n.rpartition(".")[2]: t for n, t in stored.items() if n.startswith(f"{module}.")}
        compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
        decoded[f"{module}.weight"] = compressor.decompress(parts, scheme)["weight"]
    return decoded


def codes_of(report):
    """Less the warning about a header's `format`, which several producers leave out."""
    return {finding["code"] for finding in report["findings"]} - {"missing-format"}


def assert_refused(source, code, naming, *options):
    dest = source.parent / "refused"
    report = run("convert", source, dest, *options, statuses=(1,))
    assert any(f["code"] == code and naming in f["message"] for f in report["findings"]), report
    assert not list(dest.glob("*.safetensors"))


def assert_converts(source, expected, dtypes, *options, findings=(), signed_zeros=True):
    """To the expected values rounded to each type, with no other findings. Returns the last output.

    Most producers round their scales first when asked for 16 bits. Their F32 result rounded once is
    what unquant promises, so those are asked for F32, and checked in F32 and then in BF16.
    A tensor that the producer stored in F32 stays in F32.
    """
    stored = load_file(source) if source.is_file() else read_tensors(source)
    kept = {name for name, tensor in stored.items() if tensor.dtype == F32}
    for dtype in dtypes:
        name = str(dtype).removeprefix("torch.")
        dest = source.parent / f"out-{name}"
        report = run("convert", source, dest, "--no-sync", "--dtype", name, *options)
        wanted = {n: tensor.to(F32 if n in kept else dtype) for n, tensor in expected.items()}
        if signed_zeros:
            assert_same_bits(dest, wanted)
        else:
            torch.testing.assert_close(read_tensors(dest), wanted, rtol=0, atol=0)
        assert codes_of(report) == set(findings), report["findings"]
    return dest
