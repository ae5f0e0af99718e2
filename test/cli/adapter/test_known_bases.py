"""What can be merged only because the base's class is known: its names, its rows and its heads."""

from cli.adapter.lora import EMBEDDING, AdapterTest, config_of, delta_of, merged, rows_of, shaped
from cli.llama import TENSORS, TOKENS, WIDTH, llama, without
from support.tensors import load

QUERY = "model.layers.0.self_attn.q_proj"
INPUT = f"{EMBEDDING}.weight"


class KnownBases(AdapterTest):
    def setUp(self):
        super().setUp()
        self.lora = self.pair(QUERY, WIDTH, WIDTH)
        weight = f"{QUERY}.weight"
        self.tuned = {weight: merged(TENSORS[weight], delta_of(self.lora, QUERY))}

    def test_trained_tokens_replace_their_rows_and_may_follow_the_last(self):
        base = self.folder(llama(without("lm_head"), tie_word_embeddings=True))
        trained = self.noise(2, WIDTH)
        rows = rows_of(TENSORS[INPUT])
        last, rows[1] = rows_of(trained)
        tensors = self.lora | {f"{EMBEDDING}.token_adapter.trainable_tokens_delta": trained}
        embedding = {INPUT: shaped("F32", [TOKENS + 1, WIDTH], [*rows, last])}
        adapter = self.adapter(tensors, trainable_token_indices=[TOKENS, 1])
        dest = self.assert_merges(base, adapter, without("lm_head") | self.tuned | embedding)
        self.assertEqual(config_of(dest)["vocab_size"], TOKENS + 1)
        for indexes, cause in (([1], "1 token"), ([1, 1], "twice"), ([1, 9], "token 9")):
            self.assert_refused(base, self.adapter(tensors, trainable_token_indices=indexes), cause)

    def test_a_reward_head_takes_the_place_of_the_language_head(self):
        score = {"score.weight": self.noise(1, WIDTH)}
        adapter = self.adapter(self.lora | score, task_type="SEQ_CLS", modules_to_save=["score"])
        dest = self.vacant()
        outcome = self.unquant("convert", self.folder(llama()), dest, "--adapter", adapter)
        self.assertEqual(load(dest), without("lm_head") | self.tuned | score)
        self.assertEqual(outcome.report["new_class"], "LlamaForSequenceClassification")
        config = config_of(dest)
        self.assertEqual(config["architectures"], ["LlamaForSequenceClassification"])
        self.assertEqual(config["id2label"], {"0": "LABEL_0"})

    def test_a_head_of_no_known_class_is_refused(self):
        adapter = self.adapter(self.lora | {"v_head.weight": self.noise(1, WIDTH)})
        self.assert_refused(self.folder(llama()), adapter, "v_head", "a head of its own")
