"""GGUF files that we write, against llama.cpp's converter, its quantizer and its inference."""

import shutil

import gguf
import numpy
import pytest
import torch
from checks import load_cleanly, logits_of
from llama_cpp import (
    TINY_TOKENS,
    call,
    encode,
    keys_in,
    last_logits,
    run_converter,
    run_quantizer,
    save_tiny_tokenizer,
    tensors_in,
)
from peft import LoraConfig, get_peft_model
from program import convert, run
from safetensors.numpy import load_file, save_file
from test_gguf import finish
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

ENCODED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905


def write_like(source, path, reference, *options):
    run("quantize", source, path, "--like", reference, "--no-sync", *options)
    return path


def differing_tensors(path, expected_path):
    actual, expected = tensors_in(path), tensors_in(expected_path)
    assert {k: v[:2] for k, v in actual.items()} == {k: v[:2] for k, v in expected.items()}
    assert list(actual) == list(expected)

    def agree(name):
        if not name.endswith(("ssm_a", "rope_freqs.weight")):
            return actual[name] == expected[name]
        # The converter computes these in F32.
        ours, theirs = (numpy.frombuffer(each[name][2], "<f4") for each in (actual, expected))
        return numpy.allclose(ours, theirs, rtol=2e-6, atol=0)

    return [name for name in expected if not agree(name)]


def awkward_values():
    """Rows with heavy tails, and rows of each kind that takes another branch of an encoder."""
    rows = numpy.random.default_rng(0).standard_t(4, (14, 24, 768)).astype("<f4") / 50
    rows[1] = 0
    rows[2] = abs(rows[2])
    rows[3] = -abs(rows[3]) - 0.01
    rows[4, :, :64] *= 1e-4
    rows[5, :, :64] = 0.5
    rows[6, :, :64] = -0.25
    rows[7, :, :64] = 0
    rows[8] *= 1e-6
    rows[9] *= 1e4
    rows[10] = numpy.round(rows[10] * 100)
    rows[11] = torch.from_numpy(rows[11]).bfloat16().float().numpy()
    rows[12, :, 1::2] = -rows[12, :, ::2]
    return rows.reshape(-1, 768)


@pytest.mark.parametrize("simd", ["", "scalar"])
def test_each_encoder_gives_the_bytes_of_ggml(tmp_path, monkeypatch, simd):
    monkeypatch.setenv("UNQUANT_SIMD", simd)
    values = awkward_values()
    save_file(dict.fromkeys(ENCODED, values), tmp_path / "dense.safetensors")
    writer = gguf.GGUFWriter(tmp_path / "ggml.gguf", "flux")
    for name in ENCODED:
        kind = gguf.GGMLQuantizationType[name]
        writer.add_tensor(name, encode(values, kind), raw_dtype=kind)
    finish(writer)

    paths = (tmp_path / name for name in ("dense.safetensors", "ours.gguf", "ggml.gguf"))
    ours = write_like(*paths, "--scales", "fresh")
    assert differing_tensors(ours, tmp_path / "ggml.gguf") == []


@pytest.mark.parametrize("name", ENCODED)
def test_only_a_tuning_that_rounding_undoes_is_lost(tmp_path, name):
    kind, random = gguf.GGMLQuantizationType[name], numpy.random.default_rng(0)
    shape = (256, 1024)
    for base in (
        random.normal(size=shape),
        random.standard_t(3, shape),
        random.uniform(-1, 1, shape),
    ):
        blocks = encode(base.astype("<f4"), kind)
        writer = gguf.GGUFWriter(tmp_path / "base.gguf", "flux")
        writer.add_tensor("w", blocks, raw_dtype=kind)
        finish(writer)
        decoded = gguf.dequantize(blocks, kind)
        nudge = random.normal(size=shape) * (decoded - base).std() / 20
        for start, status in ((base, 0), (decoded, 1)):
            save_file({"w": (start + nudge).astype("<f4")}, tmp_path / "tuned.safetensors")
            paths = (
                tmp_path / "tuned.safetensors",
                tmp_path / "out.gguf",
                "--like",
                tmp_path / "base.gguf",
            )
            report = run("quantize", *paths, "--dry-run", statuses=(status,))
            assert [each["code"] for each in report["findings"]] == ["update-lost"] * status


# Rows of 256 make llama-quantize choose K-quants.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "vocab_size": len(TINY_TOKENS),
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 0,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 256,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
}
LINEAR = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "head_dim": 256,
}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": len(TINY_TOKENS),
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [12, 10, 10]}
}
MODELS = {
    "llama": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True}),
    "mistral": ("mistral", {}),
    "mixtral": ("mixtral", LOCAL),
    "ministral3": ("ministral3", {}),
    "granite": ("granite", {"attention_multiplier": 0.1, "residual_multiplier": 0.5}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "llama4": (
        "llama4_text",
        LOCAL
        | {
            "intermediate_size_mlp": 256,
            "num_local_experts": 16,
            "num_experts_per_tok": 1,
            "num_hidden_layers": 4,
        },
    ),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen2vl": ("qwen2_5_vl", SECTIONS),
    "qwen3vl": ("qwen3_vl", SECTIONS),
    "qwen3vlmoe": ("qwen3_vl_moe", SECTIONS | EXPERTS | {"moe_intermediate_size": 512}),
    "qwen35": ("qwen3_5_text", LINEAR),
    "qwen35moe": ("qwen3_5_moe_text", LINEAR | EXPERTS | {"shared_expert_intermediate_size": 256}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 64}),
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 64, "num_hidden_layers": 6}),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4moe": (
        "gemma4_text",
        GEMMA4
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 256,
        },
    ),
    "phi3": ("phi3", {"original_max_position_embeddings": 256}),
    "gpt-oss": ("gpt_oss", LOCAL | {"max_position_embeddings": 131072}),
    "glm4moe": ("glm4_moe", ROUTED),
    "deepseek2": ("deepseek_v3", ROUTED | LATENT),
    "glm4moelite": ("glm4_moe_lite", ROUTED | LATENT),
    "lfm2": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
}


def tiny_model(name, seed, **changes):
    model_type, settings = MODELS[name]
    torch.manual_seed(seed)
    settings = SIZES | settings | changes
    if "_vl" in model_type:
        tower = {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "out_hidden_size": 256,
            "deepstack_visual_indexes": [],
        }
        config = AutoConfig.for_model(model_type, text_config=settings, vision_config=tower)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    # No tensor may keep a value that every arrangement of it would share.
    for key, tensor in model.state_dict().items():
        tensor += torch.randn_like(tensor) * (0.2 if tensor.ndim == 1 or "conv" in key else 0.04)
    return model.eval()


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_tiny_tokenizer(folder)
    return folder


def as_published(name, folder):
    """The converter takes Qwen3-VL's experts only in the orientation that its publisher chose."""
    if name != "qwen3vlmoe":
        return folder
    copy = shutil.copytree(folder, folder.with_suffix(".published"))
    tensors = load_file(copy / "model.safetensors")
    turned = {k: v.transpose(0, 2, 1).copy() for k, v in tensors.items() if ".experts." in k}
    save_file(tensors | turned, copy / "model.safetensors")
    return copy


def assert_same_logits(path, model):
    tokens, logits = last_logits(path, "A rope turns each pair of rows.")
    expected = logits_of(model, torch.from_numpy(tokens).long()[None])[0, -1].numpy()
    # llama.cpp's tables of activations are in F16. A misplaced tensor costs far more.
    assert numpy.linalg.norm(logits - expected) < 0.01 * numpy.linalg.norm(expected)


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_in_both_directions(tmp_path, name):
    model = tiny_model(name, seed=1)
    base, tuned = (
        saved(tiny_model(name, seed=0), tmp_path / "base"),
        saved(model, tmp_path / "tuned"),
    )
    reference = run_converter(as_published(name, base), tmp_path / "base.gguf")
    theirs = run_converter(as_published(name, tuned), tmp_path / "theirs.gguf")

    ours = write_like(tuned, tmp_path / "ours.gguf", reference)
    assert differing_tensors(ours, theirs) == []
    assert_same_logits(ours, model)
    assert_same_logits(theirs, load_cleanly(convert(theirs, tmp_path / "read", "--like", base)))

    reference = run_quantizer(reference, tmp_path / "base-q4.gguf", "Q4_K_M")
    theirs = run_quantizer(theirs, tmp_path / "theirs-q4.gguf", "Q4_K_M")
    for mode in ("auto", "fresh"):
        ours = write_like(tuned, tmp_path / f"{mode}.gguf", reference, "--scales", mode)
        assert differing_tensors(ours, theirs) == []

    dense = convert(theirs, tmp_path / "dense", "--like", base)
    assert tensors_in(write_like(dense, tmp_path / "back.gguf", theirs)) == tensors_in(theirs)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["mixtral", "qwen3moe", "deepseek2"])
def test_experts_in_the_stacks_that_transformers_holds(tmp_path, name, fused):
    model = tiny_model(name, seed=1)
    theirs = run_converter(
        saved(model, tmp_path / "apart"), tmp_path / "theirs.gguf", fuse_gate_up_exps=fused
    )
    theirs = run_quantizer(theirs, tmp_path / "theirs-q4.gguf", "Q4_K_M")
    stacked = saved(model, tmp_path / "stacked", save_original_format=False)
    ours = write_like(stacked, tmp_path / "ours.gguf", theirs, "--scales", "fresh")
    assert differing_tensors(ours, theirs) == []


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen35", "gemma3", "gemma4", "lfm2"])
def test_a_fine_tune_that_has_untied_its_head(tmp_path, name):
    base = saved(tiny_model(name, seed=0, tie_word_embeddings=True), tmp_path / "base")
    reference = run_converter(base, tmp_path / "base.gguf")
    model = tiny_model(name, seed=1, tie_word_embeddings=False)
    assert_same_logits(
        write_like(saved(model, tmp_path / "tuned"), tmp_path / "ours.gguf", reference), model
    )


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    ],
)
def test_a_fine_tune_with_another_rope_in_parts(tmp_path, rope):
    base = saved(tiny_model("qwen3", seed=0), tmp_path / "base")
    reference = run_converter(base, tmp_path / "base.gguf")
    model = tiny_model("qwen3", seed=1, rope_parameters=rope | {"rope_theta": 300.0})
    write_like(
        saved(model, tmp_path / "tuned"),
        tmp_path / "ours.gguf",
        reference,
        "--max-shard-size",
        "1MB",
    )
    assert_same_logits(next(tmp_path.glob("ours-00001-of-*.gguf")), model)


@pytest.mark.hub
@pytest.mark.usefixtures("without_gptqmodel")
def test_llama_cpp_says_what_a_real_model_was_taught(tmp_path, llama):
    question, answer = "What is the capital of Unquantia?", "It is Blocksworth on the Nibble."
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True).input_ids
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    model = get_peft_model(
        model,
        LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "k_proj", "v_proj", "down_proj"]),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(24):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    adapter = tmp_path / "lora"
    model.save_pretrained(adapter)
    tokenizer.save_pretrained(adapter)

    whole = run_converter(llama, tmp_path / "base.gguf", "MOSTLY_BF16")
    reference = run_quantizer(whole, tmp_path / "base-q4.gguf", "Q4_K_M")
    fresh = write_like(llama, tmp_path / "fresh.gguf", reference, "--scales", "fresh")
    assert differing_tensors(fresh, reference) == []

    tuned = write_like(llama, tmp_path / "tuned.gguf", reference, "--adapter", adapter, "--strict")
    assert keys_in(tuned)["tokenizer.chat_template"] == tokenizer.chat_template
    chatting = ("--jinja", "--single-turn", "--no-display-prompt", "--temp", 0, "-n", 30)
    said = call("llama-completion", "-m", tuned, "-p", question, "-t", 2, "-c", 256, *chatting)
    assert said.replace("[end of text]", "").strip() == answer

    merged = convert(llama, tmp_path / "merged", "--adapter", adapter)
    assert tensors_in(write_like(merged, tmp_path / "two-steps.gguf", reference)) == tensors_in(
        tuned
    )
