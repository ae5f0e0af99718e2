"""GGUF files and their parts: what is fine, and each way to be wrong."""

import struct

from cli.gguf.files import (
    ARRAY,
    Stored,
    Value,
    array,
    dense,
    gguf,
    scalar,
    split,
    stored,
    string,
    strings,
)
from support.program import ProgramTest
from support.tensors import encode, load, read_header

A, B = stored("Q8_0", [3, 32]), stored("F32", [5], seed=1)  # 102 and 20 bytes.
BOTH = {"a": A, "b": B}
DENSE = {"a": dense("BF16", A), "b": dense("F32", B)}
SOUND = gguf(BOTH)


def with_counts(tensors, keys, rest=bytes(64)):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def with_key(value):
    return gguf(BOTH, {"the.key": Value(value)})


def with_b(**changes):
    return gguf({"a": A, "b": B._replace(**changes)})


# The file, its finding, and what that must name.
FAULTS = {
    "LFS pointer": (b"version https://git-lfs.github.com/spec/v1\n", "not-gguf", "LFS"),
    "empty": (b"", "not-gguf", "empty"),
    "web page": (b"<!DOCTYPE html><html>", "not-gguf", "HTML"),
    "before GGUF": (b"tjgg" + bytes(40), "not-gguf", "GGML"),
    "noise": (bytes(range(200, 256)), "not-gguf", "GGUF"),
    "big-endian": (gguf(BOTH, version=3 << 24), "bad-gguf", "endian"),
    "version 1": (gguf(BOTH, version=1), "bad-gguf", "version 1"),
    "version 4": (gguf(BOTH, version=4), "bad-gguf", "version 4"),
    "alignment 0": (gguf(BOTH, {"general.alignment": 0}), "bad-gguf", "general.alignment"),
    "alignment 48": (gguf(BOTH, {"general.alignment": 48}), "bad-gguf", "general.alignment"),
    "alignment u64": (gguf(BOTH, {"general.alignment": scalar("Q", 32)}), "bad-gguf", "u32"),
    "nested array": (with_key(struct.pack("<IIQ", ARRAY, ARRAY, 0)), "bad-gguf", "the.key"),
    "value type": (with_key(struct.pack("<I", 13)), "bad-gguf", "the.key"),
    "item type": (with_key(struct.pack("<IIQ", ARRAY, 13, 0)), "bad-gguf", "the.key"),
    "key not UTF-8": (gguf(BOTH, {b"\xff": 1}), "bad-gguf", "UTF-8"),
    "name not UTF-8": (gguf({b"\xc0\x80": A}), "bad-gguf", "UTF-8"),
    "offset": (with_b(offset=100), "bad-gguf", "'b'", "alignment"),
    "part of a block": (gguf({"a": A._replace(shape=[2, 48])}), "bad-gguf", "'a'", "32"),
    "scalar in blocks": (gguf({"a": A._replace(shape=[])}), "bad-gguf", "'a'", "32"),
    "tensor count": (with_counts(2**61, 0), "truncated"),
    "key count": (with_counts(0, 2**64 - 1), "truncated"),
    "too many keys": (with_counts(0, 10**6 + 1, bytes(14 * 10**6)), "limit-exceeded", "1,000,000"),
    "string length": (with_key(struct.pack("<IQ", 8, 2**64 - 8)), "truncated"),
    "array length": (with_key(struct.pack("<IIQ", ARRAY, 10, 2**61)), "truncated"),
    "rank": (with_counts(1, 0, string("a") + struct.pack("<I", 65) + bytes(999)), "limit-exceeded"),
    "key twice": (gguf(BOTH, [("k", 1), ("k", "x")]), "duplicate-key", "'k'"),
    "name twice": (gguf([("a", A), ("a", B)]), "duplicate-key", "'a'"),
    "retired type": (with_b(type=4), "unknown-dtype", "'b'", "4"),
    "type for activations": (with_b(type=15), "unknown-dtype", "'b'", "15"),
    "size": (with_b(shape=[2**32, 2**32]), "size-overflow", "'b'"),
    "size behind a zero": (with_b(shape=[0, 2**40, 2**40]), "size-overflow", "'b'"),
    "end": (with_b(offset=2**64 - 32), "size-overflow", "'b'"),
    "overlap": (with_b(offset=96)[:-32], "overlap", "'a'", "'b'"),
    "hole": (with_b(offset=160) + bytes(32), "hole", "'a'", "'b'", "32 bytes"),
    "hole in front": (gguf({"b": B._replace(offset=32)}) + bytes(32), "hole", "header", "'b'"),
    "tail": (SOUND + b"\0", "trailing-bytes", "'b'", "1 trailing byte"),
    "short": (SOUND[:-15], "truncated", "3 bytes"),
}


class Files(ProgramTest):
    def file(self, content, name="m.gguf"):
        return self.folder({name: content}) / name

    def test_each_fault_is_named_alone(self):
        for title, (content, code, *words) in FAULTS.items():
            with self.subTest(title):
                source = self.file(content)
                for outcome in (
                    self.refuse(source, code),
                    self.unquant("validate", source, status=1),
                ):
                    self.assertEqual(outcome.codes(), {code}, outcome)
                    for word in ("m.gguf", *words):
                        self.assertIn(word, outcome.finding(code))

    def test_a_file_that_ends_early_is_never_accepted(self):
        content = gguf(BOTH, {"text": "abc", "tokens": strings(["x", "yz"])})
        cuts = range(4, len(content) - 12)
        folder = self.folder({f"{size}.gguf": content[:size] for size in cuts})
        outcome = self.unquant("validate", *folder.iterdir(), status=1)
        self.assertEqual(outcome.codes(), {"truncated"})
        self.assertEqual(
            [source["ok"] for source in outcome.report["sources"]], [False] * len(cuts)
        )

    def test_what_is_fine(self):
        empty = Stored(0, [0, 3], b"")
        for title, content in {
            "no last padding": SOUND[:-12],
            "some of it": SOUND[:-5],
            "version 2": gguf(BOTH, version=2),
            "alignment 1": gguf(BOTH, {"general.alignment": 1}, alignment=1),
            "alignment 4096": gguf(BOTH, {"general.alignment": 4096}, alignment=4096),
            "another order": gguf(
                {"b": B._replace(data=A.data, offset=128), "a": A._replace(data=B.data, offset=0)}
            ),
            "an empty tensor past the end": gguf(BOTH | {"empty": empty})[:-12],
            "a long header": gguf(BOTH, {"tokenizer.ggml.tokens": strings([b"\xff" * 9] * 40_000)}),
        }.items():
            with self.subTest(title):
                out = self.convert(self.file(content), "--strict")
                self.assertEqual({name: load(out)[name] for name in DENSE}, DENSE)

    def test_only_text_of_other_programs_is_carried_over(self):
        keys = {f"n.{code}": scalar(code, 1) for code in "BbHhIif?Qqd"}
        keys |= {f"a.{code}": array(code, [1] * 70) for code in "BbHhIif?Qqd"}
        keys |= {
            f"{start}.x": "no" for start in ("general", "tokenizer", "split", "quantize", "wan")
        }
        keys |= {"bytes": b"\xff", "config": "{}", "wander": "é", "general.architecture": "wan"}
        header, _ = read_header(self.convert(self.file(gguf(BOTH, keys))) / "model.safetensors")
        self.assertEqual(header["__metadata__"], {"format": "pt", "config": "{}", "wander": "é"})

    def test_a_tensor_cannot_take_the_name_of_the_metadata(self):
        self.refuse(self.file(gguf({"__metadata__": B})), "name-clash")

    def test_the_first_bytes_decide_except_under_a_safetensors_name(self):
        for name, content in (("blob", SOUND), ("M.GGUF", SOUND), ("m.gguf", encode(DENSE))):
            self.assertEqual(load(self.convert(self.file(content, name))), DENSE)
        self.refuse(self.file(SOUND, "model.safetensors"), "not-safetensors")

    def test_a_folder_stands_for_its_one_model(self):
        beside = {"config.json": "{", "._m.gguf": "", "model.safetensors.index.json": "", "a/b": ""}
        out = self.convert(self.folder({"M.GGUF": SOUND} | beside), "--strict")
        self.assertEqual([path.name for path in out.iterdir()], ["model.safetensors"])
        self.assertEqual(load(out), DENSE)

        several = self.folder({"mmproj.gguf": SOUND} | split([{"a": A}, {"b": B}]))
        said = self.refuse(several, "ambiguous-set").finding("ambiguous-set")
        self.assertIn("m-00001-of-00002.gguf, mmproj.gguf", said)

    def test_safetensors_come_first(self):
        alone = self.folder({"m.gguf": "damaged", "model.safetensors": DENSE})
        self.assertEqual(load(self.convert(alone)), DENSE)
        pipeline = {"m.gguf": SOUND, "model_index.json": {}, "vae/model.safetensors": DENSE}
        self.assertEqual(load(self.convert(self.folder(pipeline)) / "vae"), DENSE)

    def test_inspect_shows_the_types_and_shapes_of_the_file(self):
        source = self.file(gguf(BOTH, {"general.architecture": "flux"}))
        (found,) = self.unquant("inspect", source).report["sets"]
        self.assertEqual(found["architecture"], "flux")
        listed = [(each["dtype"], each["shape"], each["bytes"]) for each in found["tensors"]]
        self.assertEqual(listed, [("Q8_0", [3, 32], 102), ("F32", [5], 20)])
        self.assertRegex(self.plain("inspect", source).stdout, r"architecture +flux")


class Parts(ProgramTest):
    PARTS = ({}, {"a": A}, {"b": B})

    def test_any_part_or_the_folder_stands_for_all(self):
        folder = self.folder(split(self.PARTS, {"note": "first"}))
        for source in (folder, *folder.iterdir()):
            out = self.convert(source, "--strict")
            self.assertEqual(load(out), DENSE)
            self.assertEqual(
                read_header(out / "model.safetensors")[0]["__metadata__"]["note"], "first"
            )

    def test_a_missing_part_is_named(self):
        for name in split(self.PARTS):
            folder = self.folder(split(self.PARTS))
            (folder / name).unlink()
            for source in (folder, *folder.iterdir()):
                outcome = self.refuse(source, "missing-shard")
                self.assertEqual(outcome.codes(), {"missing-shard"})
                self.assertIn(name, outcome.finding("missing-shard"))

    def test_each_part_must_agree_with_its_name(self):
        for key in ("split.no", "split.count", "split.tensors.count"):
            for wrong in (1, 3):

                def edit(number, own, key=key, wrong=wrong):
                    return own | {key: 7} if number == wrong else own

                with self.subTest(key=key, part=wrong):
                    outcome = self.refuse(self.folder(split(self.PARTS, edit=edit)), "bad-gguf")
                    self.assertIn(f"{key} is 7", outcome.finding("bad-gguf"))

    def test_a_renamed_part_is_no_whole_model(self):
        content = split(self.PARTS)["m-00002-of-00003.gguf"]
        for name in ("m.gguf", "m-2-of-3.gguf", "m-00001-of-00001.gguf", "m-00004-of-00003.gguf"):
            outcome = self.refuse(self.folder({name: content}) / name, "bad-gguf")
            self.assertIn("split.count", outcome.finding("bad-gguf"))

    def test_a_count_that_is_not_understood_is_not_taken_for_one(self):
        for count in ("2", scalar("f", 2), scalar("i", -2)):
            for name in ("m.gguf", "m-00001-of-00002.gguf"):
                source = self.folder({name: gguf(BOTH, {"split.count": count})})
                self.assertIn("split.count", self.refuse(source, "bad-gguf").finding("bad-gguf"))

    def test_files_that_only_have_the_names_of_parts(self):
        folder = self.folder(split([BOTH, {"c": B}], edit=lambda *_: {}))
        self.refuse(folder, "bad-gguf")
        self.assertEqual(load(self.convert(folder / "m-00001-of-00002.gguf")), DENSE)

    def test_a_tensor_in_two_parts(self):
        outcome = self.refuse(self.folder(split([BOTH, {"b": B}])), "duplicate-tensor")
        self.assertIn("'b'", outcome.finding("duplicate-tensor"))
