"""What the tensors of a GGUF file become."""

import struct

from cli.gguf.files import BLOCKS, PLAIN, Stored, array, dense, gguf, stored
from support.program import ProgramTest
from support.tensors import f32, load, tensor


def floats(*values):
    return Stored(0, [len(values)], struct.pack(f"<{len(values)}f", *values), values)


class Values(ProgramTest):
    def source(self, tensors, keys=()):
        return self.folder({"m.gguf": gguf(tensors, keys)}) / "m.gguf"

    def test_blocks_in_each_output_type_however_the_work_is_cut(self):
        tensors = {kind: stored(kind, [2, 3, 384]) for kind in BLOCKS}
        source = self.source(tensors)
        for flag, dtype in (("fp32", "F32"), ("bf16", "BF16"), ("fp16", "F16")):
            expected = {name: dense(dtype, each) for name, each in tensors.items()}
            for flags, env in (
                ((), {}),
                (("--chunk-rows", "1", "--no-detect"), {}),
                (("--io", "mmap"), {"UNQUANT_SIMD": "scalar"}),
            ):
                out = self.convert(source, "--dtype", flag, *flags, env=env)
                self.assertEqual(load(out), expected, (flag, flags))
            self.unquant("diff", source, out)

    def test_a_row_that_is_wider_than_the_memory(self):
        wide = stored("Q4_0", [1, 32 * 9001])
        out = self.convert(self.source({"w": wide}), "--max-memory", "1MiB", "--threads", "1")
        self.assertTrue(load(out) == {"w": dense("BF16", wide)})

    def test_no_name_or_key_means_anything(self):
        tensors = {kind: stored(kind, [2, 3]) for kind in PLAIN} | {
            "scalar": stored("F32", []),
            "p.weight": stored("Q8_0", [2, 32]),
            "p.scale": stored("F32", [1]),
            "p.input_scale": stored("F32", [1]),
            "p.scales": stored("F32", [1]),
            "q.qweight": stored("I32", [8, 8]),
            "q.trellis": stored("I16", [2]),
            "r.weight": stored("I8", [4, 4]),
            "s.weight:qdata": stored("I8", [4, 4]),
        }
        types = {number: name for name, number in PLAIN.items()}
        keys = {"tensor_names": '["t.weight"]', "_quantization_metadata": "{"}
        keys["t.weight"] = '{"_type": "Int8Tensor", "_tensor_data_names": ["qdata"]}'
        self.assertEqual(
            load(self.convert(self.source(tensors, keys), "--strict")),
            {name: dense(types.get(each.type, "BF16"), each) for name, each in tensors.items()},
        )

    def test_codes_whose_scale_was_left_beside_them(self):
        for name in ("p.scale_weight", "p.weight_scale"):
            tensors = {"p.weight": stored("Q8_0", [2, 32]), name: stored("F32", [1])}
            self.refuse(self.source(tensors), "orphan-scale")

    def test_the_default_type_follows_the_plain_tensors(self):
        for others, expected in (
            (["F32"], "BF16"),
            (["F32", "F16"], "F16"),
            (["F16", "BF16"], "BF16"),
        ):
            tensors = {kind: stored(kind, [32]) for kind in ("Q8_0", *others)}
            self.assertEqual(load(self.convert(self.source(tensors)))["Q8_0"].dtype, expected)

    def test_nvfp4_takes_its_global_scale_from_either_side(self):
        one, each = [f32(0.013)], [f32(0.7), f32(0.0021), f32(5.3)]
        weight = stored("NVFP4", [2, 64], global_scales=one)
        stack = stored("NVFP4", [3, 2, 128], global_scales=each)
        tensors = {"a.scale": floats(*one), "a.input_scale": floats(2), "a.weight": weight}
        tensors |= {"b.weight": stack, "b.scale": floats(*each), "b.input_scale": floats(1, 2, 3)}
        self.assertEqual(
            load(self.convert(self.source(tensors), "--dtype", "fp32")),
            {"a.weight": dense("F32", weight), "b.weight": dense("F32", stack)},
        )
        self.refuse(self.source(tensors | {"b.scale": floats(1, 2)}), "scale-shape")
        self.refuse(self.source(tensors | {"a.scale": floats(float("inf"))}), "bad-scale")

    def test_the_top_bit_of_an_nvfp4_scale_is_no_sign(self):
        weight = stored("NVFP4", [1, 64])
        marked = bytes(scale | 0x80 for scale in weight.data[:4]) + weight.data[4:]
        out = self.convert(self.source({"w": weight._replace(data=marked)}))
        self.assertEqual(load(out), {"w": dense("BF16", weight)})
        self.refuse(self.source({"w": weight._replace(data=b"\xff" + marked[1:])}), "bad-scale")

    def test_original_shapes_come_back(self):
        tensors = {"q": stored("Q8_0", [3, 32]), "p": stored("BF16", [12])}
        shapes = {"q": [2, 4, 3, 4], "p": [3, 2, 2]}
        keys = {f"comfy.gguf.orig_shape.{name}": array("i", shapes[name]) for name in shapes}
        expected = {name: dense("BF16", tensors[name], shapes[name]) for name in shapes}
        for flags in ((), ("--chunk-rows", "1")):
            self.assertEqual(load(self.convert(self.source(tensors, keys), *flags)), expected)
        for wrong in (array("i", [5, 32]), array("i", [-3, -32]), array("f", [96]), "96"):
            source = self.source(tensors, {"comfy.gguf.orig_shape.q": wrong})
            self.assertIn("'q'", self.refuse(source, "bad-layout").finding("bad-layout"))

    def test_a_scale_that_is_not_finite_is_found_when_it_is_read(self):
        for kind, scale in (("Q8_0", b"\x00\xfc"), ("MXFP4", b"\xff"), ("NVFP4", b"\x08\x7f")):
            good = stored(kind, [4, 64])
            at = len(good.data) // 4 * 3
            data = good.data[:at] + scale + good.data[at + len(scale) :]
            source = self.source({"w": good._replace(data=data)})
            self.refuse(source, "bad-scale")
            self.unquant("validate", source)
            self.unquant("validate", source, "--deep", status=1, error="bad-scale")

    def test_an_overflow_is_refused_or_saturates(self):
        source = self.source({"w": Stored(8, [32], struct.pack("<e32b", 60000, 1, -2, *[0] * 30))})
        self.refuse(source, "overflow", "--dtype", "fp16")
        out = self.convert(source, "--dtype", "fp16", "--on-overflow", "saturate")
        self.assertEqual(load(out)["w"], tensor("F16", [32], [60000, -65504, *[0] * 30]))
