"""quantize --like REF.gguf. The interop tests hold the encoders and rules against llama.cpp."""

import math
import random
import struct

from cli.gguf.files import Stored, dense, gguf, parse, plain, scalar, split, stored, strings
from cli.gguf.test_like import CONFIG, EMBEDDING, LAYER, keys_of, unpaired
from cli.remote.hub_test import REPO, HubTest
from support.folders import contents
from support.program import ProgramTest
from support.tensors import encode, filled, load, tensor

Q = stored("Q4_0", [32, 32], seed=1)
NORM = plain("F32", [32])
TENSORS = {"token_embd.weight": EMBEDDING, "blk.0.attn_q.weight": Q, "output_norm.weight": NORM}
KEYS = keys_of("llama") | {"tokenizer.ggml.tokens": strings(["a", "b b", "c", "<end>", "[PAD4]"])}
Q_NAME = LAYER + "self_attn.q_proj.weight"
WEIGHTS = {
    "model.embed_tokens.weight": dense("BF16", EMBEDDING),
    Q_NAME: dense("BF16", unpaired(Q, 4)),
    "model.norm.weight": dense("BF16", NORM),
}


def q8_0(values):
    """By the format's formula, for blocks whose peak is 127."""
    blocks = (values[at : at + 32] for at in range(0, len(values), 32))
    return b"".join(struct.pack("<e32b", 1, *block) for block in blocks)


def whole_numbers(count, seed=0):
    chance = random.Random(seed)
    return [127 if i % 32 == 0 else chance.randrange(-127, 127) for i in range(count)]


class WritingTest(ProgramTest):
    def reference(self, tensors=TENSORS, keys=KEYS, **options):
        return self.folder({"ref.gguf": gguf(tensors, keys, **options)}) / "ref.gguf"

    def source(self, weights=WEIGHTS, files=None, **settings):
        config = CONFIG | {"model_type": "llama"} | settings
        return self.folder(
            {"model.safetensors": encode(weights), "config.json": config} | (files or {})
        )

    def write(self, source, reference, *flags, **expected):
        dest = self.vacant("tuned.gguf")
        arguments = ("quantize", source, dest, "--like", reference, *flags)
        self.report = self.unquant(*arguments, **expected).report
        self.unquant("validate", dest, "--deep")
        return parse(dest.read_bytes())

    def assert_refused(self, source, reference, code, *flags, naming="", status=1):
        dest = self.vacant("tuned.gguf")
        outcome = self.unquant(
            "quantize", source, dest, "--like", reference, *flags, status=status, error=code
        )
        self.assertIn(naming, outcome.finding(code))
        self.assertEqual(list(dest.parent.iterdir()), [])

    def loose(self, weights):
        """A file with no config."""
        return self.folder({"w.safetensors": encode(weights)}) / "w.safetensors"


class Tensors(WritingTest):
    def test_unchanged_values_keep_their_bytes(self):
        for alignment in (32, 256):
            keys = KEYS | {"general.alignment": alignment}
            reference = self.reference(keys=keys, alignment=alignment)
            for flags in ((), ("--chunk-rows", 3), ("--threads", 1, "--io", "direct")):
                written = self.write(self.source(), reference, *flags)
                self.assertEqual(written[1], parse(reference.read_bytes())[1])
                self.assertEqual(
                    (self.report["codes_changed"], self.report["files"][0]["tensors"]), (0, 3)
                )

    def test_only_a_changed_block_is_encoded(self):
        old = stored("Q8_0", [3, 64])
        new = whole_numbers(32)
        source = self.loose({"w": tensor("F32", [3, 64], old.values[:96] + new + old.values[128:])})
        _, tensors = self.write(source, self.reference({"w": old}, {}))
        self.assertEqual(tensors["w"].data[:204], old.data[:102] + q8_0(new) + old.data[136:])
        self.assertEqual((self.report["groups_refitted"], self.report["relative_error"]), (1, 0))
        self.assertAlmostEqual(self.report["update_kept"], 1)

    def test_the_rounding_of_the_reference_is_not_called_an_update(self):
        chance = random.Random(0)
        base, tuned = (
            self.loose({"w": tensor("F32", [8, 256], [chance.gauss(0, 1) for _ in range(2048)])})
            for _ in range(2)
        )
        reference = self.vacant("base.gguf")
        layout = self.reference({"w": stored("Q8_0", [8, 256])}, {})
        self.unquant("quantize", base, reference, "--like", layout, "--scales=fresh")
        for source, is_updated in ((base, False), (tuned, True)):
            text = self.plain("quantize", source, self.vacant("a.gguf"), "--like", reference).stdout
            self.assertIn("codes changed", text)
            self.assertEqual("update kept" in text, is_updated)

    def test_rows_are_paired_however_the_work_is_cut(self):
        rows = Stored(8, [64, 1024], b"", whole_numbers(64 * 1024))
        reference = self.reference(TENSORS | {"blk.0.attn_q.weight": stored("Q8_0", [64, 1024])})
        source = self.loose(WEIGHTS | {Q_NAME: dense("BF16", unpaired(rows, 4))})
        for flags in ((), ("--chunk-rows", 1), ("--chunk-rows", 5, "--scales", "fresh")):
            _, tensors = self.write(source, reference, *flags)
            self.assertEqual(tensors["blk.0.attn_q.weight"].data, q8_0(rows.values))
        self.assertIsNone(self.report["update_kept"])

    def test_values_that_no_block_holds(self):
        for kind in ("Q8_0", "Q4_0", "F16"):
            reference = self.reference({"w": stored(kind, [1, 32])}, {})
            for value, code in (
                (math.nan, "non-finite"),
                (math.inf, "non-finite"),
                (1e8, "overflow"),
                (1e30, "overflow"),
            ):
                for mode in ("auto", "fresh"):
                    self.assert_refused(
                        self.loose({"w": filled("F32", [1, 32], value)}),
                        reference,
                        code,
                        "--scales",
                        mode,
                    )

    def test_a_type_with_no_encoder_is_copied_or_refused(self):
        old = stored("Q1_0", [2, 128])
        reference = self.reference({"w": old}, {})
        same, other = (
            self.loose({"w": dense("BF16", old)}),
            self.loose({"w": filled("BF16", [2, 128])}),
        )
        self.assertEqual(self.write(same, reference)[1], parse(reference.read_bytes())[1])
        self.assert_refused(other, reference, "unsupported", naming="Q1_0")
        self.assert_refused(same, reference, "unsupported", "--scales=fresh", naming="Q1_0")

    def test_a_codebook_type_may_become_a_k_quant(self):
        source = self.loose({"w": filled("BF16", [2, 256], 0.5)})
        for number, size, stand_in in ((16, 66, 11), (35, 66, 11), (21, 110, 12)):
            reference = self.reference({"w": Stored(number, [2, 256], bytes(2 * size))}, {})
            self.assert_refused(source, reference, "unsupported", naming="--allow unsupported")
            _, tensors = self.write(source, reference, "--allow=unsupported", warning="unsupported")
            self.assertEqual((tensors["w"].type, tensors["w"].shape), (stand_in, [2, 256]))
            self.assertLess(self.report["relative_error"], 0.002)

    def test_tensors_with_no_place(self):
        extras = ["model.vision_tower.patch.weight", "mtp.fc.weight", "model.layers.1.enorm.weight"]
        source = self.source(WEIGHTS | dict.fromkeys(extras, filled("BF16", [2])))
        self.assertEqual(self.write(source, self.reference())[1].keys(), TENSORS.keys())
        self.assertCountEqual(self.report["left_out"], extras)

        source = self.loose(WEIGHTS | {"score.weight": filled("BF16", [1, 32])})
        self.assert_refused(source, self.reference(), "not-in-reference", naming="score")
        self.assertEqual(
            self.write(source, self.reference(), "--allow=not-in-reference")[1].keys(),
            TENSORS.keys(),
        )

    def test_tensors_that_the_source_lacks(self):
        source = self.loose({k: v for k, v in WEIGHTS.items() if k != Q_NAME})
        self.assert_refused(source, self.reference(), "not-in-dense", naming="q_proj")
        _, tensors = self.write(source, self.reference(), "--allow=not-in-dense")
        self.assertEqual(tensors["blk.0.attn_q.weight"].data, Q.data)

    def test_heads(self):
        own = tensor("BF16", [5, 32], whole_numbers(160))
        _, tensors = self.write(self.loose(WEIGHTS | {"lm_head.weight": own}), self.reference())
        self.assertEqual(tensors["output.weight"].data[:170], q8_0(whole_numbers(160)))

        twice = self.loose(WEIGHTS | {"lm_head.weight": WEIGHTS["model.embed_tokens.weight"]})
        self.assertEqual(self.write(twice, self.reference())[1].keys(), TENSORS.keys())

        untied = self.reference(TENSORS | {"output.weight": stored("Q8_0", [5, 32], seed=9)})
        _, tensors = self.write(self.source(WEIGHTS | {"model.embed_tokens.weight": own}), untied)
        self.assertEqual(tensors["output.weight"], tensors["token_embd.weight"])

        self.assert_refused(self.loose(WEIGHTS), untied, "not-in-dense", naming="lm_head")

        gemma = self.reference(keys=keys_of("gemma2"))
        self.assert_refused(
            self.loose(WEIGHTS | {"lm_head.weight": own}), gemma, "like-mismatch", naming="lm_head"
        )

    def test_other_sizes_and_models(self):
        longer = WEIGHTS | {
            "model.embed_tokens.weight": tensor("BF16", [6, 32], whole_numbers(192))
        }
        self.assert_refused(
            self.loose(longer), self.reference(), "like-mismatch", "--allow=like-mismatch"
        )
        _, tensors = self.write(self.loose(longer), self.reference(keys=keys_of("gemma3")))
        self.assertEqual(tensors["token_embd.weight"].data[:170], q8_0(whole_numbers(160)))

        self.assert_refused(
            self.source(),
            self.reference(keys=keys_of("qwen2")),
            "like-mismatch",
            naming="model_type",
        )
        eps = self.reference(
            keys=KEYS | {"llama.attention.layer_norm_rms_epsilon": scalar("f", 1e-5)}
        )
        self.assert_refused(
            self.source(rms_norm_eps=1e-6), eps, "like-mismatch", naming="rms_norm_eps"
        )
        tower = self.reference({"v.blk.0.attn_q.weight": Q}, {"general.architecture": "clip"})
        self.assert_refused(self.source(), tower, "foreign-names")

    def test_gemma_4s_factors_that_nvfp4_has_absorbed(self):
        scales = plain("F32", [2])
        experts = stored("NVFP4", [2, 4, 64], global_scales=scales.values)
        tensors = {
            "token_embd.weight": EMBEDDING,
            "blk.0.ffn_down_exps.weight": experts,
            "blk.0.ffn_down_exps.scale": scales,
        }
        reference = self.reference(tensors, keys_of("gemma4"))
        original = self.folder({"config.json": CONFIG | {"model_type": "gemma4_text"}})
        weights = load(self.convert(reference, "--like", original))
        self.assertEqual(weights[LAYER + "router.per_expert_scale"], filled("F32", [2]))
        self.assertEqual(
            self.write(self.loose(weights), reference)[1], parse(reference.read_bytes())[1]
        )
        weights[LAYER + "router.per_expert_scale"] = filled("F32", [2], 2)
        self.assert_refused(
            self.loose(weights), reference, "unsupported", naming="per_expert_scale"
        )


class Keys(WritingTest):
    def keys(self, more_keys=None, files=None, **settings):
        return self.write(
            self.source(files=files, **settings), self.reference(keys=KEYS | (more_keys or {}))
        )[0]

    def test_those_about_the_reference_are_left_behind(self):
        gone = dict.fromkeys(("general.author", "general.finetune", "quantize.imatrix.file"), "x")
        kept = dict.fromkeys(("general.license.name", "general.size_label", "comfy.other"), "x")
        keys = self.keys({"general.name": "base"} | gone | kept)
        self.assertEqual(list(keys), [*KEYS, "general.name", *kept])
        self.assertEqual(keys["general.name"], "tuned")

    def test_templates(self):
        old = {
            "tokenizer.chat_template": "old",
            "tokenizer.chat_template.rag": "rag",
            "tokenizer.chat_templates": strings(["rag"]),
        }
        settings = {"tokenizer_config.json": {"chat_template": "settings"}}
        named = [{"name": "default", "template": "a"}, {"name": "tool use", "template": "b"}]
        for files, expected in (
            ({}, {"": "old", ".rag": "rag", "s": ["rag"]}),
            (settings | {"chat_template.json": {"chat_template": "json"}}, {"": "settings"}),
            ({"chat_template.json": {"chat_template": "json"}}, {"": "json"}),
            (settings | {"chat_template.jinja": b"\xef\xbb\xbfa\r\nb"}, {"": "a\nb"}),
            (
                {"tokenizer_config.json": {"chat_template": named}},
                {"": "a", ".tool_use": "b", "s": ["tool_use"]},
            ),
            (
                {"chat_template.jinja": "a", "additional_chat_templates/x.jinja": "b"},
                {"": "a", ".x": "b", "s": ["x"]},
            ),
        ):
            start = "tokenizer.chat_template"
            found = {
                k.removeprefix(start): v
                for k, v in self.keys(old, files).items()
                if k.startswith(start)
            }
            self.assertEqual(found, expected, files)

    def test_special_tokens(self):
        key = "tokenizer.ggml.eos_token_id"
        self.assertEqual(self.keys({key: 1})[key], 1)
        self.assertEqual(self.keys({key: 1}, eos_token_id=2)[key], 2)
        self.assertEqual(self.keys({key: 1}, eos_token_id=[2, 3])[key], 1)
        self.assertEqual(
            self.keys({key: 1}, {"tokenizer_config.json": {"eos_token": "<end>"}}, eos_token_id=2)[
                key
            ],
            3,
        )
        self.assertEqual(self.keys(pad_token_id=0)["tokenizer.ggml.padding_token_id"], 0)

    def test_generation_stops_where_its_settings_say(self):
        key = "tokenizer.ggml.eot_token_id"
        for stops, expected in ((3, 3), ([2, 3], None)):
            files = {"generation_config.json": {"eos_token_id": stops}}
            self.assertEqual(self.keys(files=files, eos_token_id=2).get(key), expected)

    def test_the_tokens_that_are_added_to_every_text(self):
        def added(files):
            keys = self.keys(files=files)
            return [keys.get(f"tokenizer.ggml.add_{kind}_token") for kind in ("bos", "eos")]

        parts = [{"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "<end>"}}]
        settings = {"tokenizer_config.json": {"bos_token": "a", "eos_token": "<end>"}}
        for processor in ({"single": parts}, {"processors": [{}, {"single": parts}]}):
            tokenizer = {"model": {}, "post_processor": processor}
            self.assertEqual(added(settings | {"tokenizer.json": tokenizer}), [None, True])
        self.assertEqual(added({"tokenizer_config.json": {"add_bos_token": False}}), [False, None])
        key = "tokenizer.ggml.add_bos_token"
        bare = settings | {"tokenizer.json": {"model": {}, "post_processor": None}}
        self.assertIs(self.keys({key: scalar("?", True)}, bare)[key], False)
        other = {"single": [{"SpecialToken": {"id": "c"}}, parts[0]]}
        for unknown in ({"type": "RobertaProcessing"}, {"processors": [other]}):
            files = settings | {"tokenizer.json": {"model": {}, "post_processor": unknown}}
            self.assertIs(self.keys({key: scalar("?", True)}, files)[key], True)

    def test_the_vocabulary_must_be_the_same(self):
        vocabulary = {"model": {"vocab": {"a": 0, "b\u2581b": 1, "c": 2, "old": 3}}}
        end = {"id": 3, "content": "<end>", "special": True}
        self.keys(files={"tokenizer.json": vocabulary | {"added_tokens": [end]}})
        for added in ([], [end, {"id": 4, "content": "<new>"}]):
            source = self.source(files={"tokenizer.json": vocabulary | {"added_tokens": added}})
            self.assert_refused(source, self.reference(), "like-mismatch", naming="1 token")

    def test_so_must_a_vocabulary_without_a_tokenizer_json(self):
        self.keys(files={"vocab.json": {"a": 0, "c": 2}})
        source = self.source(files={"vocab.json": {"a": 2, "c": 0}})
        self.assert_refused(source, self.reference(), "like-mismatch", naming="2 tokens")

    def test_damaged_files_of_the_tokenizer(self):
        pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
        for files in (
            {"chat_template.jinja": pointer},
            {"tokenizer_config.json": '{"a": 1,}'},
            {"tokenizer.json": '{"model": {"vo'},
        ):
            self.assert_refused(self.source(files=files), self.reference(), "bad-side-file")

    def test_weights_that_are_named_still_have_the_files_of_their_folder(self):
        source = self.source(files={"chat_template.jinja": "new"}) / "model.safetensors"
        self.assertEqual(self.write(source, self.reference())[0]["tokenizer.chat_template"], "new")

    def test_other_settings_are_followed_or_compared(self):
        window = "llama.attention.sliding_window"
        self.assertEqual(self.keys({window: 128}, sliding_window=8)[window], 8)
        for key, value, setting, right, wrong in (
            ("expert_group_count", 1, "n_group", 1, 2),
            ("expert_group_count", 1, "hidden_act", "silu", "gelu"),
            ("expert_weights_norm", scalar("?", True), "norm_topk_prob", True, False),
            ("rope.dimension_count", 4, "partial_rotary_factor", 0.5, 1.0),
        ):
            reference = self.reference(keys=KEYS | {f"llama.{key}": value})
            self.write(self.source(**{setting: right}), reference)
            self.assert_refused(
                self.source(**{setting: wrong}), reference, "like-mismatch", naming=setting
            )

    def test_the_rope(self):
        def rope_keys(old, **settings):
            keys = self.keys({f"llama.rope.{k}": v for k, v in old.items()}, **settings)
            return {k.removeprefix("llama.rope."): v for k, v in keys.items() if ".rope." in k}

        yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
        self.assertEqual(
            rope_keys({"freq_base": scalar("f", 1e4)}, rope_theta=5e5, rope_scaling=yarn),
            {
                "freq_base": 5e5,
                "scaling.type": "yarn",
                "scaling.factor": 4,
                "scaling.original_context_length": 64,
            },
        )
        old = {"scaling.type": "yarn", "scaling.yarn_beta_fast": scalar("f", 8)}
        self.assertEqual(
            rope_keys(old, rope_scaling=yarn | {"factor": None}, max_position_embeddings=128),
            {"scaling.type": "yarn", "scaling.factor": 2, "scaling.original_context_length": 64},
        )
        linear = {"scaling.type": "linear", "scaling.factor": scalar("f", 2)}
        self.assertEqual(rope_keys(linear, rope_scaling=None), {})
        self.assertEqual(rope_keys(linear, transformers_version="4.43.1"), {})
        self.assertEqual(rope_keys(linear), {"scaling.type": "linear", "scaling.factor": 2})
        self.assertEqual(self.keys(max_position_embeddings=999)["llama.context_length"], 999)

    def test_rope_factors(self):
        rope = {
            "rope_type": "llama3",
            "factor": 8,
            "low_freq_factor": 1,
            "high_freq_factor": 4,
            "original_max_position_embeddings": 128,
        }
        source = self.source(rope_scaling=rope, rope_theta=1e4, max_position_embeddings=1024)
        reference = self.reference(TENSORS | {"rope_freqs.weight": plain("F32", [4])})
        factors = struct.unpack(
            "<4f", self.write(source, reference)[1]["rope_freqs.weight"].data[:16]
        )
        blend = (128 / (2 * math.pi * 10) - 1) / 3
        for found, expected in zip(factors, (1, 1 / ((1 - blend) / 8 + blend), 8, 8), strict=True):
            self.assertAlmostEqual(found, expected, places=6)
        self.assert_refused(source, self.reference(), "like-mismatch", naming="rope_freqs")
        self.assert_refused(self.source(), reference, "like-mismatch", naming="rope_freqs")


class Files(WritingTest):
    def test_usage(self):
        source, reference = self.source(), self.reference()
        self.assert_refused(source, reference, "usage", "--scales=keep", status=2)
        self.assert_refused(source, source, "usage", naming="GGUF", status=2)
        for name in ("out", "out.safetensors"):
            self.unquant(
                "quantize", source, self.vacant(name), "--like", reference, status=2, error="usage"
            )
        self.unquant(
            "quantize",
            source,
            reference,
            "--like",
            reference,
            "--overwrite",
            status=2,
            error="dest-is-source",
        )

    def test_a_rerun_finds_its_work_done_and_replaces_nothing_else(self):
        command = ("quantize", self.source(), self.vacant("m.GGUF"), "--like", self.reference())
        self.unquant(*command)
        self.assertEqual(self.unquant(*command).report["bytes_written"], 0)
        self.unquant(*command, "--scales=fresh", status=2, error="dest-in-the-way")
        self.unquant(*command, "--scales=fresh", "--overwrite")
        self.assertEqual(list(contents(command[2].parent)), ["m.GGUF"])

    def test_parts_on_both_sides(self):
        parts = self.folder(split([{name: each} for name, each in TENSORS.items()], KEYS))
        whole = self.write(self.source(), parts)
        self.assertEqual(whole, self.write(self.source(), self.reference()))

        dest = self.vacant("tuned.gguf")
        command = ("quantize", self.source(), dest, "--like", parts, "--max-shard-size", 750)
        self.assertFalse(self.unquant(*command, "--part", "0/2").report["published"])
        self.unquant(*command, "--part", "1/2")
        files = dict(sorted(contents(dest.parent).items()))
        self.assertEqual(list(files), [f"tuned-0000{i}-of-00002.gguf" for i in (1, 2)])
        first, second = map(parse, files.values())
        counts = {"split.count": 2, "split.tensors.count": 3}
        self.assertEqual(
            (first[0], second[0]), (whole[0] | counts | {"split.no": 0}, counts | {"split.no": 1})
        )
        self.assertEqual(first[1] | second[1], whole[1])
        self.unquant("validate", dest.parent)


class FromTheHub(HubTest, WritingTest):
    def test_fresh_scales_need_only_the_header(self):
        size = 4096 * 1024
        self.publish({"m.gguf": gguf({"w": Stored(8, [4096, 1024], bytes(size // 32 * 34))})})
        source = self.loose({"w": filled("BF16", [4096, 1024], 127)})
        _, tensors = self.write(source, f"hf://{REPO}/m.gguf", "--scales=fresh", "--strict")
        self.assertEqual(tensors["w"].data, q8_0([127] * 32) * (size // 32))
        self.assertLess(sum(request.sent for request in self.hub.requests), 200_000)
