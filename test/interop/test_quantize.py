"""`quantize` against each format's own quantizer, and its results in transformers."""

import json
import shutil
from types import SimpleNamespace

import torch
from checks import bits_of, logits_of, read_tensors
from libraries import with_compressed_tensors as ct
from libraries import with_modelopt as modelopt
from libraries.sample import MODULE, Sample, random_weight, save_tensors
from libraries.with_torch import MXFP4_CONFIG, pack_experts
from producers import BF16, F32, SIZES, calibration_tokens, save_tiny_model
from program import convert, run
from pytest import mark
from test_llm_compressor import export, rounding
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, GptOssConfig, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

WEIGHT = random_weight(256, 384, F32)


def quantize(dense, reference, *flags):
    dest = dense.with_name("release")
    run("quantize", dense, dest, "--like", reference, "--no-sync", *flags)
    return dest


def assert_same_bits(folder, expected):
    def contents(tensors):
        return {
            n: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes())
            for n, t in tensors.items()
        }

    ours, theirs = contents(read_tensors(folder)), contents(expected)
    assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []


def ours_and_theirs(folder, quantizer):
    """Both from WEIGHT. We get only the layout, from what the quantizer makes of other values."""
    reference = quantizer(3 * WEIGHT.flip(0, 1)).save(folder / "reference")
    (folder / "dense").mkdir()
    save_tensors({f"{MODULE}.weight": WEIGHT}, folder / "dense/model.safetensors")
    ours = quantize(folder / "dense", reference, "--scales", "fresh")
    return ours, read_tensors(quantizer(WEIGHT).save(folder / "theirs"))


def block_fp8(weight, **settings):
    config = FineGrainedFP8Config(**settings)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    stored = {k.removeprefix("p."): v for k, v in quantizer.convert({"p.weight": weight}).items()}
    return Sample(stored, {}, config.to_dict())


QUANTIZERS = {
    "int4": lambda w: ct.integers(w, 4, group_size=32),
    "int4 in bytes": lambda w: ct.integers(w, 4, packed=False, group_size=32),
    "int6": lambda w: ct.integers(w, 6, group_size=128),
    "int8": lambda w: ct.integers(w, 8, packed=False, strategy="channel"),
    "fp8 tensor": lambda w: ct.fp8(w, strategy="tensor"),
    "fp8 channel": lambda w: ct.fp8(w, strategy="channel"),
    "fp8 block": lambda w: ct.fp8(w, strategy="block", block_structure=[128, 128]),
    "mxfp4": ct.mxfp4,
    "mxfp8": ct.mxfp8,
    "nvfp4": ct.nvfp4,
    "modelopt nvfp4": lambda w: modelopt.nvfp4(w, negative_zeros=True),
    "modelopt mxfp8": modelopt.mxfp8,
    "transformers ue8m0": lambda w: block_fp8(w, scale_fmt="ue8m0"),
}


@mark.parametrize("name", QUANTIZERS)
def test_the_same_bits_as_its_own_quantizer(tmp_path, name):
    assert_same_bits(*ours_and_theirs(tmp_path, QUANTIZERS[name]))


def test_modelopt_mxfp4(tmp_path):
    """Its ties go towards zero, and F32 values have none."""
    assert_same_bits(*ours_and_theirs(tmp_path, modelopt.mxfp4))


def test_transformers_multiplies_by_a_reciprocal(tmp_path):
    folder, theirs = ours_and_theirs(tmp_path, block_fp8)
    ours = read_tensors(folder)
    codes, scales = (
        (bits_of(ours[n]).int() - bits_of(theirs[n]).int()).abs() for n in sorted(ours)
    )
    assert scales.max() <= 1
    assert codes.max() <= 1
    assert codes.count_nonzero() <= codes.numel() / 1000


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=BF16, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def check_round_trip(reference, **options):
    """Unchanged, it comes back. Tuned and quantized, it computes what the tuned model does."""
    dense = convert(reference, reference.with_name("converted"))
    assert_same_bits(quantize(dense, reference), read_tensors(reference))
    shutil.rmtree(dense.with_name("release"))

    torch.manual_seed(1)
    tuned = {
        n: t + 0.7 * t.std() * torch.randn_like(t) if t.ndim > 1 else t
        for n, t in read_tensors(dense).items()
    }
    save_tensors(tuned, dense / "model.safetensors")
    release = quantize(dense, reference)
    run("validate", release, "--deep")

    decoded = convert(release, release.with_name("decoded"))
    tokens = calibration_tokens()
    ours, old = (
        logits_of(load(folder, **options), tokens).float() for folder in (release, reference)
    )
    exact, wanted = (logits_of(load(folder), tokens).float() for folder in (decoded, dense))
    assert (ours - exact).norm() < 0.05 * exact.norm()
    assert (ours - wanted).norm() < 0.5 * (old - wanted).norm()


@mark.parametrize("scheme", ["W4A16", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"])
def test_llm_compressor_model(tmp_path, scheme):
    check_round_trip(export(tmp_path, rounding(scheme)))


def with_quantization(folder, tensors, settings):
    save_tensors(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_transformers_block_fp8_model(tmp_path):
    folder = save_tiny_model(tmp_path / "reference")
    config, tensors = FineGrainedFP8Config(), read_tensors(folder)
    linear = {name: tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(linear)
    check_round_trip(
        with_quantization(folder, tensors, config.to_dict()),
        quantization_config=FineGrainedFP8Config(dequantize=True),
    )


def test_gpt_oss_model(tmp_path):
    config = GptOssConfig(
        **SIZES, num_local_experts=2, num_experts_per_tok=2, layer_types=["full_attention"]
    )
    folder = save_tiny_model(tmp_path / "reference", config=config)
    tensors = read_tensors(folder)
    for name in [name for name in tensors if name.endswith("_proj")]:
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = pack_experts(tensors.pop(name))
    check_round_trip(
        with_quantization(folder, tensors, MXFP4_CONFIG),
        quantization_config=Mxfp4Config(dequantize=True),
    )
