"""GGUF against the `gguf` package, and against the loader of transformers."""

import json
import re

import gguf
import numpy
import pytest
import torch
from checks import assert_same_bits, load_cleanly, logits_of, read_tensors
from gguf import GGMLQuantizationType as Type
from program import convert, run
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Mxfp4Config,
)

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


PAIRED = ("llama", "mistral3", "granite", "smollm3")


def in_rounds(tensor, config, axis=0):
    """The first value head of each key head, then the second of each, and so on."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    heads = tensor.unflatten(axis, (keys, values // keys, -1))
    return heads.transpose(axis, axis + 1).flatten(axis, axis + 2)


def as_converted(architecture, config, name, tensor):
    """What llama.cpp's converter does to a tensor's values."""
    if architecture in PAIRED and name.endswith(("q_proj.weight", "k_proj.weight")):
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if name.endswith(("conv1d.weight", "conv.conv.weight")):
        tensor = tensor.squeeze(1)
    if ".linear_attn." in name:
        if ".norm." in name:
            return tensor
        if "in_proj_qkv" in name or "conv1d" in name:
            keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
            return torch.cat([tensor[:keys], in_rounds(tensor[keys:], config)])
        return in_rounds(
            -tensor.exp() if "A_log" in name else tensor, config, int("out_proj" in name)
        )
    adds_one = architecture.startswith(("gemma2", "gemma3", "qwen35"))
    return tensor + 1 if adds_one and name.endswith("norm.weight") else tensor


def with_stacked_experts(tensors, config):
    """Under the names that the package's table has for stacks, and for parameters."""
    for name, tensor in tensors.items():
        block, _, rest = name.partition(".experts.")
        if rest.startswith("0."):
            each = (f"{block}.experts.{e}.{rest[2:]}" for e in range(EXPERT_COUNT))
            yield f"{block}.experts.{rest[2:]}", torch.stack([tensors[one] for one in each])
        elif rest and config.model_type == "gemma4_text":
            yield name + ".weight", tensor
        elif rest.startswith(("gate_up_proj", "down_proj")):
            leaf = "bias" if rest.endswith("_bias") else "weight"
            is_turned = leaf == "weight" and config.model_type in ("gpt_oss", "llama4_text")
            rows = tensor.mT if is_turned else tensor
            halves = (
                (rows[:, ::2], rows[:, 1::2])
                if config.model_type == "gpt_oss"
                else rows.chunk(2, 1)
            )
            parts = zip(("gate", "up"), halves, strict=True) if "gate" in rest else [("down", rows)]
            for part, values in parts:
                yield f"{block}.experts.{part}_proj.{leaf}", values
        elif name.endswith("kv_b_proj.weight"):
            heads = tensor.unflatten(0, (config.num_attention_heads, -1))
            yield name.replace("kv_b", "k_b"), heads[:, : config.qk_nope_head_dim].mT
            yield name.replace("kv_b", "v_b"), heads[:, config.qk_nope_head_dim :]
        elif not rest:
            name = name.replace("dt_bias", "dt_proj.bias").replace(
                "correction_bias", "correction.bias"
            )
            yield name + ".weight" * name.endswith(("sinks", "layer_scalar")), tensor


def with_fused_attention(tensors):
    for name, values in tensors.items():
        parts = [tensors.get(re.sub(r"attn_[qkv]\.", f"attn_{part}.", name)) for part in "qkv"]
        if not re.search(r"attn_[qkv]\.", name) or any(part is None for part in parts):
            yield name, values
        elif "attn_q." in name:
            yield name.replace("attn_q", "attn_qkv"), numpy.concatenate(parts)


def write_model(path, original, architecture, kind, fused=False):
    """The names come from the package's table, and the blocks from its quantizer."""
    config = AutoConfig.from_pretrained(original)
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name("test")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 0))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(getattr(config, "rms_norm_eps", 1e-5))
    writer.add_vocab_size(config.vocab_size)
    if architecture == "llama":
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tensors = {}
    for name, tensor in with_stacked_experts(read_tensors(original), config):
        values = as_converted(architecture, config, name, tensor.float()).contiguous().numpy()
        name = (
            name.replace("model.language_model.", "model.")
            .replace("router.per_expert_scale", "experts.down_proj.scale")
            .replace("router.scale", "router.proj.scale")
        )
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias", ".scale")) or name] = values
    for name, values in with_fused_attention(tensors) if fused else tensors.items():
        stored_as = kind if values.ndim > 1 and name.endswith(".weight") else Type.F32
        writer.add_tensor(name, gguf.quantize(values, stored_as), raw_dtype=stored_as)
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
EXPERT_COUNT = 4
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL = {"num_experts_per_tok": 2, "num_local_experts": EXPERT_COUNT}
ROUTED = EXPERTS | {
    "n_routed_experts": EXPERT_COUNT,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 50,
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("architecture", "model_type", "settings"),
    [
        ("llama", "llama", {}),
        ("llama", "mistral", {}),
        ("qwen2", "qwen2", {}),
        ("qwen3", "qwen3", {}),
        ("qwen3moe", "qwen3_moe", EXPERTS | {"num_experts": EXPERT_COUNT}),
        ("gemma2", "gemma2", {}),
        ("gemma3", "gemma3_text", {}),
        ("phi3", "phi3", {}),
        ("gpt-oss", "gpt_oss", LOCAL),
        ("llama", "mixtral", LOCAL),
        ("mistral3", "ministral3", {}),
        ("granite", "granite", {}),
        ("smollm3", "smollm3", {}),
        ("llama4", "llama4_text", LOCAL | {"intermediate_size_mlp": 48, "moe_layers": [1]}),
        ("qwen35", "qwen3_5_text", LINEAR),
        (
            "qwen35moe",
            "qwen3_5_moe_text",
            LINEAR | EXPERTS | {"num_experts": EXPERT_COUNT, "shared_expert_intermediate_size": 24},
        ),
        ("gemma4", "gemma4_text", GEMMA4),
        (
            "gemma4",
            "gemma4_text",
            GEMMA4
            | {
                "enable_moe_block": True,
                "num_experts": EXPERT_COUNT,
                "top_k_experts": 2,
                "moe_intermediate_size": 32,
            },
        ),
        ("glm4moe", "glm4_moe", ROUTED),
        ("deepseek2", "deepseek_v3", ROUTED | LATENT),
        ("deepseek2", "glm4_moe_lite", ROUTED | LATENT),
        ("lfm2", "lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_each_architecture_comes_back_whole(tmp_path, architecture, model_type, settings, fused):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | settings))
    for name, parameter in model.named_parameters():
        # Few enough bits that adding 1 to a norm loses nothing.
        parameter.data = torch.randint(-64, 64, parameter.shape) / 256
        if name.endswith("A_log"):  # Large enough that its exponential loses nothing.
            parameter.data += 4
    original = tmp_path / "original"
    model.save_pretrained(original)
    source = write_model(tmp_path / "m.gguf", original, architecture, Type.F32, fused)
    expected = {
        name.replace("model.language_model.", "model."): tensor
        for name, tensor in read_tensors(original).items()
    }
    if model_type == "gpt_oss":  # As it is published.
        config = json.loads((original / "config.json").read_text())
        config["quantization_config"] = Mxfp4Config().to_dict()
        (original / "config.json").write_text(json.dumps(config))

    out = convert(source, tmp_path / "out", "--like", original, "--strict")
    assert_same_bits(out, expected)
    tokens = torch.arange(12)[None]
    assert torch.equal(logits_of(load_cleanly(out), tokens), logits_of(model.eval(), tokens))


@pytest.mark.parametrize(
    ("architecture", "model_type", "settings"),
    [
        ("qwen2vl", "qwen2_5_vl", {}),
        ("qwen3vl", "qwen3_vl", {}),
        ("qwen3vlmoe", "qwen3_vl_moe", EXPERTS | {"num_experts": EXPERT_COUNT}),
    ],
)
def test_a_qwen_with_towers_gives_a_text_model_that_computes_the_same(
    tmp_path, architecture, model_type, settings
):
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]}
    text = TINY | settings | {"rope_parameters": rope, "initializer_range": 0.2}
    config = AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config={
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "out_hidden_size": 64,
            "deepstack_visual_indexes": [],
        },
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    config.save_pretrained(tmp_path / "whole")
    config.text_config.save_pretrained(tmp_path / "text")
    weights = whole.model.language_model.state_dict(prefix="model.") | whole.lm_head.state_dict(
        prefix="lm_head."
    )
    save_file(weights, tmp_path / "text/model.safetensors")
    source = write_model(tmp_path / "m.gguf", tmp_path / "text", architecture, Type.F32)

    loaded = load_cleanly(convert(source, tmp_path / "out", "--like", tmp_path / "whole"))
    tokens = torch.arange(12)[None]
    torch.testing.assert_close(logits_of(loaded, tokens), logits_of(whole, tokens))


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
