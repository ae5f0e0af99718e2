"""Embeddings and heads: new tokens, the tie between them, and the tokenizer's files."""

from cli.adapter.lora import (
    EMBEDDING,
    HEAD,
    WEIGHT,
    AdapterTest,
    config_of,
    delta_of,
    merged,
    transposed,
)
from support.tensors import load, tensor

INPUT, OUTPUT = f"{EMBEDDING}.weight", f"{HEAD}.weight"


class Ties(AdapterTest):
    def setUp(self):
        super().setUp()
        self.matrix = self.noise(7, 4, dtype="BF16")
        self.tied = self.base({INPUT: self.matrix}, vocab_size=7)
        self.lookup = self.embedding_pair(EMBEDDING, 7, 4)
        self.changed = merged(self.matrix, delta_of(self.lookup, EMBEDDING))
        self.mirrored = {
            f"{HEAD}.lora_A.weight": transposed(self.lookup[f"{EMBEDDING}.lora_embedding_B"]),
            f"{HEAD}.lora_B.weight": transposed(self.lookup[f"{EMBEDDING}.lora_embedding_A"]),
        }

    def check(self, tensors, expected, *flags, base=None, **settings):
        adapter = self.adapter(tensors, **settings)
        dest = self.assert_merges(base or self.tied, adapter, expected, *flags)
        self.assertEqual(config_of(dest).get("tie_word_embeddings", True), OUTPUT not in expected)

    def test_a_change_to_one_unties_them(self):
        self.check(self.lookup, {INPUT: self.changed, OUTPUT: self.matrix})
        self.check(self.mirrored, {INPUT: self.matrix, OUTPUT: self.changed})

    def test_the_same_change_to_both_keeps_the_tie(self):
        self.check(self.lookup | self.mirrored, {INPUT: self.changed})

    def test_another_scale_or_other_factors_do_not(self):
        weaker = merged(self.matrix, delta_of(self.mirrored, HEAD), scale=1)
        both = self.lookup | self.mirrored
        self.check(both, {INPUT: self.changed, OUTPUT: weaker}, alpha_pattern={HEAD: 3})
        other = self.pair(HEAD, 7, 4)
        head = merged(self.matrix, delta_of(other, HEAD))
        self.check(self.lookup | other, {INPUT: self.changed, OUTPUT: head})

    def test_a_saved_base_layer_is_both_and_any_other_is_one(self):
        saved = self.noise(7, 4, dtype="BF16")
        self.check({f"{HEAD}.base_layer.weight": saved}, {INPUT: saved})
        self.check({INPUT: saved}, {INPUT: saved, OUTPUT: self.matrix})
        self.check({OUTPUT: saved}, {INPUT: self.matrix, OUTPUT: saved})

    def test_saved_copies_are_compared_by_value(self):
        values = self.matrix.values()
        self.check({OUTPUT: tensor("F32", [7, 4], values)}, {INPUT: self.matrix})
        almost = tensor("BF16", [7, 4], [*values[:-1], 9])
        self.check({OUTPUT: almost}, {INPUT: self.matrix, OUTPUT: almost})

    def test_a_later_adapter_finds_them_untied(self):
        saved = self.noise(7, 4, dtype="BF16")
        later = self.adapter({f"{HEAD}.base_layer.weight": saved})
        self.check(self.lookup, {INPUT: self.changed, OUTPUT: saved}, "--adapter", later)

    def test_a_config_that_must_change_must_be_written(self):
        longer = {f"{EMBEDDING}.base_layer.weight": self.noise(9, 4)}
        for tensors, code in ((self.lookup, "tied-head"), (longer, "config-shape")):
            flags = ("--adapter", self.adapter(tensors))
            one = self.vacant("one.safetensors")
            self.unquant("convert", self.tied, one, *flags, status=1, error=code)
            self.unquant("convert", self.tied, one, *flags, "--allow", code, warning=code)
            self.refuse(self.tied / "model.safetensors", code, *flags)
            self.convert(self.tied, *flags, "--strict")

    def test_the_new_head_obeys_the_selection(self):
        adapter = self.adapter(self.mirrored)
        self.assert_merges(self.tied, adapter, {OUTPUT: self.changed}, "--include", OUTPUT)
        self.assert_merges(
            self.tied, adapter, {INPUT: self.matrix}, "--exclude", OUTPUT, "--strict"
        )

    def test_a_stored_head_that_the_config_ties_is_untied_too(self):
        base = self.base({INPUT: self.matrix, OUTPUT: self.matrix}, tie_word_embeddings=True)
        self.check(self.mirrored, {INPUT: self.matrix, OUTPUT: self.changed}, base=base)

    def test_a_model_with_no_head_gets_none(self):
        base = self.base({INPUT: self.matrix}, architectures=["Qwen3Model"])
        self.check(self.lookup, {INPUT: self.changed}, base=base)
        untied = self.base({INPUT: self.matrix}, tie_word_embeddings=False)
        self.assert_merges(untied, self.adapter(self.lookup), {INPUT: self.changed})
        self.assert_refused(untied, self.adapter(self.mirrored), "lm_head.lora_A.weight")

    def test_a_head_of_unknown_name_cannot_be_untied(self):
        base = self.base({INPUT: self.matrix}, architectures=["BertForMaskedLM"])
        self.assert_refused(base, self.adapter(self.lookup), "lora_embedding_A", "BertForMaskedLM")
        base = self.base(
            {"shared.weight": self.matrix}, architectures=["T5ForConditionalGeneration"]
        )
        self.assert_refused(base, self.adapter(self.embedding_pair("shared", 7, 4)), "T5For")

    def test_a_nested_config_is_edited_as_text(self):
        before = '\ufeff{\r\n "x": [{"vocab_size": 1.0}],\r\n "text_config": {"vocab_size":7 }\r\n}'
        after = (
            '{\r\n "tie_word_embeddings": false,\r\n "x": [{"vocab_size": 1.0}],\r\n'
            ' "text_config": {"tie_word_embeddings": false,"vocab_size":9 }\r\n}'
        )
        name = f"language_model.{INPUT}"
        base = self.base({name: self.matrix}, {"config.json": before})
        saved = {key: self.noise(9, 4, dtype="BF16") for key in (INPUT, OUTPUT)}
        expected = {f"language_model.{key}": value for key, value in saved.items()}
        dest = self.assert_merges(base, self.adapter(saved), expected)
        self.assertEqual((dest / "config.json").read_bytes(), after.encode())


class NewTokens(AdapterTest):
    def setUp(self):
        super().setUp()
        self.stored = {name: self.noise(7, 4) for name in (INPUT, OUTPUT)}

    def test_both_grow_and_the_config_follows(self):
        saved = {name: self.noise(9, 4) for name in (INPUT, OUTPUT)}
        pair = self.pair(HEAD, 9, 4)
        expected = saved | {OUTPUT: merged(saved[OUTPUT], delta_of(pair, HEAD))}
        base = self.base(self.stored, vocab_size=7)
        dest = self.assert_merges(base, self.adapter(saved | pair), expected)
        self.assertEqual(config_of(dest), {"vocab_size": 9})

    def test_none_may_be_left_behind(self):
        longer, base = self.noise(9, 4), self.base(self.stored)
        self.assert_refused(base, self.adapter({INPUT: longer}), INPUT, OUTPUT, "9 rows", "have 7")
        tied = self.base({INPUT: self.stored[INPUT]})
        self.assert_refused(tied, self.adapter({OUTPUT: longer}), INPUT, OUTPUT)
        biased = self.base(self.stored | {"lm_head.bias": self.noise(7)})
        self.assert_refused(biased, self.adapter({INPUT: longer, OUTPUT: longer}), "lm_head.bias")

    def test_only_unused_rows_may_go_and_nothing_else_grows(self):
        base = self.base(self.stored | {WEIGHT: self.noise(7, 4)})
        shorter = {name: self.noise(6, 4) for name in (INPUT, OUTPUT)}
        unread = {"tokenizer.model": "pieces"}
        self.assert_refused(base, self.adapter(shorter, unread), "can shrink only")
        fits, too_long = ({"tokenizer.json": {"model": {"vocab": {"a": i}}}} for i in (5, 6))
        self.assert_refused(base, self.adapter(shorter, too_long), "can shrink only")
        dest = self.convert(base, "--adapter", self.adapter(shorter, fits))
        self.assertEqual((load(dest)[INPUT], config_of(dest)["vocab_size"]), (shorter[INPUT], 6))
        self.assert_refused(base, self.adapter({WEIGHT: self.noise(9, 4)}), WEIGHT, "[9, 4]")
