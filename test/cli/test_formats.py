"""Every family decodes to its formula, bit for bit, however the work is cut up."""

from cli import dialects, layouts, torchao_layouts
from cli.samples import checkpoint
from support.folders import INDEX, sharded
from support.program import ROOT, ProgramTest
from support.tensors import encode, load, tensor

RESOURCES = (
    ("--threads", 1),
    ("--threads", 3, "--chunk-rows", 1),
    ("--threads", 2, "--chunk-rows", 7, "--io", "mmap"),
    ("--threads", 2, "--max-memory", "64KiB"),
)


class Formats(ProgramTest):
    def assert_tensors(self, found, expected):
        self.assertEqual(
            {k: v[:2] for k, v in found.items()}, {k: v[:2] for k, v in expected.items()}
        )
        for name, wanted in expected.items():
            if found[name] != wanted:
                pairs = enumerate(zip(found[name].values(), wanted.values(), strict=True))
                wrong = [(i, a, b) for i, (a, b) in pairs if repr(a) != repr(b)]
                self.fail(f"{name}: {len(wrong)} differ; (index, found, expected): {wrong[:3]}")

    def check(self, cases, metadata=None):
        for name, (stored, dense, config) in cases.items():
            with self.subTest(name):
                source = self.folder(checkpoint(encode(stored, metadata), config))
                for flags in RESOURCES:
                    self.assert_tensors(load(self.convert(source, "--dtype=fp32", *flags)), dense)

                # Each part in a shard of its own, and the one rounding to a narrower type.
                shards = sharded(*({key: part} for key, part in stored.items()))
                shards |= {k: encode(v, metadata) for k, v in shards.items() if k != INDEX}
                scattered = self.folder(shards | {"config.json": config})
                dest = self.convert(scattered, "--dtype=bf16")
                rounded = {k: tensor("BF16", v.shape, v.values()) for k, v in dense.items()}
                self.assert_tensors(load(dest), rounded)
                self.unquant("diff", source, dest, "--chunk-rows", 3)
                self.unquant("validate", "--deep", source, dest)

    def test_floats(self):
        self.check(layouts.float_layouts())

    def test_integers(self):
        self.check(layouts.integer_layouts())

    def test_dialects(self):
        self.check(dialects.dialect_layouts())

    def test_torchao(self):
        for name, (layout, metadata) in torchao_layouts.torchao_layouts().items():
            self.check({name: layout}, metadata)

    def test_rotated_rows_that_are_wider_than_the_memory(self):
        label = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}
        stored, dense, _ = dialects.comfy_integers(label, (9, 48), [], k=48, group=16)
        wide = [1, 9 * 48 * 1000]
        codes, values = stored["p.weight"], dense["p.weight"]
        stored["p.weight"] = codes._replace(shape=wide, data=codes.data * 1000)
        dest = self.convert(self.folder(checkpoint(stored)), "--dtype=fp32", "--max-memory=64KiB")
        self.assert_tensors(
            load(dest), {"p.weight": values._replace(shape=wide, data=values.data * 1000)}
        )

    def test_several_weights_of_one_format(self):
        for name, (stored, dense, config) in (
            layouts.float_layouts() | layouts.integer_layouts()
        ).items():
            with self.subTest(name):
                twice = {f"{copy}.{k}": v for copy in "ab" for k, v in stored.items()}
                found = load(self.convert(self.folder(checkpoint(twice, config)), "--dtype=fp32"))
                self.assert_tensors(
                    found, {f"{copy}.{k}": v for copy in "ab" for k, v in dense.items()}
                )

    def test_direct_io(self):
        self.require_direct_io()
        for stored, dense, config in (layouts.gpt_oss("_"), layouts.gptq(3)):
            source = self.folder(checkpoint(stored, config))
            dest = self.convert(
                source, "--dtype=fp32", "--chunk-rows=5", env={"UNQUANT_IO": "direct"}
            )
            self.assert_tensors(load(dest), dense)

    def test_golden_vectors(self):
        vectors = sorted(ROOT.glob("data/golden/*/expected.safetensors"))
        self.assertTrue(vectors)
        for path in vectors:
            with self.subTest(path.parent.name):
                expected, dest = load(path), self.vacant("out.safetensors")
                (dtype,) = {t.dtype for t in expected.values()} & {"F16", "BF16", "F32"}
                self.unquant("convert", path.parent / "in", dest, "--dtype", dtype, "--cast-all")
                self.assert_tensors(load(dest), expected)

    def test_sample_checkpoints(self):
        samples = sorted(ROOT.glob("data/tiny-*/config.json"))
        self.assertTrue(samples)
        for source in (config.parent for config in samples):
            with self.subTest(source.name):
                dest = self.convert(source)
                self.unquant("validate", "--deep", "--strict", source, dest)
                self.unquant("diff", source, dest)
                self.assertLessEqual({t.dtype for t in load(dest).values()}, {"F16", "BF16", "F32"})
