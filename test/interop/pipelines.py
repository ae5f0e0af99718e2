"""Tiny random diffusers pipelines, each with its text encoders, tokenizers and scheduler."""

import diffusers
from architectures import WIDTH, tiny_config
from producers import tiny_tokenizer
from transformers import CLIPTextModel, CLIPTextModelWithProjection, T5EncoderModel

ATTENTION = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
UNET = {"block_out_channels": (32, 32), "layers_per_block": 1, "sample_size": 8}


def clip(model_class=CLIPTextModel):
    return model_class(tiny_config("clip_text_model", layers=2))


def t5():
    return T5EncoderModel(tiny_config("t5"))


def text_to_image(scheduler, *text_encoders):
    parts = {"vae": diffusers.AutoencoderKL(block_out_channels=(32,)), "scheduler": scheduler()}
    for suffix, encoder in zip(("", "_2", "_3"), text_encoders, strict=False):
        parts |= {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": tiny_tokenizer()}
    return parts


def conditioned_unet():
    return diffusers.UNet2DConditionModel(
        **UNET,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=WIDTH,
    )


def ddpm():
    unet = diffusers.UNet2DModel(
        **UNET,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())


def stable_diffusion():
    return diffusers.StableDiffusionPipeline(
        **text_to_image(diffusers.DDIMScheduler, clip()),
        unet=conditioned_unet(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def stable_diffusion_xl():
    parts = text_to_image(diffusers.DDIMScheduler, clip(), clip(CLIPTextModelWithProjection))
    return diffusers.StableDiffusionXLPipeline(**parts, unet=conditioned_unet())


def stable_diffusion_3():
    clips = [clip(CLIPTextModelWithProjection) for _ in range(2)]
    return diffusers.StableDiffusion3Pipeline(
        **text_to_image(diffusers.FlowMatchEulerDiscreteScheduler, *clips, t5()),
        transformer=diffusers.SD3Transformer2DModel(
            **ATTENTION, joint_attention_dim=WIDTH, caption_projection_dim=WIDTH
        ),
    )


def flux():
    return diffusers.FluxPipeline(
        **text_to_image(diffusers.FlowMatchEulerDiscreteScheduler, clip(), t5()),
        transformer=diffusers.FluxTransformer2DModel(
            **ATTENTION, num_single_layers=2, joint_attention_dim=WIDTH, axes_dims_rope=(4, 4, 8)
        ),
    )


def pixart():
    return diffusers.PixArtAlphaPipeline(
        **text_to_image(diffusers.DDIMScheduler, t5()),
        transformer=diffusers.PixArtTransformer2DModel(
            **ATTENTION, sample_size=8, cross_attention_dim=WIDTH, caption_channels=WIDTH
        ),
    )


PIPELINES = [ddpm, stable_diffusion, stable_diffusion_xl, stable_diffusion_3, flux, pixart]
