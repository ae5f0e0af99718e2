"""No config key and no packed tensor is passed over, and what convert repairs."""

import json
from functools import partial

from cli import dialects, layouts
from cli.samples import ONE, checkpoint, fp8, quantized_by, raw, scaled
from support.folders import contents, shard_name, sharded
from support.program import ProgramTest
from support.tensors import encode, f32, filled, load, tensor


class ConfigKeys(ProgramTest):
    def source(self, **settings):
        return self.folder(checkpoint(scaled(), quantized_by("fp8", **settings)))

    def test_an_unknown_key_is_a_doubt_that_gates_fail_on(self):
        source = self.source(novel={"inner_rotation": 1})
        outcome = self.plain("convert", source, self.vacant())
        self.assertIn("'novel'", outcome.stderr)
        self.assertNotIn("is ready", outcome.stdout + outcome.stderr)
        self.refuse(source, "unknown-option", "--strict")
        self.convert(source, "--strict", "--allow", "unknown-option")
        strict = self.unquant("validate", "--strict", source)
        self.assertIn("unknown-option", strict.codes("note"))
        self.unquant("validate", "--release", source, status=1, error="unknown-option")

    def test_keys_that_say_nothing(self):
        for settings in (
            {"novel": None, "rotation": False, "pack_order": 0, "a": "", "b": [], "c": {}},
            {"kv_cache_novel": 1, "meta": {"hadamard": True}, "static_novel": 1},
            {"model.layers.0": {"bits": 8}, "a": {"bits": 8}, "dynamic": {"re:x": {"bits": 8}}},
        ):
            with self.subTest(settings):
                source = self.source(**settings)
                self.assertIn("is ready", self.plain("convert", source, self.vacant()).stdout)
                self.convert(source, "--strict")

    def test_keys_that_change_the_layout_are_refused_by_name(self):
        for key, settings in {
            "Use_HADAMARD": {"Use_HADAMARD": True},
            "kv_cache_rotation": {"kv_cache_rotation": 1},
            "nibble_order": {"dynamic": {"x": {"nibble_order": "high"}}},
            "spinquant_config": {"spinquant_config": {"r1": True}},
            "weight_scale_semantics": {"dynamic": {"x": {"weight_scale_semantics": "inverse"}}},
            "sideways": {"weight_scale_semantics": "sideways"},
            "W4A8_AWQ": {"quant_algo": "W4A8_AWQ"},
        }.items():
            with self.subTest(key):
                outcome = self.refuse(self.source(**settings), "unsupported")
                self.assertIn(key, outcome.finding("unsupported"))

    def test_a_module_is_looked_into_though_its_name_is_a_harmless_key(self):
        config = quantized_by("fp8", lm_head={"hadamard": True})
        self.refuse(self.folder(checkpoint(scaled("lm_head"), config)), "unsupported")

    def test_innocent_words_imply_no_layout(self):
        self.convert(self.source(transformer_quantile=1), warning="unknown-option")

    def test_strict_fails_on_a_warning_from_the_data_and_publishes_nothing(self):
        source = self.folder(checkpoint(scaled(code=0x7F)))
        for _ in range(2):
            dest = self.scratch / "out"
            self.unquant("convert", source, dest, "--strict", status=1)
            self.assertFalse((dest / "model.safetensors").exists())
        self.unquant("convert", source, dest, warning="non-finite")


class Leftovers(ProgramTest):
    def test_what_is_no_weight_is_never_copied(self):
        codes = filled("U8", [4, 4], 1)
        for name, extra in {
            "b.table": {"b.table": codes, "b.table_novel_scale": ONE},
            "b.codes_weight": {"b.codes_weight": filled("I16", [4, 4], 1)},
            "a.hadamard_matrix": {"a.hadamard_matrix": ONE},
            "spinquant_r1": {"spinquant_r1": ONE},
            "shared_input_rotation_0": {"shared_input_rotation_0": ONE},
            "_pre_quant_scale": {"a.input_quantizer._pre_quant_scale": ONE},
            "convrot": {"a.comfy_quant": raw('{"format": "float8_e4m3fn", "convrot": true}')},
        }.items():
            with self.subTest(name):
                source = self.folder(checkpoint(scaled() | extra))
                outcome = self.refuse(source, "unsupported", "--allow", "unsupported")
                self.assertIn(name, outcome.finding("unsupported"))

    def test_codes_that_lost_their_scale(self):
        self.refuse(
            self.folder(checkpoint(scaled() | {"b.up_proj": filled("U8", [4, 4], 1)})),
            "missing-part",
        )

    def test_tables_stay_and_quantizer_state_goes(self):
        stays = {"router.tid2eid": filled("I32", [4, 4], 1), "altup.correct_output_scale": ONE}
        goes = {
            "a.input_quantizer._amax": ONE,
            "a.weight_quantizer._scale": ONE,
            "attn.prob_output_scale": ONE,
            "b.scale_weight": filled("F32", [], 1),
        }
        dest = self.convert(self.folder(checkpoint(scaled() | {"b.weight": ONE} | stays | goes)))
        self.assertEqual(load(dest).keys(), {"a.weight", "b.weight", *stays})

    def test_a_stated_block_size_is_never_second_guessed(self):
        tensors = {"a.weight": fp8([64, 64]), "a.weight_scale_inv": ONE}
        stated = quantized_by("fp8", weight_block_size=[128, 128])
        for config, offered in ((stated, False), (None, True)):
            outcome = self.refuse(self.folder(checkpoint(tensors, config)), "scale-shape")
            self.assertEqual("--block-size" in outcome.finding("scale-shape"), offered)


class TiledScales(ProgramTest):
    def exported(self, layout):
        header = {"format": "pt", "quantization_config": '{"quant_algo": "NVFP4"}'}
        return self.folder(checkpoint(encode(layout.stored, header), layout.config))

    def test_the_shape_decides_where_it_can(self):
        for tiled in (False, True):
            layout = dialects.nvfp4(dialects.modelopt(), n=6, tiled=tiled)
            dest = self.convert(self.exported(layout), "--dtype=fp32", "--strict")
            self.assertEqual(load(dest), layout.dense)

    def test_whole_tiles_are_in_doubt_until_the_user_says(self):
        layout = dialects.nvfp4(dialects.modelopt(), tiled=True)
        source = self.exported(layout)
        self.refuse(source, "unstated-layout")
        dest = self.convert(source, "--dtype=fp32", "--strict", "--assume", "nvfp4=tiled")
        self.assertEqual(load(dest), layout.dense)


def mlx_stack(name, count, rows, columns, bits=4):
    """The stored tensors of quantized matrices, and their values by matrix, row and column."""
    q = layouts.integers(count * rows, columns, 1 << bits)
    grid = [count, rows, columns // 32]
    (scales, s), (biases, b) = (layouts.floats("F32", count * rows, grid[2], grid) for _ in "sb")
    stored = {
        f"{name}.weight": layouts.along_rows(q, bits, "U32", [count, rows, columns * bits // 32]),
        f"{name}.scales": scales,
        f"{name}.biases": biases,
    }

    def value(matrix, r, c):
        row = matrix * rows + r
        return f32(q[row][c] * s[row][c // 32]) + b[row][c // 32]

    return stored, value


KEYS, key_at = mlx_stack("attn.embed_q", 3, 64, 32)
VALUES, value_at = mlx_stack("attn.unembed_out", 3, 5, 64)


class MlxArchitectures(ProgramTest):
    def source(self, model_type, *shards, **overrides):
        config = {
            "model_type": model_type,
            "quantization": {"bits": 4, "group_size": 32, **overrides},
        }
        return self.folder(sharded(*shards) | {"config.json": config})

    def test_stacks_of_experts_are_split(self):
        stored, value = mlx_stack("b.switch_mlp.up_proj", 3, 5, 64, bits=8)
        stored["b.switch_mlp.down_proj.weight"] = tensor("F32", [3, 1, 2], range(6))
        override = {"b.switch_mlp.up_proj": {"bits": 8, "group_size": 32}}
        for model_type, up, down in (
            ("qwen3_moe", "up_proj", "down_proj"),
            ("mixtral", "w3", "w2"),
        ):
            expected = {}
            for e in range(3):
                expected[f"b.experts.{e}.{up}.weight"] = layouts.dense([5, 64], partial(value, e))
                expected[f"b.experts.{e}.{down}.weight"] = tensor("F32", [1, 2], [2 * e, 2 * e + 1])
            source = self.source(model_type, stored, **override)
            self.assertEqual(load(self.convert(source, "--dtype=fp32", "--chunk-rows=2")), expected)
            allowed = load(self.convert(source, "--allow", "foreign-names"))
            self.assertEqual(allowed.keys(), {name for name in stored if name.endswith("weight")})

    def test_kv_b_proj_is_put_together_head_by_head(self):
        def value(row, c):
            head, r = divmod(row, 37)
            return key_at(head, c, r) if r < 32 else value_at(head, r - 32, c)

        expected = {"attn.kv_b_proj.weight": layouts.dense([3 * 37, 64], value)}
        dense_keys = {"attn.embed_q.weight": layouts.dense([3, 64, 32], key_at)}
        for keys in (KEYS, dense_keys):
            source = self.source("deepseek_v3", VALUES | {"norm": ONE}, keys)
            for flags in ((), ("--chunk-rows=3",), ("--max-memory=64KiB",)):
                dest = self.convert(source, "--dtype=fp32", *flags)
                self.assertEqual(load(dest), expected | {"norm": ONE})
            for number, own in ((1, {"norm": ONE}), (2, expected)):
                self.assertEqual(
                    load(self.convert(source / shard_name(number, 2), "--dtype=fp32")), own
                )

    def test_what_cannot_be_rearranged_is_refused(self):
        stack, _ = mlx_stack("b.switch_mlp.up_proj", 2, 2, 32)
        for code, name, stored in (
            ("missing-part", "attn.unembed_out", KEYS),
            ("missing-part", "attn.embed_q", VALUES),
            ("bad-layout", "kv_b_proj", KEYS | mlx_stack("attn.unembed_out", 2, 5, 64)[0]),
            ("bad-layout", "gate_proj", stack | {"b.switch_mlp.gate_proj.weight": ONE}),
            ("scale-shape", "up_proj", stack | {"b.switch_mlp.up_proj.scales": ONE}),
            ("foreign-names", "up_proj.bias", stack | {"b.switch_mlp.up_proj.bias": ONE}),
        ):
            with self.subTest(code=code, name=name):
                other = layouts.mlx(4).stored
                source = self.source("deepseek_v3", stored | other)
                outcome = self.refuse(source, code, "--include", "*[pj].weight")
                self.assertIn(name, outcome.finding(code))
        self.refuse(
            self.source("qwen3_moe", stack | {"b.experts.1.up_proj.weight": ONE}), "name-clash"
        )


class Repairs(ProgramTest):
    def test_head_norms_of_exl2(self):
        layout, name = layouts.exl2(), "layers.0.self_attn.q_norm.weight"
        repeated, differing = (tensor("F16", [2, 2], [1, 2, 1, last]) for last in (2, 3))
        for model_type, shape in (("qwen3", [2]), ("cohere", [2, 2])):
            files = checkpoint(layout.stored | {name: repeated}, {"model_type": model_type})
            self.assertEqual(list(load(self.convert(self.folder(files)))[name].shape), shape)
        files = checkpoint(layout.stored | {name: differing}, {"model_type": "qwen3"})
        self.refuse(self.folder(files), "bad-layout")

    def test_a_mix_of_seven_and_eight_bits(self):
        seven, eight = layouts.packed_integers(7, old_packing=True), layouts.packed_integers(8)
        groups = {
            name: layout.config["quantization_config"]["config_groups"]["group_0"]
            | {"targets": [name]}
            for name, layout in (("p", seven), ("q", eight))
        }
        config = quantized_by("compressed-tensors", format="pack-quantized", config_groups=groups)
        stored = seven.stored | {"q" + name[1:]: part for name, part in eight.stored.items()}
        dest = self.convert(self.folder(checkpoint(stored, config)), "--dtype=fp32")
        self.assertEqual(load(dest), seven.dense | {"q.weight": eight.dense["p.weight"]})

    def test_mistrals_params_come_with_its_lone_file(self):
        params = {"dim": 2, "quantization": {"qformat_weight": "fp8_e4m3"}}
        source = self.folder({"consolidated.safetensors": scaled(), "params.json": params})
        dest = self.convert(source / "consolidated.safetensors")
        self.assertEqual(json.loads(contents(dest)["params.json"]), {"dim": 2})
        again = self.unquant("convert", source / "consolidated.safetensors", dest)
        self.assertTrue(again.report["already_done"])
        occupied = self.folder({"params.json": "mine"})
        self.unquant("convert", source / "consolidated.safetensors", occupied)
        self.assertEqual(contents(occupied)["params.json"], b"mine")

    def test_components_nested_in_subfolders(self):
        nested = "text_encoder/llm/model.safetensors"
        source = self.folder({"model_index.json": {}, nested: scaled()})
        dest = self.convert(source, "--dtype=fp32")
        self.assertEqual(load(dest / nested), {"a.weight": filled("F32", [2, 2], 2)})
