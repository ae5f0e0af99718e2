"""A model of a known class is held against what transformers wants for its config."""

from cli.llama import INNER, TENSORS, WIDTH, llama, without
from support.program import ProgramTest
from support.tensors import filled

UP = "model.layers.1.mlp.up_proj.weight"
TURNED = TENSORS | {UP: filled("F32", [WIDTH, INNER])}


class Schemas(ProgramTest):
    def coverage(self, files, *flags):
        outcome = self.unquant("validate", self.folder(files), *flags)
        return [
            (each["class"], each["judged"], each["named"], each["unplaced"])
            for each in outcome.report["sources"][0]["schemas"]
        ]

    def test_each_fault_is_one_finding_that_names_its_cause(self):
        for code, cause, files in (
            ("config-shape", "num_key_value_heads is 4", llama(num_key_value_heads=4)),
            ("config-shape", "head_dim is 4", llama(head_dim=4)),
            ("config-shape", "11008 by default", llama(intermediate_size=...)),
            ("config-shape", UP, llama(TURNED)),
            ("missing-weight", "model.norm.weight", llama(without("model.norm"))),
            ("missing-weight", "embed_tokens", llama(without("embed_tokens"))),
            ("missing-lm-head", "lm_head", llama(without("lm_head"))),
            ("incomplete-layer", "attention_bias is true", llama(attention_bias=True)),
            ("incomplete-layer", "0.mlp.up_proj", llama(without("up_proj"))),
            ("missing-layer", "model.layers.0", llama(without("layers.0"))),
            ("layer-count", "num_hidden_layers is 3", llama(num_hidden_layers=3)),
            ("bad-setting", "activation", llama(hidden_act="swoosh")),
            ("bad-setting", "rms_norm_eps", llama(rms_norm_eps="1e-5")),
        ):
            with self.subTest(code=code, cause=cause):
                source = self.folder(files)
                outcome = self.unquant("validate", source, status=1, error=code)
                self.assertIn(cause, outcome.finding(code))
                self.assertEqual(outcome.report["errors"], 1)
                self.refuse(source, code)
                self.convert(source, "--allow", code)

    def test_what_the_loader_accepts_passes(self):
        bare = {name.removeprefix("model."): tensor for name, tensor in TENSORS.items()}
        for number, files in enumerate(
            (
                llama(),
                llama(bare),
                llama(head_dim=None),
                llama(without("lm_head"), tie_word_embeddings=True),
                llama(without("embed_tokens"), tie_word_embeddings=True),
                llama(without("lm_head"), architectures=["LlamaModel"]),
                llama(without("lm_head")) | {"modules.json": []},
                llama() | {"value_head.safetensors": {"v_head.weight": filled("F32", [1, WIDTH])}},
            )
        ):
            with self.subTest(number):
                self.unquant("validate", "--release", self.folder(files))

    def test_the_report_says_how_much_was_judged(self):
        old_buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": filled("F32", [1])}
        self.assertEqual(
            self.coverage(llama(TENSORS | old_buffer)), [("LlamaForCausalLM", len(TENSORS), 0, 1)]
        )

    def test_other_code_may_want_other_tensors(self):
        for settings in (
            {"architectures": ["NewForCausalLM"]},
            {"model_type": "newer"},
            {"auto_map": {"AutoModel": "owner/name--modeling.Mine"}},
        ):
            self.assertEqual(self.coverage(llama(TURNED, **settings)), [])

    def test_a_huge_count_takes_no_time(self):
        source = self.folder(llama(num_hidden_layers=10**15))
        self.unquant("validate", source, status=1, error="layer-count")

    def test_diff_pairs_names_as_the_loader_does(self):
        bare = {name.removeprefix("model."): tensor for name, tensor in TENSORS.items()}
        self.unquant("diff", self.folder(llama()), self.folder(llama(bare)))
        self.unquant("validate", self.folder(llama(bare)), "--against", self.folder(llama()))

    def test_comparing_nothing_is_no_result(self):
        first, second = (self.folder({"model.safetensors": {n: TENSORS[UP]}}) for n in "ab")
        self.unquant("diff", first, second, "--allow", "one-sided", status=1)
