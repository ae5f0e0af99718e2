"""`quantize --scheme`, against the rules of docs/schemes.md."""

import json
import math
import random

from cli.layouts import along_rows, down_columns, fp8_value
from cli.layouts import integers as integers_of
from cli.llama import llama
from cli.quantize.rules import DIVIDED, E4M3, FP4, block_scale, integers, powers, ratio, rounded
from cli.training.saved import gathered
from support.folders import contents, write_files
from support.program import ProgramTest
from support.tensors import Tensor, f32, filled, load, tensor

LAYER = "model.layers.0."
DOWN = LAYER + "mlp.down_proj"
INT4, INT8 = integers(4, lambda q: q + 8), integers(8, lambda q: q + 128)
SCHEMES = ("fp8", "fp8-row", "int8", "int4", "mxfp4", "mxfp8", "nvfp4")


def noise(*shape, dtype="BF16", seed=0, spread=0.02):
    chance = random.Random(seed)
    return tensor(dtype, shape, (chance.gauss(0, spread) for _ in range(math.prod(shape))))


NOISE = noise(128, 128)


def weights(*names, values=NOISE):
    return {f"{name}.weight": values for name in names}


def lora(alpha, module=DOWN):
    factors = {
        f"base_model.model.{module}.lora_{x}.weight": noise(*shape)
        for x, shape in (("A", (2, 128)), ("B", (128, 2)))
    }
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": alpha}
    return {"adapter_model.safetensors": factors, "adapter_config.json": config}


def nearest_under(alphabet, values, scale):
    return [f32(alphabet.values[alphabet.nearest(f32(x / scale))] * scale) for x in values]


def best_of(alphabet, values, scales):
    def error(scale):
        offs = [
            f32(x - y) for x, y in zip(values, nearest_under(alphabet, values, scale), strict=True)
        ]
        sums = [f32(f32(off * off) ** 2) for off in offs]
        while len(sums) > 1:
            sums = [f32(a + b) for a, b in zip(sums, sums[len(sums) // 2 :], strict=False)]
        return sums[0]

    return min(scales, key=error)


def by_rule(scales):
    def scale_of(values, whole_peak):
        g = scales.fit_global and scales.fit_global(whole_peak)
        return scales.read(scales.fit(max(map(abs, values)), g), g)

    return scale_of


def searched_int4(values, _):
    extreme = max(values, key=lambda x: (abs(x), x))
    return best_of(INT4, values, [rounded("BF16", f32(-extreme / t)) for t in (8, 7, 7.5, 8.5, 9)])


def searched_nvfp4(values, whole_peak):
    g = 2.0 ** math.floor(math.log2(1536 / whole_peak))
    byte = block_scale(f32(g * f32(max(map(abs, values)) / 6)))
    return best_of(
        FP4, values, [fp8_value(min(max(byte + i, 8), 126)) / g for i in (0, -1, 1, 4, 5)]
    )


# The flags, the codes, the length of a group in the flat matrix, and a group's scale.
RULES = [
    (["fp8"], E4M3, 128 * 128, by_rule(ratio("F32", 448))),
    (["fp8-row"], E4M3, 128, by_rule(ratio("BF16", 448))),
    (["int8"], INT8, 128, by_rule(ratio("BF16", 127.5))),
    (["int4", "--scales=fresh"], INT4, 128, by_rule(ratio("BF16", 7.5))),
    (["int4"], INT4, 128, searched_int4),
    (["mxfp4"], FP4, 32, by_rule(powers(lambda a, p: a < 7 * p))),
    (["mxfp8"], E4M3, 32, by_rule(powers(lambda a, p: a < 448 * p))),
    (["nvfp4", "--scales=fresh"], FP4, 16, by_rule(DIVIDED)),
    (["nvfp4"], FP4, 16, searched_nvfp4),
]


class SchemeTest(ProgramTest):
    def model(self, tensors, **config):
        files = {"model.safetensors": tensors, "config.json": {"model_type": "llama"} | config}
        return self.folder(files)

    def quantize(self, source, scheme, *flags, name="out", **expected):
        dest = self.vacant(name)
        outcome = self.unquant("quantize", source, dest, "--scheme", scheme, *flags, **expected)
        if outcome.status != 0:
            self.assertEqual(list(dest.parent.iterdir()), [], outcome)
        return dest, outcome

    def decoded(self, dest):
        return load(self.convert(dest, "--dtype=fp32", "--allow=foreign-names"))


class Values(SchemeTest):
    def test_each_scheme_follows_its_rule(self):
        values = NOISE.values()
        source, peak = self.model(weights(DOWN)), max(map(abs, values))
        for flags, alphabet, length, scale_of in RULES:
            with self.subTest(flags):
                dest, outcome = self.quantize(source, *flags)
                ours = self.decoded(dest)[f"{DOWN}.weight"].values()
                for start in range(0, max(4096, length), length):
                    group = values[start : start + length]
                    expected = nearest_under(alphabet, group, scale_of(group, peak))
                    self.assertEqual(ours[start : start + length], expected)
                error = math.dist(ours, values) / math.hypot(*values)
                self.assertAlmostEqual(outcome.report["relative_error"], error, 5)
                self.assertIsNone(outcome.report["codes_changed"])

    def test_bytes_depend_on_neither_threads_nor_the_instruction_set(self):
        chance = random.Random(3)
        # Rows of zeros, of one value, of ties, and of every size that a type has.
        rows = [[0.0] * 384, [-0.0] * 384, [0.37] * 384, [3.0, -3.0] * 192]
        for dtype, exponents in (("BF16", (-140, 100)), ("F16", (-26, 13)), ("F32", (-150, 100))):
            sizes = [2.0 ** chance.randint(*exponents) for _ in range(124)]
            wild = [x for row in rows for x in row]
            wild += [size * chance.uniform(-1, 1) for size in sizes for _ in range(384)]
            tensors = weights(DOWN, values=tensor(dtype, [128, 384], wild))
            tensors |= weights(LAYER + "mlp.up_proj", values=filled(dtype, [128, 128], 0))
            source = self.model(tensors | weights(LAYER + "self_attn.o_proj"))
            for flags, *_ in RULES:
                with self.subTest(dtype=dtype, flags=flags):
                    plain, _ = self.quantize(source, *flags, env={"UNQUANT_SIMD": "scalar"})
                    for more in ([], ["--threads=3", "--max-memory=200KiB"], ["--chunk-rows=5"]):
                        self.assertTrue(
                            contents(self.quantize(source, *flags, *more)[0]) == contents(plain)
                        )
                    self.unquant("validate", plain, "--deep")

    def test_stored_tensors(self):
        source = self.model(weights(DOWN, values=noise(128, 256, dtype="F16")))
        packed, scale, codes = "weight_packed", "weight_scale", ("F8_E4M3", [128, 256])
        shape = {"weight_shape": ("I64", [2])}
        for scheme, parts in {
            "fp8": {"weight": codes, "weight_scale_inv": ("F32", [1, 2])},
            "fp8-row": {"weight": codes, scale: ("F16", [128, 1])},
            "int8": {packed: ("I32", [128, 64]), scale: ("F16", [128, 2])} | shape,
            "int4": {packed: ("I32", [128, 32]), scale: ("F16", [128, 2])} | shape,
            "mxfp8": {"weight": codes, scale: ("U8", [128, 8])},
            "mxfp4": {packed: ("U8", [128, 128]), scale: ("U8", [128, 8])},
            "nvfp4": {
                packed: ("U8", [128, 128]),
                scale: ("F8_E4M3", [128, 16]),
                "weight_global_scale": ("F32", [1]),
            },
        }.items():
            stored = load(self.quantize(source, scheme)[0])
            self.assertEqual({n.removeprefix(f"{DOWN}."): t[:2] for n, t in stored.items()}, parts)

    def test_a_fused_family_shares_its_global_scale(self):
        attention = {
            f"{LAYER}self_attn.{x}_proj.weight": noise(64, 64, spread=4.0**i)
            for i, x in enumerate("qkvo")
        }
        stored = load(self.quantize(self.model(attention), "nvfp4")[0])
        q, k, v, o = (stored[f"{name}_global_scale"].values() for name in attention)
        self.assertEqual((q, k), (v, v))
        self.assertLess(o, v)

    def test_mxfp4_is_transcoded_exactly_or_with_a_warning(self):
        source, _ = self.quantize(self.model(weights(DOWN)), "mxfp4")
        exact = self.decoded(source)[f"{DOWN}.weight"].values()
        for scheme in ("mxfp4", "mxfp8", "fp8", "fp8-row", "nvfp4"):
            dest, outcome = self.quantize(source, scheme, "--strict")
            self.assertEqual(self.decoded(dest)[f"{DOWN}.weight"].values(), exact, scheme)
        self.quantize(source, "int4", warning="rounded-twice")
        dest = self.vacant()
        self.unquant(
            "quantize", source, dest, "--scheme=int4", "--strict", status=1, error="rounded-twice"
        )
        self.assertFalse((dest / "model.safetensors").exists())

    def test_an_update_that_falls_back_to_the_sources_codes_is_refused(self):
        light, heavy = self.folder(lora(0.1)), self.folder(lora(60))
        dense = self.model(weights(DOWN))
        # int8 clips each group's peak, so a second rounding has other scales and keeps more.
        twice = [(scheme, scheme) for scheme in SCHEMES if scheme != "int8"]
        for before, after in [*twice, ("mxfp4", "nvfp4")]:
            with self.subTest(before, after=after):
                base, _ = self.quantize(dense, before)
                self.quantize(base, after, "--adapter", light, status=1, error="update-lost")
                self.quantize(base, after, "--adapter", heavy)
        self.quantize(base, "int4", "--adapter", light)

    def test_an_update_is_judged_by_all_the_weights_that_it_changes(self):
        modules = [f"model.layers.{i}.mlp.down_proj" for i in range(12)]
        base, _ = self.quantize(self.model(weights(*modules)), "int4")

        def adapter(spreads):
            files = lora(2)
            files["adapter_model.safetensors"] = {
                f"base_model.model.{module}.lora_{x}.weight": noise(*shape, spread=size)
                for module, spread in zip(modules, spreads, strict=True)
                for x, shape, size in (("A", (2, 128), 0.02), ("B", (128, 2), spread))
            }
            return "--adapter", self.folder(files)

        for changed in range(len(modules)):
            only_light = [0.001 if i == changed else 0 for i in range(len(modules))]
            self.quantize(base, "int4", *adapter(only_light), status=1, error="update-lost")
            one_heavy = [0.5 if i == changed else 0.001 for i in range(len(modules))]
            self.quantize(base, "int4", *adapter(one_heavy))
        self.quantize(base, "int4", *adapter([0] * len(modules)))

    def test_an_update_that_leaves_the_middle_of_each_weight_alone_is_judged_too(self):
        modules = [f"model.layers.{i}.self_attn.qkv_proj" for i in range(4)]
        rows = Tensor("BF16", [1536, 128], NOISE.data * 12)
        base, _ = self.quantize(self.model(weights(*modules, values=rows)), "int4")
        part = noise(512, 2).data
        factors = {"A": noise(2, 128), "B": Tensor("BF16", [1536, 2], part + bytes(2048) + part)}
        adapter = lora(0.1)
        adapter["adapter_model.safetensors"] = {
            f"base_model.model.{module}.lora_{x}.weight": factor
            for module in modules
            for x, factor in factors.items()
        }
        flags = ("--adapter", self.folder(adapter))
        self.quantize(base, "int4", *flags, status=1, error="update-lost")

    def test_an_update_must_not_cost_more_than_leaving_it_out(self):
        """Every group has a 6, the largest code, and a hair more doubles the group's scale."""
        experts = LAYER + "mlp.experts"
        source = {}
        for stack, rows in (("gate_up_proj", 256), ("down_proj", 128)):
            source[f"{experts}.{stack}_blocks"] = filled("U8", [1, rows, 4, 16], 0x17)
            source[f"{experts}.{stack}_scales"] = filled("U8", [1, rows, 4], 120)
        base = self.model(
            source, model_type="gpt_oss", quantization_config={"quant_method": "mxfp4"}
        )
        adapter = lora(0.1, experts)
        adapter["adapter_config.json"]["target_parameters"] = ["mlp.experts.down_proj"]
        flags = ("--adapter", self.folder(adapter))
        _, outcome = self.quantize(base, "mxfp4", *flags, status=1, error="update-lost")
        self.assertIn("would change scales", outcome.finding("update-lost"))

    def test_an_update_is_lost_where_another_format_has_the_same_values(self):
        codes = integers_of(128, 128, 16)
        gptq = {
            f"{DOWN}.qweight": down_columns(codes, 4),
            f"{DOWN}.qzeros": along_rows([[7] * 128], 4),
            f"{DOWN}.scales": filled("F16", [1, 128], 2**-7),
        }
        config = {"quant_method": "gptq", "bits": 4, "group_size": 128}
        mxfp4, _ = self.quantize(self.model(weights(DOWN)), "mxfp4")
        light, heavy = self.folder(lora(0.1)), self.folder(lora(60))
        for source, scheme in (
            (self.model(gptq, quantization_config=config), "int4"),
            (mxfp4, "mxfp8"),
        ):
            with self.subTest(scheme):
                self.quantize(source, scheme, "--adapter", light, status=1, error="update-lost")
                self.quantize(source, scheme, "--adapter", heavy)

    def test_an_output_is_a_reference_for_its_own_source(self):
        dense = self.model(weights(DOWN))
        for scheme in SCHEMES:
            with self.subTest(scheme):
                reference, _ = self.quantize(dense, scheme)
                self.unquant("quantize", dense, self.vacant(), "--like", reference)

    def test_an_adapter_beside_the_weights_must_be_merged(self):
        source = write_files(self.model(weights(DOWN)), lora(9))
        self.quantize(source, "int4", status=1, error="unmerged-weights")
        dest, _ = self.quantize(source, "int4", "--adapter", source)
        self.assertEqual(contents(dest).keys(), {"config.json", "model.safetensors"})

    def test_the_other_modules_of_an_embedding_model_stay_dense(self):
        module = {"2_Dense/model.safetensors": weights("linear"), "2_Dense/config.json": {}}
        modules = {"modules.json": [{"path": ""}, {"path": "2_Dense"}]}
        dest, _ = self.quantize(write_files(self.model(weights(DOWN)), module | modules), "int8")
        self.assertIn(f"{DOWN}.weight_packed", load(dest))
        self.assertEqual(load(dest / "2_Dense"), weights("linear"))

    def test_excluding_a_layer_is_not_keeping_it_dense(self):
        source = self.folder(llama(weights(DOWN, "lm_head"), hidden_size=128, vocab_size=128))
        outcome = self.quantize(source, "int8", "--exclude=lm_head.*")[1]
        self.assertIn("use --keep", outcome.finding("missing-weight"))

    def test_a_class_whose_layers_transformers_does_not_replace(self):
        source = self.model(weights("transformer.h.0.mlp.dense_h_to_4h"), model_type="falcon")
        self.quantize(source, "fp8", warning="loader-fault")

    def test_an_adapter_is_merged_before_rounding(self):
        adapter = self.folder(lora(9))
        source = self.model(weights(DOWN))
        merged = self.convert(source, "--adapter", adapter, "--dtype=fp32")
        in_one_pass, _ = self.quantize(source, "nvfp4", "--adapter", adapter)
        self.assertEqual(load(in_one_pass), load(self.quantize(merged, "nvfp4")[0]))

    def test_a_head_that_an_adapter_has_untied_cannot_be_excluded(self):
        source = self.model(weights(DOWN, "model.embed_tokens"), tie_word_embeddings=True)
        saved = weights("base_model.model.lm_head", values=noise(128, 128, seed=1))
        config = {"peft_type": "LORA", "r": 2, "lora_alpha": 9}
        adapter = self.folder({"adapter_model.safetensors": saved, "adapter_config.json": config})
        flags = ("fp8", "--adapter", adapter)
        self.assertIn("lm_head.weight", load(self.quantize(source, *flags)[0]))
        self.quantize(source, *flags, "--exclude=lm_head.*", status=1, error="missing-lm-head")

    def test_parts_add_up_to_the_whole(self):
        source = self.model(weights(*(f"{LAYER}self_attn.{x}_proj" for x in "qkvo")))
        flags = ("--scheme=nvfp4", "--max-shard-size=10KB")
        dest = self.vacant()
        for part in ("1/2", "0/2"):
            self.unquant("quantize", source, dest, *flags, "--part", part)
        self.assertEqual(load(dest), load(self.quantize(source, "nvfp4")[0]))

    def test_no_value_is_rounded_up_to_infinity(self):
        source = self.model(weights(DOWN, values=filled("F16", [128, 128], 65504)))
        self.quantize(source, "fp8-row", status=1, error="overflow")
        dest, _ = self.quantize(source, "mxfp4")
        self.assertEqual(
            load(self.convert(dest)), weights(DOWN, values=filled("BF16", [128, 128], 65536))
        )

    def test_values_that_cannot_be_written(self):
        for scheme in SCHEMES:
            for name in (DOWN, "model.embed_tokens"):
                spoiled = Tensor("BF16", [128, 128], NOISE.data[:-2] + b"\xc0\x7f")
                source = self.model(weights(DOWN) | weights(name, values=spoiled))
                dest = self.vacant()
                self.unquant(
                    "quantize", source, dest, "--scheme", scheme, status=1, error="non-finite"
                )
                self.assertEqual(list(dest.glob("*.safetensors")), [])


class Choosing(SchemeTest):
    def test_what_stays_dense_is_listed_with_its_reason(self):
        reasons = {
            "model.embed_tokens": "outside",
            "visual.blocks.0.mlp.fc1": "outside",
            LAYER + "mlp.gate": "not known",
            LAYER + "self_attn.q_proj": "fuse",
            LAYER + "self_attn.k_proj": "shape",
            LAYER + "mlp.gate_proj": "--keep",
            LAYER + "mlp.up_proj": "fuse",
        }
        tensors = weights(DOWN, *reasons) | weights(
            LAYER + "self_attn.k_proj", values=noise(32, 128)
        )
        source = self.model(tensors | weights("mtp.layers.0.mlp.gate_proj", values=noise(64, 192)))
        dest, outcome = self.quantize(source, "int4", "--keep", "model.*gate_proj*")
        dense = {each["name"]: each["reason"] for each in outcome.report["dense_matrices"]}
        self.assertEqual(len(dense), len(reasons))
        config = json.loads((dest / "config.json").read_text())["quantization_config"]
        for module, reason in reasons.items():
            self.assertIn(reason, dense[f"{module}.weight"])
            self.assertIn(module, config["ignore"])
            self.assertEqual(load(dest)[f"{module}.weight"], tensors[f"{module}.weight"])
        patterns = {r"re:(.*\.)?layers\.0\.mlp\.gate$", r"re:(.*\.)?visual(\.|$)", "lm_head"}
        self.assertLessEqual(patterns, set(config["ignore"]))
        # It would match the prediction layer's too.
        self.assertNotIn(r"re:(.*\.)?layers\.0\.mlp\.gate_proj$", config["ignore"])
        self.assertEqual(config["config_groups"]["group_0"]["weights"]["group_size"], 64)
        plan = self.plain("quantize", source, self.vacant(), "--scheme=int4", "--dry-run").stdout
        self.assertRegex(plan, r"1 weight left dense: .*shape\n  .*k_proj")

    def test_stacks_are_split_whichever_way_round_they_are(self):
        both, down = noise(2, 128, 192), noise(2, 192, 64, seed=1)
        block, singles = LAYER + "mlp.experts", {}
        for expert in (0, 1):
            for name, stack, start, shape in (
                ("gate", both, 0, [64, 192]),
                ("up", both, 64 * 192, [64, 192]),
                ("down", down, 0, [192, 64]),
            ):
                start += expert * math.prod(stack.shape[1:])
                singles[f"{block}.{expert}.{name}_proj.weight"] = gathered(
                    stack, start, shape, [shape[1], 1]
                )
        expected = load(self.quantize(self.model(singles), "nvfp4", warning="loader-fault")[0])
        stacks = {f"{block}.gate_up_proj": both, f"{block}.down_proj": down}
        turned = {
            name: gathered(
                t, 0, [2, t.shape[2], t.shape[1]], [t.shape[1] * t.shape[2], 1, t.shape[2]]
            )
            for name, t in stacks.items()
        }
        for tensors in (stacks, turned):
            source = self.model(tensors)
            self.quantize(source, "nvfp4", status=1, error="foreign-names")
            self.assertEqual(
                load(self.quantize(source, "nvfp4", "--allow=foreign-names")[0]), expected
            )

    def test_one_file_for_comfyui(self):
        chosen = "model.diffusion_model.double_blocks.0.img_attn.qkv"
        dense = weights("model.diffusion_model.img_in", f"{chosen}_norm", "text.layers.0.fc")
        source = self.folder({"flux.safetensors": weights(chosen) | dense}) / "flux.safetensors"
        self.quantize(source, "fp8-comfy", status=2, error="usage")
        stored = load(self.quantize(source, "fp8-comfy", name="out.safetensors")[0])
        self.assertEqual(
            json.loads(stored.pop(f"{chosen}.comfy_quant").data), {"format": "float8_e4m3fn"}
        )
        scale = f32(max(map(abs, NOISE.values())) / 448)
        self.assertEqual(stored.pop(f"{chosen}.weight_scale"), filled("F32", [], scale))
        codes = bytes(E4M3.nearest(f32(x / scale)) for x in NOISE.values())
        self.assertEqual(stored, dense | {f"{chosen}.weight": Tensor("F8_E4M3", [128, 128], codes)})

    def test_an_update_is_lost_under_one_scale_for_a_whole_weight(self):
        source = self.folder({"flux.safetensors": weights("blocks.0.attn.qkv")})
        one_file = {"name": "out.safetensors"}
        base, _ = self.quantize(source / "flux.safetensors", "fp8-comfy", **one_file)
        for alpha, expected in ((0.1, {"status": 1, "error": "update-lost"}), (60, {})):
            adapter = self.folder(lora(alpha, "blocks.0.attn.qkv"))
            self.quantize(base, "fp8-comfy", "--adapter", adapter, **one_file, **expected)

    def test_refusals(self):
        good = weights(DOWN)
        for code, cause, source in (
            ("bad-config", "model_type", self.model(good, model_type=None)),
            ("bad-config", "config.json", self.folder({"model.safetensors": good})),
            ("unsupported", "Conv1D", self.model(good, model_type="gpt2")),
            ("unsupported", "only in mxfp4", self.model(good, model_type="gpt_oss")),
            ("unsupported", "[100, 128]", self.model(weights(DOWN, values=noise(100, 128)))),
            ("unknown-architecture", "encoder", self.model(good, is_encoder_decoder=True)),
            ("unknown-architecture", "most", self.model(good | weights(LAYER + "a", LAYER + "b"))),
        ):
            with self.subTest(code=code, cause=cause):
                _, outcome = self.quantize(source, "fp8", status=1, error=code)
                self.assertIn(cause, outcome.finding(code))
        self.quantize(source, "fp8", "--allow=unknown-architecture")
        for flags in (["fp7"], ["fp8", "--like", source], ["fp8", "--scales=keep"]):
            self.quantize(source, *flags, status=2, error="usage")
        self.quantize(source, "fp8", name="out.safetensors", status=2, error="usage")
