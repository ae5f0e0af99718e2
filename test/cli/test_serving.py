"""What validate says of a quantized checkpoint that converts, but that servers would misread."""

import math

from cli.samples import ONE, checkpoint, quantized_by, scaled
from support.folders import INDEX, shard_name
from support.program import ProgramTest
from support.tensors import filled

FIRST, SECOND = (f"model.layers.{i}.self_attn.q_proj" for i in range(2))


class Serving(ProgramTest):
    def codes(self, files, *flags):
        source = self.folder(files)
        self.convert(source, "--strict")
        return self.unquant("validate", source, *flags).codes("warning")

    def test_activation_scales_must_be_positive_and_normal(self):
        for value in (0, -1, 1e-39, math.inf, math.nan):
            with self.subTest(value):
                source = self.folder(
                    checkpoint(scaled() | {"a.input_scale": filled("F32", [], value)})
                )
                self.unquant("validate", source)
                self.unquant("validate", "--deep", source, status=1, error="bad-activation-scale")
                self.convert(source, "--strict")

    def test_static_activations_need_their_scales(self):
        some = scaled("a") | scaled("b") | {"a.input_scale": filled("F32", [])}
        for tensors, config, missing in (
            (scaled(), quantized_by("fp8", activation_scheme="static"), True),
            (scaled(), quantized_by("fp8", activation_scheme="dynamic"), False),
            (scaled("embed_tokens"), quantized_by("fp8", activation_scheme="static"), False),
            (scaled("shared"), quantized_by("fp8", activation_scheme="static"), False),
            (some, quantized_by("modelopt", quant_algo="FP8"), True),
            (scaled(), quantized_by("modelopt", quant_algo="FP8"), False),
        ):
            with self.subTest(config=config, tensors=list(tensors)):
                codes = self.codes(checkpoint(tensors, config))
                self.assertEqual("missing-activation-scale" in codes, missing)

    def test_a_dense_layer_must_be_exempt_in_some_loaders_way(self):
        tensors = scaled(FIRST) | {f"{SECOND}.weight": ONE, "lm_head.weight": ONE}
        for entry, exempt in {
            "layers.1": True,
            "*.1.*": True,
            r"re:.*\.1\.(?!mlp)": True,
            "re:(": True,
            r"re:layers\.1": True,
            "model.language_model.layers.1.self_attn.qkv_proj": True,
            "re:model.*lm_head": False,
            "layers.2": False,
            "re:self_attn": False,
            "re:(.*)*(.*)*x$": False,
        }.items():
            with self.subTest(entry):
                codes = self.codes(checkpoint(tensors, quantized_by("fp8", ignore=[entry])))
                self.assertEqual("unlisted-dense-layer" not in codes, exempt)

    def test_quantization_must_be_declared(self):
        for config, undeclared in (
            ({"model_type": "llama"}, True),
            ({"model_type": "llama"} | quantized_by("fp8"), False),
            (None, False),
        ):
            codes = self.codes(checkpoint(scaled(), config))
            self.assertEqual("undeclared-quantization" in codes, undeclared)

    def test_total_parameters(self):
        shard = shard_name(1, 1)
        for total, wrong in ((4, False), (5, False), (3, True), (6, True)):
            index = {
                "metadata": {"total_size": 8, "total_parameters": total},
                "weight_map": dict.fromkeys(scaled(), shard),
            }
            codes = self.codes({shard: scaled(), INDEX: index})
            self.assertEqual("total-parameters" in codes, wrong, total)
