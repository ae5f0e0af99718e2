"""Which codes and scales come out."""

import math
import random
from itertools import cycle, product

from cli import dialects, layouts
from cli.quantize.rules import LAYOUTS, QuantizeTest
from cli.samples import checkpoint, fp8, quantized_by, scaled
from cli.test_experts import config, split_experts
from support.folders import contents
from support.tensors import Tensor, filled, load, tensor

WAYS = (
    ((), {}),
    (("--threads=3", "--chunk-rows=1"), {"UNQUANT_SIMD": "scalar"}),
    (("--threads=2", "--max-memory=64KiB", "--max-shard-size=100"), {}),
)

# How the refusal names each of the layouts that are only read.
REFUSED = {
    "ComfyUI INT8": "ComfyUI int8",
    "ConvRot": "ConvRot",
    "GPTQModel": "inverse scales",
    "GPTQ": "GPTQ",
    "AWQ": "AWQ",
    "EXL2": "EXL2",
    "LLM.int8": "bitsandbytes",
    "NF4": "bitsandbytes",
    "MLX": "MLX",
    "packed with zero points": "weight_zero_point",
    "pre_quant_scale": "pre_quant_scale",
    "split table": "shares",
    "MiMo k_proj": "parts",
    "Inkling 2": "Inkling 2",
    "Quark E5M3": "e5m3",
}


def every_layout():
    return layouts.float_layouts() | layouts.integer_layouts() | dialects.dialect_layouts()


def refusal_of(title):
    return next((word for start, word in REFUSED.items() if title.startswith(start)), None)


def tuned(dense, seed):
    """Most values move a little, and a few far."""
    generator = random.Random(seed)

    def moved(x):
        return x * (3 if generator.random() < 0.002 else generator.uniform(0.8, 1.02))

    return {name: tensor(t.dtype, t.shape, map(moved, t.values())) for name, t in dense.items()}


class Values(QuantizeTest):
    def test_every_layout_comes_back_or_is_refused_by_name(self):
        layouts.generator.seed(15)
        ways = cycle(WAYS)
        for title, (stored, _, settings) in every_layout().items():
            with self.subTest(title):
                reference = self.folder(checkpoint(stored, settings))
                if word := refusal_of(title):
                    self.refuse_to_quantize(reference, reference, "unsupported", naming=word)
                    continue
                for dtype in ("fp32", "bf16", "fp16"):
                    dense = self.vacant()
                    flags = ("--dtype", dtype, "--no-sync", "--on-overflow=inf")
                    if "out-of-range" in self.unquant("convert", reference, dense, *flags).codes():
                        self.refuse_to_quantize(dense, reference, "non-finite")
                        continue
                    flags, env = next(ways)
                    dest, outcome = self.quantize(dense, reference, *flags, env=env)
                    self.assertEqual(load(dest), stored)
                    self.assertEqual(
                        (dest / "config.json").read_text(), (reference / "config.json").read_text()
                    )
                    self.assertEqual(outcome.report["codes_changed"], 0)
                    self.assertIsNone(outcome.report["update_kept"])
                next(ways)

    def test_the_rules(self):
        for seed, (title, layout) in enumerate(LAYOUTS.items()):
            dtype = ("BF16", "F32", "F16")[seed % 3]
            weight, x = layout.sample(dtype, seed if len(layout.groups()) > 1 else 0)
            reference = self.folder(checkpoint(layout.stored(weight), layout.config))
            dense = self.folder(checkpoint(layout.dense(x, dtype)))
            for mode in ("auto", "keep", "fresh"):
                expected, numbers = layout.quantize(weight, x, dtype, mode)
                for flags, env in WAYS:
                    with self.subTest(title, mode=mode, flags=flags):
                        dest, outcome = self.quantize(
                            dense, reference, "--scales", mode, *flags, env=env
                        )
                        self.assertEqual(load(dest), layout.stored(expected))
                        for key, number in numbers.items():
                            self.assertAlmostEqual(outcome.report[key], number, 4, key)
                            self.assertEqual(outcome.report["weights"][0][key], outcome.report[key])

    def test_no_cut_changes_a_byte(self):
        modes = cycle(("--scales=auto", "--scales=fresh"))
        for title, (stored, values, settings) in every_layout().items():
            if refusal_of(title):
                continue
            reference = self.folder(checkpoint(stored, settings))
            dense = self.folder(checkpoint(tuned(values, title)))
            with self.subTest(title):
                mode = next(modes)
                first, *others = (
                    load(self.quantize(dense, reference, mode, *flags, env=env)[0])
                    for flags, env in WAYS
                )
                self.assertNotEqual(first, stored)
                self.assertTrue(all(other == first for other in others))

    def test_fused_experts_go_back_to_their_places(self):
        """Tuned while apart or while fused, they are quantized alike."""
        joined = {"input_linear": (6, 20), "output_linear": (20, 3)}
        for model_type, (stored, _), flags in (
            ("mixtral", split_experts(), ()),
            ("gemma4_text", split_experts(), ()),
            (
                "llama4",
                split_experts(
                    shapes={"gate_proj": (40, 200), "up_proj": (40, 200), "down_proj": (200, 40)}
                ),
                (),
            ),
            ("gpt_oss", split_experts(biases=True), ("--assume=gate-up=split",)),
            ("gpt_oss", split_experts(biases=True), ("--assume=gate-up=halves",)),
            ("lfm2_moe", split_experts("{B}.{name}.{e}", shapes=joined), ()),
        ):
            with self.subTest(model_type, flags=flags):
                nameless = self.folder(checkpoint(stored, quantized_by("fp8")))
                values = tuned(load(self.convert(nameless, "--dtype=fp32")), 1)
                expected = load(self.quantize(self.folder(checkpoint(values)), nameless)[0])

                reference = self.folder(checkpoint(stored, config(model_type)))
                apart = self.folder(checkpoint(values, {"model_type": model_type}))
                fused = self.convert(apart, *flags)
                self.assertNotEqual(load(fused).keys(), values.keys())
                for resources, env in WAYS:
                    dest, _ = self.quantize(fused, reference, *flags, *resources, env=env)
                    self.assertTrue(load(dest) == expected)

    def test_siblings_go_on_sharing_their_global_scale(self):
        def weight(module, g):
            return {
                f"{module}.weight_scale_2": filled("F32", [], g),
                f"{module}.weight_scale": fp8((1, 1)),
                f"{module}.weight": filled("U8", [1, 8], 0x22),
            }

        old = {"a.gate": 1, "a.up": 1, "a.down": 2, "b.gate": 1, "c.zero": 3}
        peaks = {"a.gate": 1, "a.up": 4, "a.down": 2, "b.gate": 8, "c.zero": 0}
        stored = {
            name: part for module, g in old.items() for name, part in weight(module, g).items()
        }
        reference = self.folder(checkpoint(stored, quantized_by("modelopt", quant_algo="NVFP4")))
        dense = self.folder(
            checkpoint({f"{m}.weight": filled("F32", [1, 16], 2688 * a) for m, a in peaks.items()})
        )
        for flags, _ in WAYS:
            out = load(
                self.quantize(
                    dense, reference, "--scales=fresh", "--max-shard-size=13", *flags[:2]
                )[0]
            )
            self.assertEqual([out[f"{m}.weight_scale_2"].values()[0] for m in old], [4, 4, 2, 8, 3])

    def test_dense_tensors_take_the_reference_types(self):
        fine = 1 + 2**-20
        reference = {
            "narrowed": tensor("BF16", [2], [1, 1]),
            "unchanged": tensor("F32", [3], [fine, fine, -0.0]),
            "zeros": tensor("F16", [3], [-0.0, 0.0, -math.inf]),
            "wide": tensor("F64", [2], [1 + 2**-40, 1]),
            "counts": tensor("I64", [1], [1]),
        }
        dense = {
            "narrowed": tensor("F32", [2], [fine, 1.51]),
            "unchanged": tensor("BF16", [3], [1, 2, 0.0]),
            "zeros": tensor("F16", [3], [0.0, -0.0, -math.inf]),
            "wide": tensor("F32", [2], [1, 3]),
            "counts": tensor("I64", [1], [2]),
        }
        expected = reference | {
            "narrowed": tensor("BF16", [2], [1, 1.51]),
            "unchanged": tensor("F32", [3], [fine, 2, -0.0]),
            "wide": tensor("F64", [2], [1 + 2**-40, 3]),
            "counts": dense["counts"],
        }
        like = self.folder(checkpoint(reference | scaled()))
        dense["a.weight"] = filled("F32", [2, 2], 2)
        self.assertEqual(
            load(self.quantize(self.folder(checkpoint(dense)), like)[0]), expected | scaled()
        )

        for name, bad, code in (
            ("zeros", filled("F32", [3], 1e6), "overflow"),
            ("zeros", filled("F16", [3], math.inf), "non-finite"),
            ("narrowed", filled("F32", [2], math.nan), "non-finite"),
            ("narrowed", filled("I32", [2]), "unsupported"),
        ):
            self.refuse_to_quantize(
                self.folder(checkpoint(dense | {name: bad})), like, code, naming=name
            )

    def test_values_that_are_not_finite(self):
        reference = self.folder(checkpoint(scaled() | {"a.weight": fp8((2, 64))}))
        for bad, mode in product((math.nan, -math.inf), ("auto", "keep", "fresh")):
            dense = self.folder(
                checkpoint({"a.weight": tensor("F16", [2, 64], [1] * 99 + [bad] * 29)})
            )
            flags = ("--scales", mode, "--allow=non-finite")
            self.refuse_to_quantize(dense, reference, "non-finite", *flags, naming="a.weight")

    def test_the_limits_of_a_scale(self):
        reference = self.folder(checkpoint(scaled() | {"a.weight_scale": filled("F16", [])}))
        tiny, huge = (
            self.folder(checkpoint({"a.weight": filled("F32", [2, 2], x)})) for x in (1e-9, 1e9)
        )
        dest, _ = self.quantize(tiny, reference, "--scales=fresh")
        self.assertEqual(load(dest)["a.weight_scale"], Tensor("F16", [], b"\1\0"))
        self.refuse_to_quantize(huge, reference, "overflow", naming="a.weight_scale")

    def test_bad_scales_in_the_reference(self):
        dense = self.folder(checkpoint({"a.weight": filled("F32", [2, 2], 448)}))
        for scale, code in ((math.nan, "bad-scale"), (-1, "bad-scale"), (0, "zero-scale")):
            reference = self.folder(checkpoint(scaled(scale=scale)))
            self.refuse_to_quantize(dense, reference, code, naming="a.weight")
        dest, _ = self.quantize(dense, reference, "--allow=zero-scale", warning="zero-scale")
        self.assertEqual(load(dest), scaled(scale=1, code=0x7E))

    def test_fp8_with_no_scale_clips_only_on_request(self):
        reference = self.folder(checkpoint({"a": fp8([3])}))
        dense = self.folder(checkpoint({"a": tensor("F32", [3], [1, 2, -1e4])}))
        for mode in ("auto", "fresh"):
            self.refuse_to_quantize(dense, reference, "overflow", "--scales", mode, naming="keep")
        dest, outcome = self.quantize(dense, reference, "--scales=keep")
        self.assertEqual(load(dest)["a"].data, bytes([0x38, 0x40, 0xFE]))
        self.assertEqual((outcome.report["clipped"], outcome.report["groups_refitted"]), (1, 0))

    def test_dense_may_be_quantized_itself(self):
        stored, values, settings = layouts.gptq(4)
        del stored["p.bias"]
        reference = self.folder(
            checkpoint(
                scaled("p") | {"p.weight": fp8(values["p.weight"].shape)}, quantized_by("fp8")
            )
        )
        direct, through_f32 = (
            contents(self.quantize(self.folder(files), reference)[0])
            for files in (checkpoint(stored, settings), checkpoint(values, {}))
        )
        self.assertEqual(direct, through_f32)
