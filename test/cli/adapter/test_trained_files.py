"""What else an adapter's folder holds reaches the output, or stops the run."""

import json

from cli.adapter.lora import LAYER, WEIGHT, AdapterTest, config_of
from support.folders import contents, write_files
from support.tensors import load

TOKENIZER = {"model": {"vocab": {"</s>": 2, "<end>": 7}}}


class TrainedFiles(AdapterTest):
    def merge(self, old, new, **config):
        """The output's side files, with JSON parsed."""
        base = self.base({WEIGHT: self.noise(2, 2)}, old, **config)
        files = contents(self.convert(base, "--adapter", self.adapter(self.pair(LAYER, 2, 2), new)))
        del files["model.safetensors"], files["config.json"]
        return {k: json.loads(v) if k.endswith(".json") else v.decode() for k, v in files.items()}

    def test_the_notes_and_state_of_training_stay_behind(self):
        new = dict.fromkeys(("README.md", "train.py", "optimizer.pt", "training_args.bin"), "new")
        self.assertEqual(self.merge({"README.md": "old"}, new), {"README.md": "old"})

    def test_no_file_of_the_base_overrides_the_new_tokenizer(self):
        old = dict.fromkeys(("special_tokens_map.json", "added_tokens.json"), {"old": 1})
        old |= dict.fromkeys(("chat_template.jinja", "additional_chat_templates/a.jinja"), "old")
        new = {"tokenizer.json": TOKENIZER, "tokenizer_config.json": {"chat_template": "new"}}
        self.assertEqual(self.merge(old, new), new)

    def test_nor_does_its_processors_template(self):
        new = {"chat_template.jinja": "new"}
        self.assertEqual(self.merge({"chat_template.json": {"chat_template": "old"}}, new), new)

    def test_a_template_that_was_not_trained_survives(self):
        new = {"tokenizer_config.json": {"pad_token": "p"}}
        kept = new | {"chat_template.jinja": "old"}
        self.assertEqual(self.merge({"tokenizer_config.json": {"chat_template": "old"}}, new), kept)
        self.assertEqual(self.merge({"chat_template.jinja": "old"}, new), kept)

    def test_generation_stops_at_the_new_end_token(self):
        old = {"tokenizer.json": TOKENIZER, "tokenizer_config.json": {"eos_token": "</s>"}}
        new = {"tokenizer_config.json": {"eos_token": "<end>"}}
        name = "generation_config.json"
        self.assertEqual(
            self.merge(old | {name: {"eos_token_id": 2, "top_k": 5}}, new)[name],
            {"eos_token_id": [2, 7], "top_k": 5},
        )
        self.assertEqual(
            self.merge(old, new, eos_token_id=2, pad_token_id=0)[name],
            {"eos_token_id": [2, 7], "pad_token_id": 0},
        )
        own = {name: {"eos_token_id": 7}}
        self.assertEqual(self.merge(old | {name: {"eos_token_id": 2}}, new | own)[name], own[name])
        self.assertNotIn(name, self.merge(old, old))
        stale, silent = {name: {"eos_token_id": 2}}, {name: {"top_k": 5}}
        self.assertEqual(self.merge(old, new | stale)[name], {"eos_token_id": [2, 7]})
        self.assertEqual(self.merge(old, silent)[name], {"top_k": 5, "eos_token_id": 2})

    def test_a_vocabulary_goes_only_if_it_is_replaced(self):
        old = {"tokenizer.json": TOKENIZER, "tokenizer.model": "pieces"}
        self.assertEqual(self.merge(old, {"tokenizer.model": "pieces", "reward.model": "x"}), old)
        self.assertEqual(self.merge(old, {"tokenizer.model": "new"}), {"tokenizer.model": "new"})

    def test_new_tokens_need_their_rows(self):
        tensors = {WEIGHT: self.noise(2, 2), "model.embed_tokens.weight": self.noise(8, 2)}
        base = self.base(tensors, {"tokenizer.json": TOKENIZER})
        for longer in (
            {"tokenizer.json": {"model": {"vocab": {"<new>": 8}}}},
            {"vocab.json": {"a": 0}, "added_tokens.json": {"<new>": 8}},
        ):
            adapter = self.adapter(self.pair(LAYER, 2, 2), longer)
            self.assert_refused(base, adapter, code="token-range")

    def test_a_module_that_was_trained_whole_must_be_there(self):
        base = self.base({WEIGHT: self.noise(2, 2), "lm_head.weight": self.noise(8, 2)})
        factors = self.pair(LAYER, 2, 2)
        self.convert(base, "--adapter", self.adapter(factors, modules_to_save=["score"]))
        self.assert_refused(base, self.adapter(factors, modules_to_save=["lm_head"]), "lm_head")

    def test_one_part_of_a_processor(self):
        old = {"processor_config.json": {"patch_size": 14, "image_processor": {"size": 1}}}
        self.assertEqual(
            self.merge(old, {"preprocessor_config.json": {"size": 2}})["processor_config.json"],
            {"patch_size": 14, "image_processor": {"size": 2}},
        )

    def test_merges_may_lie_in_the_adapters_folder(self):
        base = self.base({WEIGHT: self.noise(2, 2)}, model_type="llama")
        adapter = self.adapter(self.pair(LAYER, 2, 2))
        for name in ("first", "first", "second", "one.safetensors", "one.safetensors"):
            self.unquant("convert", base, adapter / name, "--adapter", adapter)

    def test_a_processor_and_prompts(self):
        new = {"processor_config.json": {"a": 1}, "config_sentence_transformers.json": {"b": 1}}
        old = {"preprocessor_config.json": {}, "config_sentence_transformers.json": {}}
        self.assertEqual(self.merge(old, new), new)

    def test_a_trained_module_replaces_the_bases(self):
        def module():
            return {
                "modules.json": [{"path": ""}, {"path": "2_Dense"}],
                "2_Dense/config.json": {},
                "2_Dense/model.safetensors": {"linear.weight": self.noise(2, 2)},
            }

        base, new = self.base({WEIGHT: self.noise(2, 2)}, module()), module()
        dest = self.convert(base, "--adapter", self.adapter(self.pair(LAYER, 2, 2), new))
        self.assertEqual(load(dest / "2_Dense"), new["2_Dense/model.safetensors"])

    def test_trained_settings_of_the_model(self):
        base = self.base({WEIGHT: self.noise(2, 2)}, rope_theta=1e4, use_cache=True)
        trained = {"config.json": {"rope_theta": 1e6, "use_cache": False}}
        dest = self.convert(base, "--adapter", self.adapter(self.pair(LAYER, 2, 2), trained))
        self.assertEqual(config_of(dest), {"rope_theta": 1e6, "use_cache": True})

    def test_a_trained_theta_goes_where_the_base_has_its_own(self):
        base = self.base({WEIGHT: self.noise(2, 2)}, rope_parameters={"rope_theta": 1e4})
        trained = {"config.json": {"rope_theta": 1e6}}
        dest = self.convert(base, "--adapter", self.adapter(self.pair(LAYER, 2, 2), trained))
        self.assertEqual(config_of(dest)["rope_parameters"], {"rope_theta": 1e6})

    def test_weights_that_have_no_place(self):
        base = self.base({WEIGHT: self.noise(2, 2)})
        for name in ("non_lora_trainables.bin", "projector/model.bin"):
            adapter = self.adapter(self.pair(LAYER, 2, 2), {name: "weights"})
            self.assert_refused(base, adapter, name, code="unmerged-weights")
            self.convert(base, "--adapter", adapter, "--allow=unmerged-weights")

    def test_an_adapter_beside_its_base_is_not_applied_twice(self):
        base = self.base({WEIGHT: self.noise(2, 2)})
        adapter = self.adapter(self.pair(LAYER, 2, 2))
        expected = contents(self.convert(base, "--adapter", adapter / "adapter_config.json"))
        write_files(base, contents(adapter))
        for same in (base, adapter):
            self.assertEqual(contents(self.convert(base, "--adapter", same)), expected)

    def test_unknown_keys(self):
        base, tensors = self.base({WEIGHT: self.noise(2, 2)}), self.pair(LAYER, 2, 2)
        self.assert_refused(base, self.adapter(tensors, new_scale=2), code="unknown-option")
        self.convert(base, "--adapter", self.adapter(tensors, colour=1), warning="unknown-option")
        self.convert(base, "--adapter", self.adapter(tensors, new_scale=None), "--strict")
