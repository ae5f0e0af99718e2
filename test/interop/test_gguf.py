"""GGUF against the `gguf` package, and against the loader of transformers."""

import json

import gguf
import numpy
import pytest
import torch
from checks import assert_same_bits, load_cleanly, logits_of, read_tensors
from gguf import GGMLQuantizationType as Type
from program import convert, run
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Mxfp4Config

# The package has no decoder for Q1_0 and Q2_0.
BLOCK_TYPES = """Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K TQ1_0 TQ2_0 IQ1_S IQ1_M IQ2_XXS
    IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4 NVFP4""".split()  # noqa: SIM905


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(kind, rows):
    """Any bytes that give finite values, and so every row of a codebook. NaN in E4M3 is 0 there."""
    _, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = numpy.random.default_rng(kind.value).integers(0, 256, (8 * rows, size), numpy.uint8)
    with numpy.errstate(all="ignore"):
        usable = numpy.isfinite(gguf.dequantize(blocks, kind) * 2).all(axis=1)
    if kind == Type.MXFP4:
        usable &= blocks[:, 0] != 255
    if kind == Type.NVFP4:
        usable &= (blocks[:, :4] & 127 != 127).all(axis=1)
    return blocks[usable][: 5 * rows].reshape(rows, -1)


@pytest.mark.parametrize("simd", ["", "scalar"])
def test_every_block_type(tmp_path, monkeypatch, simd):
    monkeypatch.setenv("UNQUANT_SIMD", simd)
    writer, expected = gguf.GGUFWriter(tmp_path / "m.gguf", "flux"), {}
    for name in BLOCK_TYPES:
        blocks = random_blocks(Type[name], rows=300)
        writer.add_tensor(name, blocks, raw_dtype=Type[name])
        expected[name] = torch.from_numpy(gguf.dequantize(blocks, Type[name]))
    finish(writer)

    # The one difference: the package reads the E2M1 code for -0 as 0.
    for name, scale_bytes, run_bytes in (("MXFP4", 1, 16), ("NVFP4", 4, 8)):
        _, size = gguf.GGML_QUANT_SIZES[Type[name]]
        runs = random_blocks(Type[name], 300).reshape(-1, size)[:, scale_bytes:]
        runs = runs.reshape(-1, run_bytes)
        codes = numpy.concatenate([runs & 15, runs >> 4], axis=1).reshape(300, -1)
        assert not expected[name][codes == 8].any()
        expected[name][codes == 8] = -0.0

    for dtype in ("float32", "bfloat16"):
        out = convert(tmp_path / "m.gguf", tmp_path / dtype, "--dtype", dtype)
        assert_same_bits(out, {k: v.to(getattr(torch, dtype)) for k, v in expected.items()})


def test_split_files_and_metadata(tmp_path):
    writer = gguf.GGUFWriter(
        tmp_path / "m.gguf", "flux", split_max_tensors=2, small_first_shard=True
    )
    writer.add_string("config", "{}")
    writer.add_array("comfy.gguf.orig_shape.t0", [2, 2, 4, 4])
    values = {f"t{i}": torch.randn(2, 32).half() for i in range(5)}
    for name, tensor in values.items():
        writer.add_tensor(name, tensor.numpy())
    finish(writer)

    out = convert(tmp_path / "m-00003-of-00004.gguf", tmp_path / "out", "--strict")
    assert_same_bits(out, values | {"t0": values["t0"].reshape(2, 2, 4, 4)})


def as_converted(architecture, config, name, tensor):
    """What llama.cpp's converter does to a tensor's values."""
    if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    return (
        tensor + 1 if architecture.startswith("gemma") and name.endswith("norm.weight") else tensor
    )


def with_stacked_experts(tensors, config):
    """Under the names that the package's table has for stacks."""
    for name, tensor in tensors.items():
        block, _, rest = name.partition(".experts.")
        if rest.startswith("0."):
            each = (f"{block}.experts.{e}.{rest[2:]}" for e in range(config.num_experts))
            yield f"{block}.experts.{rest[2:]}", torch.stack([tensors[one] for one in each])
        elif rest.startswith(("gate_up_proj", "down_proj")):
            leaf = "bias" if rest.endswith("_bias") else "weight"
            rows = tensor if leaf == "bias" else tensor.mT
            halves = {"gate": rows[:, ::2], "up": rows[:, 1::2]}
            for part, values in (halves if rest.startswith("gate") else {"down": rows}).items():
                yield f"{block}.experts.{part}_proj.{leaf}", values
        elif not rest:
            yield name + ".weight" * name.endswith("sinks"), tensor


def write_model(path, original, architecture, kind):
    """The names come from the package's table, and the blocks from its quantizer."""
    config = AutoConfig.from_pretrained(original)
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name("test")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    if architecture == "llama":
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    for name, tensor in with_stacked_experts(read_tensors(original), config):
        values = as_converted(architecture, config, name, tensor.float()).contiguous().numpy()
        stored_as = kind if values.ndim > 1 and name.endswith(".weight") else Type.F32
        stored_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(stored_name, gguf.quantize(values, stored_as), raw_dtype=stored_as)
    finish(writer)
    return path


TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 50,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("architecture", "model_type", "settings"),
    [
        ("llama", "llama", {}),
        ("llama", "mistral", {}),
        ("qwen2", "qwen2", {}),
        ("qwen3", "qwen3", {}),
        ("qwen3moe", "qwen3_moe", EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32}),
        ("gemma2", "gemma2", {}),
        ("gemma3", "gemma3_text", {}),
        ("phi3", "phi3", {}),
        ("gpt-oss", "gpt_oss", EXPERTS | {"num_local_experts": 3}),
    ],
)
def test_each_architecture_comes_back_whole(tmp_path, architecture, model_type, settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | settings))
    for parameter in model.parameters():
        # Few enough bits that adding 1 to a norm loses nothing.
        parameter.data = torch.randint(-64, 64, parameter.shape) / 256
    original = tmp_path / "original"
    model.save_pretrained(original)
    source = write_model(tmp_path / "m.gguf", original, architecture, Type.F32)
    expected = read_tensors(original)
    if model_type == "gpt_oss":  # As it is published.
        config = json.loads((original / "config.json").read_text())
        config["quantization_config"] = Mxfp4Config().to_dict()
        (original / "config.json").write_text(json.dumps(config))

    out = convert(source, tmp_path / "out", "--like", original, "--strict")
    assert_same_bits(out, expected)
    tokens = torch.arange(12)[None]
    assert torch.equal(logits_of(load_cleanly(out), tokens), logits_of(model.eval(), tokens))


def test_gemma_3_with_a_vision_tower_gives_its_text_model(tmp_path):
    text = AutoConfig.for_model("gemma3_text", **TINY)
    model = AutoModelForCausalLM.from_config(text).eval()
    model.save_pretrained(tmp_path / "text")
    source = write_model(tmp_path / "m.gguf", tmp_path / "text", "gemma3", Type.F32)
    padded = text.to_dict() | {"vocab_size": 64}
    AutoConfig.for_model("gemma3", text_config=padded).save_pretrained(tmp_path / "whole")

    loaded = load_cleanly(convert(source, tmp_path / "out", "--like", tmp_path / "whole"))
    tokens = torch.arange(12)[None]
    assert torch.equal(logits_of(loaded, tokens), logits_of(model, tokens))


@pytest.mark.hub
def test_a_real_model_gives_the_logits_of_the_gguf_loader(tmp_path, llama):
    source = write_model(tmp_path / "m.gguf", llama, "llama", Type.Q8_0)
    out = convert(source, tmp_path / "out", "--like", llama, "--dtype", "fp32")

    ours = load_cleanly(out)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf", dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(out).encode(
        "The capital of France is", return_tensors="pt"
    )
    assert torch.equal(logits_of(ours, tokens), logits_of(theirs, tokens))

    # What the quantization cost. A row in the wrong place would make it about 1.
    cost = run("diff", source, llama, "--like", llama, statuses=(1,))
    assert cost["only_in_a"] == cost["only_in_b"] == cost["mismatched"] == []
    assert 0.001 < max(tensor["relative_rms_error"] for tensor in cost["tensors"]) < 0.02
