"""What `validate --release` asks of a folder besides its tensors."""

import json

from cli.adapter.lora import AdapterTest
from cli.llama import CONFIG, TENSORS, TOKENS, WIDTH, llama
from cli.samples import fp8, quantized_by
from cli.training.saved import saved, state_dict
from support.program import ProgramTest
from support.tensors import encode, filled

QUERY = "model.layers.0.self_attn.q_proj"


def piece(text):
    """A field of a SentencePiece model, in protobuf's encoding."""
    return bytes([10, len(text) + 2, 10, len(text)]) + text


PIECES = piece(b"<unk>") + piece(b"a") + bytes([18, 2, 24, 1])


class GateTest(ProgramTest):
    def assert_fails(self, files, code, cause):
        with self.subTest(code=code, cause=cause):
            source = self.folder(files) if isinstance(files, dict) else files
            outcome = self.unquant("validate", "--release", source, status=1, error=code)
            self.assertIn(cause, outcome.finding(code))
            self.unquant("validate", "--release", source, "--allow", code)

    def assert_passes(self, files):
        self.unquant("validate", "--release", "--strict", self.folder(files))


class Models(GateTest):
    def test_settings(self):
        self.assert_passes(llama(dtype="bfloat16", rope_scaling={"type": "yarn", "factor": 2.0}))
        for cause, settings in (
            ("model_type", {"model_type": ...}),
            ("LlamaForCausalLM is 'llama'", {"model_type": "qwen3"}),
            ("LlamaForCausalLM is 'llama'", {"model_type": "Llama"}),
            ("bf16", {"dtype": "bf16"}),
            ("int8", {"dtype": "int8"}),
            ("float8_e4m3fn", {"dtype": "float8_e4m3fn"}),
            ("fp16", {"torch_dtype": "fp16"}),
            ("low_freq_factor", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}),
            ("no rope_type", {"rope_parameters": {"factor": 8.0}}),
            ("yarm", {"rope_parameters": {"rope_type": "yarm", "factor": 8.0}}),
            ("rms_norm_eps", {"rms_norm_eps": -1e-5}),
            ("rope_theta", {"rope_theta": "10000"}),
            ("rope_parameters.rope_theta", {"rope_parameters": {"rope_theta": 0}}),
        ):
            self.assert_fails(llama(**settings), "bad-setting", cause)

    def test_generation_settings(self):
        def generating(**settings):
            return llama() | {"generation_config.json": {"eos_token_id": 2} | settings}

        self.assert_passes(generating(temperature=0, repetition_penalty=1, max_length=None))
        self.assert_passes(generating(do_sample=True, temperature=2.0, top_k=5))
        for key, value in (
            ("temperature", 0.0),
            ("temperature", 2),
            ("temperature", "0.7"),
            ("repetition_penalty", -1.0),
            ("top_p", "0.9"),
            ("top_k", -1),
            ("top_k", 20.0),
            ("bos_token_id", [1, None]),
            ("pad_token_id", ["2"]),
            ("max_new_tokens", "64"),
        ):
            self.assert_fails(generating(do_sample=True, **{key: value}), "bad-setting", key)

    def test_merges_keep_to_the_vocabulary(self):
        def merging(tokens, merges, **more):
            vocabulary = {token: i for i, token in enumerate(tokens)}
            model = {"vocab": vocabulary, "merges": merges} | more
            return llama() | {"tokenizer.json": {"model": model}, "tokenizer_config.json": {}}

        self.assert_passes(merging(["a", "b", "ab"], ["#version: 0.2", "a b"]))
        self.assert_passes(merging(["a", " ", "a "], [["a", " "]]))
        self.assert_passes(merging(["a", "##b", "ab"], ["a ##b"], continuing_subword_prefix="##"))
        self.assert_fails(merging(["a", "b"], [["a", "b"]]), "bad-side-file", "'ab'")
        self.assert_fails(merging(["a", "ab"], ["a b"]), "bad-side-file", "'b'")

    def test_a_byte_level_vocabulary_needs_its_merges(self):
        def merging(tokens, merges=None):
            files = {k: v for k, v in llama().items() if not k.startswith("tokenizer")}
            files["vocab.json"] = {token: i for i, token in enumerate(tokens)}
            return files | ({} if merges is None else {"merges.txt": merges})

        words = ["\u0120", "a", "\u0120a"]
        self.assert_passes(merging(words, "#version: 0.2\r\n\u0120 a\r\n"))
        self.assert_passes(merging(words[:2]))
        self.assert_passes(merging([*words, *"bcd"]))
        for cause, merges in (
            ("no merges", None),
            ("no merges", "#version: 0.2\n"),
            ("line 2", "\u0120 a\n\n"),
            ("'aa'", "a a\n"),
        ):
            self.assert_fails(merging(words, merges), "bad-side-file", cause)

    def test_token_ids(self):
        self.assert_passes(llama(pad_token_id=TOKENS - 1))
        self.assert_fails(llama(bos_token_id=TOKENS), "token-range", "bos_token_id")
        generation = {"generation_config.json": {"eos_token_id": [2, TOKENS]}}
        self.assert_fails(llama() | generation, "token-range", "eos_token_id")

    def test_tokens_past_the_embedding_in_any_file_of_a_tokenizer(self):
        def built_from(files):
            return {k: v for k, v in llama().items() if not k.startswith("tokenizer")} | files

        def pieces(count):
            return b"".join(piece(b"%d" % i) for i in range(count)) + bytes([18, 0])

        vocabulary = {"vocab.json": {"a": 0, "b": TOKENS - 1}}
        self.assert_passes(built_from({"tokenizer.model": pieces(TOKENS)}))
        self.assert_passes(built_from(vocabulary | {"tokenizer_config.json": {"pad_token": "a"}}))
        for token, files in (
            (TOKENS, {"tokenizer.model": pieces(TOKENS + 1)}),
            ("c", {"vocab.json": {"c": TOKENS}}),
            ("c", vocabulary | {"added_tokens.json": {"c": TOKENS}}),
            ("[PAD]", vocabulary | {"tokenizer_config.json": {"pad_token": "[PAD]"}}),
        ):
            self.assert_fails(built_from(files), "token-range", f"'{token}'")

    def test_settings_of_the_tokenizer(self):
        for key, value in (("eos_token", ["</s>"]), ("pad_token", 0), ("model_max_length", "9")):
            self.assert_fails(llama() | {"tokenizer_config.json": {key: value}}, "bad-setting", key)

    def test_weights_must_be_where_loaders_look(self):
        files = llama()
        weights = state_dict(files["model.safetensors"])
        stored = encode(files.pop("model.safetensors"))
        self.assert_passes(files | {"pytorch_model.bin": saved(weights)})
        for name, content, cause in (
            ("pytorch_model.bin", saved({"model": weights}), "under 'model'"),
            ("pytorch_model_fsdp.bin", saved(weights), "rename"),
            ("model.bin", saved(weights), "rename"),
            ("model.sft", stored, "rename"),
        ):
            self.assert_fails(files | {name: content}, "missing-index", cause)

    def test_the_end_token(self):
        def ending(token, stops):
            settings = {"tokenizer_config.json": {"eos_token": token}}
            return llama() | settings | {"generation_config.json": {"eos_token_id": stops}}

        self.assert_passes(ending("<end>", [2, 3]))
        self.assert_fails(ending("<end>", 2), "end-token", "add 3")
        self.assert_fails(ending("</s>", None), "end-token", "add 2")
        self.assert_fails(ending("<|im_end|>", 2), "end-token", "lacks")

    def test_a_byte_order_mark_fails_until_convert_takes_it_out(self):
        texts = {"config.json": json.dumps(CONFIG), "generation_config.json": '{"eos_token_id": 2}'}
        for name, text in (texts | {"chat_template.jinja": "hello"}).items():
            source = self.folder(llama() | {name: "\ufeff" + text})
            self.assert_fails(source, "bad-side-file", "byte order mark")
            self.unquant("validate", "--release", self.convert(source))

    def test_damaged_tokenizer_files(self):
        self.assert_passes(llama() | {"tokenizer.model": PIECES, "merges.txt": "a b\nc d"})
        for cause, name, content in (
            ("no model", "tokenizer.json", {}),
            ("empty", "tokenizer.model", ""),
            ("cut off", "tokenizer.model", PIECES[:-1]),
            ("cut off", "tokenizer.model", PIECES[:-4]),
            ("cut off", "merges.txt", "a b\nc"),
            ("error page", "tokenizer.model", "<!DOCTYPE html><html></html>"),
            ("UTF-8", "chat_template.jinja", "caf\xe9".encode("latin-1")),
            ("error page", "vocab.txt", "Entry not found"),
            ("error page", "vocab.txt", "\ufeff<!DOCTYPE html><html></html>"),
            ("LFS pointer", "merges.txt", "\ufeffversion https://git-lfs.github.com/spec/v1\n"),
            ("error page", "tokenizer.json", '{"error":"Unauthorized"}'),
        ):
            self.assert_fails(llama() | {name: content}, "bad-side-file", cause)

    def test_chat_templates(self):
        for sound in (
            "{%- for m in messages -%}{{ '{% if' }}{% else %}{# {% if #}{%- endfor %}",
            "{% set x = {'a': {'b': 1}} %}{% set y %}text{% endset %}{{ {'a': {'b': 1}} }}",
            "{% raw %}{% if {% endraw %}{% generation %}{ {% endgeneration %}",
        ):
            self.assert_passes(llama() | {"chat_template.jinja": sound})
        for broken, cause in (
            ("\n{% if a %}", "the if on line 2 has no endif"),
            ("{% for a in b %}{% if a %}{% endfor %}", "does not fit the if"),
            ("{% endif %}", "belongs to no block"),
            ("{{ a }", "never closed"),
            ("{% if a %}{% else if b %}{% endif %}", "misspells elif"),
            ("{{- if .System }}{{ .System }}{{ end }}", "Ollama"),
        ):
            self.assert_fails(llama() | {"chat_template.jinja": broken}, "bad-side-file", cause)
            named = {"chat_template": [{"name": "tools", "template": broken}]}
            self.assert_fails(llama() | {"tokenizer_config.json": named}, "bad-side-file", cause)

    def test_a_model_that_sees_or_hears_needs_its_processor(self):
        for key, cause in (("vision_config", "images"), ("audio_config", "sound")):
            files = llama(**{key: {"depth": 1}})
            self.assert_fails(files, "missing-processor", cause)
            self.assert_passes(files | {"preprocessor_config.json": {}})

    def test_the_ignore_list_in_both_directions(self):
        def quantized(ignored, **settings):
            tensors = dict(TENSORS)
            for name in [name for name in tensors if name.endswith("_proj.weight")]:
                tensors[name] = fp8(tensors[name].shape)
                tensors[f"{name}_scale"] = filled("F32", [1])
            if settings:
                del tensors["lm_head.weight"]
            weights = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
            groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
            about = {"format": "float-quantized", "config_groups": groups, "ignore": ignored}
            return llama(tensors, **quantized_by("compressed-tensors", **about), **settings)

        for tie in ({}, {"tie_word_embeddings": True}):
            self.assert_passes(quantized(["lm_head"], **tie))
            self.assert_fails(quantized([], **tie), "unlisted-dense-layer", "lm_head")
        self.assert_fails(quantized(["lm_head", QUERY]), "ignored-quantized-layer", QUERY)


class Adapters(GateTest, AdapterTest):
    def lora(self, module=QUERY, **settings):
        stated = {"target_modules": ["q_proj"], "base_model_name_or_path": "owner/base"}
        return self.adapter(self.pair(module, WIDTH, WIDTH), **stated | settings)

    def test_what_peft_would_misload(self):
        self.unquant("validate", "--release", "--strict", self.lora())
        self.assert_fails(self.lora(r=4), "bad-adapter", "r is 4")
        self.assert_fails(self.lora(target_modules=["v_proj"]), "bad-adapter", "target_modules")
        self.assert_fails(self.lora(target_modules="q_proj"), "bad-adapter", "target_modules")
        self.assert_fails(self.adapter({}), "bad-adapter", "no tensors")
        self.assert_fails(self.lora(f"_orig_mod.{QUERY}"), "wrapper-prefix", "_orig_mod")
        for path in ("/data/base", "./base", "C:\\base", "runs/7/base"):
            self.assert_fails(self.lora(base_model_name_or_path=path), "local-base", "on the Hub")

    def test_a_config_that_a_merge_left_behind(self):
        files = llama() | {"adapter_config.json": {"peft_type": "LORA"}}
        self.assert_fails(files, "bad-adapter", "delete this file")

    def test_against_its_base(self):
        base = self.folder(llama())
        self.unquant("validate", self.lora(), "--against", base)
        for other in (QUERY.replace(".0.", ".2."), QUERY.replace("q_proj", "k_proj")):
            flags = (self.lora(other), "--against", base)
            self.unquant("validate", *flags, status=1, error="bad-adapter")
