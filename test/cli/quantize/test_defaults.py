"""With no flag, the output follows DENSE as closely as its format can, or is refused."""

import random

from cli.quantize.rules import COLUMNS, LAYOUTS, ROWS, QuantizeTest
from cli.samples import checkpoint, scaled
from support.tensors import f32, filled, load

PLACES = [(r, c) for r in range(ROWS) for c in range(COLUMNS)]


class Defaults(QuantizeTest):
    def prepare(self, title, extra=None):
        """Quantizes random weights by the rules. Returns them, and the values that are left."""
        self.layout = layout = LAYOUTS[title]
        generator = random.Random(title)
        original = {at: f32(generator.gauss(0, 0.02)) for at in PLACES}
        weight, _ = layout.quantize(layout.sample("F32", 0)[0], original, "F32", "fresh")
        files = checkpoint(layout.stored(weight) | (extra or {}), layout.config)
        self.reference = self.folder(files)
        clean = self.folder(checkpoint(layout.stored(weight), layout.config))
        values = load(self.convert(clean, "--dtype=fp32"))["p.weight"].values()
        return original, dict(zip(PLACES, values, strict=True))

    def dense(self, values):
        return self.folder(checkpoint(self.layout.dense(values, "F32")))

    def test_a_smoothed_reference_costs_little(self):
        for title in ("int4", "int8", "F8_E4M3", "Quark MXFP4", "ModelOpt NVFP4"):
            original, _ = self.prepare(title)
            for factor in (0.02, 0.3, 0.55, 0.7, 4):
                with self.subTest(title, factor=factor):
                    dense = self.dense({at: x * factor for at, x in original.items()})
                    auto, fresh = (
                        self.quantize(dense, self.reference, "--scales", mode)[1].report
                        for mode in ("auto", "fresh")
                    )
                    self.assertLess(auto["relative_error"], 1.5 * fresh["relative_error"])

    def test_nvfp4_makes_room_and_leaves_the_other_values(self):
        for title in ("ModelOpt NVFP4", "compressed-tensors NVFP4"):
            _, values = self.prepare(title)
            dest, outcome = self.quantize(self.dense(values | {(0, 0): 0.26}), self.reference)
            found = load(self.convert(dest, "--dtype=fp32"))["p.weight"].values()
            self.assertAlmostEqual(found[0], 0.26, delta=0.02)
            self.assertEqual(found[16:], list(values.values())[16:])
            self.assertEqual(outcome.report["clipped"], 0)

    def test_only_a_tuning_that_rounding_undoes_is_lost(self):
        for title in ("int4", "F8_E4M3", "Quark MXFP4"):
            original, values = self.prepare(title)
            self.quantize(self.dense(original), self.reference, "--strict")
            tuned = self.dense({at: x * 1.004 for at, x in values.items()})
            self.refuse_to_quantize(tuned, self.reference, "update-lost")

    def test_rounding_to_16_bits_is_no_tuning(self):
        self.prepare("F8_E4M3")
        self.quantize(self.convert(self.convert(self.reference), "--dtype=fp16"), self.reference)

    def test_a_tuning_of_one_weight_among_thousands(self):
        stored = {k: v for i in range(3001) for k, v in scaled(f"l{i}").items()}
        dense = {f"l{i}.weight": filled("F32", [2, 2], 2.01 if i == 7 else 2) for i in range(3001)}
        folders = (self.folder(checkpoint(tensors)) for tensors in (dense, stored))
        self.refuse_to_quantize(*folders, "update-lost")

    def test_activation_scales(self):
        def calibrated(scale):
            return self.prepare("FP8 by tensor", {"p.input_scale": filled("F32", [], scale)})[1]

        values = calibrated(0.5)
        self.quantize(self.dense(values), self.reference)
        far = self.dense({at: x / 5 for at, x in values.items()})
        self.refuse_to_quantize(far, self.reference, "copied-scales")
        for scale in (0, float("nan")):
            dense = self.dense(calibrated(scale))
            self.refuse_to_quantize(dense, self.reference, "bad-activation-scale")

    def test_a_model_with_no_tokenizer_gets_the_references(self):
        _, values = self.prepare("int4")
        (self.reference / "tokenizer.json").write_text("{}")
        dest, _ = self.quantize(self.dense(values), self.reference)
        self.assertEqual((dest / "tokenizer.json").read_text(), "{}")
