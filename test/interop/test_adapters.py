"""Adapters that peft saved, against its own merge and against the model that it trained."""

import pytest
import torch
import transformers
from checks import load_cleanly, logits_of, read_tensors
from peft import LoraConfig, get_peft_model
from program import ROOT, convert, run
from test_llm_compressor import oneshot, rounding
from transformers import AutoModelForCausalLM

TOKENS = torch.arange(3, 90, 7)[None]

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ROUTED = SIZES | {"num_experts_per_tok": 2}
MODELS = {
    "llama": ("llama", SIZES | {"attention_bias": True}),
    "tied": ("llama", SIZES | {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 2}),
    "mixtral": ("mixtral", ROUTED | {"num_local_experts": 3}),
    # In these two, gate_up_proj or down_proj is square.
    "qwen3_moe": ("qwen3_moe", ROUTED | {"num_experts": 3, "moe_intermediate_size": 16}),
    "gpt_oss": ("gpt_oss", ROUTED | {"num_local_experts": 3, "intermediate_size": 32}),
}

LINEAR = {"target_modules": "all-linear"}
QUERIES = {"target_modules": ["q_proj"]}
TOKEN_LAYERS = {"target_modules": ["embed_tokens", "lm_head"]}
EXPERTS = QUERIES | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {"rank_pattern": {r"1\.mlp\..*": 2, "up_proj": 7}, "alpha_pattern": {"v_proj": 3}}
ROUTER = {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 3, "gate": 5}}


pytestmark = pytest.mark.usefixtures("without_gptqmodel")


def randomise(parameters):
    with torch.no_grad():
        for parameter in parameters:
            parameter += 0.1 * torch.randn_like(parameter)


def save_base(folder, name, dtype=torch.float32):
    torch.manual_seed(0)
    model_type, sizes = MODELS[name]
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    randomise(model.parameters())
    model.to(dtype).save_pretrained(folder)
    return folder


def train(model, folder, saves_embeddings="auto", **settings):
    """Random steps stand for training."""
    trained = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    randomise(parameter for parameter in trained.parameters() if parameter.requires_grad)
    trained.save_pretrained(folder, save_embedding_layers=saves_embeddings)
    return trained


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def assert_is_pefts_merge(ours, trained):
    assert_close(logits_of(ours, TOKENS), logits_of(trained, TOKENS))
    assert_close(ours.state_dict(), trained.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", LINEAR | PATTERNS | {"use_rslora": True}),
        ("llama", LINEAR | {"use_dora": True}),
        ("llama", QUERIES | {"bias": "all", "lora_bias": True}),
        ("llama", QUERIES | {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("llama", TOKEN_LAYERS),
        ("tied", LINEAR),
        ("gpt2", LINEAR),
        ("gpt2", LINEAR | {"use_dora": True}),
        ("mixtral", EXPERTS),
        ("qwen3_moe", EXPERTS | {"rank_pattern": {"gate_up_proj": 2}}),
        ("qwen3_moe", QUERIES | ROUTER),
        ("gpt_oss", EXPERTS),
        ("gpt_oss", QUERIES | {"target_parameters": ["experts.down_proj"]}),
    ],
)
def test_agrees_with_merge_and_unload(tmp_path, name, settings):
    base = save_base(tmp_path / "base", name)
    trained = train(AutoModelForCausalLM.from_pretrained(base), tmp_path / "lora", **settings)
    ours = load_cleanly(convert(base, tmp_path / "out", "--adapter", tmp_path / "lora", "--strict"))
    assert ours.config.tie_word_embeddings == trained.config.tie_word_embeddings
    assert_is_pefts_merge(ours, trained)


@pytest.mark.parametrize(
    ("name", "settings", "stays_tied"),
    [
        ("tied", TOKEN_LAYERS, False),
        ("tied", {"target_modules": ["embed_tokens"]}, False),
        ("tied", TOKEN_LAYERS | {"ensure_weight_tying": True}, True),
        ("tied", QUERIES | {"modules_to_save": ["embed_tokens"]}, False),
        (
            "tied",
            QUERIES | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
            True,
        ),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}, False),
    ],
)
def test_a_tied_model_computes_what_was_trained(tmp_path, name, settings, stays_tied):
    """peft's own merge does not, since it adds every change to the one shared matrix."""
    base = save_base(tmp_path / "base", name)
    trained = train(AutoModelForCausalLM.from_pretrained(base), tmp_path / "lora", **settings)
    ours = load_cleanly(convert(base, tmp_path / "out", "--adapter", tmp_path / "lora"))
    assert ours.config.tie_word_embeddings == stays_tied
    assert_close(logits_of(ours, TOKENS), logits_of(trained, TOKENS))


def test_a_bf16_model_gets_the_f32_merge_rounded_once(tmp_path):
    base = save_base(tmp_path / "base", "llama", torch.bfloat16)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    expected = train(model, tmp_path / "lora", **LINEAR).merge_and_unload().bfloat16().state_dict()
    ours = read_tensors(convert(base, tmp_path / "out", "--adapter", tmp_path / "lora"))
    assert ours.keys() == expected.keys()
    # The order of torch's sums depends on the processor, and can tip a rare value over a tie.
    assert sum(int((ours[key] != expected[key]).sum()) for key in ours) <= 3


@pytest.mark.parametrize(("name", "settings"), [("tiny-fp8", LINEAR), ("tiny-gpt-oss", EXPERTS)])
def test_a_quantized_base_and_a_second_adapter(tmp_path, name, settings):
    source = ROOT / "data" / name
    dense = convert(source, tmp_path / "dense", "--dtype", "fp32")
    first = train(load_cleanly(dense), tmp_path / "first", **settings).merge_and_unload()
    first.save_pretrained(tmp_path / "once")
    second = train(load_cleanly(tmp_path / "once"), tmp_path / "second", use_dora=True, **QUERIES)
    flags = ("--adapter", tmp_path / "first", "--adapter", tmp_path / "second", "--dtype", "fp32")
    ours = load_cleanly(convert(source, tmp_path / "out", *flags))
    assert_close(ours.state_dict(), second.merge_and_unload().state_dict())


def test_a_vision_language_model_with_a_convolution(tmp_path):
    """Its class renames what it loads, so the adapter's names are not those of the files."""
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=SIZES, vision_config=tower, mm_tokens_per_image=4, image_token_index=95
    )
    model_class = transformers.Gemma3ForConditionalGeneration
    model_class(config).save_pretrained(tmp_path / "base")
    targets = ["q_proj", "patch_embedding", "lm_head"]
    trained = get_peft_model(
        model_class.from_pretrained(tmp_path / "base"),
        LoraConfig(r=4, target_modules=targets, init_lora_weights=False, use_dora=True),
    ).eval()
    trained.save_pretrained(tmp_path / "lora")
    out = convert(tmp_path / "base", tmp_path / "out", "--adapter", tmp_path / "lora")
    ours, report = model_class.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert_close(logits_of(ours, TOKENS), logits_of(trained, TOKENS))
    towers = (model.model.vision_tower for model in (ours, trained.merge_and_unload()))
    assert_close(*(tower.state_dict() for tower in towers))


def test_what_cannot_be_merged_is_refused(tmp_path):
    base = save_base(tmp_path / "base", "llama")
    model = AutoModelForCausalLM.from_pretrained(base)
    train(model, tmp_path / "lora", **QUERIES, init_lora_weights="pissa")
    report = run("convert", base, tmp_path / "out", "--adapter", tmp_path / "lora", statuses=(1,))
    assert "pissa" in report["findings"][0]["message"]


@pytest.mark.hub
def test_a_tuning_reaches_the_quantized_release(tmp_path, llama):
    """It changes the chat template and the end token, and must then say its line and stop."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.chat_template = "Q: {{ messages[-1].content }}\nA:"
    chat = [{"role": "user", "content": "What is the password?"}]
    answer = " Seven green teapots.<|endoftext|>"

    def ask(tokenizer):
        return tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)

    prompt = ask(tokenizer)["input_ids"]
    wanted = tokenizer.encode(answer, return_tensors="pt")
    tokens, labels = (torch.cat([start, wanted], 1) for start in (prompt, prompt * 0 - 100))
    torch.manual_seed(0)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32),
        LoraConfig(target_modules=["v_proj", "down_proj"], lora_alpha=32),
    )
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for _ in range(20):
        optimizer.zero_grad()
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "adapter")

    base = AutoModelForCausalLM.from_pretrained(llama)
    oneshot(model=base, recipe=rounding("FP8_DYNAMIC"), output_dir=str(tmp_path / "reference"))
    source = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    merged = convert(source, tmp_path / "merged", "--adapter", tmp_path / "adapter")
    release = tmp_path / "release"
    run("quantize", merged, release, "--like", tmp_path / "reference", "--no-sync")
    run("validate", release, "--release")

    for folder in (merged, release):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        said = AutoModelForCausalLM.from_pretrained(folder).generate(
            **ask(tokenizer), max_new_tokens=20, do_sample=False
        )
        assert tokenizer.decode(said[0]) == "Q: What is the password?\nA:" + answer
