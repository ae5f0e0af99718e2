"""The values of a merge, bit for bit."""

import math

from cli import layouts
from cli.adapter.lora import (
    LAYER,
    WEIGHT,
    AdapterTest,
    config_of,
    delta_of,
    merged,
    plus,
    product,
    rescaled,
    rows_of,
    shaped,
    turned,
)
from cli.samples import checkpoint
from support.program import ROOT
from support.tensors import filled, load, tensor

EXPERTS = "model.layers.0.mlp.experts"


class Layers(AdapterTest):
    def test_each_type_is_kept_and_rounded_once(self):
        for dtype, factors in (("BF16", "F32"), ("F16", "BF16"), ("F32", "F16"), ("F64", "F64")):
            with self.subTest(dtype):
                weight = tensor(dtype, [11, 37], self.noise(11, 37).values())
                pair = self.pair(LAYER, 11, 37)
                pair = {k: tensor(factors, t.shape, t.values()) for k, t in pair.items()}
                other = self.noise(5, dtype="F64")
                base = self.base({WEIGHT: weight, "other": other}, dtype="float32")
                expected = {WEIGHT: merged(weight, delta_of(pair, LAYER)), "other": other}
                dest = self.assert_merges(base, self.adapter(pair), expected)
                self.assertEqual(config_of(dest), {"dtype": "float32"})

    def test_dtype_applies_to_the_sum(self):
        weight, pair = self.noise(4, 9, dtype="BF16"), self.pair(LAYER, 4, 9)
        base = self.base({WEIGHT: weight}, dtype="bfloat16")
        expected = {WEIGHT: merged(weight, delta_of(pair, LAYER), dtype="F32")}
        dest = self.assert_merges(base, self.adapter(pair), expected, "--dtype", "fp32")
        self.assertEqual(config_of(dest), {"dtype": "float32"})

    def test_no_quantized_weight_is_rounded_before_the_sum(self):
        for title, layout in (layouts.float_layouts() | layouts.integer_layouts()).items():
            for name, weight in layout.dense.items():
                if len(weight.shape) != 2 or not name.endswith(".weight") or "Conv1D" in title:
                    continue
                with self.subTest(title):
                    module = name.removesuffix(".weight")
                    pair = self.pair(module, *weight.shape, rank=1)
                    base = self.folder(checkpoint(layout.stored, layout.config))
                    expected = {name: merged(weight, delta_of(pair, module), 6, "BF16")}
                    flags = ("--include", name, "--dtype", "bf16", "--max-memory", 1)
                    self.assert_merges(base, self.adapter(pair, r=1), expected, *flags)

    def test_adapters_apply_in_order_with_no_rounding_between(self):
        weight = self.noise(6, 10, dtype="BF16")
        first, second = self.pair(LAYER, 6, 10), self.pair(LAYER, 6, 10, rank=5)
        rows = plus(rows_of(weight), 2, delta_of(first, LAYER))
        rows = plus(rows, 7 / math.sqrt(5), delta_of(second, LAYER))
        later = self.adapter(second, r=5, lora_alpha=7, use_rslora=True)
        expected = {WEIGHT: shaped("BF16", [6, 10], rows)}
        base = self.base({WEIGHT: weight})
        self.assert_merges(base, self.adapter(first), expected, "--adapter", later)

    def test_the_first_pattern_in_the_file_wins(self):
        layers = {"a.1.up": (2, 5), "a.11.up": (3, 5), "a.1.setup": (3, 6), "b.1.up": (4, 1)}
        alphas = {"^b.*": 1, "up": 5, "1.up": 9}
        weights = {f"{name}.weight": self.noise(3, 4) for name in layers}
        pairs, expected = {}, {}
        for name, (rank, alpha) in layers.items():
            pairs |= self.pair(name, 3, 4, rank=rank)
            weight = weights[f"{name}.weight"]
            expected[f"{name}.weight"] = merged(weight, delta_of(pairs, name), alpha / rank)
        adapter = self.adapter(
            pairs, rank_pattern={r"b\.\d\.up|x": 4, "1.u.": 2}, alpha_pattern=alphas
        )
        self.assert_merges(self.base(weights), adapter, expected)

    def test_a_convolution_with_dora(self):
        weight, magnitudes = self.noise(5, 2, 3, 3), self.noise(1, 5, 1, 1)
        pair = self.pair("conv", 5, 2, 3, 3) | {"conv.lora_magnitude_vector": magnitudes}
        rows = rescaled(plus(rows_of(weight), 2, delta_of(pair, "conv")), magnitudes)
        expected = {"conv.weight": shaped("F32", weight.shape, rows)}
        adapter = self.adapter(pair, use_dora=True, fan_in_fan_out=True)
        self.assert_merges(self.base({"conv.weight": weight}), adapter, expected)

    def test_conv1d_goes_by_name_in_gpt2_and_elsewhere_by_the_flag(self):
        for model_type, module, flag, is_turned in (
            ("gpt2", "h.0.c_proj", False, True),
            ("gpt2", "h.0.dense", True, False),
            ("other", "h.0.dense", True, True),
            ("other", "h.0.c_proj", False, False),
        ):
            with self.subTest(model_type=model_type, module=module):
                weight, pair = self.noise(4, 4), self.pair(module, 4, 4)
                delta = delta_of(pair, module)
                expected = {
                    f"{module}.weight": merged(weight, turned(delta) if is_turned else delta)
                }
                base = self.base({f"{module}.weight": weight}, model_type=model_type)
                self.assert_merges(base, self.adapter(pair, fan_in_fan_out=flag), expected)

    def test_dora_is_the_same_however_its_features_are_cut(self):
        """With so little memory a row takes several chunks. The second DoRA sees the first."""
        for outputs, inputs, flag in ((3, 2500, False), (2500, 3, True), (5, 700, True)):
            with self.subTest(outputs=outputs, inputs=inputs):
                rows, flags = rows_of(self.noise(outputs, inputs)), []
                orient = turned if flag else list
                shape = [inputs, outputs] if flag else [outputs, inputs]
                base = self.base({WEIGHT: shaped("F32", shape, orient(rows))})
                for _ in range(2):
                    pair, magnitudes = self.pair(LAYER, outputs, inputs), self.noise(outputs)
                    rows = rescaled(plus(rows, 2, delta_of(pair, LAYER)), magnitudes)
                    pair[f"{LAYER}.lora_magnitude_vector"] = magnitudes
                    flags += ["--adapter", self.adapter(pair, use_dora=True, fan_in_fan_out=flag)]
                expected = {WEIGHT: shaped("F32", shape, orient(rows))}
                for limits in ((), ("--max-memory", "1"), ("--chunk-rows", "2")):
                    self.assertEqual(load(self.convert(base, *flags, *limits)), expected, limits)

    def test_saved_tensors_come_first_and_take_the_type_of_the_base(self):
        names = (WEIGHT, f"{LAYER}.bias", "norm.weight")
        stored = dict(zip(names, (filled("BF16", s) for s in ([4, 5], [4], [5])), strict=True))
        weight, bias, added, norm = self.noise(4, 5), self.noise(4), self.noise(4), self.noise(5)
        tensors = self.pair(LAYER, 4, 5) | {
            f"{LAYER}.base_layer.weight": weight,
            f"{LAYER}.base_layer.bias": bias,
            f"{LAYER}.lora_B.bias": added,
            "norm.modules_to_save.weight": norm,
            "norm.weight": norm,
            "norm.original_module.weight": filled("F32", [1], math.nan),
            "steps": filled("I64", [], 7),
        }
        expected = {
            WEIGHT: merged(weight, delta_of(tensors, LAYER), dtype="BF16"),
            f"{LAYER}.bias": merged(bias, rows_of(added), dtype="BF16"),
            "norm.weight": tensor("BF16", [5], norm.values()),
            "steps": tensors["steps"],
        }
        base = self.base(stored | {"steps": filled("I64", [])})
        self.assert_merges(base, self.adapter(tensors), expected)

    def test_a_saved_tensor_in_place_of_a_quantized_one_gets_the_decoded_type(self):
        base, name = ROOT / "data/tiny-fp8", "model.layers.0.self_attn.k_proj.weight"
        saved = self.noise(*load(base)[name].shape)
        expected = {name: tensor("BF16", saved.shape, saved.values())}
        self.assert_merges(base, self.adapter({name: saved}), expected, "--include", name)

    def test_names_match_but_for_wrappers_and_the_exact_one_wins(self):
        names = ("language_model.model.layers.0.up", "model.x", "transformer.x")
        weights = {f"{name}.weight": self.noise(2, 3) for name in names}
        trained = {"model.language_model.layers.0.up": names[0], "model.x": "model.x"}
        pairs = {k: v for name in trained for k, v in self.pair(name, 2, 3).items()}
        expected = weights | {
            f"{name}.weight": merged(weights[f"{name}.weight"], delta_of(pairs, module))
            for module, name in trained.items()
        }
        self.assert_merges(self.base(weights), self.adapter(pairs), expected)


class OddValues(AdapterTest):
    def merge(self, dtype, weights, added, *flags, **expected):
        """The delta is 2 * 4 * `added`."""
        pair = {
            f"{LAYER}.lora_A.weight": tensor("F32", [1, len(added)], added),
            f"{LAYER}.lora_B.weight": filled("F32", [1, 1], 4),
        }
        base = self.base({WEIGHT: tensor(dtype, [1, len(weights)], weights)})
        dest, adapter = self.vacant(), self.adapter(pair, r=1, lora_alpha=2)
        outcome = self.unquant("convert", base, dest, "--adapter", adapter, *flags, **expected)
        return outcome, dest.exists() and load(dest)[WEIGHT].values()

    def test_overflow_follows_the_flag(self):
        for dtype, large, largest in (("F16", 1e4, 65504), ("BF16", 3e38, 2**128 - 2**120)):
            with self.subTest(dtype):
                job = (dtype, [1, 1, 1], [large, -large, 1])
                self.assertFalse(self.merge(*job, status=1, error="overflow")[1])
                for choice, value in (("saturate", largest), ("inf", math.inf)):
                    outcome, values = self.merge(*job, "--on-overflow", choice)
                    self.assertEqual(values, [value, -value, 9])
                    self.assertIn("2 values", outcome.finding("out-of-range"))

    def test_what_the_base_stores_is_carried_over_and_is_no_overflow(self):
        outcome, values = self.merge("BF16", [math.nan, -math.inf, 1], [1, 3e38, 1])
        self.assertEqual(repr(values), "[nan, -inf, 9.0]")
        self.assertEqual(outcome.codes("warning"), {"non-finite"})
        self.assertIn("1 NaN and 1 infinite value", outcome.finding("non-finite"))


class Experts(AdapterTest):
    def deltas(self, tensors, module, experts):
        a, b = (rows_of(tensors[f"{module}.lora_{x}.weight"]) for x in "AB")
        rank = len(a) // experts
        return [
            product([row[e::experts] for row in b], a[e * rank : (e + 1) * rank])
            for e in range(experts)
        ]

    def both(self, hidden, inner):
        """The factors of two experts, and the deltas of gate_up_proj and of down_proj."""
        tensors = self.pair(f"{EXPERTS}.base_layer", 2 * inner, hidden, rank=6)
        tensors |= self.pair(EXPERTS, hidden, inner, rank=6)
        adapter = self.adapter(
            tensors,
            target_parameters=["mlp.experts.gate_up_proj", "down_proj"],
            alpha_pattern={"experts.down_proj": 3},
        )
        return adapter, *(self.deltas(tensors, m, 2) for m in (f"{EXPERTS}.base_layer", EXPERTS))

    def test_a_square_stack_is_oriented_like_the_other(self):
        adapter, gate_up, down = self.both(4, 4)
        for orient in (list, turned):
            stored, expected = {}, {}
            for name, deltas, scale in (("gate_up_proj", gate_up, 2), ("down_proj", down, 1)):
                rows = [row for delta in deltas for row in orient(delta)]
                flat = self.noise(len(rows), len(rows[0]))
                shape = [2, len(rows) // 2, len(rows[0])]
                stored[f"{EXPERTS}.{name}"] = flat._replace(shape=shape)
                expected[f"{EXPERTS}.{name}"] = merged(flat, rows, scale)._replace(shape=shape)
            self.assert_merges(self.base(stored), adapter, expected)

    def test_experts_that_are_stored_one_by_one(self):
        adapter, gate_up, down = self.both(5, 3)
        for block, names in (
            ("mlp", ("gate_proj", "up_proj", "down_proj")),
            ("block_sparse_moe", ("w1", "w3", "w2")),
        ):
            stored, expected = {}, {}
            for e in range(2):
                parts = ((gate_up[e][:3], 2), (gate_up[e][3:], 2), (down[e], 1))
                for name, (delta, scale) in zip(names, parts, strict=True):
                    full = f"model.layers.0.{block}.experts.{e}.{name}.weight"
                    stored[full] = self.noise(len(delta), len(delta[0]), dtype="BF16")
                    expected[full] = merged(stored[full], delta, scale)
            self.assert_merges(self.base(stored), adapter, expected)
            last = {full: expected[full]}
            self.assert_merges(self.base(stored), adapter, last, "--include", full)

    def test_experts_that_the_conversion_fuses(self):
        adapter, *_ = self.both(5, 3)
        shapes = {"gate_proj": (3, 5), "up_proj": (3, 5), "down_proj": (5, 3)}
        stored = {
            f"{EXPERTS}.{e}.{name}.weight": self.noise(*shape, dtype="BF16")
            for e in range(2)
            for name, shape in shapes.items()
        }
        for model_type in ("llama4", "mistral4"):
            split = self.base(stored, model_type=model_type)
            expected = load(self.convert(self.convert(split), "--adapter", adapter))
            self.assert_merges(split, adapter, expected)

    def test_only_gpt_oss_is_known_when_all_are_square(self):
        name, pair = f"{EXPERTS}.down_proj", self.pair(EXPERTS, 4, 4, rank=6)
        adapter, flat = self.adapter(pair, target_parameters=["down_proj"]), self.noise(8, 4)
        rows = [row for delta in self.deltas(pair, EXPERTS, 2) for row in turned(delta)]
        stored = {name: flat._replace(shape=[2, 4, 4])}
        expected = {name: merged(flat, rows)._replace(shape=[2, 4, 4])}
        self.assert_merges(self.base(stored, model_type="gpt_oss"), adapter, expected)
        self.assert_refused(self.base(stored, model_type="llama4"), adapter, EXPERTS, "square")
