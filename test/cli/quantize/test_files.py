"""Which tensors and files come out, and what is refused."""

import json
import math

from cli.gguf.files import gguf, stored
from cli.quantize.rules import QuantizeTest
from cli.samples import ONE, checkpoint, fp8, quantized_by, scaled
from support.folders import INDEX, contents, identities
from support.tensors import encode, filled, load, read_header

TWOS = filled("BF16", [2, 2], 2)
FP8 = quantized_by("fp8")
STORED = scaled("a") | scaled("b") | {"head": ONE}
DENSE = {"a.weight": TWOS, "b.weight": TWOS, "head": ONE}


class Files(QuantizeTest):
    def setUp(self):
        super().setUp()
        self.reference = self.folder(checkpoint(STORED, FP8))
        self.dense = self.folder(checkpoint(DENSE, {}))

    def changed(self, tensors):
        return self.folder(checkpoint({k: v for k, v in (DENSE | tensors).items() if v}))

    def test_usage(self):
        self.assertIn("--like", self.plain("quantize", self.dense, self.vacant(), status=2).stderr)
        self.refuse_to_quantize(self.dense, self.reference, "usage", "--scales=best", status=2)
        self.refuse_to_quantize(self.dense, "", "usage", status=2)
        self.refuse_to_quantize(self.dense, self.vacant(), "not-found", status=3)
        self.refuse_to_quantize(self.dense, self.reference, "no-match", "--exclude=*", status=2)
        self.refuse_to_quantize(self.reference, self.dense, "unsupported", naming="swapped")
        blocks = self.folder({"m.gguf": gguf({"a.weight": stored("Q8_0", [2, 32])})})
        self.refuse_to_quantize(self.dense, blocks, "usage", naming="GGUF", status=2)
        self.quantize(self.dense, self.reference, "--scales=Fresh")

    def test_a_gguf_model_must_be_converted_first(self):
        model = self.folder({"m.gguf": gguf({"blk.0.attn_q.weight": stored("Q8_0", [2, 32])})})
        self.refuse_to_quantize(model, self.reference, "foreign-names", naming="unquant convert")

    def test_a_tied_head_that_only_the_reference_stores_is_the_new_embedding(self):
        old, new = filled("F32", [4, 2], 1), filled("F32", [4, 2], 2)
        embedding, head = "model.embed_tokens.weight", "lm_head.weight"
        reference = self.folder(checkpoint(STORED | {embedding: old, head: old}, FP8))
        tied, untied = (
            self.folder(checkpoint(DENSE | {embedding: new}, {"tie_word_embeddings": flag}))
            for flag in (True, False)
        )
        self.assertEqual(load(self.quantize(tied, reference)[0])[head], new)
        self.refuse_to_quantize(untied, reference, "not-in-dense")

    def test_neither_input_is_replaced(self):
        linked = self.folder()
        (linked / "model.safetensors").hardlink_to(self.reference / "model.safetensors")
        before = identities(self.scratch)
        for dest in (self.dense, self.reference, self.reference / "model.safetensors", linked):
            flags = ("--like", self.reference, "--overwrite")
            self.unquant("quantize", self.dense, dest, *flags, status=2, error="dest-is-source")
        self.assertEqual(identities(self.scratch), before)

    def test_mismatches(self):
        wider = filled("BF16", [3, 2], 5)
        for code, name, value, expected in (
            ("not-in-dense", "b.weight", None, STORED),
            ("not-in-reference", "extra", TWOS, STORED | {"extra": TWOS}),
            ("shape-differs", "head", wider, STORED | {"head": filled("F32", [3, 2], 5)}),
        ):
            with self.subTest(code):
                dense = self.changed({name: value})
                self.refuse_to_quantize(dense, self.reference, code, naming=name)
                text = self.plain(
                    "quantize", dense, self.vacant(), "--like", self.reference, status=1
                )
                self.assertIn(f"--allow {code}", text.stderr)
                dest, _ = self.quantize(dense, self.reference, "--allow", code, "--strict")
                self.assertEqual(load(dest), expected)
                self.quantize(dense, self.reference, "--exclude", name, "--strict")
        dense = self.changed({"a.weight": wider})
        self.refuse_to_quantize(
            dense, self.reference, "shape-differs", "--allow=shape-differs", naming="a.weight"
        )

    def test_a_tensor_of_a_new_shape_must_be_finite_too(self):
        for dtype, bad in (("F32", math.nan), ("BF16", math.inf)):
            dense = self.changed({"head": filled(dtype, [3, 2], bad)})
            self.refuse_to_quantize(
                dense, self.reference, "non-finite", "--allow=shape-differs", naming="head"
            )

    def test_dense_names_can_be_mended(self):
        dense = self.folder(checkpoint({f"_orig_mod.{k}": v for k, v in DENSE.items()}))
        self.assertEqual(
            load(self.quantize(dense, self.reference, "--rename=_orig_mod.*=*")[0]), STORED
        )

    def test_activation_scales_stay_with_their_weights(self):
        extras = {f"{m}.input_scale": filled("F32", [], 3) for m in "ab"}
        reference = self.folder(checkpoint(STORED | extras, FP8))
        dest, _ = self.quantize(self.dense, reference, warning="copied-scales")
        self.assertEqual(load(dest), STORED | extras)
        dest, _ = self.quantize(self.dense, reference, "--exclude=b.*")
        self.assertEqual(load(dest).keys(), {"a.weight", "a.weight_scale", "a.input_scale", "head"})
        self.refuse_to_quantize(self.dense, reference, "copied-scales", "--strict")
        self.refuse_to_quantize(
            self.changed(extras), reference, "name-clash", "--allow=not-in-reference"
        )

    def test_scales_of_the_kv_cache_stay_with_their_attention(self):
        kept, gone = (
            scaled(f"{m}.self_attn.k_proj") | {f"{m}.self_attn.k_scale": filled("F32", [], 3)}
            for m in "ab"
        )
        reference = self.folder(checkpoint(kept | gone, FP8))
        dense = self.folder(checkpoint({"a.self_attn.k_proj.weight": TWOS}))
        dest, _ = self.quantize(dense, reference, "--exclude=b.*", warning="copied-scales")
        self.assertEqual(load(dest), kept)

    def config_from(self, dense, reference):
        sides = (self.folder(checkpoint(DENSE, dense)), self.folder(checkpoint(STORED, reference)))
        return (self.quantize(*sides, "--strict")[0] / "config.json").read_bytes().decode()

    def test_configs(self):
        nested = {"dtype": "bfloat16", "text_config": {"torch_dtype": "bfloat16", "n": 1} | FP8}
        for dense, reference, expected in (
            (None, FP8, FP8),
            ({"n": 2} | quantized_by("fp8", fmt="stale"), None, {"n": 2}),
            (
                {"n": 2, "dtype": "float32"},
                {"n": 1, "expert_dtype": "fp8", "dtype": "float16"} | FP8,
                {"n": 2, "expert_dtype": "fp8", "dtype": "float16"} | FP8,
            ),
            (
                {"text_config": {"n": 2}} | FP8,
                nested,
                {"dtype": "bfloat16", "text_config": {"torch_dtype": "bfloat16", "n": 2} | FP8},
            ),
            (
                {"dtype": "float32", "text_config": {"dtype": "float32"}},
                nested,
                {
                    "dtype": "bfloat16",
                    "text_config": {"dtype": "bfloat16", "torch_dtype": "bfloat16"} | FP8,
                },
            ),
            ({}, nested, {"dtype": "bfloat16", "text_config": {"torch_dtype": "bfloat16"} | FP8}),
            (
                {"data": {"dtype": "a"}},
                {"data": {"dtype": "b"}} | FP8,
                {"data": {"dtype": "a"}} | FP8,
            ),
        ):
            with self.subTest(dense=dense, reference=reference):
                self.assertEqual(json.loads(self.config_from(dense, reference)), expected)

    def test_a_config_keeps_its_bytes(self):
        reference = '{\r\n "x": [1.0, "\\u0061", Infinity],\r\n'
        reference += ' "quantization_config": {"quant_method": "fp8"}\r\n}'
        self.assertEqual(
            self.config_from('\ufeff{"x":[1,"a",Infinity]}', "\ufeff" + reference), reference
        )
        self.assertEqual(
            self.config_from('{\r\n "x": NaN\r\n}', reference),
            reference.replace('[1.0, "\\u0061", Infinity]', "NaN"),
        )

    def test_side_files_and_metadata(self):
        settings = {"quantization": {"quant_algo": "FP8"}}
        metadata = {"quantization": "fp8", "author": "reference"}
        reference = self.folder(
            {
                "model.safetensors": encode(STORED, metadata),
                "hf_quant_config.json": settings,
                "tokenizer.json": "{ }",
                "notes.txt": "old",
            }
        )
        dense = self.folder(checkpoint(DENSE) | {"tokenizer.json": "{}", "model.bin": "weights"})
        dest, _ = self.quantize(dense, reference)
        files = contents(dest)
        del files["model.safetensors"]
        self.assertEqual(
            files, {"tokenizer.json": b"{}", "hf_quant_config.json": json.dumps(settings).encode()}
        )
        self.assertEqual(
            read_header(dest / "model.safetensors")[0]["__metadata__"], metadata | {"format": "pt"}
        )

        one = self.vacant("one.safetensors")
        self.unquant("quantize", dense, one, "--like", reference)
        self.assertEqual(
            contents(one.parent), {one.name: (dest / "model.safetensors").read_bytes()}
        )

    def test_a_pipeline(self):
        def pipeline(**components):
            files = {
                f"{folder}/{name}": content
                for folder, each in components.items()
                for name, content in each.items()
            }
            return self.folder(files | {"model_index.json": {}})

        reference = pipeline(unet=checkpoint(STORED, FP8), vae=checkpoint({"head": ONE}, {}))
        dense = pipeline(unet=checkpoint(DENSE, {}), vae=checkpoint({"head": TWOS}, {}))
        dest, outcome = self.quantize(dense, reference)
        self.assertEqual(contents(dest).keys(), contents(reference).keys())
        self.assertEqual(
            (load(dest / "unet"), load(dest / "vae")), (STORED, {"head": filled("F32", [2, 2], 2)})
        )
        self.assertEqual(json.loads((dest / "unet/config.json").read_text()), FP8)
        self.assertTrue(outcome.report["weights"][0]["name"].startswith("unet"))

    def test_a_weight_shares_a_shard_with_its_scale(self):
        dest, _ = self.quantize(self.dense, self.reference, "--max-shard-size=12")
        shards = json.loads((dest / INDEX).read_text())["weight_map"]
        self.assertEqual(shards["b.weight"], shards["b.weight_scale"])
        self.assertNotEqual(shards["a.weight"], shards["b.weight"])
        self.unquant("validate", dest, "--deep", "--strict")

    def test_empty_weights(self):
        stored = STORED | {"a.weight": fp8((0, 2)), "head": filled("F32", [0])}
        dense = self.changed({"a.weight": filled("BF16", [0, 2]), "head": filled("F16", [0])})
        self.assertEqual(
            load(self.quantize(dense, self.folder(checkpoint(stored, FP8)))[0]), stored
        )

    def test_the_summary(self):
        dense = self.changed({"b.weight": filled("F32", [2, 2], 4.1)})
        text = self.plain("quantize", dense, self.vacant(), "--like", self.reference).stdout
        self.assertRegex(text, r"2 quantized weights +4 \(50.0%\) +0 +0 +2.19% +95%")
        self.assertRegex(text, r"b.weight +4 \(100.0%\)")
        self.assertNotIn("a.weight", text)
