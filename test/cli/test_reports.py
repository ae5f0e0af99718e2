"""`validate`, `inspect` and `diff`."""

import math

from cli.samples import FP8_CONFIG, ONE, checkpoint, scaled
from support.folders import contents, shard_name, sharded
from support.program import ProgramTest
from support.tensors import encode, filled, tensor


class Validate(ProgramTest):
    def test_reports_every_finding_in_every_source(self):
        whole = encode({"a": ONE})
        first = self.folder(
            {shard_name(1, 3): whole[:-1], shard_name(2, 3): encode({"b": ONE}) + b"x"}
        )
        second = self.folder(checkpoint(scaled() | {"b.weight_scale_inv": ONE}))
        before = contents(self.scratch)
        outcome = self.unquant("validate", first, second, status=1)
        expected = {"truncated", "trailing-bytes", "missing-shard", "orphan-scale"}
        self.assertEqual(outcome.codes("error"), expected)
        self.assertEqual(contents(self.scratch), before)
        self.unquant("validate", first, second, *(f"--allow={code}" for code in expected))

    def test_a_quantization_config_over_dense_weights(self):
        source = self.folder(checkpoint({"a": ONE}, FP8_CONFIG))
        self.unquant("validate", source, status=1, error="stale-config")

    def test_an_untied_model_needs_its_head(self):
        body = {"model.embed_tokens.weight": ONE}
        for tensors, tied, expected in (
            (body, False, {"missing-lm-head"}),
            (body | {"vision_model.head.weight": ONE}, False, {"missing-lm-head"}),
            (body, True, set()),
            (body | {"lm_head.weight": ONE}, False, set()),
        ):
            config = {"tie_word_embeddings": tied, "architectures": ["LlamaForCausalLM"]}
            source = self.folder(checkpoint(tensors, config))
            outcome = self.unquant("validate", source, status=len(expected))
            self.assertEqual(outcome.codes(), expected)

    def test_what_only_deep_sees(self):
        tail = {"a": tensor("U8", [2**20 + 1, 1], [1] + [0] * 2**20)}
        for tensors, flags, status, code in (
            ({"a": tensor("BF16", [2], [1, math.nan])}, [], 1, "non-finite"),
            ({"a": tensor("F64", [2], [-math.inf, 1])}, [], 1, "non-finite"),
            (scaled(code=0xFF), [], 1, "non-finite"),
            (scaled(code=0x80), [], 0, "zero-matrix"),
            (tail, [], 0, "zero-tail"),
            (scaled(scale=1e5), ["--dtype=fp16"], 0, "out-of-range"),
            ({"a": filled("F64", [2], 1e300)}, ["--dtype=fp32"], 0, "out-of-range"),
        ):
            with self.subTest(code):
                source = self.folder(checkpoint(tensors))
                self.unquant("validate", "--strict", source)
                outcome = self.unquant("validate", "--deep", source, *flags, status=status)
                self.assertEqual(outcome.codes(), {code})

    def test_deep_accepts_zero_vectors_and_large_doubles(self):
        tensors = {"large": filled("F64", [2], 1e300), "bias": filled("F32", [8], 0)}
        self.unquant("validate", "--deep", "--strict", self.folder(checkpoint(tensors)))

    def test_a_matrix_that_only_rounds_to_zero_is_not_zero(self):
        source = self.folder(checkpoint(scaled(scale=1e-20) | {"b": filled("F64", [2, 2], 1e-300)}))
        self.unquant("validate", "--deep", "--strict", "--dtype=fp16", source)

    def test_repeats_fold(self):
        orphans = {f"orphan{i}.weight_scale_inv": ONE for i in range(40)}
        source = self.folder(checkpoint(orphans | scaled()))

        def named(*flags):
            outcome = self.plain("validate", source, *flags, status=1)
            return sum(name in outcome.stdout for name in orphans)

        self.assertIn(named(), range(1, 10))
        self.assertEqual((named("-v"), named("--json")), (40, 40))


class Inspect(ProgramTest):
    def test_counts(self):
        source = self.folder(checkpoint(scaled() | {"norm": filled("F16", [4])}))
        (found,) = self.unquant("inspect", source, "--dtype=fp32").report["sets"]
        expected = {"parameters": 8, "stored_bytes": 16, "bits_per_weight": 16, "dense_bytes": 32}
        self.assertEqual({field: found[field] for field in expected}, expected)

    def test_lists(self):
        source = self.folder(sharded(*({name: part} for name, part in scaled().items())))
        for flags in ((), ("--json",)):
            tensors = self.plain("inspect", source, "--tensors", *flags).stdout
            self.assertRegex(tensors, "(?s)a.weight_scale.*F32")
            modules = self.plain("inspect", source, "--modules", *flags).stdout
            for part in ("a.weight_scale", shard_name(1, 2), shard_name(2, 2)):
                self.assertIn(part, modules)

    def test_repeated_layers_fold(self):
        source = self.folder(checkpoint({f"layers.{i}.norm": ONE for i in range(500)}))
        text = self.plain("inspect", source).stdout
        self.assertIn("layers.{0..499}.norm", text)
        self.assertLess(text.count("\n"), 50)


class Diff(ProgramTest):
    def diff(self, a, b, *flags, **expected):
        sides = (self.folder(checkpoint(side)) for side in (a, b))
        return self.unquant("diff", *sides, *flags, **expected)

    def test_when_two_values_match(self):
        for a, b, flags, match in (
            (("F32", 0.1), ("BF16", 0.1), [], True),
            (("F16", 0.1), ("F32", 0.1), [], True),
            (("F64", 0.1), ("F32", 0.1), [], True),
            (("F32", 0.1), ("BF16", 0.1), ["--exact"], False),
            (("F32", 0.1), ("BF16", 0.101), [], False),
            (("F64", 1), ("F64", 1 + 2**-50), [], False),
            (("F32", 0.0), ("F32", -0.0), ["--exact"], True),
            (("F32", math.nan), ("F16", math.nan), [], True),
            (("F32", math.nan), ("F32", 1), ["--atol=1e9"], False),
            (("F32", math.inf), ("F16", math.inf), [], True),
            (("F32", 1e9), ("F16", math.inf), [], False),
            (("F32", 1), ("F32", math.inf), ["--rtol=1"], False),
            (("F32", 1), ("F32", 1.5), ["--atol=0.5"], True),
            (("F32", 1), ("F32", 1.5), ["--atol=0.49"], False),
            (("F32", 1), ("F32", 2), ["--rtol=0.5"], True),
            (("F32", 2), ("F32", 1), ["--rtol=0.5"], False),
            (("I64", 2**60), ("I64", 2**60 + 1), [], False),
            (("I64", 2**60), ("I64", 2**60 + 3), ["--atol=2"], False),
            (("I64", -1), ("U64", 2**64 - 1), [], False),
        ):
            with self.subTest(a=a, b=b, flags=flags):
                sides = ({"t": filled(dtype, [3], value)} for dtype, value in (a, b))
                self.diff(
                    *sides, *flags, status=int(not match), error=not match and "values-differ"
                )

    def test_names_and_shapes(self):
        a = {"left": ONE, "both": ONE, "reshaped": ONE}
        b = {"right": ONE, "both": ONE, "reshaped": filled("F32", [4])}
        findings = self.diff(a, b, status=1).report["findings"]
        self.assertCountEqual(
            [(finding["code"], finding["tensor"]) for finding in findings],
            [("one-sided", "left"), ("one-sided", "right"), ("shape-differs", "reshaped")],
        )
        self.diff(a, b, "--include", "both")

    def test_statistics_come_worst_first(self):
        rows = {"equal": [3, 4], "near": [3, 4.5], "swapped": [4, 3]}
        a = {name: tensor("F32", [2, 1], values) for name, values in rows.items()}
        report = self.diff(a, dict.fromkeys(a, a["equal"]), "--chunk-rows=1", status=1).report
        expected = {
            "swapped": (2, 1, math.sqrt(2) / 5, 24 / 25),
            "near": (1, 0.5, 0.5 / 5, 27 / 5 / math.hypot(3, 4.5)),
            "equal": (0, 0, 0, 1),
        }
        self.assertEqual([row["name"] for row in report["tensors"]], list(expected))
        fields = ("differing", "max_abs_error", "relative_rms_error", "cosine")
        for row in report["tensors"]:
            for field, value in zip(fields, expected[row["name"]], strict=True):
                self.assertAlmostEqual(row[field], value, msg=field)

    def test_an_include_may_match_on_one_side_only(self):
        self.diff({"a": ONE}, {"b": ONE}, "--include", "a", status=1, error="one-sided")

    def test_two_lone_sets_pair_whatever_their_names(self):
        a = self.folder({"model.fp16.safetensors": scaled(scale=1)})
        b = self.folder({"consolidated.safetensors": {"a.weight": ONE}})
        self.unquant("diff", "--exact", a, b)
