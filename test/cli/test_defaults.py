"""With no flag, a conversion is right or is refused. Each refusal has its healthy neighbours."""

import os
import random

from cli import dialects, layouts
from cli.samples import ONE, checkpoint, fp8, quantized_by, raw, scaled
from support.folders import contents, shard_name
from support.program import ProgramTest
from support.tensors import Tensor, encode, filled, load, tensor

LLAMA = {"model_type": "llama"}


class CutDownloads(ProgramTest):
    def ending_in_zeros(self, count):
        """Rows of 512 bytes, and then a vector."""
        generator = random.Random(count)
        data = bytes(generator.randrange(1, 0x40) for _ in range(201 * 512 - count)) + bytes(count)
        return {
            "a": Tensor("BF16", [200, 256], data[:-512]),
            "b": Tensor("BF16", [256], data[-512:]),
        }

    def test_zeros_that_begin_inside_a_row(self):
        for count in (5000, 512 * 20 + 100, 512 * 199 + 256):
            with self.subTest(count):
                source = self.folder(checkpoint(self.ending_in_zeros(count)))
                self.refuse(source, "zero-tail")
                self.unquant("validate", source, status=1, error="zero-tail")
                self.convert(source, "--allow=zero-tail", warning="zero-tail")
                self.assertEqual(self.unquant("inspect", source).codes(), set())

    def test_rows_that_are_too_short_to_tell(self):
        data = bytes(random.Random(0).choices(range(1, 0x40), k=64_000))
        for dtype, shape, cut in (("I32", [16_000, 1], 8192), ("F32", [4000, 4], 8200 + 4)):
            whole = encode({"a": Tensor(dtype, shape, data)})
            source = self.folder(checkpoint(whole[:cut].ljust(len(whole), b"\0")))
            self.refuse(source, "zero-tail")

    def test_an_adapter_is_held_to_the_same(self):
        settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1}
        saved = {f"base_model.model.{k}": v for k, v in self.ending_in_zeros(9000).items()}
        adapter = self.folder({"adapter_model.safetensors": saved, "adapter_config.json": settings})
        base = self.folder(checkpoint(self.ending_in_zeros(0)))
        self.refuse(base, "zero-tail", "--adapter", adapter)
        self.refuse(self.folder(contents(base) | contents(adapter)), "zero-tail")

    def test_whole_rows_and_padded_columns_are_values(self):
        padded = tensor("BF16", [40, 128], ([1] * 100 + [0] * 28) * 20 + [0] * 128 * 20)
        widened = {
            "a": tensor("F32", [20, 8, 3, 3], ([1] * 36 + [0] * 36) * 20),
            "b": filled("F32", [2000], 0),
        }
        rows = map(self.ending_in_zeros, (512 * 20, 512 * 201))
        for tensors in (*rows, {"a": padded}, widened):
            self.convert(self.folder(checkpoint(tensors)), "--strict")


class Names(ProgramTest):
    def test_wrappers_are_taken_out(self):
        names = ["model.norm.weight", "model.layers.0.mlp.weight"]
        clean = self.folder(checkpoint(dict.fromkeys(names, ONE), LLAMA))
        for wrap in (
            lambda name: f"module.{name}",
            lambda name: f"module._orig_mod.{name}",
            lambda name: name.replace(".0.", ".0._checkpoint_wrapped_module."),
        ):
            with self.subTest(wrap(names[1])):
                source = self.folder(checkpoint({wrap(name): ONE for name in names}, LLAMA))
                self.assertEqual(load(self.convert(source, "--strict")), load(clean))
                self.unquant("diff", source, clean)
                self.unquant("validate", source, status=1, error="wrapper-prefix")

    def test_a_repeated_language_model(self):
        name = "model.{}norm.weight".format
        source = self.folder(checkpoint({name("language_model." * 3): ONE}, LLAMA))
        self.assertEqual(list(load(self.convert(source))), [name("language_model.")])
        healthy = self.folder(checkpoint({name("encoder." * 2): ONE}, LLAMA))
        self.unquant("validate", "--strict", healthy)

    def test_a_model_that_was_saved_with_its_adapter_inside(self):
        tensors = {"model.layers.0.q_proj.base_layer.weight": ONE, "lm_head.weight": ONE}
        config = LLAMA | {"architectures": ["LlamaForCausalLM"]}
        self.refuse(self.folder(checkpoint(tensors, config)), "unmerged-weights")

    def test_an_untied_model_without_its_head(self):
        config = LLAMA | {"architectures": ["NewForCausalLM"], "tie_word_embeddings": False}
        source = self.folder(checkpoint({"model.embed_tokens.weight": ONE}, config))
        self.refuse(source, "missing-lm-head")
        wrapped = self.folder(checkpoint({"module.model.embed_tokens.weight": ONE}, config))
        self.refuse(wrapped, "missing-lm-head")
        misnamed = self.folder(checkpoint(load(source) | {"unembed.weight": ONE}, config))
        self.convert(misnamed, "--rename=unembed.*=lm_head.*")


class FileNames(ProgramTest):
    def test_weights_under_another_spelling_are_weights(self):
        expected = {"a.weight": filled("BF16", [2, 2], 2)}
        for name in ("flux.sft", "MODEL.SAFETENSORS"):
            dest = self.convert(self.folder({name: encode(scaled())}))
            self.assertEqual((list(contents(dest)), load(dest)), (["model.safetensors"], expected))

    def test_other_weights_are_no_side_files(self):
        others = dict.fromkeys(("M.GGUF", "model.safetensors.part"), "x")
        dest = self.convert(self.folder(checkpoint(scaled()) | others))
        self.assertEqual(list(contents(dest)), ["model.safetensors"])

    def test_destinations(self):
        source, place = self.folder(checkpoint(scaled())), self.folder()
        self.unquant("convert", source, "-", cwd=place, status=2, error="usage")
        for name in ("x.sft", "y.SafeTensors"):
            self.unquant("convert", source, name, cwd=place)
        self.assertCountEqual(contents(place), ["x.sft", "y.SafeTensors"])

    def test_a_repository_without_its_scheme(self):
        outcome = self.unquant("inspect", "owner/name", cwd=self.folder(), status=3)
        self.assertIn("hf://owner/name", outcome.finding("not-found"))


class Layouts(ProgramTest):
    def test_the_only_weights_file_is_described_by_the_config_beside_it(self):
        stored, values, config = layouts.gptq(4, version="gptq_v2")
        name = "gptq_model-4bit.safetensors"
        folder = self.folder({name: stored, "config.json": config | LLAMA})
        self.assertEqual(load(self.convert(folder / name, "--dtype=fp32")), values)

    def test_a_config_of_something_else_is_not_used(self):
        folder = self.folder({"x.safetensors": scaled(), "config.json": quantized_by("hqq")})
        self.convert(folder / "x.safetensors", "--strict")

    def test_unknown_keys_that_may_bear_on_the_weights(self):
        def source(key):
            return self.folder(checkpoint(scaled(), quantized_by("fp8", **{key: True})))

        for key in ("new_scale_kind", "Zero_Centered", "rotate", "weight_order"):
            self.refuse(source(key), "unknown-option")
            self.convert(source(key), "--allow=unknown-option")
        for key in ("input_scale_kind", "kv_format", "colour"):
            self.convert(source(key), warning="unknown-option")

    def test_a_lone_shard_may_have_its_scales_elsewhere(self):
        for name, status in ((shard_name(1, 2), 1), ("model.safetensors", 0)):
            source = self.folder({name: {"a.weight": fp8()}}) / name
            self.convert(source, status=status, error="missing-scale" if status else None)

    def test_zero_biases_stay_where_the_model_has_them(self):
        stored, _, config = layouts.gptq(4)
        stored["p.bias"] = filled("F16", stored["p.bias"].shape, 0)
        modules = {"attention_bias": "model.self_attn.q_proj", "mlp_bias": "model.mlp.up_proj"}
        tensors = {m + k[1:]: v for m in modules.values() for k, v in stored.items()}
        for key, module in modules.items():
            dest = self.convert(self.folder(checkpoint(tensors, config | LLAMA | {key: True})))
            self.assertEqual([k for k in load(dest) if k.endswith("bias")], [f"{module}.bias"])

    def test_an_fp8_scale_with_three_axes(self):
        scale = tensor("F32", [2, 3, 1], range(1, 7))
        source = self.folder(checkpoint({"p.weight": fp8([2, 12]), "p.scale_weight": scale}))
        expected = tensor("BF16", [2, 12], (s for s in range(1, 7) for _ in range(4)))
        self.assertEqual(load(self.convert(source)), {"p.weight": expected})

    def test_integer_codes_beside_a_scale(self):
        codes = {"p.int8_weight": filled("I8", [4, 4], 1)}
        outcome = self.refuse(self.folder(checkpoint(codes | {"p.scale": ONE})), "unsupported")
        self.assertIn("p.int8_weight", outcome.finding("unsupported"))

    def with_zero_rows(self, layout, name, rows):
        part = layout.stored[name]
        kept = len(part.data) // part.shape[0] * (part.shape[0] - rows)
        return layout.stored | {
            name: part._replace(data=part.data[:kept].ljust(len(part.data), b"\0"))
        }

    def test_modelopts_padding_rows_are_trimmed(self):
        layout = dialects.nvfp4(dialects.modelopt(), n=16)
        stored = self.with_zero_rows(layout, "p.weight_scale", 6)
        header = {"format": "pt", "quantization_config": '{"quant_algo": "NVFP4"}'}
        source = self.folder(checkpoint(encode(stored, header), layout.config))
        self.assertEqual(
            load(self.convert(source, "--dtype=fp32"))["p.weight"],
            Tensor("F32", [10, 64], layout.dense["p.weight"].data[: 10 * 64 * 4]),
        )

    def test_comfyui_may_have_padded_what_states_no_shape(self):
        layout = dialects.comfy_padded()
        label = {"p.comfy_quant": raw('{"format": "nvfp4"}')}
        self.convert(self.folder(checkpoint(layout.stored | label)), "--strict")
        padded = self.with_zero_rows(layout, "p.weight", 3)
        self.refuse(self.folder(checkpoint(padded | label)), "unstated-layout")


class WhatTravels(ProgramTest):
    MODEL = checkpoint({"a": ONE}, LLAMA)

    def names_in(self, dest):
        return contents(dest).keys() - self.MODEL.keys()

    def test_other_stems_are_converted_under_their_own_names(self):
        others = {"projector.safetensors": scaled("a"), "optimizer.safetensors": {"b": ONE}}
        source = self.folder(self.MODEL | others)
        dest = self.convert(source)
        self.assertEqual(self.names_in(dest), {"projector.safetensors"})
        self.assertEqual(load(dest / "model.safetensors"), {"a": ONE})
        self.assertEqual(load(dest / "projector.safetensors")["a.weight"].dtype, "BF16")
        one = self.vacant("one.safetensors")
        self.unquant("convert", source, one)
        self.assertEqual(load(one), {"a": ONE})

    def test_an_adapter_beside_its_base(self):
        adapter = {"adapter_model.safetensors": {"b": ONE}, "adapter_config.json": {}}
        source = self.folder(self.MODEL | adapter)
        found = contents(self.convert(source))
        self.assertTrue(all(found[name] == (source / name).read_bytes() for name in adapter))
        self.unquant("convert", source, self.vacant("one.safetensors"), warning="stray-file")

    def test_components_and_other_models_in_subfolders(self):
        pipeline = {
            "model_index.json": {"vae": ["diffusers", "AutoencoderKL"]},
            "unet/diffusion_pytorch_model.safetensors": {"a": ONE},
            "vae/diffusion_pytorch_model.bin": "weights",
        }
        self.assertEqual(contents(self.convert(self.folder(pipeline))).keys(), pipeline.keys())
        codec = {f"codec/{k}": v for k, v in checkpoint({"b": ONE}, {"model_type": "mimi"}).items()}
        earlier = {f"checkpoint-500/{k}": v for k, v in self.MODEL.items()}
        dest = self.convert(self.folder(self.MODEL | codec | earlier))
        self.assertEqual(self.names_in(dest), codec.keys())

    def test_neither_an_accessory_nor_training_state_stands_in_for_the_model(self):
        root = {"config.json": LLAMA, "tf_model.h5": "weights"}
        codec = {f"codec/{k}": v for k, v in checkpoint({"b": ONE}, {"model_type": "mimi"}).items()}
        for others in (codec, {"optimizer.safetensors": {"b": ONE}}):
            self.refuse(self.folder(root | others), "no-safetensors")

    def test_copied_weights_are_the_ones_that_load(self):
        stem = "unet/diffusion_pytorch_model"
        pipeline = {
            "model_index.json": {"unet": ["diffusers", "UNet2DModel"]},
            f"{stem}.bin": "weights",
            f"{stem}.fp16.safetensors": {"a": ONE},
        }
        dest = self.folder({f"{stem}.safetensors": {"old": ONE}})
        self.unquant("convert", self.folder(pipeline), dest, status=2, error="dest-in-the-way")
        self.unquant("convert", self.folder(pipeline), dest, "--overwrite")
        self.assertEqual(contents(dest).keys(), pipeline.keys())

    def test_training_records_and_outside_folders_stay_behind(self):
        records = ("wandb/run/config.yaml", "runs/events", "trainer_state.json", "train.log")
        source = self.folder(self.MODEL | dict.fromkeys((*records, "README.md"), "{}"))
        (source / "data").symlink_to(self.folder({"private.csv": "x"}))
        dest = self.vacant()
        self.assertCountEqual(
            self.unquant("convert", source, dest).report["skipped"],
            ["wandb/", "runs/", "trainer_state.json", "train.log", "data/"],
        )
        self.assertEqual(self.names_in(dest), {"README.md"})

    def test_keys_and_data_stay_behind(self):
        private = ["hf_token.txt", "token", "prod.env", "id_rsa", "key.PEM", "credentials.json"]
        private += ["train.jsonl", "running_log.txt", "training_args.yaml", "job.o1234"]
        public = ["tokens.txt", "secrets.py", "all_results.json"]
        source = self.folder(self.MODEL | dict.fromkeys(private + public, "{}"))
        dest = self.vacant()
        self.assertCountEqual(self.unquant("convert", source, dest).report["skipped"], private)
        self.assertEqual(self.names_in(dest), set(public))

    def test_a_copy_is_no_more_open_than_its_origin(self):
        source = self.folder(self.MODEL | {"key.txt": "x", "closed/notes.txt": "x"})
        for name, mode in (("key.txt", 0o600), ("closed", 0o700), ("model.safetensors", 0o600)):
            (source / name).chmod(mode)
        dest = self.convert(source, umask=0o022)
        self.assertEqual(
            {name: os.stat(dest / name).st_mode & 0o777 for name in contents(dest)},
            dict.fromkeys(self.MODEL, 0o644) | {"key.txt": 0o600, "closed/notes.txt": 0o600},
        )

    def test_a_tokenizer_that_would_not_load(self):
        pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
        for text in (pointer, '{"a":', '{"a": "' + "x" * 2**21):
            self.refuse(self.folder(self.MODEL | {"tokenizer.json": text}), "bad-side-file")
        source = self.folder(self.MODEL)
        (source / "figure.png").symlink_to("nowhere")
        self.convert(source, warning="broken-link")
        (source / "tokenizer.json").symlink_to("nowhere")
        self.refuse(source, "broken-link")

    def test_a_byte_order_mark_goes_since_python_refuses_it(self):
        dest = self.convert(self.folder(self.MODEL | {"tokenizer_config.json": "\ufeff{}"}))
        self.assertEqual(contents(dest)["tokenizer_config.json"], b"{}")

    def test_nothing_in_dest_overrides_the_new_model(self):
        tokens = ("chat_template.jinja", "special_tokens_map.json", "generation_config.json")
        old = self.MODEL | dict.fromkeys((*tokens, "hf_quant_config.json", "vad.model"), "{}")
        for files, left in (({}, tokens), ({"tokenizer.json": {}}, ["tokenizer.json"])):
            source, dest = self.folder(self.MODEL | files), self.folder(old)
            self.unquant("convert", source, dest, status=2, error="dest-in-the-way")
            self.unquant("convert", source, dest, "--overwrite")
            self.assertEqual(self.names_in(dest), {*left, "vad.model"})

    def test_an_adapter_in_dest_would_be_applied(self):
        arguments = ("convert", self.folder(self.MODEL), self.folder({"adapter_config.json": {}}))
        self.unquant(*arguments, "--overwrite", status=2, error="dest-in-the-way")


class Gate(ProgramTest):
    def test_an_adapter(self):
        def adapter(factor):
            weights = {"a.lora_A.weight": factor, "a.lora_B.weight": factor}
            return self.folder({"adapter_model.safetensors": weights, "adapter_config.json": {}})

        self.unquant("validate", adapter(filled("F32", [0])), status=1, error="empty-weight")
