"""`quantize --scheme` gives models that transformers loads, and rounds no worse than its peers."""

import shutil

import architectures
import pytest
import torch
import transformers
from architectures import save_release, tiny_config
from checks import logits_of, read_tensors
from compressed_tensors.quantization import preset_name_to_scheme
from producers import BF16, F32, save_tiny_model
from program import convert, run
from skeletons import buildable_settings, on_meta_device, sample, value_count
from test_llm_compressor import model_free_ptq
from test_quantize import assert_same_bits
from test_schemas import GENERATIVE
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = torch.arange(3, 15)[None]
SCHEMES = ["fp8", "fp8-row", "int8", "int4", "mxfp4", "mxfp8", "nvfp4"]


def quantize(source, scheme, *flags):
    dest = source.with_name(f"{scheme}{len(flags)}")
    run("quantize", source, dest, "--scheme", scheme, "--no-sync", *flags)
    return dest


def load(model_class, folder, **options):
    model, report = model_class.from_pretrained(
        folder, dtype=BF16, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def dequantizing(scheme):
    """A CPU has no kernels for FP8, and some models read their layers' weights themselves."""
    if scheme == "fp8":
        return {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    return {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}


def assert_close(ours, exact, tolerance):
    assert (ours.float() - exact.float()).norm() <= tolerance * exact.float().norm()


@pytest.mark.parametrize("dtype", [torch.float16, F32])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_release_runs_in_the_type_of_its_config(tmp_path, scheme, dtype):
    release = quantize(save_tiny_model(tmp_path / "dense", dtype), scheme)
    run("validate", release, "--release", "--strict")
    exact = load(AutoModelForCausalLM, convert(release, tmp_path / "decoded"))
    ours = AutoModelForCausalLM.from_pretrained(release)
    assert_close(logits_of(ours, TOKENS), logits_of(exact, TOKENS), 0.15)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_release_loads_as_it_stands(tmp_path, scheme):
    release = quantize(save_tiny_model(tmp_path / "dense"), scheme)
    run("validate", release, "--release", "--strict")
    assert AutoTokenizer.from_pretrained(release)("w5 w7").input_ids == [5, 7]
    exact = load(AutoModelForCausalLM, convert(release, tmp_path / "decoded"))
    # Two of the schemes round the activations too.
    tolerance = 0.15 if scheme in ("fp8-row", "mxfp8") else 0.02
    assert_close(
        logits_of(load(AutoModelForCausalLM, release), TOKENS), logits_of(exact, TOKENS), tolerance
    )


@pytest.fixture
def wide(monkeypatch):
    """Makes tiny models wide enough for blocks of 128."""
    wider = {architectures.WIDTH: 256, architectures.EXPERT_WIDTH: 384}
    sizes = {key: wider.get(size, size) for key, size in architectures.SIZES.items()}
    monkeypatch.setattr(architectures, "SIZES", sizes)


def test_gpt_oss(tmp_path, wide):
    save_release(tmp_path / "dense", tiny_config("gpt_oss", layers=2))
    release = quantize(tmp_path / "dense", "mxfp4", "--dtype=bf16")
    run("validate", release, "--release")
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    ours, dense = (
        load(AutoModelForCausalLM, release, **options),
        load(AutoModelForCausalLM, tmp_path / "dense"),
    )
    for name, weight in dense.state_dict().items():
        assert_close(ours.state_dict()[name], weight, 0.13 if name.endswith("_proj") else 0)


ALWAYS = [
    "DeepseekV3ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "MixtralForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
]
REARRANGING = ["OlmoHybridForCausalLM", "UnlimitedOcrForConditionalGeneration"]


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
@pytest.mark.parametrize("class_name", sample(GENERATIVE, 30, [*ALWAYS, *REARRANGING]))
def test_each_class_loads_or_is_refused(tmp_path, wide, class_name, scheme):
    settings, model_class = buildable_settings(class_name), getattr(transformers, class_name)
    if settings is None or value_count(on_meta_device(model_class, settings)[0]) > 80_000_000:
        pytest.skip("there is no small config for it")
    try:
        torch.manual_seed(0)
        model_class(model_class.config_class.from_dict(settings)).to(BF16).save_pretrained(
            tmp_path / "dense"
        )
        load(model_class, tmp_path / "dense")
        run("validate", tmp_path / "dense", "--deep")
    except Exception as error:
        pytest.skip(f"transformers fails on it: {error!r:.100}")
    release = tmp_path / "release"
    report = run(
        "quantize", tmp_path / "dense", release, "--scheme", scheme, "--no-sync", statuses=(0, 1)
    )
    if errors := {each["code"] for each in report["findings"] if each["severity"] == "error"}:
        assert class_name not in ALWAYS, report["findings"]
        assert errors <= {"unsupported", "unknown-architecture", "foreign-names"}
        pytest.skip(f"refused: {min(errors)}")

    run("validate", release, "--strict")
    ours = load(model_class, release, **dequantizing(scheme))
    exact = load(model_class, convert(release, tmp_path / "decoded"))
    loaded = ours.state_dict()
    for name, weight in exact.state_dict().items():
        if name in loaded and weight.is_floating_point() and weight.isfinite().all():
            assert_close(loaded[name], weight, 0.01)
    try:
        torch.manual_seed(0)  # Diffusion models draw their input.
        expected = logits_of(exact, TOKENS)
    except Exception:
        assert loaded.keys() >= exact.state_dict().keys()  # It needs other inputs than text.
        return
    torch.manual_seed(0)
    assert_close(logits_of(ours, TOKENS).nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0), 0.1)


def test_kept_experts_load_in_fp8_and_are_announced_to_fail_when_packed(tmp_path, wide):
    save_release(tmp_path / "dense", tiny_config("qwen3_moe", layers=2))
    flags = ("--keep", "*.0.mlp.experts.0.up_proj*")
    load(AutoModelForCausalLM, quantize(tmp_path / "dense", "fp8", *flags), **dequantizing("fp8"))
    report = run("quantize", tmp_path / "dense", tmp_path / "packed", "--scheme=int4", *flags)
    assert [each["code"] for each in report["findings"]] == ["loader-fault"]
    with pytest.raises(RuntimeError, match="conversion"):
        load(AutoModelForCausalLM, tmp_path / "packed")


PRESETS = {"fp8-row": "FP8_DYNAMIC", "int8": "W8A16", "int4": "W4A16"}
PRESETS |= {"mxfp4": "MXFP4A16", "mxfp8": "MXFP8", "nvfp4": "NVFP4A16"}


@pytest.mark.parametrize("scheme", PRESETS)
def test_fresh_scales_give_llm_compressors_bits(tmp_path, scheme):
    dense = save_tiny_model(tmp_path / "dense", F32)
    model_free_ptq(
        dense,
        tmp_path / "theirs",
        PRESETS[scheme],
        ignore=["lm_head", "model.embed_tokens"],
        device="cpu",
    )
    assert_same_bits(quantize(dense, scheme, "--scales=fresh"), read_tensors(tmp_path / "theirs"))


def by_llm_compressor(dense, dest, scheme):
    settings = preset_name_to_scheme(PRESETS[scheme], ["Linear"])
    if scheme == "int4":
        settings.weights.group_size = 64
    model_free_ptq(dense, dest, settings, ignore=["lm_head", "model.embed_tokens"], device="cpu")
    return dest


def by_auto_round(dense, dest, scheme):
    from auto_round.compressors.model_free import ModelFreeCompressor

    ModelFreeCompressor(str(dense), str(dest), PRESETS[scheme], group_size=64).run()
    return dest


@pytest.mark.hub
@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
def test_the_search_loses_less_than_the_peers(tmp_path, llama, scheme):
    """With -s, it prints the figures of docs/schemes.md."""
    dense = shutil.copytree(llama, tmp_path / "dense")
    model = AutoModelForCausalLM.from_pretrained(dense, dtype=F32)
    torch.manual_seed(0)
    starts = ["The history of", "def parse(", "My favourite recipe", "In physics, a"] * 4
    starts = torch.tensor([AutoTokenizer.from_pretrained(dense)(s).input_ids[:3] for s in starts])
    tokens = model.generate(starts, do_sample=True, min_length=128, max_length=128)
    exact = logits_of(model, tokens).log_softmax(-1)
    linear = {n: w for n, w in model.state_dict().items() if n.endswith("_proj.weight")}

    def losses(title, folder):
        decoded = convert(folder, tmp_path / "decoded", "--dtype=fp32", "--overwrite")
        rounded = AutoModelForCausalLM.from_pretrained(decoded, dtype=F32)
        weights = rounded.state_dict()
        squares = sum((weights[name] - weight).square().sum() for name, weight in linear.items())
        error = (squares / sum(weight.square().sum() for weight in linear.values())).sqrt()
        divergence = (exact.exp() * (exact - logits_of(rounded, tokens).log_softmax(-1))).sum(-1)
        print(f"\n| `{scheme}` | {title} | {error:.4f} | {divergence.mean():.3f} |")
        return torch.stack([error, divergence.mean()])

    ours = losses("unquant", quantize(dense, scheme))
    peers = {"llm-compressor": by_llm_compressor}
    if scheme == "int4":  # Without a model in memory, auto-round has no NVFP4.
        peers["auto-round"] = by_auto_round
    for title, peer in peers.items():
        assert (ours < losses(title, peer(dense, tmp_path / title, scheme))).all()
