"""What `convert` writes, and what it will not write over."""

import json
import os

from cli import layouts
from cli.samples import ONE, checkpoint, scaled
from support.folders import INDEX, contents, shard_name, sharded
from support.program import ProgramTest
from support.tensors import encode, filled, load, read_header

DENSE = {name: filled(name, [4], 1) for name in ("F64", "I64", "F32", "F16", "BF16")}


class Types(ProgramTest):
    def types(self, tensors, config, *flags):
        dest = self.convert(self.folder(checkpoint(tensors, config)), *flags)
        return {name: tensor.dtype for name, tensor in load(dest).items()}

    def test_auto(self):
        gptq = layouts.gptq(4)
        for tensors, config, expected in (
            (scaled("p"), {}, "BF16"),
            (scaled("p"), {"torch_dtype": "float16"}, "F16"),
            (scaled("p"), {"torch_dtype": "float32"}, "BF16"),
            (scaled("p"), {"torch_dtype": "bfloat16", "dtype": "float16"}, "F16"),
            (scaled("p"), {"text_config": {"dtype": "float16"}}, "F16"),
            (scaled("p"), {"text_config": {"dtype": "float16"}, "dtype": "bfloat16"}, "BF16"),
            (gptq.stored, gptq.config | {"dtype": "bfloat16"}, "F16"),
        ):
            with self.subTest(config):
                unchanged = {name: name for name in DENSE}
                self.assertEqual(
                    self.types(DENSE | tensors, config), unchanged | {"p.weight": expected}
                )

    def test_dense_tensors(self):
        for decoded, flags, expected in (
            ({}, ["--dtype=fp16"], "F16 I64 F16 F16 F16"),
            ({}, ["--dtype=fp16", "--keep=*32", "--keep=B*"], "F16 I64 F32 F16 BF16"),
            (scaled(), ["--dtype=fp16"], "F16 I64 F32 F16 F16"),
            (scaled(), ["--dtype=fp16", "--cast-all"], "F16 I64 F16 F16 F16"),
            (scaled(), ["--cast-all"], "BF16 I64 BF16 BF16 BF16"),
        ):
            with self.subTest(flags):
                found = self.types(DENSE | decoded, {}, *flags)
                self.assertEqual([found[name] for name in DENSE], expected.split())

    def test_keep_takes_a_component(self):
        parts = {f"{name}/model.safetensors": {"a": ONE} for name in ("vae", "unet")}
        source = self.folder(parts | {"model_index.json": {}})
        dest = self.convert(source, "--dtype=fp16", "--keep=vae/*")
        self.assertEqual([load(dest / name)["a"].dtype for name in parts], ["F32", "F16"])

    def test_spellings(self):
        spellings = {
            "BF16": "bf16 BFloat16",
            "F16": "FP16 f16 float16 half",
            "F32": "fp32 F32 float32",
        }
        for dtype, words in spellings.items():
            for word in words.split():
                self.assertEqual(self.types(scaled(), {}, "--dtype", word), {"a.weight": dtype})


class Output(ProgramTest):
    def test_shards_fill_by_file_then_offset(self):
        sizes = {"z": 400, "y": 600, "big": 3000, "b": 8, "a": 1000}
        tensors = {name: filled("U8", [size], 1) for name, size in sizes.items()}
        items = list(tensors.items())
        source = self.folder(sharded(dict(items[:1]), dict(items[1:])))
        for size, numbers in (("1kb", (1, 1, 2, 3, 4)), ("1 KiB", (1, 1, 2, 3, 3))):
            dest = self.convert(source, "--max-shard-size", size)
            weight_map = {
                name: shard_name(n, numbers[-1]) for name, n in zip(sizes, numbers, strict=True)
            }
            index = {"metadata": {"total_size": 5008}, "weight_map": weight_map}
            self.assertEqual(json.loads((dest / INDEX).read_text()), index)
            self.assertEqual(load(dest), tensors)
            self.unquant("validate", "--strict", dest)

    def test_a_file_as_dest_is_all_that_is_written(self):
        source, dest = self.folder(checkpoint(DENSE, {})), self.vacant("x.safetensors")
        self.unquant("convert", source, dest, "--max-shard-size", 8)
        self.assertEqual((list(dest.parent.iterdir()), load(dest)), ([dest], DENSE))

    def test_metadata(self):
        first = {"format": "mlx", "by": "first", "gptq_bits": "4", "_quantization_metadata": "{}"}
        files = {
            shard_name(1, 2): encode({"a": ONE}, first),
            shard_name(2, 2): encode(scaled("b"), {"by": "second", "licence": "MIT"}),
        }
        header, _ = read_header(self.convert(self.folder(files)) / "model.safetensors")
        self.assertEqual(header["__metadata__"], {"format": "pt", "by": "first", "licence": "MIT"})

    def test_configs_change_only_where_they_must(self):
        template = '{\r\n\t"dtype" : "%s",%s\r\n'
        template += '"eps": 1e-05, "top": Infinity, "é_config": {"torch_dtype":"%s"%s}}\r\n'
        quantization = ' "quantization_config": {"quant_method": "fp8"},'
        before = "\ufeff" + template % (
            "float32",
            quantization,
            "float16",
            ', "expert_dtype": "fp4"',
        )
        for tensors, flags, outer, inner in (
            (scaled(), [], "bfloat16", "float16"),
            (scaled(), ["--dtype=fp32"], "float32", "float32"),
            ({"a": ONE}, [], "float32", "float16"),
            ({"a": ONE}, ["--dtype=bf16"], "bfloat16", "bfloat16"),
        ):
            for name in ("config.json", "params.json"):
                with self.subTest(name=name, flags=flags, tensors=list(tensors)):
                    dest = self.convert(self.folder(checkpoint(tensors) | {name: before}), *flags)
                    self.assertEqual(
                        contents(dest)[name].decode(), template % (outer, "", inner, "")
                    )

    def test_side_files(self):
        copied = ["tokenizer.model", "LICENSE", "modeling.py", "templates/chat.jinja", "voices.pt"]
        quantizer = ["quantize_config", "quant_config", "quantization_config", "hf_quant_config"]
        foreign = [f"model.{e}" for e in "bin pt pth ckpt gguf onnx h5 msgpack ot tflite".split()]
        left = (
            [f"{name}.json" for name in quantizer]
            + foreign
            + ["pytorch_model.bin.index.json", ".gitattributes"]
        )
        source = self.folder(checkpoint(scaled()) | dict.fromkeys(copied + left, "{}"))
        dest = self.vacant()
        outcome = self.unquant("convert", source, dest, umask=0o027)
        self.assertEqual(contents(dest).keys(), {"model.safetensors", *copied})
        for name in foreign:
            self.assertIn(name, outcome.stdout)
        for path in (dest, *dest.rglob("*")):
            self.assertEqual(path.stat().st_mode & 0o777, 0o750 if path.is_dir() else 0o640)

    def test_selection(self):
        source = self.folder(checkpoint(scaled("l.0.up") | scaled("l.1.up") | {"norm": ONE}))
        dest = self.convert(source, "--include", "l*weight", "--include=norm", "--exclude", "*.1.*")
        self.assertEqual(load(dest).keys(), {"l.0.up.weight", "norm"})
        self.refuse(source, "no-match", "--include", "*.weight_scale", status=2)
        for flag in ("--exclude", "--keep"):
            self.convert(source, flag, "nothing", warning="unused-glob")

    def test_a_dry_run_writes_nothing(self):
        dest = self.vacant()
        outcome = self.plain("convert", self.folder(checkpoint(scaled())), dest, "--dry-run")
        self.assertRegex(outcome.stdout, "(?is)fp8.*free")
        self.assertFalse(dest.exists())


class InTheWay(ProgramTest):
    def setUp(self):
        super().setUp()
        self.source = self.folder(checkpoint(scaled(), {}) | {"vocab.txt": "new"})
        self.fresh = contents(self.convert(self.source))

    def test_only_files_of_the_checkpoint_are_in_the_way(self):
        names = ("notes.txt", "sub/model.safetensors", "lora.safetensors", ".unquant-notes/a")
        others = dict.fromkeys(names, b"mine")
        for name in ("model.safetensors", "config.json", "vocab.txt", INDEX, shard_name(7, 9)):
            with self.subTest(name):
                files = others | {name: b"old"}
                dest = self.folder(files)
                outcome = self.unquant("convert", self.source, dest, status=2)
                self.assertRegex(outcome.finding("dest-in-the-way"), "--overwrite")
                self.assertEqual(contents(dest), files)
                self.unquant("convert", self.source, dest, "--overwrite")
                self.assertEqual(contents(dest), others | self.fresh)
        self.unquant("convert", self.source, self.folder(others))

    def test_inputs_are_never_replaced(self):
        shard, before = self.source / "model.safetensors", contents(self.source)
        linked_folder, soft, hard, side = self.vacant(), self.folder(), self.folder(), self.folder()
        linked_folder.symlink_to(self.source)
        (soft / shard.name).symlink_to(shard)
        os.link(shard, hard / shard.name)
        (side / "vocab.txt").symlink_to(self.source / "vocab.txt")
        for dest in (self.source, shard, linked_folder, soft, hard, side):
            with self.subTest(dest):
                self.unquant(
                    "convert", self.source, dest, "--overwrite", status=2, error="dest-is-source"
                )
                self.assertEqual(contents(self.source), before)

    def test_a_part_of_the_source_is_no_dest(self):
        a, b = {"a": ONE}, {"b": ONE}
        pipeline = {"model_index.json": {}, "x/model.safetensors": a, "y/model.safetensors": b}
        for files, dest in (
            ({"x.safetensors": a, "y.safetensors": b}, "y.safetensors"),
            (checkpoint(a) | {"y.safetensors": b}, "y.safetensors"),
            (pipeline, "y"),
            (checkpoint(a), "new/.."),
        ):
            with self.subTest(dest):
                source = self.folder(files)
                before = contents(source)
                self.unquant(
                    "convert",
                    source,
                    source / dest,
                    "--overwrite",
                    status=2,
                    error="dest-is-source",
                )
                self.assertEqual(contents(source), before)

    def test_an_earlier_output_beside_the_source_is_replaced(self):
        dest = self.source / "dense.safetensors"
        for dtype in ("F16", "F32"):
            self.unquant("convert", self.source, dest, "--overwrite", "--dtype", dtype)
            self.assertEqual(load(dest), {"a.weight": filled(dtype, [2, 2], 2)})

    def test_a_link_that_leads_nowhere_is_not_made_a_folder(self):
        link = self.vacant()
        link.symlink_to("unmounted")
        for dest in (link, link / "dense"):
            self.unquant("convert", self.source, dest, status=2, error="dest-in-the-way")

    def test_overwriting_does_not_write_through_a_link(self):
        elsewhere, dest = self.folder({"precious": "mine"}), self.folder()
        (dest / "vocab.txt").symlink_to(elsewhere / "precious")
        self.unquant("convert", self.source, dest, "--overwrite")
        self.assertEqual((contents(dest), contents(elsewhere)), (self.fresh, {"precious": b"mine"}))

    def test_a_folder_is_not_removed_to_make_room_for_a_file(self):
        dest = self.folder({"vocab.txt/precious": "mine"})
        self.unquant("convert", self.source, dest, "--overwrite", status=2)
        self.assertEqual(contents(dest), {"vocab.txt/precious": b"mine"})

    def test_a_file_where_the_folder_should_be(self):
        dest = self.folder({"out": "mine"}) / "out"
        self.unquant("convert", self.source, dest, status=2, error="dest-in-the-way")
