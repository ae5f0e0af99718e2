"""Does a folder agree with itself, have what its users need, and match a reference?"""

import shlex

from cli import layouts
from cli.samples import ONE, checkpoint
from support.folders import INDEX, sharded
from support.program import ProgramTest
from support.tensors import filled, load

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 2,
    "vocab_size": 5,
    "num_experts": 3,
    "tie_word_embeddings": False,
}
MEMBERS = ["self_attn.q_proj", "self_attn.k_proj", "input_layernorm"]
MEMBERS += [f"mlp.experts.{e}.{name}" for e in range(3) for name in ("up_proj", "down_proj")]
MODEL = {f"model.layers.{i}.{member}.weight": ONE for i in range(4) for member in MEMBERS}
MODEL |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], filled("F32", [5, 2]))
TOKENIZER = {"model": {"vocab": {"a": 0, "b": 4}}}
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def without(text):
    return {name: tensor for name, tensor in MODEL.items() if text not in name}


def release(tensors=MODEL, **settings):
    return checkpoint(tensors, CONFIG | settings) | {"tokenizer.json": TOKENIZER}


def lacking(files, name):
    return {key: content for key, content in files.items() if key != name}


class Contradictions(ProgramTest):
    def test_each_stops_validate_and_convert(self):
        longer_head = MODEL | {"lm_head.weight": filled("F32", [6, 2])}
        for code, naming, files in (
            ("layer-count", "num_hidden_layers", release(without("layers.3."))),
            ("missing-layer", "model.layers.1", release(without("layers.1."))),
            ("incomplete-layer", "2.self_attn.k_proj", release(without("2.self_attn.k_proj"))),
            ("incomplete-layer", "0.self_attn.k_proj", release(without("0.self_attn.k_proj"))),
            ("expert-count", "num_experts", release(without("experts.2."))),
            ("missing-expert", "experts.1", release(without("experts.1."))),
            ("missing-expert", "experts.1.up_proj", release(without("2.mlp.experts.1.up_proj"))),
            ("config-shape", "vocab_size", release(vocab_size=6)),
            ("config-shape", "hidden_size", release(hidden_size=3)),
            (
                "tied-head",
                "lm_head",
                release(longer_head, tie_word_embeddings=True, pad_vocab=True),
            ),
            ("empty-weight", "ZeRO-3", release(MODEL | {"norm.weight": filled("F32", [0])})),
        ):
            with self.subTest(code=code, naming=naming):
                source = self.folder(files)
                outcome = self.unquant("validate", source, status=1, error=code)
                self.assertIn(naming, outcome.finding(code))
                self.assertIn(f"--allow {code}", self.refuse(source, code).finding(code))
                allowed = self.plain("convert", source, self.vacant(), "--strict", "--allow", code)
                self.assertNotIn("is ready", allowed.stdout)
                self.unquant("diff", source, source, warning=code)

    def test_spare_layers_and_a_models_own_code_only_warn_in_convert(self):
        own_code = release(without("layers.3."), auto_map={"a": "x--y.Z"})
        for source in map(self.folder, (release(num_hidden_layers=3), own_code)):
            self.unquant("validate", source, status=1, error="layer-count")
            self.convert(source, warning="layer-count")
            self.refuse(source, "layer-count", "--strict")

    def test_healthy_irregular_models(self):
        draft = {"model.layers.4.eh_proj.weight": ONE}
        for number, files in enumerate(
            (
                release(),
                release(without("0.input_layernorm")),
                release(
                    without("2.self_attn.k_proj"), layer_types=[{"a": i == 2} for i in range(4)]
                ),
                release(without("3.self_attn.k_proj"), num_kv_shared_layers=1),
                release(MODEL | draft),
                release(num_hidden_layers=3, num_nextn_predict_layers=1),
                release(num_hidden_layers=9, num_loops=2),
                release(MODEL | {"model.embed_tokens.weight": filled("F32", [8, 2])}),
                release(without("experts.2."), moe_intermediate_size=[1, 2]),
                release(num_hidden_layers="4"),
                release(MODEL | {"audio.input_max": filled("F32", [], float("inf"))}),
            )
        ):
            with self.subTest(number):
                self.unquant("validate", "--release", "--strict", self.folder(files))

    def test_a_dropped_bias_is_asked_of_no_other_layer(self):
        parts, dense, settings = layouts.gptq(4)
        stored = {"layers.1.attn.weight": dense["p.weight"]}
        for i in (0, 2, 3):
            stored |= {f"layers.{i}.attn{name[1:]}": part for name, part in parts.items()}
        self.unquant("validate", self.folder(checkpoint(stored, CONFIG | settings)))

    def test_a_selection_is_no_contradiction(self):
        self.convert(self.folder(release()), "--strict", "--exclude", "*.layers.1.*")

    def test_the_advice_takes_wrappers_out(self):
        wrapped = "._checkpoint_wrapped_module."
        for wrap in (
            lambda name: f"_orig_mod.{name}",
            lambda name: f"module.{name}",
            lambda name: f"_orig_mod.{name}".replace(".mlp.", f"{wrapped}mlp{wrapped}"),
        ):
            source = self.folder(release({wrap(name): t for name, t in MODEL.items()}))
            findings = self.unquant("validate", source, status=1).report["findings"]
            (advice,) = (f["message"] for f in findings if f["code"] == "wrapper-prefix")
            flags = shlex.split(advice.partition("convert with ")[2])
            dest = self.convert(source, "--strict", *flags)
            self.assertEqual(load(dest), MODEL)
            self.unquant("diff", source, dest, *flags)


class Renaming(ProgramTest):
    def test_stars_take_as_little_as_they_can_and_rules_chain(self):
        source = self.folder(checkpoint({"a.x.b.x.c": ONE, "aa": ONE}))
        rules = ("--rename", "*.x.*=*/*", "--rename", "a/*=z.*", "--include", "z.*")
        self.assertEqual(load(self.convert(source, *rules)), {"z.b.x.c": ONE})

    def test_mistakes(self):
        source = self.folder(checkpoint({"a": ONE, "b": ONE}))
        for rule in ("a", "a=", "=b", "*=b", "a=*", "a=b=c"):
            self.refuse(source, "usage", "--rename", rule, status=2)
        self.refuse(source, "no-match", "--rename", "a*a=*", status=2)
        for rule in ("a=b", "a=__metadata__"):
            self.refuse(source, "name-clash", "--rename", rule)


class Release(ProgramTest):
    def test_what_only_a_release_needs(self):
        shards = sharded(without("lm_head"), {"lm_head.weight": MODEL["lm_head.weight"]})
        other_head = MODEL | {"lm_head.weight": filled("BF16", [5, 2], 2)}
        pad = {"id": 5, "content": "<pad>", "special": True}
        padded = release() | {"tokenizer.json": TOKENIZER | {"added_tokens": [pad]}}
        pipeline = {"model_index.json": {"vae": ["diffusers", "Vae"], "x": [None, None]}}
        pipeline |= {"unet/model.safetensors": {"a": ONE}, "unet/config.json": {}}
        self.unquant("validate", "--release", self.folder(padded))
        custom = release(auto_map={"AutoModel": "x.X"}) | {
            "x.py": "from . import a\r\n# from .b import c\r\nif d:\r\n    from .y import Y\r\n",
            "y.py": "from .x import X\nfrom .z import Z",
            "z.py": "",
        }
        self.unquant("validate", "--release", self.folder(custom))
        for code, files in (
            ("missing-config", lacking(release(), "config.json")),
            ("missing-index", lacking(release(), "model.safetensors") | lacking(shards, INDEX)),
            ("missing-code", release(auto_map={"AutoModel": "modeling_x.X"})),
            ("missing-code", release() | {"tokenizer_config.json": {"auto_map": ["x.X", None]}}),
            ("missing-code", lacking(custom, "z.py")),
            ("missing-tokenizer", lacking(release(), "tokenizer.json")),
            ("bad-side-file", release() | {"tokenizer.model": POINTER}),
            ("bad-side-file", release() | {"generation_config.json": "{"}),
            ("missing-component", pipeline),
            ("missing-component", pipeline | {"vae/config.json": {}}),
            ("missing-component", release() | {"modules.json": [{"path": "1_Pooling"}]}),
            ("token-range", release() | {"tokenizer.json": {"model": {"vocab": {"z": 5}}}}),
            ("token-range", release() | {"tokenizer.json": {"model": {"vocab": [["z", 0]] * 6}}}),
            ("token-range", padded | {"tokenizer_config.json": {"pad_token": "<pad>"}}),
            ("tied-head", release(other_head, tie_word_embeddings=True)),
            ("missing-lm-head", release(without("lm_head"))),
        ):
            with self.subTest(code=code, files=list(files)):
                source = self.folder(files)
                self.unquant("validate", "--deep", source)
                self.unquant("validate", "--release", source, status=1, error=code)
                self.unquant("validate", "--release", source, "--allow", code)

    def test_each_source_has_its_own_verdict(self):
        sources = [self.folder(release()), self.folder(release(vocab_size=9)), self.vacant()]
        report = self.unquant("validate", *sources, status=3).report
        verdicts = [(each["source"], each["ok"]) for each in report["sources"]]
        self.assertEqual(verdicts, list(zip(map(str, sources), (True, False, False), strict=False)))
        self.assertIn(f"ok      {sources[0]}:", self.plain("validate", *sources, status=3).stdout)


class Reference(ProgramTest):
    def against(self, files, reference, *flags, **expected):
        folders = self.folder(files), "--against", self.folder(reference)
        return self.unquant("validate", "--strict", *folders, *flags, **expected)

    def test_names_and_shapes_count(self):
        more, other = (release(MODEL | {"x": filled("F32", [size])}) for size in (1, 2))
        self.against(release(), more, status=1, error="one-sided")
        self.against(more, release(), status=1, error="one-sided")
        self.against(more, other, status=1, error="shape-differs")
        self.against(release(), more, "--exclude", "x")

    def test_types_values_and_tied_heads_do_not(self):
        halves = {name: filled("F16", t.shape, float("nan")) for name, t in MODEL.items()}
        self.against(release(), release(halves), "--deep")
        tied = release(without("lm_head"), tie_word_embeddings=True)
        self.against(release(), tied)
        self.against(tied, release())
        self.against(release(), release(without("lm_head")), status=1, error="one-sided")

    def test_a_reference_that_cannot_be_read_is_no_pass(self):
        self.against(release(), {"model.safetensors": POINTER}, status=1, error="not-safetensors")
