"""Experts that a quantizer split are written as their architecture is published."""

from cli import dialects, layouts
from cli.layouts import dense, floats, fp8_matrix, transposed
from cli.samples import ONE, checkpoint, quantized_by
from support.folders import contents, sharded
from support.program import ProgramTest
from support.tensors import filled, load, tensor

E, INNER, HIDDEN = 11, 3, 20
B = "model.layers.0.mlp"
SHAPES = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}


def split_experts(spelling="{B}.experts.{e}.{name}", biases=False, shapes=SHAPES):
    """FP8 experts, and each projection's values as a matrix for each expert."""
    stored, values = {}, {}
    for e in range(E):
        for name, (n, k) in shapes.items():
            module = spelling.format(B=B, e=e, name=name)
            stored[f"{module}.weight"], q = fp8_matrix(n, k)
            stored[f"{module}.weight_scale"] = filled("F32", [], 2.0**e)
            values.setdefault(name, []).append([[x * 2.0**e for x in row] for row in q])
            if biases:
                stored[f"{module}.bias"], (bias,) = floats("F32", 1, n, [n])
                values.setdefault(f"{name}_bias", []).append(bias)
    return stored, values


def array(nested):
    shape, flat = [len(nested)], nested
    while isinstance(flat[0], list):
        shape.append(len(flat[0]))
        flat = [item for part in flat for item in part]
    return tensor("F32", shape, flat)


def joined(gates, ups, alternate=False):
    if alternate:
        return [
            [row for pair in zip(g, u, strict=True) for row in pair]
            for g, u in zip(gates, ups, strict=True)
        ]
    return [g + u for g, u in zip(gates, ups, strict=True)]


def turned(matrices):
    return [transposed(matrix) for matrix in matrices]


def config(model_type, **more):
    return {"model_type": model_type, "num_local_experts": E} | quantized_by("fp8") | more


STORED, VALUES = split_experts()
GATE, UP, DOWN = VALUES.values()
FUSED = {f"{B}.experts.gate_up_proj": joined(GATE, UP), f"{B}.experts.down_proj": DOWN}
TURNED = {name: turned(stack) for name, stack in FUSED.items()}


class Fusing(ProgramTest):
    def check(self, stored, model_config, expected, *flags):
        source = self.folder(checkpoint(stored, model_config))
        wanted = {name: array(v) if isinstance(v, list) else v for name, v in expected.items()}
        for resources in ((), ("--threads=3", "--chunk-rows=1"), ("--max-memory=64KiB",)):
            dest = self.convert(source, "--dtype=fp32", "--strict", *flags, *resources)
            self.assertEqual(load(dest), wanted)
        self.unquant("diff", source, dest, *flags)
        self.unquant("validate", "--deep", "--strict", dest)

    def test_each_form(self):
        sparse, moe = "model.layers.0.block_sparse_moe", "model.layers.0.moe"
        numbered = {
            f"{sparse}.experts.{e}.{name}.weight": matrices[e]
            for name, matrices in (("w1", GATE), ("w3", UP), ("w2", DOWN))
            for e in range(E)
        }
        granite = {f"{B}.input_linear.weight": joined(GATE, UP), f"{B}.output_linear.weight": DOWN}
        for model_type, expected, router in (
            ("mixtral", numbered, f"{sparse}.gate"),
            ("granitemoe", granite, f"{B}.router.layer"),
            ("gemma4_text", FUSED, f"{B}.router"),
            ("step3p5", {f"{moe}.{k}.weight": v for k, v in VALUES.items()}, f"{moe}.router"),
            ("llama4", TURNED, f"{B}.router"),
        ):
            with self.subTest(model_type):
                stored = STORED | {f"{B}.router.weight": ONE}
                self.check(stored, config(model_type), expected | {f"{router}.weight": ONE})

    def test_transposed_matrices_of_several_strips_and_tiles(self):
        shapes = {"gate_proj": (70, 300), "up_proj": (70, 300), "down_proj": (300, 70)}
        stored, values = split_experts(shapes=shapes)
        gate, up, down = values.values()
        expected = dict(zip(FUSED, (turned(joined(gate, up)), turned(down)), strict=True))
        self.check(stored, config("llama4"), expected)

    def test_each_spelling(self):
        for spelling in ("{B}.experts.{name}.{e}", "{B}.experts.experts.{e}.{name}"):
            stored, values = split_experts(spelling)
            gate, up, down = values.values()
            expected = dict(zip(FUSED, (joined(gate, up), down), strict=True))
            self.check(stored, config("mistral4"), expected)

    def test_a_joined_matrix_is_cut_where_the_model_keeps_two(self):
        shapes = {"input_linear": (2 * INNER, HIDDEN), "output_linear": (HIDDEN, INNER)}
        stored, values = split_experts("{B}.{name}.{e}", shapes=shapes)
        both, down = values.values()
        parts = {"w1": [m[:INNER] for m in both], "w3": [m[INNER:] for m in both], "w2": down}
        expected = {f"{B}.experts.{e}.{k}.weight": v[e] for k, v in parts.items() for e in range(E)}
        self.check(stored, config("lfm2_moe"), expected)

    def test_gpt_oss_is_cut_in_two_ways(self):
        stored, values = split_experts(biases=True)
        for way in ("halves", "split"):
            matrices, biases = (
                joined(values[f"gate_proj{end}"], values[f"up_proj{end}"], way == "split")
                for end in ("", "_bias")
            )
            expected = {
                f"{B}.experts.gate_up_proj": turned(matrices),
                f"{B}.experts.gate_up_proj_bias": biases,
                f"{B}.experts.down_proj": turned(values["down_proj"]),
                f"{B}.experts.down_proj_bias": values["down_proj_bias"],
            }
            self.check(stored, config("gpt_oss"), expected, "--assume", f"gate-up={way}")
        self.check(stored, config("gpt_oss", transformers_version="4.57.1"), expected)
        source = self.folder(
            checkpoint(stored, config("gpt_oss") | quantized_by("fp8", autoround_version="0.16.1"))
        )
        self.refuse(source, "ambiguous-layout")
        self.unquant("validate", "--deep", source, warning="ambiguous-layout")

    def test_every_format_can_be_transposed_and_stacked(self):
        every = layouts.float_layouts() | layouts.integer_layouts() | dialects.dialect_layouts()
        for title, (parts, result, settings) in every.items():
            if list(result) != ["p.weight"] or title.startswith("MLX"):
                continue
            with self.subTest(title):
                (n, k), flat = result["p.weight"].shape, result["p.weight"].values()
                stored = {}
                for e in range(2):
                    stored[f"b.experts.{e}.down_proj.weight"] = filled("F32", [k, n], e)
                    for name in ("gate_proj", "up_proj"):
                        stored |= {f"b.experts.{e}.{name}{key[1:]}": v for key, v in parts.items()}
                source = self.folder(checkpoint(stored, settings | {"model_type": "llama4"}))
                if title.startswith("NF4"):  # Its rows end inside a byte.
                    self.refuse(source, "unsupported")
                    continue
                stack = dense([2, k, 2 * n], lambda _, c, r: flat[r % n * k + c])  # noqa: B023
                for flags in ((), ("--chunk-rows=3",)):
                    found = load(self.convert(source, "--dtype=fp32", *flags))
                    self.assertEqual(found["b.experts.gate_up_proj"], stack)

    def test_a_zero_bias_stays_where_the_stack_needs_it(self):
        parts, _, settings = layouts.gptq(4)
        stored = {"b.experts.0.down_proj.weight": filled("F16", [160, 64])}
        stored["b.experts.0.down_proj.bias"] = filled("F16", [160])
        for name in ("gate_proj", "up_proj"):
            stored |= {f"b.experts.0.{name}{key[1:]}": part for key, part in parts.items()}
        source = self.folder(checkpoint(stored, settings | {"model_type": "openai_privacy_filter"}))
        found = load(self.convert(source))
        self.assertEqual(found["b.experts.gate_up_proj_bias"], filled("F16", [1, 128], 0))

    def test_dense_parts_of_several_types_lose_nothing(self):
        stored = {}
        for e, (dtype, value) in enumerate((("BF16", 2.0**100), ("F16", 1 + 2.0**-10))):
            stored |= {f"b.experts.{e}.{k}.weight": filled(dtype, [1, 1], value) for k in SHAPES}
        found = load(self.convert(self.folder(checkpoint(stored, {"model_type": "zaya"}))))
        self.assertEqual(found["b.experts.down_proj"], array([[[2.0**100]], [[1 + 2.0**-10]]]))

    def test_shares_and_single_shards_add_up_to_the_whole(self):
        names = list(STORED)
        files = sharded(*({name: STORED[name] for name in names[i::3]} for i in range(3)))
        source = self.folder(files | {"config.json": config("llama4")})
        flags = ("--dtype=fp32", "--max-shard-size=100")
        whole, shared = self.convert(source, *flags), self.vacant()
        for part in ("0/2", "1/2"):
            self.unquant("convert", source, shared, "--part", part, *flags)
        self.assertEqual(contents(shared), contents(whole))
        pieces = [load(self.convert(shard, "--dtype=fp32")) for shard in source.glob("model-*")]
        self.assertCountEqual(
            [item for piece in pieces for item in piece.items()], load(whole).items()
        )

    def test_what_was_written_under_stored_names_is_found_out_and_repaired(self):
        source = self.folder(checkpoint(STORED, config("llama4")))
        kept = self.convert(
            source, "--allow=foreign-names", "--dtype=fp32", warning="foreign-names"
        )
        self.assertIn(f"{B}.experts.0.up_proj.weight", load(kept))
        self.unquant("validate", "--strict", kept)
        self.unquant("validate", "--release", kept, status=1, error="foreign-names")
        self.assertEqual(load(self.convert(kept)), {k: array(v) for k, v in TURNED.items()})


class Faults(ProgramTest):
    def test_a_stack_needs_every_part_and_no_more(self):
        def without(text):
            return {name: part for name, part in STORED.items() if text not in name}

        one = f"{B}.experts.4.up_proj"
        for code, stored, settings in (
            ("missing-expert", without(".4."), {}),
            ("missing-expert", without(".10."), {}),
            ("missing-expert", without(one), {}),
            ("expert-count", STORED, {"num_local_experts": 10}),
            ("bad-layout", without(one) | {f"{one}.weight": ONE}, {}),
            ("name-clash", STORED | {f"{B}.experts.down_proj": ONE}, {}),
            ("name-clash", STORED | {f"{B}.experts.up_proj.4.weight": ONE}, {}),
            ("foreign-names", STORED | {f"{one}.bias": ONE}, {}),
            ("foreign-names", STORED | {f"{B}.experts.4.norm.weight": ONE}, {}),
            ("foreign-names", STORED, {"model_type": "ergo"}),
            ("foreign-names", {k.replace("_proj", ""): v for k, v in STORED.items()}, {}),
        ):
            with self.subTest(code=code, tensors=len(stored)):
                source = self.folder(checkpoint(stored, config("llama4") | settings))
                self.refuse(source, code)
                self.refuse(source, code, "--include", "*.3.*")

    def test_a_nan_or_a_zero_scale_in_the_right_half_of_a_stack(self):
        up = f"{B}.experts.4.up_proj.weight"
        nan = STORED[up]._replace(data=STORED[up].data[:-1] + b"\x7f")
        for code, change in (
            ("non-finite", {up: nan}),
            ("zero-scale", {f"{up}_scale": filled("F32", [], 0)}),
        ):
            source = self.folder(checkpoint(STORED | change, config("llama4")))
            outcome = self.unquant("validate", "--deep", source, status=1, error=code)
            self.assertIn("gate_up_proj", outcome.finding(code))

    def test_selecting_a_stack_does_not_hide_a_fault_in_its_part(self):
        stored = {k: v for k, v in STORED.items() if k != f"{B}.experts.4.up_proj.weight_scale"}
        source = self.folder(checkpoint(stored, config("llama4")))
        self.refuse(source, "missing-scale", "--include", "*.gate_up_proj")
        self.convert(source, "--include", "*.down_proj")

    def test_servers_are_judged_by_the_stored_names(self):
        scales = {k.replace("weight_scale", "input_scale"): v for k, v in STORED.items()}
        static = config("llama4") | quantized_by("fp8", activation_scheme="static")
        self.unquant("validate", "--strict", self.folder(checkpoint(STORED | scales, static)))
        del scales[f"{B}.experts.7.up_proj.input_scale"]
        outcome = self.unquant("validate", self.folder(checkpoint(STORED | scales, static)))
        self.assertIn("experts.7.up_proj", outcome.finding("missing-activation-scale"))
