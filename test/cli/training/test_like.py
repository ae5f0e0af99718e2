"""--like BASE gives a fine-tune the names, experts, types and side files of its base."""

import json

from cli.gguf.files import Stored, gguf
from cli.llama import CONFIG, SHAPES, TOKENS, WIDTH, llama
from cli.training.saved import box, counting, distributed, gathered, saved, state_dict
from support.folders import contents
from support.program import ProgramTest
from support.tensors import Tensor, filled, load, tensor

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
TUNED = {
    f"{name}.weight": counting(*shape, start=i) for i, (name, shape) in enumerate(SHAPES.items())
}


def in_base_types(tensors):
    return {n: t if n == NORM else tensor("BF16", t.shape, t.values()) for n, t in tensors.items()}


BASE = in_base_types({name: filled("F32", each.shape) for name, each in TUNED.items()})


def less(tensors, name):
    return {key: value for key, value in tensors.items() if key != name}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


class LikeTest(ProgramTest):
    def like(self, files):
        return f"--like={self.folder(files)}"

    def step(self, tensors, prefix=""):
        weights = state_dict({prefix + name: each for name, each in tensors.items()})
        return self.folder({"last.ckpt": saved({"state_dict": weights})}) / "last.ckpt"


class Names(LikeTest):
    def test_wrappers_go_and_types_and_files_come(self):
        files = llama(BASE, dtype="float32") | {"LICENSE": "terms"}
        like = self.like(files)
        for prefix in ("", "model.", "module._orig_mod.", "base_model.model."):
            with self.subTest(prefix):
                source = self.step(TUNED, prefix)
                dest = self.convert(source, like, "--strict")
                self.assertEqual(
                    (load(dest), contents(dest).keys()), (in_base_types(TUNED), files.keys())
                )
                self.assertEqual(config_of(dest)["dtype"], "bfloat16")
                self.unquant("validate", source, like)
                self.unquant("diff", source, dest, like)
        self.assertEqual(load(self.convert(source, like, "--dtype=fp32")), TUNED)

    def test_an_unknown_prefix_needs_a_rule(self):
        source, like = self.step(TUNED, "net."), self.like(llama(BASE))
        self.refuse(source, "like-mismatch", like, "--allow=like-mismatch")
        self.assertEqual(load(self.convert(source, like, "--rename=net.*=*")), in_base_types(TUNED))

    def test_names_that_are_alike_in_two_ways_do_not_pair(self):
        base = {"text_model.a": counting(1, 1), "vision_model.a": counting(1, 1), "b": counting(1)}
        source = self.step({"a": counting(1, 1), "b": counting(1)})
        self.refuse(source, "not-in-reference", self.like({"model.safetensors": base}))

    def test_a_gguf_gets_its_lost_axes_back(self):
        values = counting(2, 3, 1, 2, 2)
        file = gguf({"patch.weight": Stored(0, [6, 2, 2], values.data)})
        base = {
            "diffusion_pytorch_model.safetensors": {"patch.weight": filled("F32", values.shape)}
        }
        dest = self.convert(self.folder({"video.gguf": file}), self.like(base))
        self.assertEqual(
            load(dest / "diffusion_pytorch_model.safetensors"), {"patch.weight": values}
        )

    def test_the_base_must_have_weights_and_be_of_the_same_type(self):
        source = self.folder(llama(TUNED, model_type="mistral", architectures=[]))
        self.refuse(source, "usage", self.like({"config.json": CONFIG}), status=2)
        self.refuse(source, "like-mismatch", self.like(llama(BASE)), "--allow=like-mismatch")

    def test_the_base_is_never_replaced(self):
        base = self.folder(llama(BASE))
        command = ("convert", self.step(TUNED), base, "--like", base, "--overwrite")
        self.unquant(*command, status=2, error="dest-is-source")


class Differences(LikeTest):
    def test_what_the_trainer_dropped_comes_back_only_with_leave(self):
        extra = {"mtp.weight": filled("BF16", [2, 2], 9)}
        source, like = self.step(TUNED), self.like(llama(BASE | extra))
        self.refuse(source, "not-in-dense", like)
        self.assertEqual(load(self.convert(source, like, "--exclude=mtp.*")), in_base_types(TUNED))
        dest = self.vacant()
        report = self.unquant("convert", source, dest, like, "--allow=not-in-dense").report
        self.assertEqual(
            (load(dest), report["from_base"]), (in_base_types(TUNED) | extra, [*extra])
        )

    def test_a_second_model_of_the_base_likewise(self):
        codec = {
            "codec/config.json": {"model_type": "x"},
            "codec/model.safetensors": {"a": counting(1)},
        }
        source, like = self.step(TUNED), self.like(llama(BASE) | codec)
        self.refuse(source, "not-in-dense", like)
        self.assertLessEqual(
            codec.keys(), contents(self.convert(source, like, "--allow=not-in-dense")).keys()
        )
        self.assertEqual(
            contents(self.convert(source, like, "--exclude=codec/*")).keys(), llama().keys()
        )

    def test_new_tokens_and_new_tensors(self):
        grown = TUNED | dict.fromkeys((EMBEDDING, HEAD), counting(TOKENS + 2, WIDTH))
        value = {"v_head.weight": counting(1, WIDTH)}
        source, like = self.step(grown | value), self.like(llama(BASE))
        self.refuse(source, "shape-differs", like, "--allow=not-in-reference")
        self.refuse(source, "not-in-reference", like, "--allow=shape-differs")
        dest = self.convert(source, like, "--allow=shape-differs", "--allow=not-in-reference")
        self.assertEqual(load(dest), in_base_types(grown) | value)
        self.assertEqual(config_of(dest)["vocab_size"], TOKENS + 2)

    def test_a_tied_head_is_written_where_the_base_has_one(self):
        tied = TUNED | {HEAD: TUNED[EMBEDDING]}
        for classes in (["LlamaForCausalLM"], ["UnknownForCausalLM"]):
            for base in (BASE, less(BASE, HEAD)):
                like = self.like(llama(base, tie_word_embeddings=True, architectures=classes))
                for tensors in (tied, less(tied, HEAD), less(tied, EMBEDDING)):
                    output = load(self.convert(self.step(tensors), like))
                    self.assertEqual(output, in_base_types({name: tied[name] for name in base}))

    def test_a_head_that_has_drifted_is_never_dropped(self):
        for base, code in ((BASE, "tied-head"), (less(BASE, HEAD), "not-in-reference")):
            like = self.like(llama(base, tie_word_embeddings=True))
            self.refuse(self.step(TUNED), code, like)
            dest = self.convert(self.step(TUNED), like, "--allow", code)
            self.assertEqual(load(dest)[HEAD].values(), TUNED[HEAD].values())
            self.assertIs(config_of(dest)["tie_word_embeddings"], False)

    def test_the_sources_own_config_and_tokenizer_win(self):
        own = llama(TUNED, rope_theta=5.0) | {"tokenizer_config.json": {"eos_token": "<end>"}}
        base = {"special_tokens_map.json": {}, "generation_config.json": {"eos_token_id": 2}}
        source = self.folder(own)
        for given in (source, source / "model.safetensors"):
            dest = self.convert(given, self.like(llama(BASE) | base))
            self.assertEqual(contents(dest).keys(), own.keys() | {"generation_config.json"})
            self.assertEqual(config_of(dest)["rope_theta"], 5)
            stops = json.loads((dest / "generation_config.json").read_text())["eos_token_id"]
            self.assertEqual(stops, [2, 3])

    def test_the_end_token_of_the_sources_config_stops_generation(self):
        own = {k: v for k, v in llama(TUNED, eos_token_id=3).items() if "tokenizer" not in k}
        base = llama(BASE) | {"generation_config.json": {"eos_token_id": 2}}
        dest = self.convert(self.folder(own), self.like(base))
        stops = json.loads((dest / "generation_config.json").read_text())["eos_token_id"]
        self.assertEqual(stops, [2, 3])

    def test_a_tokenizers_settings_alone_get_the_vocabulary_of_the_base(self):
        own = less(llama(TUNED), "tokenizer.json") | {"tokenizer_config.json": {"own": True}}
        files = contents(self.convert(self.folder(own), self.like(llama(BASE))))
        self.assertIn("tokenizer.json", files)
        self.assertEqual(json.loads(files["tokenizer_config.json"]), {"own": True})

    def test_a_steps_inner_folder_has_the_steps_files(self):
        chunks = {(name,): (t, [([0] * len(t.shape), t.shape)]) for name, t in TUNED.items()}
        files = {f"pytorch_model_fsdp_0/{name}": data for name, data in distributed(chunks).items()}
        step = self.folder(
            files | {"config.json": CONFIG | {"rope_theta": 5}, "chat_template.jinja": "own"}
        )
        dest = self.convert(
            step / "pytorch_model_fsdp_0", self.like(llama(BASE) | {"chat_template.jinja": "old"})
        )
        self.assertEqual(
            (contents(dest)["chat_template.jinja"], config_of(dest)["rope_theta"]), (b"own", 5)
        )

    def test_a_text_model_brings_its_settings_into_the_whole(self):
        trained = llama(less(TUNED, HEAD), rms_norm_eps=0.5, tie_word_embeddings=True)
        base = {f"language_model.{name}": each for name, each in BASE.items()}
        whole = {"model_type": "seeing", "text_config": CONFIG, "tie_word_embeddings": False}
        dest = self.convert(
            self.folder(trained), self.like({"config.json": whole, "model.safetensors": base})
        )
        config = config_of(dest)
        self.assertEqual(
            (config["text_config"]["rms_norm_eps"], config["tie_word_embeddings"]), (0.5, True)
        )
        self.assertEqual(load(dest)[f"language_model.{HEAD}"].values(), TUNED[EMBEDDING].values())


def swapped(stack):
    experts, rows, columns = stack.shape
    return gathered(stack, 0, [experts, columns, rows], [rows * columns, 1, columns])


class Experts(LikeTest):
    # The stack of gate and up is square, so only the other shows which way round they are.
    STACKS = {
        "mlp.experts.gate_up_proj": counting(3, 4, 4),
        "mlp.experts.down_proj": counting(3, 4, 2),
    }

    def one_by_one(self, block, names):
        both, down = self.STACKS.values()
        parts = ((both, 0, [2, 4]), (both, 2, [2, 4]), (down, 0, [4, 2]))
        return {
            f"{block}.experts.{e}.{name}.weight": Tensor(
                "F32", shape, box(stack, (e, row, 0), [1, *shape]).data
            )
            for e in range(3)
            for name, (stack, row, shape) in zip(names, parts, strict=True)
        }

    def like_tensors(self, tensors):
        return self.like(
            {"model.safetensors": {n: filled("F32", t.shape) for n, t in tensors.items()}}
        )

    def test_every_form_becomes_every_other(self):
        forms = [
            self.STACKS,
            self.one_by_one("mlp", ("gate_proj", "up_proj", "down_proj")),
            self.one_by_one("block_sparse_moe", ("w1", "w3", "w2")),
        ]
        turned = {name: swapped(stack) for name, stack in self.STACKS.items()}
        pairs = [(a, b) for a in [*forms, turned] for b in forms] + [(self.STACKS, turned)]
        for number, (source, base) in enumerate(pairs):
            with self.subTest(number):
                dest = self.convert(self.step(source, "model."), self.like_tensors(base))
                self.assertEqual(load(dest), base)

    def test_another_number_of_experts_cannot_be_allowed(self):
        base = self.one_by_one("mlp", ("gate_proj", "up_proj", "down_proj"))
        like = self.like_tensors({name: t for name, t in base.items() if ".2." not in name})
        self.refuse(self.step(self.STACKS), "shape-differs", like, "--allow=shape-differs")
