"""Adapters on any model class, and those that change a model's head or its tokens."""

import json

import peft
import pytest
import torch
import transformers
from architectures import build, stacks_of, tiny_config
from program import convert, run
from safetensors.torch import save_file
from skeletons import (
    ALL_CLASSES,
    MOST_VALUES,
    buildable_settings,
    on_meta_device,
    sample,
    value_count,
)
from test_adapters import LINEAR, QUERIES, TOKENS, assert_close, save_base, train
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.usefixtures("without_gptqmodel")


def loaded(model_class, folder):
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def merged(root, model_class):
    run("validate", root / "lora", "--against", root / "base")
    return loaded(model_class, convert(root / "base", root / "out", "--adapter", root / "lora"))


def parameters(model):
    return dict(model.named_parameters(remove_duplicate=False))


# Their loaders rename or rearrange linear layers.
RENAMED = [
    "MllamaForConditionalGeneration",
    "NemotronHForCausalLM",
    "NomicBertModel",
    "PhimoeForCausalLM",
    "SwinForImageClassification",
    "ViTForImageClassification",
]


@pytest.mark.parametrize("class_name", sample(ALL_CLASSES, 30, RENAMED))
def test_a_merge_is_pefts_or_is_refused_with_its_cause(tmp_path, class_name):
    settings = buildable_settings(class_name)
    model_class = getattr(transformers, class_name)
    if settings is None or value_count(on_meta_device(model_class, settings)[0]) > 2 * MOST_VALUES:
        pytest.skip("there is no small config for it")
    try:
        model_class(model_class.config_class.from_dict(settings)).save_pretrained(tmp_path / "base")
        trained = train(loaded(model_class, tmp_path / "base"), tmp_path / "lora", **LINEAR)
        # peft would also add a layer's update to all that is tied to it, which was not trained so.
        for layer in trained.modules():
            if isinstance(layer, peft.tuners.lora.Linear):
                layer.base_layer.weight = torch.nn.Parameter(layer.base_layer.weight.clone())
        expected = parameters(trained.merge_and_unload())
    except Exception as error:
        pytest.skip(f"transformers or peft fails on it: {error!r:.100}")
    if not all(map(torch.numel, expected.values())):
        pytest.skip("the small config leaves a layer empty")

    flags = ("--adapter", tmp_path / "lora", "--no-sync")
    report = run("convert", tmp_path / "base", tmp_path / "out", *flags, statuses=(0, 1))
    errors = [each["message"] for each in report["findings"] if each["severity"] == "error"]
    if errors:
        causes = [error for error in errors if "in peft" in error or "beside its base" in error]
        assert class_name not in RENAMED and causes == errors
        pytest.skip(f"refused: {errors[0]}")
    ours = parameters(loaded(model_class, tmp_path / "out"))
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("name", ["llama", "tied"])
@pytest.mark.parametrize("tokens", [90, 100])
def test_a_vocabulary_that_is_resized(tmp_path, name, tokens):
    model = AutoModelForCausalLM.from_pretrained(save_base(tmp_path / "base", name))
    model.resize_token_embeddings(tokens, mean_resizing=False)
    trained = train(model, tmp_path / "lora", saves_embeddings=True, **QUERIES)
    ours = merged(tmp_path, AutoModelForCausalLM)
    assert ours.config.vocab_size == tokens
    assert_close(ours(TOKENS).logits, trained(TOKENS).logits)


@pytest.mark.parametrize("model_type", ["bart", "t5", "whisper"])
def test_new_tokens_of_an_encoder_and_a_decoder(tmp_path, model_type):
    base = build(tiny_config(model_type, layers=2))
    base.save_pretrained(tmp_path / "base")
    model = loaded(type(base), tmp_path / "base")
    model.resize_token_embeddings(base.config.vocab_size + 5, mean_resizing=False)
    trained = train(model, tmp_path / "lora", saves_embeddings=True, **LINEAR)
    ours = merged(tmp_path, type(base))
    assert_close(ours.state_dict(), trained.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("name", "indexes", "tokens"),
    [
        ("llama", [3, 17, 10], 96),
        ("tied", [3, 17, 10], 96),
        ("llama", {"embed_tokens": [3], "lm_head": [10, 17]}, 96),
        ("tied", [96, 97], 98),
    ],
)
def test_trainable_tokens(tmp_path, name, indexes, tokens):
    model = AutoModelForCausalLM.from_pretrained(save_base(tmp_path / "base", name))
    model.resize_token_embeddings(tokens, mean_resizing=False)
    trained = train(model, tmp_path / "lora", **QUERIES, trainable_token_indices=indexes)
    ours = merged(tmp_path, AutoModelForCausalLM)
    every = torch.arange(tokens)[None]
    assert_close(ours(every).logits, trained(every).logits)


@pytest.mark.parametrize(
    ("name", "task", "auto_class", "labels"),
    [
        ("llama", "SEQ_CLS", transformers.AutoModelForSequenceClassification, 1),
        ("tied", "SEQ_CLS", transformers.AutoModelForSequenceClassification, 3),
        ("llama", "TOKEN_CLS", transformers.AutoModelForTokenClassification, 5),
        ("gpt2", "QUESTION_ANS", transformers.AutoModelForQuestionAnswering, 2),
    ],
)
def test_a_new_head(tmp_path, name, task, auto_class, labels):
    model = auto_class.from_pretrained(save_base(tmp_path / "base", name), num_labels=labels)
    trained = train(model, tmp_path / "lora", target_modules=["q_proj", "c_attn"], task_type=task)
    ours = merged(tmp_path, auto_class)
    assert (ours.config.architectures, ours.config.num_labels) == ([type(model).__name__], labels)
    assert_close(ours(TOKENS)[0], trained(TOKENS)[0])


@pytest.mark.parametrize("model_type", ["gemma4_text", "llama4_text", "mixtral", "qwen3_moe"])
def test_a_pair_for_each_expert(tmp_path, model_type):
    """peft made such adapters while each expert was a module, so the formula is the judge here."""
    model = build(tiny_config(model_type, layers=2))
    model.save_pretrained(tmp_path / "base")
    factors = {}
    for name, experts in stacks_of(model).items():
        stacks = [experts.gate_up_proj.data, experts.down_proj.data]
        both, down = (each.mT if model_type == "llama4_text" else each for each in stacks)
        parts = zip(("gate_proj", "up_proj", "down_proj"), (*both.chunk(2, 1), down), strict=True)
        for projection, stack in parts:
            a, b = torch.randn(2, stack.shape[2]), torch.randn(stack.shape[1], 2)
            stack[1] += 1.5 * b @ a
            module = f"base_model.model.{name}.1.{projection}"
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    assert factors
    (tmp_path / "lora").mkdir()
    save_file(factors, tmp_path / "lora" / "adapter_model.safetensors", {"format": "pt"})
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 3}
    (tmp_path / "lora" / "adapter_config.json").write_text(json.dumps(settings))
    assert_close(merged(tmp_path, type(model)).state_dict(), model.state_dict())
