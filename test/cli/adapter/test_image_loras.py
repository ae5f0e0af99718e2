"""LoRA files that come without peft's config, other containers, and an adapter's strength."""

import json

from cli.adapter.lora import LAYER, PREFIX, WEIGHT, AdapterTest, delta_of, merged
from cli.training.saved import saved, state_dict
from support.tensors import encode, filled, load

ATTENTION, CONVOLUTION = "down_blocks.0.attn1.to_out.0", "down_blocks.0.conv_in"
TEXT = "text_model.encoder.layers.0.q_proj"


def as_kohya(prefix, pair):
    def name_of(name):
        module, factor = name.split(".lora_")
        side = "down" if factor.startswith("A") else "up"
        return f"{prefix}{module.replace('.', '_')}.lora_{side}.weight"

    return {name_of(name): each for name, each in pair.items()}


class ImageLoras(AdapterTest):
    def setUp(self):
        super().setUp()
        self.unet = {
            f"{ATTENTION}.weight": self.noise(4, 5),
            f"{CONVOLUTION}.weight": self.noise(4, 2, 3, 3),
        }
        self.text = {f"{TEXT}.weight": self.noise(4, 5)}
        self.pairs = self.pair(ATTENTION, 4, 5) | self.pair(CONVOLUTION, 4, 2, 3, 3, rank=2)
        self.pipeline = {
            "model_index.json": {},
            "unet/diffusion_pytorch_model.safetensors": self.unet,
            "text_encoder/model.safetensors": self.text,
            "text_encoder_2/model.safetensors": self.text,
        }

    def file(self, tensors, metadata=None):
        others = {"other.safetensors": self.unet, "tokenizer.json": "not ours"}
        return (
            self.folder({"style.safetensors": encode(tensors, metadata)} | others)
            / "style.safetensors"
        )

    def expected(self, *scales):
        return {
            f"{name}.weight": merged(self.unet[f"{name}.weight"], delta_of(self.pairs, name), scale)
            for name, scale in zip((ATTENTION, CONVOLUTION), scales, strict=True)
        }

    def test_kohyas_alphas_and_text_encoders(self):
        text = self.pair(TEXT, 4, 5)
        alpha = {"lora_unet_down_blocks_0_attn1_to_out_0.alpha": filled("BF16", [], 1.5)}
        lora = self.file(as_kohya("lora_unet_", self.pairs) | as_kohya("lora_te2_", text) | alpha)
        dest = self.convert(self.folder(self.pipeline), "--adapter", lora)
        self.unquant("validate", lora, "--against", self.folder(self.pipeline))
        self.assertEqual(load(dest / "unet"), self.expected(0.5, 1))
        self.assertEqual(load(dest / "text_encoder"), self.text)
        tuned = merged(self.text[f"{TEXT}.weight"], delta_of(text, TEXT), 1)
        self.assertEqual(load(dest / "text_encoder_2"), {f"{TEXT}.weight": tuned})

    def test_dotted_names_under_any_prefix(self):
        for prefix in ("unet.", "transformer.", "diffusion_model.", ""):
            lora = self.file({prefix + name: each for name, each in self.pairs.items()})
            for start in ("", "model.diffusion_model."):
                base = self.folder({"a.safetensors": {start + n: t for n, t in self.unet.items()}})
                expected = {start + name: each for name, each in self.expected(1, 1).items()}
                self.assert_merges(base / "a.safetensors", lora, expected)

    def test_diffusers_config_in_the_metadata(self):
        config = {"r": 3, "lora_alpha": 6, "rank_pattern": {"conv_in": 2}}
        metadata = {
            "lora_adapter_metadata": json.dumps({f"unet.{k}": v for k, v in config.items()})
        }
        tensors = {f"unet.{name}": each for name, each in self.pairs.items()}
        folder = self.folder({"pytorch_lora_weights.safetensors": encode(tensors, metadata)})
        dest = self.convert(self.folder(self.pipeline), "--adapter", folder)
        self.assertEqual(load(dest / "unet"), self.expected(2, 3))

    def test_every_tensor_finds_one_place_or_nothing_is_written(self):
        good, base = as_kohya("lora_unet_", self.pairs), self.folder(self.pipeline)
        one = self.noise(1)
        for cause, more in (
            ("another layout", as_kohya("lora_unet_", self.pair("input_blocks.1.to_q", 4, 5))),
            ("text_encoder_3", as_kohya("lora_te3_", self.pair(TEXT, 4, 5))),
            ("LyCORIS", {"lora_unet_a.hada_w1_a": one}),
            ("LyCORIS", {"lora_unet_a.lokr_w1": one}),
            ("LyCORIS", {"lora_unet_a.dora_scale": one}),
            ("no part of a LoRA", {"lora_unet_a.weight": one}),
            ("no lora_A", {"lora_unet_a.alpha": one}),
            ("finite", {"lora_unet_a.alpha": self.noise(2)}),
            ("two names", {f"unet.{name}": each for name, each in self.pairs.items()}),
        ):
            with self.subTest(cause):
                self.assert_refused(base, self.file(good | more), cause)
        twins = {"model.safetensors": self.unet | {"down_blocks.0.conv.in.weight": one}}
        self.assert_refused(self.folder(twins), self.file(good), "could be for")


class Strengths(AdapterTest):
    def test_each_is_for_the_adapter_before_it(self):
        weight, first, second = self.noise(4, 5), self.pair(LAYER, 4, 5), self.pair(LAYER, 4, 5)
        base, one, other = self.base({WEIGHT: weight}), self.adapter(first), self.adapter(second)
        for flags, scales in (
            (("--strength", "-0.5", "--adapter", other), (-1, 2)),
            (("--adapter", other, "--strength=0.25"), (2, 0.5)),
            (("--strength=0", "--adapter", other, "--strength=+3"), (0, 6)),
        ):
            both = merged(weight, delta_of(first, LAYER), scales[0])
            both = merged(both, delta_of(second, LAYER), scales[1])
            self.assert_merges(base, one, {WEIGHT: both}, *flags)
        self.refuse(base, "usage", "--strength=2", "--adapter", one, status=2)
        self.refuse(base, "usage", "--adapter", one, "--strength=nan", status=2)


class OlderFile(AdapterTest):
    def test_adapter_model_bin_is_merged_once(self):
        weight, pair = self.noise(4, 5), self.pair(LAYER, 4, 5)
        files = {
            "adapter_model.bin": saved(state_dict({PREFIX + n: t for n, t in pair.items()})),
            "adapter_config.json": {"peft_type": "LORA", "r": 3, "lora_alpha": 6},
        }
        base = self.base({WEIGHT: weight}, files)
        dest = self.assert_merges(base, base, {WEIGHT: merged(weight, delta_of(pair, LAYER))})
        self.assertEqual(list(dest.glob("adapter*")), [])
