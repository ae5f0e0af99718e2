"""Checkpoints that AMD Quark exported, against the layers that Quark loads them into."""

from dataclasses import replace

import torch
from checks import load_cleanly, read_tensors
from producers import (
    BF16,
    F16,
    F32,
    assert_converts,
    assert_refused,
    calibration_tokens,
    modules_with,
    tiny_model,
    with_decoded,
)
from pytest import mark
from quark.torch import (
    LLMTemplate,
    ModelQuantizer,
    export_safetensors,
    import_model_from_safetensors,
)
from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
from quark.torch.quantization.config import config as specs
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

template = LLMTemplate.get("llama").get_config


def export_llama(folder, config=None, dtype=BF16, **options):
    quantizer = ModelQuantizer(config or template("fp8"))
    batches = torch.utils.data.DataLoader(calibration_tokens())
    model = quantizer.freeze(quantizer.quantize_model(tiny_model(folder / "dense", dtype), batches))
    with torch.no_grad():
        export_safetensors(model, folder / "quantized", **options)
    return folder / "quantized"


def decoded_by_quark(folder):
    model = AutoModelForCausalLM.from_pretrained(folder / "dense")
    model = import_model_from_safetensors(model, str(folder / "quantized"))
    decoded = {
        f"{name}.weight": layer._get_qweight(layer.weight)
        for name, layer in model.named_modules()
        if isinstance(layer, QParamsLinear)
    }
    assert len(decoded) == 7
    return decoded


def check(folder, config, **options):
    quantized = export_llama(folder, config, **options)
    expected = with_decoded(folder / "dense", quantized, decoded_by_quark(folder))
    load_cleanly(assert_converts(quantized, expected, [F32, BF16]))


def weights_only(spec):
    return specs.QLayerConfig(weight=spec.to_quantization_spec())


def everywhere(spec, **overrides):
    return specs.QConfig(global_quant_config=weights_only(spec), exclude=["lm_head"], **overrides)


def per_channel(axis):
    return specs.FP8E4M3PerChannelSpec(ch_axis=axis, is_dynamic=False)


@mark.parametrize("scheme", ["fp8", "ptpc_fp8", "mxfp4", "amdfp4", "amdfp4_g32", "nvfp4"])
def test_scheme(tmp_path, scheme):
    check(tmp_path, template(scheme))


@mark.parametrize("axis", [0, 1, -1])
def test_fp8_per_channel(tmp_path, axis):
    """Only the config tells the axis of the square matrices."""
    check(tmp_path, everywhere(per_channel(axis)))


def test_fp8_e5m2(tmp_path):
    check(tmp_path, everywhere(specs.FP8E5M2PerTensorSpec(is_dynamic=False)))


def test_fp8_with_quantized_cache_and_attention(tmp_path):
    check(tmp_path, template("fp8", kv_cache_scheme="fp8", attention_scheme="fp8"))
    assert modules_with("output_scale", read_tensors(tmp_path / "quantized"))


def test_fp8_in_the_form_of_vllm(tmp_path):
    check(tmp_path, template("fp8"), custom_mode="fp8")


def test_specs_by_name_then_type_then_global(tmp_path):
    """Each pair of specs that could be confused here has tensors of the same types and shapes."""
    by_name = {
        "*q_proj": weights_only(per_channel(1)),
        "*self_attn*": weights_only(per_channel(0)),
        "*down_proj": template("mxfp4").global_quant_config,
    }
    by_type = {torch.nn.Linear: template("amdfp4_g32").global_quant_config}
    check(
        tmp_path,
        replace(template("mxfp4"), layer_quant_config=by_name, layer_type_quant_config=by_type),
    )


def rotated(**settings):
    config = template("fp8", algorithm="rotation")
    (rotation,) = config.algo_config
    return replace(config, algo_config=[replace(rotation, **settings)])


def test_rotation_folded_into_the_weights(tmp_path):
    check(tmp_path, rotated(r1=True, r2=True))


@mark.parametrize("setting", ["online_r1_rotation", "r4"])
def test_rotation_at_run_time_is_refused(tmp_path, setting):
    quantized = export_llama(tmp_path, rotated(rotation_size=64, **{setting: True}))
    assert_refused(quantized, "unsupported", "rotation")


@mark.parametrize("scheme", ["amdfp4_global16", "amdfp4_global32"])
def test_second_stage_in_e5m3_is_refused(tmp_path, scheme):
    assert_refused(export_llama(tmp_path, template(scheme)), "unsupported", "e5m3")


def export_awq(folder, scheme, **options):
    config = template(scheme, algorithm="awq")
    return export_llama(folder, config, F16, custom_mode="awq", **options)


def restore_dense_names(quantized):
    """With transformers 5.6 or later, Quark names every `weight` `qweight`, packed or not."""
    tensors = {
        name.replace(".qweight", ".weight") if tensor.is_floating_point() else name: tensor.clone()
        for name, tensor in read_tensors(quantized).items()
    }
    save_file(tensors, quantized / "model.safetensors", {"format": "pt"})
    return quantized


def test_awq(tmp_path):
    quantized = export_awq(tmp_path, "uint4_wo_32")
    decoded = decoded_by_quark(tmp_path)
    expected = with_decoded(tmp_path / "dense", restore_dense_names(quantized), decoded)
    load_cleanly(assert_converts(quantized, expected, [F16]))


def test_awq_with_misnamed_dense_weights_is_refused(tmp_path):
    assert_refused(export_awq(tmp_path, "uint4_wo_32"), "unsupported", "lm_head.qweight")


@mark.parametrize(
    ("scheme", "packing", "key"),
    [("uint4_wo_32", "order", "pack_method"), ("int4_wo_32", "reorder", "zero_point")],
)
def test_awq_that_autoawq_would_misread_is_refused(tmp_path, scheme, packing, key):
    quantized = restore_dense_names(export_awq(tmp_path, scheme, pack_method=packing))
    assert_refused(quantized, "unsupported", key)
