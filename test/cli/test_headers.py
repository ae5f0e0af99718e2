"""The check that every shard gets before a weight is read."""

import json
import struct

from support.program import ProgramTest
from support.tensors import Tensor, encode, filled, frame, load, read_header

META = '"__metadata__":{"format":"pt"}'
DTYPES_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "I16 U16 F16 BF16",
    32: "I32 U32 F32",
    64: "C64 F64 I64 U64",
}


def entry(name="t", dtype='"U8"', shape="[4]", offsets="[0,4]", more=""):
    return f'"{name}":{{"dtype":{dtype},"shape":{shape},"data_offsets":{offsets}{more}}}'


def file(*entries, meta=META, size=4, before="", after=""):
    text = before + "{" + ",".join([meta, *entries] if meta else entries) + "}" + after
    return frame(text, b"\x01" * size)


ERRORS = {
    "duplicate-key": [
        file(entry(), entry()),
        file(entry(), entry("\\u0074")),
        file(entry(more=',"dtype":"U8"')),
        file(entry(more=',"x":[{"k":1,"k":1}]')),
        file(entry(), meta='"__metadata__":{"format":"pt","format":"pt"}'),
    ],
    "invalid-json": [
        file(entry()).replace(b'"t"', b'"\xff"'),
        file(entry("\\ud800")),
        file(entry(), ""),
        file(entry(), before="\ufeff"),
        file(entry(), after="\0"),
        file(entry(), after="\f"),
        file(entry(), after="{}"),
        file(entry(shape="[04]")),
        file(entry(more=',"x":NaN')),
    ],
    "bad-entry": [
        file('"t":4'),
        file('"t":{"dtype":"U8","shape":[4]}'),
        file(entry(dtype="8")),
        file(entry(offsets="[0,4,4]")),
        file(entry(offsets="[4,0]")),
        file(entry(offsets="[-0,4]")),
        *(file(entry(shape=s)) for s in ("4", "[4.0]", "[4e0]", "[-4]", '["4"]', "[true,4]")),
    ],
    "size-overflow": [
        file(entry(shape=f"[{2**32},{2**32}]")),
        file(entry(dtype='"F32"', shape=f"[{2**62 + 1}]")),
    ],
    "size-mismatch": [file(entry(shape="[5]")), file(entry(dtype='"F4"', shape="[7]"))],
    "overlap": [file(entry(), entry("u", offsets="[2,6]"), size=6), file(entry(), entry("u"))],
    "hole": [
        file(entry(dtype='"U4"', offsets="[1,5]"), size=5),
        file(entry(offsets="[1,5]"), size=5),
        file(entry(), entry("u", offsets="[5,9]"), size=9),
    ],
    "truncated": [file(entry(), size=3), file(entry())[:30]],
    "trailing-bytes": [file(entry(), size=5), file(size=1)],
    "bad-metadata": [
        file(entry(), meta='"__metadata__":{"format":"pt","step":3}'),
        file(entry(), meta='"__metadata__":["pt"]'),
    ],
    "unknown-dtype": [file(entry(dtype='"U4"')), file(entry(dtype='"u8"'))],
    "limit-exceeded": [file(entry(shape=[1] * 64 + [4]))],
}

IMPOSTORS = {
    "LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML": b"\n<!doctype html><title>Sign in</title>",
    "JSON": b'{"error": "Entry not found"}',
    "text": b"Access to this model is restricted.\n",
    "zip": b"PK\x03\x04" + bytes(40),
    "pickle": b"\x80\x02\x8a\x0a" + b"x" * 40,
    "GGUF": b"GGUF\x03" + bytes(40),
    "empty": b"",
    "zero": bytes(4096),
}

WARNINGS = {
    "leading-space": file(entry(), before=" \n"),
    "unknown-field": file(entry(more=',"crc":7')),
    "misaligned": encode({"odd": filled("U8", [1]), "t": filled("F32", [1])}),
    "missing-format": file(entry(), meta='"__metadata__":{"by":"me"}'),
}


class Headers(ProgramTest):
    def file(self, content):
        return self.folder({"w.safetensors": content}) / "w.safetensors"

    def test_errors(self):
        for code, cases in ERRORS.items():
            for content in cases:
                with self.subTest(code=code, content=content):
                    source = self.file(content)
                    self.assertIn(source.name, self.refuse(source, code).finding(code))
                    self.unquant("validate", source, status=1, error=code)

    def test_a_short_file_says_by_how_much(self):
        source = self.file(encode({"t": filled("U8", [1000])})[:-137])
        self.assertIn("137", self.refuse(source, "truncated").finding("truncated"))

    def test_an_overlap_names_both_tensors(self):
        outcome = self.refuse(self.file(file(entry("left"), entry("right"))), "overlap")
        self.assertRegex(outcome.finding("overlap"), "left.*right|right.*left")

    def test_says_what_a_file_really_is(self):
        for kind, content in IMPOSTORS.items():
            with self.subTest(kind):
                outcome = self.refuse(self.file(content), "not-safetensors")
                self.assertIn(kind, outcome.finding("not-safetensors"))

    def test_warnings_appear_everywhere_and_conversion_cures_them(self):
        for code, content in WARNINGS.items():
            with self.subTest(code):
                source = self.file(content)
                dest = self.convert(source, warning=code)
                self.unquant("inspect", source, warning=code)
                self.unquant("diff", source, dest, warning=code)
                self.unquant("validate", source, warning=code)
                self.unquant("validate", source, "--strict", status=1)
                self.unquant("validate", source, "--strict", "--allow", code)
                self.assertEqual(self.unquant("validate", dest).codes(), set())

    def test_header_sizes(self):
        self.convert(self.file(file(entry(), after=" " * 25_000_000)), warning="large-header")
        source = self.file(struct.pack("<Q", 100_000_001) + b"{")
        with open(source, "ab") as sparse:
            sparse.truncate(100_000_009)
        outcome = self.refuse(source, "limit-exceeded")
        self.assertIn("100,000,000", outcome.finding("limit-exceeded"))

    def test_oddities_that_are_fine(self):
        for content in (
            file(size=0, meta=""),
            file(entry(), meta='"__metadata__":null'),
            file(entry(), meta="", after="\r\n\t"),
            file(entry(shape="[]", offsets="[0,1]"), size=1),
            file(entry(shape=[1] * 63 + [4])),
            file(entry("z", shape="[3,0]", offsets="[4,4]"), entry("")),
            file(entry("u", offsets="[4,8]"), entry('\\u00e9\\"\\n\\u0000'), META, meta="", size=8),
            file('"t":{"data_offsets":[0,4],"shape":[4],"dtype":"U8"}'),
        ):
            with self.subTest(content):
                source = self.file(content)
                self.unquant("validate", "--strict", source)
                self.assertEqual(load(self.convert(source)), load(source))

    def test_all_22_dtypes_come_out_aligned(self):
        bits = {name: n for n, names in DTYPES_BY_BITS.items() for name in names.split()}
        tensors = {name: Tensor(name, [12], bytes(12 * n // 8)) for name, n in bits.items()}
        dest = self.convert(self.file(tensors)) / "model.safetensors"
        header, start = read_header(dest)
        self.assertEqual((len(bits), start % 8), (22, 0))
        for name, tensor in load(dest).items():
            decoded = name.startswith(("F8_E4", "F8_E5"))
            self.assertEqual(tensor, filled("BF16", [12], 0) if decoded else tensors[name])
            self.assertEqual(header[name]["data_offsets"][0] % -(-bits[tensor.dtype] // 8), 0)

    def test_the_long_spelling_of_e4m3(self):
        source = self.file(file(entry(dtype='"F8_E4M3FN"')))
        dest = self.convert(source, warning="dtype-spelling")
        self.assertEqual(load(dest)["t"].values(), [2**-9] * 4)
        self.unquant("validate", source, status=1, error="dtype-spelling")

    def test_names_cannot_drive_the_terminal(self):
        name = "\x1b[2J\x07\x9b"
        source = self.file(file(entry(json.dumps(name)[1:-1], more=',"x":1')))
        for command in (("validate",), ("inspect", "--tensors"), ("inspect", "--modules")):
            outcome = self.plain(*command, source)
            self.assertNotRegex(outcome.stdout + outcome.stderr, "[\x1b\x07\x9b]")
        self.assertEqual(self.unquant("validate", source).report["findings"][0]["tensor"], name)
