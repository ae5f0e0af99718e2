"""No config key and no packed tensor is passed over, and what convert repairs."""

import json

from end_to_end import dialects, layouts
from end_to_end.samples import ONE, checkpoint, fp8, quantized_by, raw, scaled
from support.folders import contents
from support.program import ProgramTest
from support.tensors import encode, filled, load, tensor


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
        self.convert(source, warning="unstated-layout")
        self.refuse(source, "unstated-layout", "--strict")
        dest = self.convert(source, "--dtype=fp32", "--strict", "--assume", "nvfp4=tiled")
        self.assertEqual(load(dest), layout.dense)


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
