"""A LoRA that diffusers loads is merged as diffusers fuses it."""

import diffusers
import peft
import pytest
import torch
from diffusers.utils import convert_state_dict_to_kohya
from pipelines import flux, stable_diffusion
from program import convert
from safetensors.torch import save_file
from test_adapters import randomise

pytestmark = pytest.mark.usefixtures("without_gptqmodel")

DENOISER = ["to_q", "to_out.0", "conv1", "proj_out"]


def trained(model, targets, **settings):
    model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, **settings))
    randomise(p for name, p in model.named_parameters() if "lora_" in name)
    return peft.get_peft_model_state_dict(model)


def assert_fuses_alike(root, lora, strength):
    theirs = diffusers.DiffusionPipeline.from_pretrained(root / "base")
    before = {k: v.clone() for k, v in weights_of(theirs).items()}
    theirs.load_lora_weights(lora.parent, weight_name=lora.name)
    theirs.fuse_lora(theirs._lora_loadable_modules, lora_scale=strength)
    theirs.unload_lora_weights()
    assert sum(not torch.equal(v, before[k]) for k, v in weights_of(theirs).items()) > 4
    merged = convert(root / "base", root / "out", "--adapter", lora, "--strength", strength)
    ours = diffusers.DiffusionPipeline.from_pretrained(merged)
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=1e-5, atol=1e-6)


def weights_of(pipeline):
    models = {k: v for k, v in pipeline.components.items() if isinstance(v, torch.nn.Module)}
    return torch.nn.ModuleDict(models).state_dict()


@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize("strength", [1, -0.7])
def test_diffusers_file(tmp_path, has_metadata, strength):
    pipeline = flux()
    pipeline.save_pretrained(tmp_path / "base")
    parts = {
        "transformer_lora_layers": trained(
            pipeline.transformer, DENOISER, lora_alpha=12, rank_pattern={"to_q": 2}
        ),
        "text_encoder_lora_layers": trained(pipeline.text_encoder, ["q_proj"], lora_alpha=2),
    }
    for name in ("transformer", "text_encoder") if has_metadata else ():
        config = getattr(pipeline, name).peft_config["default"]
        parts[f"{name}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(tmp_path / "lora", **parts)
    assert_fuses_alike(tmp_path, tmp_path / "lora/pytorch_lora_weights.safetensors", strength)


def test_kohyas_file(tmp_path):
    pipeline = stable_diffusion()
    pipeline.save_pretrained(tmp_path / "base")
    factors = trained(pipeline.unet, DENOISER)
    kohya = convert_state_dict_to_kohya({f"unet.{name}": each for name, each in factors.items()})
    kohya |= {name: torch.tensor(1.5) for name in kohya if name.endswith(".alpha")}
    assert all(name.startswith("lora_unet_") for name in kohya)
    save_file(kohya, tmp_path / "style.safetensors")
    assert_fuses_alike(tmp_path, tmp_path / "style.safetensors", 0.8)
