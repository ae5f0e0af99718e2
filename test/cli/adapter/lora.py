"""Makes small adapters, and works out their merges from the formulas, one rounding at a time."""

import json
import math
import random
import struct

from support.program import ProgramTest
from support.tensors import f32, load, tensor

PREFIX = "base_model.model."
LAYER = "model.layers.0.q_proj"
WEIGHT = LAYER + ".weight"
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def fma(a, b, c):
    """The product is exact in a double. Rounding the sum to odd makes the second rounding right."""
    product = a * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    if error and struct.pack("<d", total)[0] % 2 == 0:
        total = math.nextafter(total, math.copysign(math.inf, error))
    return f32(total)


def rows_of(matrix):
    """Axes after the first count as one."""
    values = matrix.values()
    width = len(values) // matrix.shape[0]
    return [values[i : i + width] for i in range(0, len(values), width)]


def turned(rows):
    return [list(column) for column in zip(*rows, strict=True)]


def transposed(matrix):
    return shaped(matrix.dtype, matrix.shape[::-1], turned(rows_of(matrix)))


def shaped(dtype, shape, rows):
    return tensor(dtype, shape, (value for row in rows for value in row))


def product(b, a):
    def dot(row, column):
        total = 0.0
        for x, y in zip(row, column, strict=True):
            total = fma(x, y, total)
        return total

    columns = turned(a)
    return [[dot(row, column) for column in columns] for row in b]


def plus(rows, scale, delta):
    return [
        [f32(w + f32(f32(scale) * d)) for w, d in zip(row, other, strict=True)]
        for row, other in zip(rows, delta, strict=True)
    ]


def rescaled(rows, magnitudes):
    ratios = (
        f32(m / f32(math.sqrt(math.fsum(w * w for w in row))))
        for row, m in zip(rows, magnitudes.values(), strict=True)
    )
    return [[f32(ratio * w) for w in row] for row, ratio in zip(rows, ratios, strict=True)]


def delta_of(tensors, module):
    if f"{module}.lora_embedding_A" in tensors:
        a, b = (rows_of(tensors[f"{module}.lora_embedding_{x}"]) for x in "AB")
        return turned(product(b, a))
    a, b = (rows_of(tensors[f"{module}.lora_{x}.weight"]) for x in "AB")
    return product(b, a)


def merged(weight, delta, scale=2, dtype=None):
    return shaped(dtype or weight.dtype, weight.shape, plus(rows_of(weight), scale, delta))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


class AdapterTest(ProgramTest):
    """Unless a test says otherwise, the rank is 3 and the scale 2."""

    def setUp(self):
        super().setUp()
        self.random = random.Random(0)

    def noise(self, *shape, dtype="F32"):
        return tensor(dtype, shape, (self.random.gauss(0, 1) for _ in range(math.prod(shape))))

    def pair(self, module, outputs, *inputs, rank=3, dtype="F32"):
        ones = [1] * (len(inputs) - 1)
        return {
            f"{module}.lora_A.weight": self.noise(rank, *inputs, dtype=dtype),
            f"{module}.lora_B.weight": self.noise(outputs, rank, *ones, dtype=dtype),
        }

    def embedding_pair(self, module, tokens, width):
        return {
            f"{module}.lora_embedding_A": self.noise(3, tokens),
            f"{module}.lora_embedding_B": self.noise(width, 3),
        }

    def base(self, tensors, files=None, **config):
        return self.folder({"model.safetensors": tensors, "config.json": config} | (files or {}))

    def adapter(self, tensors, files=None, **settings):
        own = {
            "adapter_model.safetensors": {PREFIX + name: t for name, t in tensors.items()},
            "adapter_config.json": {"peft_type": "LORA", "r": 3, "lora_alpha": 6} | settings,
        }
        return self.folder(own | (files or {}))

    def assert_merges(self, base, adapter, expected, *flags, **options):
        dest = self.convert(base, "--adapter", adapter, "--no-sync", *flags, **options)
        self.assertEqual(load(dest), expected)
        return dest

    def assert_refused(self, base, adapter, *words, code="bad-adapter", status=1):
        outcome = self.refuse(base, code, "--adapter", adapter, status=status)
        for word in words:
            self.assertIn(word, outcome.finding(code))
