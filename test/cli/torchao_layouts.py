"""torchao's classes, each with its header and the values that its formula gives."""

import json
import math

from cli.layouts import (
    E2M1,
    Layout,
    along_rows,
    cdiv,
    dense,
    floats,
    fp8_matrix,
    fp8_value,
    integers,
    swizzled,
    words,
)
from cli.samples import quantized_by
from support.tensors import f32, filled

CONFIG = quantized_by("torchao", quant_type={"default": {"_type": "AnyConfig", "_data": {}}})


def subclass(kind, parts, values, **attributes):
    """The layout of `p.weight`, and its header's metadata."""
    entry = {"_type": kind, "_data": attributes, "_tensor_data_names": list(parts)}
    metadata = {"format": "pt", "tensor_names": '["p.weight"]', "p.weight": json.dumps(entry)}
    stored = {f"p._weight_{name}": part for name, part in parts.items()}
    return Layout(stored, {"p.weight": values}, CONFIG), metadata


def signed(matrix, bits, shape=None):
    return along_rows([[code % (1 << bits) for code in row] for row in matrix], bits, "I8", shape)


def float8(block, dtype="F8_E4M3", scale_shape=None):
    e, n, k = shape = [3, 10, 10]
    grid = [cdiv(size, side) for size, side in zip(shape, block, strict=True)]
    codes, q = fp8_matrix(e * n, k, dtype, shape)
    scale, s = floats(
        "F32", grid[0] * grid[1], grid[2], grid if scale_shape is None else scale_shape
    )

    def value(m, r, c):
        return q[m * n + r][c] * s[m // block[0] * grid[1] + r // block[1]][c // block[2]]

    parts = {"qdata": codes, "scale": scale}
    return subclass("Float8Tensor", parts, dense(shape, value), block_size=block)


def int8(kind="Int8Tensor", smoothed=False):
    q, z = integers(5, 96, 128, -128), integers(5, 3, 128, -128)
    scale, s = floats("BF16", 5, 3)
    parts = {"zero_point": signed(z, 8), "qdata": signed(q, 8), "scale": scale}
    factors = [1] * 96
    if smoothed:
        parts["act_pre_scale"], (factors,) = floats("BF16", 1, 96, [96])
        parts["act_quant_scale"] = filled("F32", [1, 1])
    values = dense(
        [5, 96], lambda r, c: f32((q[r][c] - z[r][c // 32]) * s[r][c // 32]) * factors[c]
    )
    return subclass(kind, parts, values, block_size=[1, 32])


def int4(n, groups):
    e, k = 2, 32 * groups
    q = integers(e * n, k, 8, -8)
    (scale, s), (zero, z) = (floats("BF16", e * groups, n, [e, groups, n]) for _ in range(2))

    def value(m, r, c):
        group = m * groups + c // 32
        return f32(q[m * n + r][c] * s[group][r]) + z[group][r]

    parts = {"qdata": signed(q, 4, [e, n, k // 2]), "scale": scale, "zero_point": zero}
    return subclass(
        "Int4Tensor", parts, dense([e, n, k], value), block_size=[1, 1, 32], shape=[e, n, k]
    )


def mx(element, tiled=False):
    """The tiles of the first matrix's scales run on into the second's."""
    e, n, k = 2, 70, 96
    if element == "float4_e2m1fn_x2":
        nibbles = integers(e * n, k, 16)
        codes = along_rows(nibbles, 4, "U8", [e, n, k // 2])
        q = [[E2M1[code] for code in row] for row in nibbles]
    else:
        codes, q = fp8_matrix(e * n, k, "F8_" + element[7:11].upper(), [e, n, k])
    b = integers(e * n, k // 32, 140, 100)
    scale = words("F8_E8M0", b, [e, n, k // 32])
    if tiled:
        scale = swizzled(b, "F8_E8M0")._replace(shape=[64, 16])
    return subclass(
        "MXTensor",
        {"qdata": codes, "scale": scale},
        dense([e, n, k], lambda m, r, c: math.ldexp(q[m * n + r][c], b[m * n + r][c // 32] - 127)),
        block_size=32,
        elem_dtype={"_type": "torch.dtype", "_data": element},
        is_swizzled_scales=tiled,
    )


def nvfp4(global_scales, tiled=False):
    e, n, k = 2, 128 if tiled else 3, 32
    q, b = integers(e * n, k, 16), integers(e * n, k // 16, 0x7F, 1)
    parts = {
        "qdata": along_rows(q, 4, "U8", [e, n, k // 2]),
        "scale": swizzled(b, "F8_E4M3") if tiled else words("F8_E4M3", b, [e, n, k // 16]),
    }
    t = [1]
    if global_scales is not None:
        parts["per_tensor_scale"], (t,) = floats("F32", 1, math.prod(global_scales), global_scales)

    def value(m, r, c):
        return E2M1[q[m * n + r][c]] * f32(fp8_value(b[m * n + r][c // 16]) * t[m % len(t)])

    return subclass(
        "NVFP4Tensor", parts, dense([e, n, k], value), block_size=16, is_swizzled_scales=tiled
    )


def torchao_layouts():
    return {
        "FP8 per tensor": float8([3, 10, 10], scale_shape=[]),
        "FP8 per row": float8([1, 1, 10], "F8_E5M2"),
        "FP8 per column": float8([1, 10, 1]),
        "FP8 blocks": float8([1, 4, 8]),
        "FP8 blocks that all matrices share": float8([3, 4, 8]),
        "int8": int8(),
        "int8, smoothed": int8(smoothed=True),
        "intx": int8("IntxUnpackedToInt8Tensor"),
        "int4": int4(11, 3),
        "int4 with a square grid": int4(4, 4),
        "MXFP8": mx("float8_e4m3fn"),
        "MXFP8 E5M2, tiled": mx("float8_e5m2", tiled=True),
        "MXFP4, tiled": mx("float4_e2m1fn_x2", tiled=True),
        "NVFP4": nvfp4(None),
        "NVFP4 with a global scale": nvfp4([]),
        "NVFP4 with one for each expert, tiled": nvfp4([2, 1, 1], tiled=True),
    }
