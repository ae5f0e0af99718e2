"""Which files of a folder are the checkpoint."""

import os
import subprocess

from cli.samples import FP8_CONFIG, ONE, checkpoint, fp8, scaled
from support.folders import INDEX, contents, shard_name, sharded
from support.program import PROGRAM, ProgramTest
from support.tensors import encode, filled, load

FIRST, SECOND = shard_name(1, 2), shard_name(2, 2)
A, B = {"a": ONE}, {"b": ONE}
TWO = sharded(A, B)
STALE = filled("F32", [2, 2], 9)


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def indexed(**weight_map):
    return TWO | {INDEX: TWO[INDEX] | {"weight_map": weight_map}}


# The code; its severity in convert and in validate; what it must name; the folder.
SITUATIONS = [
    ("missing-shard", "error", "error", SECOND, without(TWO, SECOND)),
    ("missing-shard", "error", "error", FIRST, without(TWO, FIRST, INDEX)),
    ("missing-tensor", "error", "error", "ghost", indexed(a=FIRST, b=SECOND, ghost=FIRST)),
    ("stale-index", "warning", "error", INDEX, {INDEX: TWO[INDEX], "output.safetensors": A | B}),
    ("duplicate-key", "error", "error", INDEX, TWO | {INDEX: '{"weight_map":{"a":"x","a":"x"}}'}),
    ("unsafe-path", "error", "error", "../", indexed(a=FIRST, b=f"../{SECOND}")),
    ("unsafe-path", "error", "error", "/nowhere", indexed(a=FIRST, b=f"/nowhere/{SECOND}")),
    ("bad-index", "error", "error", INDEX, TWO | {INDEX: "{"}),
    ("bad-index", "error", "error", INDEX, indexed(a=FIRST, b=2)),
    ("unindexed-tensor", "warning", "error", FIRST, indexed(a=FIRST) | {FIRST: A | B, SECOND: {}}),
    ("wrong-shard", "warning", "error", FIRST, indexed(a=SECOND, b=FIRST)),
    ("stale-copy", "warning", "error", FIRST, TWO | {FIRST: A | {"b": STALE}}),
    ("stale-copy", "warning", "error", SECOND, TWO | {SECOND: B | {"a": STALE}}),
    (
        "duplicate-tensor",
        "error",
        "error",
        f"{FIRST}.*{SECOND}|{SECOND}.*{FIRST}",
        {FIRST: A, SECOND: A},
    ),
    ("ambiguous-set", "error", "error", "model.safetensors", TWO | checkpoint(A)),
    ("stray-file", "warning", "warning", "optim", TWO | {"optimizer.safetensors": {"c": ONE}}),
    (
        "stray-file",
        "warning",
        "warning",
        "consolidated",
        checkpoint(A | B) | {"consolidated.safetensors": A},
    ),
    (
        "stale-index",
        "warning",
        "error",
        "fp16",
        TWO | {"model.safetensors.index.fp16.json": {"weight_map": {"a": "gone.safetensors"}}},
    ),
    ("mixed-stems", "error", "warning", "left", {"left.safetensors": A, "right.safetensors": B}),
    ("no-safetensors", "error", "error", r"\.safetensors", {"config.json": {}}),
    (
        "no-safetensors",
        "error",
        "error",
        "snapshots",
        {"refs/main": "0", "blobs/0": "", "snapshots/0/model.safetensors": A},
    ),
    ("index-metadata", None, "error", INDEX, TWO | {INDEX: without(TWO[INDEX], "metadata")}),
    (
        "total-size",
        None,
        "warning",
        INDEX,
        TWO | {INDEX: TWO[INDEX] | {"metadata": {"total_size": 1}}},
    ),
    ("unfinished-work", None, "error", ".unquant-", TWO | {".unquant-0123456789abcdef/x.tmp": ""}),
    ("bad-config", "error", "error", "config.json", TWO | {"config.json": '{"a": 1,}'}),
    (
        "limit-exceeded",
        "error",
        "error",
        "128",
        TWO | {"config.json": '{"a":' * 200 + "0" + "}" * 200},
    ),
]


class Folders(ProgramTest):
    def test_situations(self):
        for code, converting, validating, named, files in SITUATIONS:
            with self.subTest(code=code, named=named):
                source = self.folder(files)
                outcome = self.unquant("validate", source, status=int(validating == "error"))
                self.assertIn(code, outcome.codes(validating), outcome)
                self.assertRegex(outcome.finding(code), named)
                if converting == "error":
                    self.refuse(source, code)
                    continue
                dest = self.convert(source, warning=converting and code)
                self.assertEqual(list(contents(dest)), ["model.safetensors"])
                self.assertEqual(load(dest), A | B)

    def test_folders_that_are_fine(self):
        for files in (
            TWO,
            without(TWO, INDEX),
            {shard_name(0, 1): A, shard_name(1, 1): B},
            TWO | {"pytorch_model.bin.index.json": "not read"},
            TWO | {".unquant-notes": "mine"},
            TWO | {".hidden.safetensors": "junk", ".cache/model.safetensors": "junk"},
            TWO | {"config.json": '\ufeff{\r\n"limit": [NaN, Infinity, -Infinity]}\r\n'},
        ):
            with self.subTest(list(files)):
                source = self.folder(files)
                self.unquant("validate", "--strict", source)
                self.assertEqual(load(self.convert(source)), A | B)

    def test_naming_one_of_two_sets_settles_it(self):
        source = self.folder(TWO | checkpoint({"c": ONE}) | {"vocab.txt": "x"})
        by_index = self.convert(source / INDEX)
        self.assertEqual(load(by_index), A | B)
        self.assertIn("vocab.txt", contents(by_index))
        by_file = self.convert(source / "model.safetensors")
        self.assertEqual(load(by_file), {"c": ONE})
        self.assertEqual(list(contents(by_file)), ["model.safetensors"])

    def test_stray_files_are_checked_though_not_converted(self):
        source = self.folder(TWO | {"optimizer.safetensors": b""})
        self.convert(source, warning="stray-file")
        self.unquant("validate", source, status=1, error="not-safetensors")

    def test_variants_and_components_are_sets_of_their_own(self):
        weights = {
            "unet/diffusion_pytorch_model.safetensors": A,
            "unet/diffusion_pytorch_model.fp16.safetensors": {"a": filled("F16", [2])},
            "text_encoder/model.safetensors": {"a": STALE},
        }
        for marker in ("model_index.json", "modular_model_index.json", "modules.json"):
            with self.subTest(marker):
                source = self.folder(weights | {marker: {}, "scheduler/steps.json": {}})
                dest = self.convert(source)
                self.assertEqual(contents(dest).keys(), contents(source).keys())
                for name, tensors in weights.items():
                    self.assertEqual(load(dest / name), tensors)
                self.unquant("diff", source, dest)
                self.unquant("convert", source, self.vacant("one.safetensors"), status=2)

    def test_a_sharded_variant_keeps_its_name(self):
        dest = self.convert(self.folder({"model.fp16.safetensors": A | B}), "--max-shard-size", 16)
        names = {shard_name(i, 2, "model.fp16") for i in (1, 2)}
        self.assertEqual(contents(dest).keys(), names | {"model.safetensors.index.fp16.json"})
        self.unquant("validate", "--strict", dest)

    def test_another_stem_beside_a_variant_stays_apart(self):
        source = self.convert(
            self.folder({"model.fp16.safetensors": A | B}), "--max-shard-size", 16
        )
        (source / "lora.safetensors").write_bytes(encode({"c": ONE}))
        dest = self.convert(source)
        self.assertEqual(load(dest / "model.fp16.safetensors"), A | B)
        self.assertEqual(load(dest / "lora.safetensors"), {"c": ONE})

    def test_consolidated_shards_are_checked_against_their_own_index(self):
        index = {"metadata": {}, "weight_map": dict.fromkeys("ab", "consolidated.safetensors")}
        native = {"consolidated.safetensors": A, "consolidated.safetensors.index.json": index}
        source = self.folder(TWO | native)
        self.assertEqual(load(self.convert(source, warning="stray-file")), A | B)
        self.unquant("validate", source, status=1, error="missing-tensor")

    def test_a_link_to_a_folder_above_is_not_followed(self):
        source = self.folder({"inner/model.safetensors": A, "private.txt": ""}) / "inner"
        (source / "up").symlink_to("..")
        self.assertEqual(list(contents(self.convert(source))), ["model.safetensors"])

    def test_other_subfolders_with_weights_are_skipped_and_named(self):
        others = {"original/model.safetensors": b"", "original/a.txt": "", "onnx/model.onnx": ""}
        source, dest = self.folder(checkpoint(A) | others), self.vacant()
        skipped = self.unquant("convert", source, dest).finding("skipped-folder")
        self.assertIn(f"unquant convert {source / 'original'}", skipped)
        self.assertIn("onnx", skipped)
        self.assertEqual(list(contents(dest)), ["model.safetensors"])
        self.assertIn("skipped-folder", self.unquant("validate", "--strict", source).codes())

    def test_a_suggested_command_is_safe_to_paste(self):
        name = "a b'; touch pwned; '$(touch pwned)\n\\"
        source = self.folder(checkpoint(A) | {f"{name}/model.safetensors": A})
        (finding,) = self.unquant("inspect", source).report["findings"]
        command = finding["message"].split("run: unquant ")[1]
        shell = self.folder()
        subprocess.run(["bash", "-c", f"{PROGRAM} {command} -q"], cwd=shell, check=True)
        self.assertEqual(list(contents(shell)), ["DEST/model.safetensors"])

    def test_a_dest_named_as_gguf_is_refused(self):
        for name in ("out.gguf", "OUT.GGUF"):
            dest = self.vacant(name)
            self.unquant("convert", self.folder(checkpoint(A)), dest, status=2, error="usage")

    def test_a_dest_inside_the_source_is_ignored(self):
        source = self.folder(checkpoint(A, {}))
        for _ in range(2):
            self.assertEqual(self.unquant("convert", source, source / "dense").codes(), set())
        self.assertEqual(contents(source / "dense").keys(), {"model.safetensors", "config.json"})

    def test_links_are_followed(self):
        blobs, source = self.folder(TWO | {"vocab.txt": "x"}), self.folder()
        for blob in blobs.iterdir():
            (source / blob.name).symlink_to(os.path.relpath(blob, source))
        dest = self.convert(source)
        self.assertEqual((load(dest), contents(dest)["vocab.txt"]), (A | B, b"x"))
        self.assertFalse(any(path.is_symlink() for path in dest.iterdir()))


class OneFile(ProgramTest):
    def test_the_config_describes_only_a_standard_stem(self):
        tensors = {"a.weight": fp8()}
        source = self.folder(checkpoint(tensors, FP8_CONFIG) | {"lora.safetensors": tensors})
        self.refuse(source / "model.safetensors", "missing-scale")
        self.convert(source / "model.safetensors", "--config", "none")
        self.convert(source / "lora.safetensors")
        self.refuse(
            source / "lora.safetensors", "missing-scale", "--config", source / "config.json"
        )

    def test_a_weight_belongs_to_the_shard_with_its_codes(self):
        parts = [{name: tensor} for name, tensor in scaled().items()]
        source = self.folder(sharded(parts[0] | B, parts[1]))
        self.assertEqual(load(self.convert(source / FIRST)), B)
        self.assertEqual(
            load(self.convert(source / SECOND)), {"a.weight": filled("BF16", [2, 2], 2)}
        )

    def test_a_shard_gets_the_types_that_the_whole_model_would(self):
        source = self.folder(sharded(B, scaled()))
        self.assertEqual(load(self.convert(source / FIRST, "--dtype=bf16")), B)

    def test_the_index_overrules_a_stale_scale(self):
        files = sharded({"a.weight": fp8()}, without(scaled(), "a.weight"))
        source = self.folder(files | {FIRST: scaled(scale=9)})
        dest = self.convert(source / FIRST, warning="stale-copy")
        self.assertEqual(load(dest), {"a.weight": filled("BF16", [2, 2], 2)})

    def test_faults_that_bear_on_one_shard(self):
        split = sharded({"a.weight": fp8()}, without(scaled(), "a.weight"))
        for code, files in (
            ("missing-part", split | {SECOND: encode(split[SECOND]) + b"x"}),
            ("bad-index", split | {INDEX: "{"}),
            ("missing-tensor", indexed(a=FIRST, b=SECOND, ghost=FIRST)),
        ):
            with self.subTest(code):
                self.refuse(self.folder(files) / FIRST, code)
        self.convert(self.folder(TWO | {SECOND: b""}) / FIRST)

    def test_a_config_that_leads_nowhere(self):
        source = self.folder(checkpoint({"a.weight": fp8()}))
        (source / "config.json").symlink_to("blob")
        self.refuse(source / "model.safetensors", "bad-config")

    def test_a_missing_sibling_only_warns_without_an_index(self):
        shard = self.folder({FIRST: without(scaled(), "a.weight")}) / FIRST
        self.unquant("validate", shard, warning="orphan-scale")
        self.refuse(shard, "orphan-scale")
