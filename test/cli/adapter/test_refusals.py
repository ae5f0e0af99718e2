"""An adapter that cannot be merged in full is refused, by name, and nothing is written."""

import json
import math

from cli.adapter.lora import EMBEDDING, LAYER, WEIGHT, AdapterTest
from support.folders import contents, shard_name, sharded
from support.tensors import filled, tensor

A, B = f"{LAYER}.lora_A.weight", f"{LAYER}.lora_B.weight"
MAGNITUDE = f"{LAYER}.lora_magnitude_vector"


class Refusals(AdapterTest):
    def setUp(self):
        super().setUp()
        self.weights = {WEIGHT: self.noise(4, 5)}
        self.source = self.base(self.weights)
        self.good = self.pair(LAYER, 4, 5)

    def test_settings(self):
        for key, value, *words in (
            ("peft_type", "IA3", "IA3"),
            ("peft_type", None, "missing"),
            ("init_lora_weights", "pissa_niter_4", "pissa_niter_4"),
            ("init_lora_weights", "olora", "olora"),
            ("alora_invocation_tokens", [1]),
            ("layer_replication", [[0, 1]]),
            ("trainable_token_indices", {"embed_tokens": [0]}),
            ("use_qalora", True),
            ("use_bdlora", {"nblocks": 2}),
            ("arrow_config", {"top_k": 1}),
            ("kasa_config", {"beta": 1}),
            ("r", 0),
            ("r", 2.5),
            ("lora_alpha", None),
            ("lora_alpha", "6"),
            ("lora_alpha", math.nan, "NaN"),
            ("lora_alpha", 1e300),
            ("use_dora", "false"),
            ("use_rslora", 1),
            ("rank_pattern", ["q_proj"]),
            ("rank_pattern", {"q_proj": 3, "(": 2}, "'('"),
            ("alpha_pattern", {"k_proj": None}, "k_proj"),
            ("alpha_pattern", {"(.*)*(.*)*(.*)*[xy]": 1}, "too long"),
            ("target_parameters", "down_proj"),
        ):
            with self.subTest(key=key, value=value):
                adapter = self.adapter(self.good, **{key: value})
                self.assert_refused(self.source, adapter, key, "adapter_config.json", *words)

    def test_harmless_settings_and_a_config_saved_on_windows(self):
        settings = {"peft_type": "LORA", "r": 3, "lora_alpha": 6.0, "init_lora_weights": "Gaussian"}
        settings |= {
            "use_qalora": False,
            "arrow_config": None,
            "rank_pattern": None,
            "new": None,
            "lora_dropout": math.inf,
        }
        text = "\ufeff" + json.dumps(settings, indent=2).replace("\n", "\r\n")
        adapters = (self.adapter(self.good), self.adapter(self.good, {"adapter_config.json": text}))
        plain, other = (self.convert(self.source, "--adapter", a, "--strict") for a in adapters)
        self.assertEqual(contents(plain), contents(other))

    def test_files(self):
        adapter = self.adapter(self.good)
        weights, config = adapter / "adapter_model.safetensors", adapter / "adapter_config.json"
        self.assert_refused(self.source, adapter / "absent", code="not-found", status=3)
        self.assert_refused(self.source, self.adapter({}), "no tensor")
        weights.write_bytes(weights.read_bytes()[:-1])
        self.assert_refused(self.source, adapter, weights.name, code="truncated")
        weights.unlink()
        self.assert_refused(self.source, adapter, weights.name)
        adapter = self.adapter(self.good)
        config = adapter / config.name
        config.write_text("{")
        self.assert_refused(self.source, adapter, config.name)
        config.unlink()
        self.assert_refused(self.source, adapter, config.name)

    def test_tensors(self):
        for name, change, *words in (
            (A, {B: None}, "half of a pair"),
            (B, {A: None}, "half of a pair"),
            (A, {A: self.noise(3, 6)}, "[4, 6]", "[4, 5]"),
            (A, self.pair(LAYER, 5, 4), "[5, 4]"),
            (A, {B: self.noise(4, 2)}, "[4, 2]"),
            (A, {A: self.noise(3)}),
            (A, {A: self.noise(3, 0)}),
            (A, self.pair(LAYER, 4, 5, rank=2), "rank 2", "says 3"),
            (A, {A: filled("I8", [3, 5])}, "I8"),
            (B, {B: filled("BF16", [4, 3], math.nan)}, "12 NaNs"),
            (B, {B: filled("F64", [4, 3], 1e300)}, "12 infinite"),
            (WEIGHT, {WEIGHT: filled("F16", [4, 5], math.inf)}, "infinite"),
            (WEIGHT, {WEIGHT: filled("U8", [4, 5])}, "U8"),
            (WEIGHT, {WEIGHT: self.noise(4, 5), f"{LAYER}.base_layer.weight": self.noise(4, 5)}),
            (MAGNITUDE, {MAGNITUDE: self.noise(4)}, "use_dora"),
            ("score.weight", {"score.weight": self.noise(2, 5)}),
            ("k_proj.lora_A.weight", self.pair("k_proj", 4, 5)),
            ("layers.0.q_proj.lora_A.weight", self.pair("layers.0.q_proj", 4, 5), "both"),
            (f"{LAYER}.lora_B.bias", {f"{LAYER}.lora_B.bias": self.noise(4)}),
        ):
            with self.subTest(name=name, words=words):
                tensors = {k: v for k, v in (self.good | change).items() if v}
                self.assert_refused(self.source, self.adapter(tensors), name, *words)

    def test_dora(self):
        lookup = self.embedding_pair(EMBEDDING, 6, 5)
        base = self.base(self.weights | {f"{EMBEDDING}.weight": self.noise(6, 5)})
        for tensors, *words in (
            (self.good, A, "lora_magnitude_vector"),
            (self.good | {MAGNITUDE: self.noise(5)}, MAGNITUDE, "4 outputs"),
            (lookup | {f"{EMBEDDING}.lora_magnitude_vector": self.noise(5)}, EMBEDDING, "use_dora"),
        ):
            self.assert_refused(base, self.adapter(tensors, use_dora=True), *words)

    def test_dora_cannot_rescale_a_row_of_zeros(self):
        tensors = self.good | {B: filled("F32", [4, 3], 0), MAGNITUDE: self.noise(4)}
        base = self.base({WEIGHT: tensor("F32", [4, 5], [1] * 15 + [0] * 5)})
        self.assert_refused(base, self.adapter(tensors, use_dora=True), "feature 3", "zero")

    def test_the_base(self):
        adapter = self.adapter(self.good)
        two = {
            f"{part}.layers.0.q_proj.weight": self.noise(4, 5)
            for part in ("text_model", "vision_model")
        }
        self.assert_refused(self.base(two), adapter, A, *two)
        self.assert_refused(self.base({WEIGHT: filled("I32", [4, 5])}), adapter, A, "I32")
        shards = self.folder(sharded({"other": self.noise(1)}, self.weights))
        self.assert_refused(shards / shard_name(1, 2), adapter, A, "one shard")

    def test_every_fault_is_reported_and_the_selection_hides_none(self):
        adapter = self.adapter(self.good | self.pair("x", 1, 1) | self.pair("y", 1, 1))
        flags = ("--adapter", adapter, "--include", WEIGHT, "--dry-run")
        findings = self.refuse(self.source, "bad-adapter", *flags).report["findings"]
        self.assertEqual([f["tensor"].split(".")[2] for f in findings], ["x", "y"])

    def test_the_files_of_an_adapter_are_never_replaced(self):
        adapter = self.adapter(self.good, {"tokenizer.json": "{}"})
        linked = self.folder()
        (linked / "tokenizer.json").hardlink_to(adapter / "tokenizer.json")
        before = contents(adapter)
        for dest in (adapter, adapter / "adapter_model.safetensors", linked):
            command = ("convert", self.source, dest, "--adapter", adapter, "--overwrite")
            self.unquant(*command, status=2, error="dest-is-source")
        self.assertEqual(contents(adapter), before)
