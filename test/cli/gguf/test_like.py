"""--like: a language model gets back its names, rows, config and tokenizer."""

import json
import math

from cli.gguf.files import array, dense, gguf, scalar, split, stored, strings
from cli.remote.hub_test import REPO, SOURCE, HubTest
from support.folders import INDEX, contents
from support.program import ProgramTest
from support.tensors import f32, filled, load, tensor

CONFIG = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 5,
    "tie_word_embeddings": True,
}
COUNTS = {
    "block_count": 1,
    "embedding_length": 32,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
}
EMBEDDING = stored("Q8_0", [5, 32])
LAYER = "model.layers.0."


def keys_of(architecture, counts=COUNTS):
    own = {f"{architecture}.{key}": count for key, count in counts.items()}
    return {"general.architecture": architecture} | own


def in_layer(tensors):
    return {"token_embd.weight": EMBEDDING} | {f"blk.0.{k}": v for k, v in tensors.items()}


def unpaired(source, heads):
    """The values with each head's even rows first."""
    rows = source.shape[0]
    width, size = len(source.values) // rows, rows // heads
    order = [row for h in range(0, rows, size) for a in (0, 1) for row in range(h + a, h + size, 2)]
    return source._replace(
        values=[value for row in order for value in source.values[row * width : (row + 1) * width]]
    )


class LikeTest(ProgramTest):
    def model(self, architecture, tensors, counts=COUNTS):
        return self.folder({"m.gguf": gguf(tensors, keys_of(architecture, counts))}) / "m.gguf"

    def original(self, model_type, files=None, **changes):
        config = CONFIG | {"model_type": model_type} | changes
        return self.folder({"config.json": config} | (files or {}))

    def layer_of(self, architecture, model_type, tensors, *flags):
        """What these tensors of a layer become."""
        source = self.model(architecture, in_layer(tensors))
        like = ("--like", self.original(model_type))
        out = self.convert(source, *like, *flags)
        self.unquant("diff", source, out, *like)
        return {k.removeprefix(LAYER): v for k, v in load(out).items() if k.startswith(LAYER)}


class Tensors(LikeTest):
    def test_llama_rows_go_back_in_any_type(self):
        for kind, flags, dtype in (
            ("Q4_0", (), "BF16"),
            ("Q4_0", ("--chunk-rows", "3"), "BF16"),
            ("F16", (), "F16"),
            ("F16", ("--dtype", "fp32"), "F32"),
            ("F32", (), "F32"),
        ):
            q, k, v = (stored(kind, [rows, 32], seed=rows) for rows in (24, 12, 10))
            bias = stored("F32", [12])
            tensors = {"attn_q.weight": q, "attn_k.weight": k, "attn_v.weight": v}
            self.assertEqual(
                self.layer_of("llama", "mistral", tensors | {"attn_k.bias": bias}, *flags),
                {
                    "self_attn.q_proj.weight": dense(dtype, unpaired(q, 4)),
                    "self_attn.k_proj.weight": dense(dtype, unpaired(k, 2)),
                    "self_attn.v_proj.weight": dense(dtype, v),
                    "self_attn.k_proj.bias": dense("F32", unpaired(bias, 2)),
                },
                (kind, flags),
            )

    def test_qwen_rows_stay(self):
        q = stored("Q8_0", [32, 32])
        found = self.layer_of("qwen2", "qwen2", {"attn_q.weight": q})
        self.assertEqual(found, {"self_attn.q_proj.weight": dense("BF16", q)})

    def test_gemma_norms_lose_one_before_any_rounding(self):
        for kind, flags, dtype in (
            ("F32", (), "F32"),
            ("F16", (), "F16"),
            ("F16", ("--dtype", "fp32"), "F32"),
            ("Q8_0", (), "BF16"),
        ):
            norm = stored(kind, [32])
            less_one = tensor(dtype, [32], [f32(value - 1) for value in norm.values])
            tensors = {"ffn_norm.weight": norm, "attn_q_norm.weight": norm}
            self.assertEqual(
                self.layer_of("gemma3", "gemma3_text", tensors, *flags),
                {"pre_feedforward_layernorm.weight": less_one, "self_attn.q_norm.weight": less_one},
            )

    def test_each_expert_of_qwen_is_a_tensor(self):
        stack = stored("Q8_0", [3, 2, 32])
        self.assertEqual(
            self.layer_of("qwen3moe", "qwen3_moe", {"ffn_up_exps.weight": stack}),
            {
                f"mlp.experts.{e}.up_proj.weight": tensor(
                    "BF16", [2, 32], stack.values[64 * e : 64 * e + 64]
                )
                for e in range(3)
            },
        )

    def test_fused_attention_is_cut_before_its_rows_go_back(self):
        fused = stored("Q4_0", [32, 32])
        q, k, v = (
            fused._replace(shape=[end - begin, 32], values=fused.values[32 * begin : 32 * end])
            for begin, end in ((0, 16), (16, 24), (24, 32))
        )
        self.assertEqual(
            self.layer_of("llama", "llama", {"attn_qkv.weight": fused}),
            {
                "self_attn.q_proj.weight": dense("BF16", unpaired(q, 4)),
                "self_attn.k_proj.weight": dense("BF16", unpaired(k, 2)),
                "self_attn.v_proj.weight": dense("BF16", v),
            },
        )
        like = ("--like", self.original("llama"))
        both = self.model("llama", in_layer({"attn_qkv.weight": fused, "attn_k.weight": fused}))
        self.assertIn("both", self.refuse(both, "foreign-names", *like).finding("foreign-names"))
        odd = self.model("llama", in_layer({"attn_qkv.weight": stored("Q4_0", [30, 32])}))
        self.refuse(odd, "bad-layout", *like)

    def test_value_heads_go_back_to_their_key_heads(self):
        counts = COUNTS | {"ssm.time_step_rank": 6, "ssm.group_count": 2, "ssm.state_size": 1}
        order, like = (0, 2, 4, 1, 3, 5), ("--like", self.original("qwen3_5_text"))
        decays = stored("F32", [6])
        decays = decays._replace(data=tensor("F32", [6], range(-1, -7, -1)).data)
        qkv = stored("Q8_0", [10, 32])
        for kind, width, flags in (("Q8_0", 16, ()), ("BF16", 3, ("--chunk-rows", "1"))):
            out = stored(kind, [5, 6 * width])
            tensors = {"ssm_a": decays, "attn_qkv.weight": qkv, "ssm_out.weight": out}
            source = self.model("qwen35", in_layer(tensors), counts)
            found = load(self.convert(source, *like, *flags))
            heads = [(row * 6 + head) * width for row in range(5) for head in order]
            rows = [32 * row for row in (0, 1, 2, 3, *(4 + head for head in order))]
            for name, expected in (
                ("A_log", tensor("F32", [6], [math.log(head + 1) for head in order])),
                (
                    "in_proj_qkv.weight",
                    tensor("BF16", [10, 32], [x for at in rows for x in qkv.values[at : at + 32]]),
                ),
                (
                    "out_proj.weight",
                    tensor(
                        "BF16", out.shape, [x for at in heads for x in out.values[at : at + width]]
                    ),
                ),
            ):
                self.assertEqual(found[f"{LAYER}linear_attn.{name}"], expected, (name, kind))
        # Here a block of 32 values holds all the heads.
        out = stored("Q8_0", [2, 32])
        source = self.model(
            "qwen35", in_layer({"ssm_out.weight": out}), counts | {"ssm.time_step_rank": 4}
        )
        values = [
            x for head in (0, 2, 1, 3, 4, 6, 5, 7) for x in out.values[8 * head : 8 * head + 8]
        ]
        found = load(self.convert(source, *like))
        self.assertEqual(
            found[f"{LAYER}linear_attn.out_proj.weight"], tensor("BF16", [2, 32], values)
        )
        positive = decays._replace(data=filled("F32", [6], 1).data)
        self.refuse(self.model("qwen35", in_layer({"ssm_a": positive}), counts), "bad-scale", *like)
        self.refuse(self.model("qwen35", in_layer({"ssm_a": decays})), "bad-layout", *like)

    def test_gemma_4_experts_are_joined(self):
        gate, up = stored("Q8_0", [2, 3, 32]), stored("Q4_0", [2, 3, 32], seed=1)
        values = [x for at in (0, 96) for half in (gate, up) for x in half.values[at : at + 96]]
        tensors = {"ffn_gate_exps.weight": gate, "ffn_up_exps.weight": up}
        self.assertEqual(
            self.layer_of("gemma4", "gemma4_text", tensors),
            {"experts.gate_up_proj": tensor("BF16", [2, 6, 32], values)},
        )

    def test_gpt_oss_experts_are_turned_and_woven(self):
        gate, up = stored("MXFP4", [2, 5, 64]), stored("BF16", [2, 5, 64], seed=1)
        down = stored("Q8_0", [2, 5, 64], seed=2)
        gate_bias, up_bias, sinks = (stored("F32", [2, 5], seed) for seed in range(3))
        places = [(e * 5 + n) * 64 + k for e in range(2) for k in range(64) for n in range(5)]
        tensors = {"ffn_up_exps.weight": up, "ffn_gate_exps.weight": gate}
        tensors |= {"ffn_gate_exps.bias": gate_bias, "ffn_up_exps.bias": up_bias}
        tensors |= {"ffn_down_exps.weight": down, "attn_sinks.weight": sinks}
        self.assertEqual(
            self.layer_of("gpt-oss", "gpt_oss", tensors),
            {
                "mlp.experts.gate_up_proj": tensor(
                    "BF16", [2, 64, 10], [half.values[i] for i in places for half in (gate, up)]
                ),
                "mlp.experts.gate_up_proj_bias": tensor(
                    "F32", [2, 10], [b.values[i] for i in range(10) for b in (gate_bias, up_bias)]
                ),
                "mlp.experts.down_proj": tensor(
                    "BF16", [2, 64, 5], [down.values[i] for i in places]
                ),
                "self_attn.sinks": dense("F32", sinks),
            },
        )

    def test_a_tensor_that_does_not_fit_its_edit_is_refused(self):
        stack = stored("Q8_0", [2, 2, 32])
        for architecture, tensors, code in (
            ("llama", {"attn_q.weight": stored("Q8_0", [12, 32])}, "bad-layout"),
            ("llama", {"attn_q.weight": stored("I32", [8, 32])}, "bad-layout"),
            ("llama", {"attn_q.bias": stored("Q8_0", [32])}, "bad-layout"),
            ("gpt-oss", {"ffn_down_exps.weight": stored("Q8_0", [2, 32])}, "bad-layout"),
            ("gpt-oss", {"ffn_up_exps.weight": stack}, "missing-part"),
            (
                "gpt-oss",
                {"ffn_up_exps.weight": stack, "ffn_gate_exps.weight": stored("Q8_0", [2, 1, 64])},
                "bad-layout",
            ),
            (
                "gpt-oss",
                {"ffn_norm.weight": stack, "post_attention_norm.weight": stack},
                "name-clash",
            ),
        ):
            like = self.original(architecture.replace("-", "_"))
            outcome = self.refuse(self.model(architecture, in_layer(tensors)), code, "--like", like)
            self.assertIn("blk.0.", outcome.finding(code))

    def test_selection_and_sizes_go_by_the_restored_tensors(self):
        q, stack = stored("Q8_0", [8, 32]), stored("Q8_0", [3, 2, 32])
        for architecture, model_type, name, source in (
            ("llama", "llama", "attn_q.weight", q),
            ("qwen3moe", "qwen3_moe", "ffn_up_exps.weight", stack),
        ):
            model = self.model(architecture, in_layer({name: source}))
            flags = ("--like", self.original(model_type), "--include", "*_proj.weight")
            (found,) = self.unquant("inspect", model, *flags).report["sets"]
            self.assertEqual(found["stored_bytes"], len(source.data))
            self.assertEqual({len(module["parts"]) for module in found["modules"]}, {1})


class Names(LikeTest):
    def test_without_a_way_back_the_stored_names_must_be_allowed(self):
        q = stored("Q8_0", [8, 32])
        like = ("--like", self.original("llama"))
        for architecture, name, flags, word in (
            ("llama", "attn_v.weight", (), "--like ORIGINAL"),
            ("falcon", "attn_v.weight", (), "falcon"),
            ("falcon", "attn_v.weight", like, "falcon"),
            ("llama", "ffn_gate_exps.weight", like, "blk.0.ffn_gate_exps.weight"),
            ("llama", "attn_v.scale", like, "blk.0.attn_v.scale"),
        ):
            tensors = in_layer({"attn_q.weight": q, name: q})
            source = self.model(architecture, tensors)
            outcome = self.refuse(source, "foreign-names", *flags, "--include", "*attn_q*")
            self.assertIn(word, outcome.finding("foreign-names"))
            self.unquant("validate", source, *flags, warning="foreign-names")
            out = self.convert(source, *flags, "--allow", "foreign-names")
            self.assertEqual(load(out), {k: dense("BF16", v) for k, v in tensors.items()})

    def test_another_model_is_refused_with_both_values(self):
        source = self.model("llama", in_layer({}))
        for key, value, ours in (
            ("model_type", "qwen3", "llama"),
            ("num_hidden_layers", 7, "1"),
            ("hidden_size", 64, "32"),
            ("num_attention_heads", 8, "4"),
            ("num_key_value_heads", 4, "2"),
            ("vocab_size", 6, "5"),
            ("tie_word_embeddings", False, "output.weight"),
        ):
            like = self.original(**{"model_type": "llama", key: value})
            outcome = self.refuse(source, "like-mismatch", "--like", like)
            self.assertEqual(outcome.codes(), {"like-mismatch"})
            self.assertRegex(
                outcome.finding("like-mismatch"), f"{key} is '?{str(value).lower()}.*{ours}"
            )

    def test_without_a_count_of_their_own_keys_have_all_the_heads(self):
        counts = {key: count for key, count in COUNTS.items() if not key.endswith("_kv")}
        source, like = self.model("llama", in_layer({}), counts), self.original("llama")
        self.refuse(source, "like-mismatch", "--like", like)
        self.convert(source, "--like", self.original("llama", num_key_value_heads=4))
        listed = self.model("llama", in_layer({}), counts | {"block_count": array("i", [1])})
        self.refuse(listed, "bad-gguf", "--like", like)


class Original(LikeTest):
    def setUp(self):
        super().setUp()
        self.source = self.model("llama", in_layer({"attn_q.weight": stored("F32", [8, 32])}))

    def test_only_the_config_and_side_files_come_along(self):
        files = {"tokenizer.json": "{}", "templates/a.jinja": "a", "quantize_config.json": "{"}
        files |= {"model.safetensors": "damaged", INDEX: "damaged", "original/x.pth": bytes(99)}
        like = self.original("llama", files, quantization_config={"quant_method": "hqq"})
        (like / "model-00001-of-00002.safetensors").symlink_to("never-downloaded")
        out = self.convert(self.source, "--like", like, "--strict")
        self.assertEqual(
            contents(out).keys() - {"original/x.pth"},
            {"config.json", "model.safetensors", "tokenizer.json", "templates/a.jinja"},
        )
        config = json.loads((out / "config.json").read_text())
        self.assertEqual(config, CONFIG | {"model_type": "llama"})

    def test_the_type_of_the_config_comes_first(self):
        halves = self.model("llama", in_layer({"attn_norm.weight": stored("F16", [32])}))
        for source, stated, expected in (
            (halves, "bfloat16", "BF16"),
            (halves, "float32", "F16"),
            (self.source, "float16", "F16"),
        ):
            out = self.convert(source, "--like", self.original("llama", dtype=stated))
            self.assertEqual(load(out)["model.embed_tokens.weight"].dtype, expected)

    def test_rearranging_leaves_the_type_of_the_config(self):
        floats = {"token_embd.weight": stored("F32", [5, 32])}
        source = self.model("llama", floats | {"blk.0.attn_q.weight": stored("F32", [8, 32])})
        out = self.convert(source, "--like", self.original("llama", dtype="float32"))
        self.assertEqual(json.loads((out / "config.json").read_text())["dtype"], "float32")

    def test_gemma_3_becomes_its_text_model(self):
        odd = {'a "key"': [{"b": "}, ]"}, 1e-06], "empty": {}}
        text = CONFIG | odd | {"model_type": "gemma3_text", "vocab_size": 9, "bos_token_id": 2}
        whole = {"model_type": "gemma3", "bos_token_id": 3, "eos_token_id": [1, 6]}
        whole |= {"text_config": text, "vision_config": {"hidden_size": 8}, "dtype": "bfloat16"}
        saved = "\ufeff" + json.dumps(whole, indent=2).replace("\n", "\r\n")
        like = self.folder({"config.json": saved})
        partial = ("--allow=layer-count", "--allow=missing-weight")
        out = self.convert(self.model("gemma3", in_layer({})), "--like", like, *partial)
        added = {
            "architectures": ["Gemma3ForCausalLM"],
            "eos_token_id": [1, 6],
            "dtype": "bfloat16",
        }
        self.assertEqual(
            json.loads((out / "config.json").read_text()), text | added | {"vocab_size": 5}
        )

    def test_a_whole_gemma_3_needs_its_text_config(self):
        source, like = self.model("gemma3", in_layer({})), self.original("gemma3")
        outcome = self.refuse(source, "like-mismatch", "--like", like)
        self.assertIn("text_config is absent", outcome.finding("like-mismatch"))

    def test_the_original_is_never_replaced(self):
        like = self.original("llama", {"model.safetensors": {"w": filled("F32", [1])}})
        before = contents(like)
        for dest in (like, like / "model.safetensors"):
            flags = ("--like", like, "--overwrite")
            self.unquant("convert", self.source, dest, *flags, status=2, error="dest-is-source")
        self.assertEqual(contents(like), before)

    def test_misuse(self):
        like = self.original("llama")
        self.refuse(self.source, "not-found", "--like", like / "nowhere", status=3)
        self.refuse(self.source, "usage", "--like", like / "config.json", status=2)
        for files in ({"README.md": ""}, {"config.json": "[]"}, {"config.json": "{"}):
            outcome = self.refuse(self.source, "bad-config", "--like", self.folder(files))
            self.assertEqual(outcome.codes(), {"bad-config"})
        other = self.folder({"model.safetensors": {"w": filled("F32", [1])}})
        self.refuse(other, "usage", "--like", like, status=2)
        for command in (("validate", other), ("inspect", other), ("diff", other, other)):
            self.unquant(*command, "--like", like, status=2, error="usage")


class FromTheHub(HubTest, LikeTest):
    def test_no_weights_of_the_original_are_asked_for(self):
        source = self.model("llama", in_layer({"attn_q.weight": stored("Q8_0", [8, 32])}))
        files = {"config.json": CONFIG | {"model_type": "llama"}, "tokenizer.json": "{}"}
        local = self.publish(files | {"model.safetensors": "x", INDEX: "x", "model.gguf": "x"})
        out = self.convert(source, "--like", SOURCE)
        self.assertEqual(contents(out), contents(self.convert(source, "--like", local)))
        asked = {each.file for each in self.hub.requests if each.kind in ("resolve", "read")}
        self.assertEqual(asked, files.keys())

    def test_a_split_model_streams(self):
        parts = [in_layer({}), {"blk.0.attn_q.weight": stored("Q8_0", [2048, 64])}]
        local = self.publish({f"Q8/{k}": v for k, v in split(parts, keys_of("llama")).items()})
        like = ("--like", self.original("llama"))
        for source in ("Q8", "Q8/m-00002-of-00002.gguf"):
            self.assert_converts_as(f"hf://{REPO}/{source}", local / "Q8", *like)


class SimilarModels(LikeTest):
    def source(self, keys=None, tensors=None):
        tensors = {"token_embd.weight": EMBEDDING} | (
            tensors or in_layer({"ffn_up.weight": stored("F32", [8, 32])})
        )
        return self.folder({"m.gguf": gguf(tensors, keys_of("llama") | (keys or {}))}) / "m.gguf"

    def test_settings_that_differ(self):
        for keys, key, right, wrong in (
            ({"llama.rope.freq_base": scalar("f", 5e5)}, "rope_theta", 5e5, 1e4),
            ({"llama.feed_forward_length": 8}, "intermediate_size", 8, 16),
        ):
            source = self.source(keys)
            self.convert(source, "--like", self.original("llama", **{key: right}))
            self.convert(source, "--like", self.original("llama"))
            like = self.original("llama", **{key: wrong})
            self.assertIn(key, self.refuse(source, "like-mismatch", "--like", like).stdout)

    def test_special_tokens_that_differ(self):
        source = self.source({"tokenizer.ggml.tokens": strings("abcde")})
        for text, status in (("e", 0), ("<end>", 1)):
            tokenizer = {"added_tokens": [{"id": 4, "content": text, "special": True}]}
            like = self.original("llama", {"tokenizer.json": tokenizer})
            self.convert(source, "--like", like, status=status)

    def test_another_vocabulary(self):
        source = self.source({"tokenizer.ggml.tokens": strings("abcde")})
        for tokens, status in (("abcdX", 0), ("edcba", 1)):
            tokenizer = {"model": {"vocab": {text: i for i, text in enumerate(tokens)}}}
            like = self.original("llama", {"tokenizer.json": tokenizer})
            self.convert(source, "--like", like, status=status)

    def test_its_template_and_end_token_are_not_lost(self):
        templates = {"tokenizer.chat_template": "own", "tokenizer.chat_template.tool_use": "tools"}
        source = self.source(templates | {"tokenizer.ggml.eos_token_id": 4})
        files = contents(self.convert(source, "--like", self.original("llama", eos_token_id=2)))
        self.assertEqual(files["chat_template.jinja"], b"own")
        self.assertEqual(files["additional_chat_templates/tool_use.jinja"], b"tools")
        self.assertEqual(json.loads(files["generation_config.json"]), {"eos_token_id": [2, 4]})
        like = self.original("llama", {"tokenizer_config.json": {"chat_template": "original"}})
        self.assertNotIn("chat_template.jinja", contents(self.convert(source, "--like", like)))

    def test_a_head_of_its_own_is_untied(self):
        tensors = in_layer({"ffn_up.weight": stored("F32", [8, 32])})
        source = self.source(tensors=tensors | {"output.weight": stored("F32", [5, 32])})
        dest = self.convert(source, "--like", self.original("llama"))
        self.assertIs(json.loads(contents(dest)["config.json"])["tie_word_embeddings"], False)

    def test_gate_and_up_in_one_stack(self):
        stack = stored("Q8_0", [2, 6, 32])
        self.assertEqual(
            self.layer_of("qwen3moe", "qwen3_moe", {"ffn_gate_up_exps.weight": stack}),
            {
                f"mlp.experts.{i // 2}.{name}_proj.weight": tensor(
                    "BF16", [3, 32], stack.values[96 * i : 96 * i + 96]
                )
                for i, name in enumerate(["gate", "up"] * 2)
            },
        )
