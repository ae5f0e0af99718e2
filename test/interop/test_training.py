"""What PyTorch, accelerate, Lightning and DeepSpeed save becomes a model that loads."""

import lightning
import pytest
import torch
import transformers
from architectures import build, save_release, tiny_config
from checks import assert_same_bits, load_cleanly, read_tensors
from program import convert, run, run_on_two_ranks
from safetensors.torch import load_file
from skeletons import MOST_VALUES, buildable_settings, on_meta_device, sample, value_count
from test_schemas import GENERATIVE

TEMPLATE = "{% for message in messages %}w5 {{ message.content }}{% endfor %}"


def save_base(folder, model_type="qwen3_moe", **changes):
    save_release(folder, tiny_config(model_type, layers=2, **changes))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def assert_loads_as(folder, expected):
    """With the weights that were trained, and the base's tokenizer and template."""
    run("validate", folder, "--release")
    torch.testing.assert_close(load_cleanly(folder).state_dict(), expected, rtol=0, atol=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "w7"}]).input_ids == [5, 7]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    save_base(root / "base", vocab_size=67, tie_word_embeddings=True)
    run_on_two_ranks("two_ranks.py", root)
    return root


@pytest.mark.parametrize("form", ["rows", "columns", "pieces", "ranks", "accelerate"])
def test_fsdp(tmp_path, trained, form):
    expected = load_file(trained / "trained.safetensors")
    assert_same_bits(
        convert(trained / form, tmp_path / "plain", "--allow=unstated-layout"), expected
    )
    run("validate", trained / form, "--deep", "--like", trained / "base")
    like = convert(trained / form, tmp_path / "like", "--like", trained / "base")
    assert read_tensors(like).keys() == read_tensors(trained / "base").keys()
    assert_loads_as(like, expected)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_deepspeed(tmp_path, trained, stage):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    step = trained / f"zero-{stage}"
    if stage == 0:
        (file,) = step.glob("*/*model_states.pt")
        expected = torch.load(file, weights_only=False)["module"]
    else:
        expected = get_fp32_state_dict_from_zero_checkpoint(str(step))
    expected = {name: tensor.detach().float() for name, tensor in expected.items()}
    assert_same_bits(convert(step, tmp_path / "plain"), expected)
    assert_loads_as(convert(step, tmp_path / "like", "--like", trained / "base"), expected)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_views_and_types(tmp_path, is_zip, protocol):
    torch.manual_seed(0)
    values = torch.randn(6, 8, 10)
    tensors = {
        "parameter": torch.nn.Parameter(values),
        "transposed": values.mT,
        "permuted": values.permute(2, 0, 1),
        "sliced": values[1::2, 3:, ::3],
        "expanded": values[0, 0].expand(4, 10),
        "windows": values[0, 0].unfold(0, 4, 2),
        "scalar": values[2, 3, 4],
        "empty": values[:0],
        "channels_last": values[None].contiguous(memory_format=torch.channels_last),
    }
    for name in "bfloat16 half double int8 uint8 short int long bool cfloat".split():
        tensors[name] = values.abs().to(getattr(torch, name))[:, 1:].mT
    options = {"_use_new_zipfile_serialization": is_zip, "pickle_protocol": protocol}
    torch.save(tensors, tmp_path / "views.pt", **options)
    run("validate", tmp_path / "views.pt", "--deep")
    ours = read_tensors(convert(tmp_path / "views.pt", tmp_path / "out"))
    torch.testing.assert_close(ours, tensors, rtol=0, atol=0)


def test_lightning(tmp_path):
    class Tuner(lightning.LightningModule):
        def __init__(self, base):
            super().__init__()
            self.save_hyperparameters()
            self.model = transformers.AutoModelForCausalLM.from_pretrained(base).train()

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    tuner = Tuner(save_base(tmp_path / "base", "mixtral"))
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=1, logger=False, default_root_dir=tmp_path
    )
    trainer.fit(tuner, torch.utils.data.DataLoader([torch.arange(12)]))
    (step,) = tmp_path.glob("checkpoints/*.ckpt")
    tuned = convert(step, tmp_path / "out", "--like", tmp_path / "base")
    assert_loads_as(tuned, tuner.model.state_dict())


def test_only_the_language_model_was_saved(tmp_path):
    model = build(tiny_config("gemma3", layers=2))
    model.save_pretrained(tmp_path / "base")
    text = transformers.Gemma3ForCausalLM(model.config.text_config)
    text.save_pretrained(tmp_path / "tuned")
    flags = ("--like", tmp_path / "base", "--allow=not-in-dense")
    ours = type(model).from_pretrained(convert(tmp_path / "tuned", tmp_path / "out", *flags))
    model.model.language_model.load_state_dict(text.model.state_dict())
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=0)


REARRANGED = [
    "GptOssForCausalLM",
    "GraniteMoeForCausalLM",
    "LlavaForConditionalGeneration",
    "NomicBertModel",
    "Qwen3VLMoeForConditionalGeneration",
]


@pytest.mark.parametrize("class_name", sample(GENERATIVE, 30, REARRANGED))
def test_a_model_in_memory_is_laid_out_as_save_pretrained_does_it(tmp_path, class_name):
    settings = buildable_settings(class_name)
    model_class = getattr(transformers, class_name)
    if settings is None or value_count(on_meta_device(model_class, settings)[0]) > MOST_VALUES:
        pytest.skip("there is no small config for it")
    try:
        model = model_class(model_class.config_class.from_dict(settings))
        model.save_pretrained(tmp_path / "base")
        for parameter in model.parameters():
            parameter.data.normal_()
        model.save_pretrained(tmp_path / "expected")
    except Exception as error:
        pytest.skip(f"transformers fails on it: {error!r:.100}")
    torch.save(model.state_dict(), tmp_path / "step.pt")
    flags = ("--like", tmp_path / "base", "--no-sync")
    report = run("convert", tmp_path / "step.pt", tmp_path / "out", *flags, statuses=(0, 1))
    if not report["ok"]:
        assert class_name not in REARRANGED, report["findings"]
        pytest.skip(f"refused: {report['findings'][0]['message']}")
    ours, theirs = (read_tensors(tmp_path / name) for name in ("out", "expected"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
