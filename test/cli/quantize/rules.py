"""The rules of docs/quantize.md, an element at a time, and layouts in which to try them."""

import math
import random
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from cli.layouts import (
    E2M1,
    FP8,
    along_rows,
    cdiv,
    compressed_tensors,
    fp8_value,
    high_nibble_first,
    stream,
    swizzled,
    words,
)
from cli.samples import quantized_by, raw
from support.program import ProgramTest
from support.tensors import f32, filled, tensor

ROWS, COLUMNS = 12, 128


class QuantizeTest(ProgramTest):
    def quantize(self, dense, reference, *flags, **expected):
        """Into a new folder. Returns that, and how the run ended."""
        dest = self.vacant()
        return dest, self.unquant(
            "quantize", dense, dest, "--like", reference, "--no-sync", *flags, **expected
        )

    def refuse_to_quantize(self, dense, reference, code, *flags, naming="", status=1):
        dest, outcome = self.quantize(dense, reference, *flags, status=status, error=code)
        self.assertIn(naming, outcome.finding(code))
        self.assertEqual(list(dest.parent.iterdir()), [], outcome)


def rounded(dtype, value):
    return tensor(dtype, [], [value]).values()[0]


class Alphabet:
    def __init__(self, values, top, low, high, integers=False):
        self.values, self.top, self.low, self.high, self.integers = values, top, low, high, integers
        self.codes = sorted(values, key=values.get)
        self.sorted = sorted(values.values())

    def nearest(self, v):
        def rank(code):
            value = self.values[code]
            odd = (value if self.integers else code) % 2
            return abs(value - v), odd, math.copysign(1, value) != math.copysign(1, v)

        v = min(max(v, self.sorted[0]), self.sorted[-1])
        at = bisect_left(self.sorted, v)
        return min(self.codes[max(at - 2, 0) : at + 2], key=rank)

    def is_outside(self, x, t):
        return x != 0 if t == 0 else not self.low <= f32(x / t) <= self.high

    def has_shrunk(self, peak, old_peak, t):
        of_range, of_old = (2 / 3, 3 / 4) if self.integers else (1 / 2, 1 / 2)
        return peak < of_range * self.top * t and peak < of_old * old_peak


def fp8(dtype):
    codes = [
        c
        for c in range(256)
        if c & 0x7F <= FP8[dtype][2] and not (c == 0x80 and dtype.endswith("FNUZ"))
    ]
    top, limit = {"F8_E4M3": (448, 464), "F8_E4M3FNUZ": (240, 248)}.get(dtype, (57344, 61440))
    return Alphabet({c: fp8_value(c, dtype) for c in codes}, top, -limit, limit)


def integers(bits, code_of):
    half = 1 << bits - 1
    return Alphabet(
        {code_of(q): q for q in range(-half, half)}, half - 0.5, -half - 0.5, half - 0.5, True
    )


E4M3, FP4 = fp8("F8_E4M3"), Alphabet(dict(enumerate(E2M1)), 6, -7, 7)


class Scales(NamedTuple):
    """`fit` gives the stored scale for a group's largest magnitude, and `read` what that means."""

    fit: Callable
    read: Callable = lambda stored, g: stored
    fit_global: Callable | None = None


def ratio(dtype, top):
    return Scales(lambda a, g: rounded(dtype, f32(a / top)))


def powers(covers, in_bytes=True):
    def exponent(a, g):
        return next(e for e in range(-127, 128) if covers(a, 2.0**e))

    if in_bytes:
        return Scales(lambda a, g: exponent(a, g) + 127, lambda stored, g: 2.0 ** (stored - 127))
    return Scales(lambda a, g: 2.0 ** exponent(a, g))


def block_scale(value):
    return E4M3.nearest(max(value, 2**-9))


MULTIPLIED = Scales(
    lambda a, g: block_scale(f32(a / f32(6 * g))),
    lambda s, g: f32(fp8_value(s) * g),
    lambda a: f32(a / 2688),
)
DIVIDED = Scales(
    lambda a, g: block_scale(f32(g * f32(a / 6))),
    lambda s, g: f32(fp8_value(s) / g),
    lambda a: f32(f32(1 / a) * 2688),
)


class Layout(NamedTuple):
    alphabet: Alphabet
    block: tuple
    scales: Scales
    store: Callable  # From the codes, the scales and the global scale, to a module's parts.
    config: dict
    name: str = "p.weight"
    transposed: bool = False

    def groups(self):
        members = defaultdict(list)
        for r, c in product(range(ROWS), range(COLUMNS)):
            members[r // self.block[0], c // self.block[1]].append((r, c))
        return members

    def stored(self, weight):
        codes, scales, g = weight
        grid = [
            [scales[i, j] for j in range(cdiv(COLUMNS, self.block[1]))]
            for i in range(cdiv(ROWS, self.block[0]))
        ]
        matrix = [[codes[r, c] for c in range(COLUMNS)] for r in range(ROWS)]
        return {f"p.{name}": part for name, part in self.store(matrix, grid, g).items()}

    def dense(self, x, dtype):
        if self.transposed:
            return {
                self.name: tensor(
                    dtype,
                    [1, COLUMNS, ROWS],
                    (x[r, c] for c in range(COLUMNS) for r in range(ROWS)),
                )
            }
        shape = [ROWS, COLUMNS] if self.name == "p.weight" else [1, ROWS, COLUMNS]
        return {self.name: tensor(dtype, shape, (x[at] for at in sorted(x)))}

    def sample(self, dtype, seed):
        """A reference, and new values that move each group in one of several ways."""
        generator = random.Random(seed)
        g = self.scales.fit_global(1.0) if self.scales.fit_global else 1
        zero = self.alphabet.nearest(0.0)
        ways = ["outlier", "nudged", "was zero", "same", "becomes zero", "stays zero", "grown"]
        ways += ["shrunk", "shrunk a little"]
        factors = {"becomes zero": 0, "grown": 3, "shrunk": 0.3, "shrunk a little": 0.6}
        codes, scales, x = {}, {}, {}
        for i, (cell, members) in enumerate(self.groups().items()):
            way, size = ways[(i + seed) % len(ways)], generator.uniform(0.1, 1)
            scales[cell] = self.scales.fit(size, g)
            t = self.scales.read(scales[cell], g)
            for at in members:
                blank = way in ("was zero", "stays zero")
                codes[at] = (
                    zero if blank else self.alphabet.nearest(generator.uniform(-size, size) / t)
                )
                value = f32(self.alphabet.values[codes[at]] * t)
                if way == "was zero" or (way in ("nudged", "outlier") and generator.random() < 0.7):
                    value = 0.9 * value + generator.uniform(-size, size) / 20
                x[at] = rounded(dtype, value * factors.get(way, 1))
            if way == "outlier":
                x[generator.choice(members)] = rounded(dtype, -2.5 * size)
        return (codes, scales, g), x

    def quantize(self, reference, x, dtype, mode):
        """The new weight, and the numbers of the report."""
        old_codes, old_scales, old_g = reference
        values, read = self.alphabet.values, self.scales.read
        codes, scales, g = dict(old_codes), dict(old_scales), old_g
        peak, widening = max(map(abs, x.values())), 1
        if mode == "fresh" and self.scales.fit_global:
            g = self.scales.fit_global(peak)
        while mode == "auto" and self.scales.fit_global and peak > 7 * read(0x7E, g):
            g, widening = g / 2 if self.scales is DIVIDED else g * 2, 2 * widening
        n = Counter()
        for cell, members in self.groups().items():
            t = read(scales[cell], old_g)
            r = {at: rounded(dtype, f32(values[codes[at]] * t)) for at in members}
            changed = [at for at in members if x[at] != r[at]]
            needs_one = not any(r.values()) or any(
                self.alphabet.is_outside(x[at], t) for at in changed
            )
            a = max(abs(x[at]) for at in members)
            needs_one |= self.alphabet.has_shrunk(a, max(map(abs, r.values())), t)
            if widening > 1:
                narrowed = fp8_value(scales[cell]) / widening
                scales[cell] = E4M3.nearest(narrowed)
                needs_one |= fp8_value(scales[cell]) != narrowed
            refitted = a > 0 and (mode == "fresh" or (mode == "auto" and needs_one))
            if refitted:
                scales[cell] = self.scales.fit(a, g)
            t = read(scales[cell], g)
            may_clip = not refitted or bool(self.scales.fit_global and scales[cell] == 0x7E)
            for at in members if refitted or mode == "fresh" else changed:
                codes[at] = self.alphabet.nearest(f32(x[at] / t))
                n["clipped"] += may_clip and self.alphabet.is_outside(x[at], t)
            n["groups_refitted"] += refitted
            for at in members:
                y = f32(values[codes[at]] * t)
                n["codes_changed"] += codes[at] != old_codes[at]
                n["errors"] += (y - x[at]) ** 2
                n["squares"] += x[at] ** 2
                n["followed"] += (y - r[at]) * (x[at] - r[at])
                n["updates"] += (x[at] - r[at]) ** 2
        report = {key: n[key] for key in ("codes_changed", "groups_refitted", "clipped")}
        report |= {
            "codes": len(x),
            "relative_error": math.sqrt(n["errors"] / n["squares"]),
            "update_kept": n["followed"] / n["updates"],
        }
        return (codes, scales, g), report


def grid_of(dtype, grid, shape=None):
    return tensor(
        dtype,
        [len(grid), len(grid[0])] if shape is None else shape,
        (s for row in grid for s in row),
    )


def scaled_fp8(dtype, block, scale_dtype="F32", **settings):
    alphabet = fp8(dtype)
    scales = (
        powers(lambda a, p: a <= 448 * p, False) if settings else ratio(scale_dtype, alphabet.top)
    )

    def store(q, s, g):
        return {"weight": words(dtype, q), "weight_scale_inv": grid_of(scale_dtype, s)}

    return Layout(
        alphabet, block, scales, store, quantized_by("fp8", weight_block_size=block, **settings)
    )


def fp8_columns():
    def store(q, s, g):
        return {
            "up": words("F8_E4M3", q, [1, ROWS, COLUMNS]),
            "up_scale": grid_of("F32", s, [1, 1, COLUMNS]),
        }

    return Layout(E4M3, (ROWS, 1), ratio("F32", 448), store, quantized_by("fbgemm_fp8"), "p.up")


def microscaled(bits, covers, config, codes="weight"):
    def store(q, s, g):
        return {
            codes: along_rows(q, 4, "U8") if bits == 4 else words("F8_E4M3", q),
            "weight_scale": words("U8", s),
        }

    return Layout(FP4 if bits == 4 else E4M3, (1, 32), powers(covers), store, config)


def gpt_oss():
    def store(q, s, g):
        grid = [1, ROWS, COLUMNS // 32]
        return {"up_blocks": along_rows(q, 4, "U8", [*grid, 16]), "up_scales": words("U8", s, grid)}

    return Layout(
        FP4, (1, 32), powers(lambda a, p: a <= 6 * p), store, quantized_by("mxfp4"), "p.up", True
    )


def nvfp4(producer):
    def store(q, s, g):
        parts = {"weight_scale_2": filled("F32", [], g)}
        if producer == "ComfyUI":
            label = raw('{"format": "nvfp4"}')
            return parts | {
                "weight": high_nibble_first(q),
                "weight_scale": swizzled(s, "F8_E4M3"),
                "comfy_quant": label,
            }
        if producer == "ModelOpt":
            return parts | {"weight": along_rows(q, 4, "U8"), "weight_scale": words("F8_E4M3", s)}
        return {
            "weight_global_scale": filled("F32", [1], g),
            "weight_packed": along_rows(q, 4, "U8"),
            "weight_scale": words("F8_E4M3", s),
        }

    config = {
        "ComfyUI": {},
        "ModelOpt": quantized_by("modelopt", quant_algo="NVFP4"),
        "compressed-tensors": compressed_tensors(
            "nvfp4-pack-quantized", num_bits=4, type="float", group_size=16
        ),
    }[producer]
    return Layout(
        FP4, (1, 16), DIVIDED if producer == "compressed-tensors" else MULTIPLIED, store, config
    )


def integer_layout(bits, group, packing):
    alphabet = integers(bits, lambda q: q % 256 if packing == "none" else q + (1 << bits - 1))

    def store(q, s, g):
        parts = {"weight_scale": grid_of("BF16", s)}
        if packing == "none":
            return parts | {"weight": words("I8", q)}
        packed = along_rows(q, bits)
        if packing == "old":
            each = 32 // bits
            packed = words(
                "I32",
                [
                    [stream(row[i : i + each], bits, 32)[0] for i in range(0, COLUMNS, each)]
                    for row in q
                ],
            )
        return parts | {
            "weight_packed": packed,
            "weight_shape": tensor("I64", [2], [ROWS, COLUMNS]),
        }

    layout = "int-quantized" if packing == "none" else "pack-quantized"
    config = compressed_tensors(
        layout, num_bits=bits, type="int", strategy="group", group_size=group
    )
    return Layout(alphabet, (1, group), ratio("BF16", alphabet.top), store, config)


def mx_config(layout, bits):
    return compressed_tensors(layout, num_bits=bits, type="float", strategy="group", group_size=32)


LAYOUTS = {
    **{dtype: scaled_fp8(dtype, (8, 40)) for dtype in FP8},
    "FP8 by tensor": scaled_fp8("F8_E4M3", (ROWS, COLUMNS)),
    "FP8 by row, F16 scales": scaled_fp8("F8_E4M3", (1, COLUMNS), "F16"),
    "FP8 by column": fp8_columns(),
    "FP8 under ue8m0": scaled_fp8("F8_E4M3", (8, 32), scale_fmt="ue8m0"),
    "MXFP8": microscaled(8, lambda a, p: a <= 448 * p, quantized_by("mxfp8")),
    "compressed-tensors MXFP8": microscaled(
        8, lambda a, p: a < 448 * p, mx_config("mxfp8-quantized", 8)
    ),
    "Quark MXFP4": microscaled(4, lambda a, p: a <= 6 * p, quantized_by("quark")),
    "compressed-tensors MXFP4": microscaled(
        4, lambda a, p: a < 7 * p, mx_config("mxfp4-pack-quantized", 4), "weight_packed"
    ),
    "gpt-oss": gpt_oss(),
    **{f"{name} NVFP4": nvfp4(name) for name in ("ModelOpt", "ComfyUI", "compressed-tensors")},
    "int4": integer_layout(4, 32, "stream"),
    "int5": integer_layout(5, 64, "stream"),
    "int3, old packing": integer_layout(3, 32, "old"),
    "int8": integer_layout(8, COLUMNS, "none"),
    "int4 in bytes": integer_layout(4, 32, "none"),
}
