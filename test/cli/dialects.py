"""Producers' own variations on the layouts, each with the values that its formula gives."""

import json
import math
import operator

from cli.layouts import (
    E2M1,
    Layout,
    along_rows,
    cdiv,
    compressed_tensors,
    dense,
    exl2,
    floats,
    fp8_matrix,
    fp8_value,
    high_nibble_first,
    integers,
    module,
    swizzled,
    words,
)
from cli.samples import quantized_by, raw
from support.tensors import f32, filled, tensor


def quark(spec, **settings):
    return quantized_by("quark", global_quant_config={"weight": spec}, **settings)


def inverse_fp8(block, scale_shape=None, **settings):
    weight, q = fp8_matrix(12, 20)
    grid, s = floats("F32", cdiv(12, block[0]), cdiv(20, block[1]), scale_shape)
    return module(
        {"weight": weight, "weight_scale_inv": grid},
        dense([12, 20], lambda r, c: q[r][c] * f32(1 / s[r // block[0]][c // block[1]])),
        quantized_by("fp8", weight_scale_semantics="inverse", **settings),
    )


def split_table():
    scale, ((s,),) = floats("BF16", 1, 1, [1])
    layout = Layout({"table.weight_scale": scale}, {}, quantized_by("fp8"))
    for name in ("table.shard_0.weight", "table.shard_1.weight"):
        layout.stored[name], q = fp8_matrix(5, 8)
        layout.dense[name] = dense([5, 8], lambda r, c, q=q: q[r][c] * s)
    return layout


def mimo_config(parts):
    model = {"model_type": "mimo_v2_flash", "num_key_value_heads": parts}
    return model | quantized_by("fp8", weight_block_size=[8, 8])


def mimo_fused():
    """Two parts of 15 rows have four rows of scales, as the ordinary grid has."""
    (weight, q), (grid, s) = fp8_matrix(30, 16), floats("F32", 4, 2)
    values = dense([30, 16], lambda r, c: q[r][c] * s[r // 15 * 2 + r % 15 // 8][c // 8])
    parts = {"weight": weight, "weight_scale_inv": grid}
    return module(parts, values, mimo_config(2), "self_attn.qkv_proj")


def mimo_keys_and_values():
    """In each of two parts, 12 rows of K and 8 of V were quantized as one matrix."""
    (keys, k), (key_grid, key_scales) = fp8_matrix(24, 16), floats("F32", 4, 2)
    (values, v), (value_grid, value_scales) = fp8_matrix(16, 16), floats("F32", 2, 2)
    joined = [[*key_scales[2 * t : 2 * t + 2], value_scales[t]] for t in range(2)]
    stored = {
        "self_attn.k_proj.weight": keys,
        "self_attn.k_proj.weight_scale_inv": key_grid,
        "self_attn.v_proj.weight": values,
        "self_attn.v_proj.weight_scale_inv": value_grid,
    }
    expected = {
        "self_attn.k_proj.weight": dense(
            [24, 16], lambda r, c: k[r][c] * joined[r // 12][r % 12 // 8][c // 8]
        ),
        "self_attn.v_proj.weight": dense(
            [16, 16], lambda r, c: v[r][c] * joined[r // 8][(12 + r % 8) // 8][c // 8]
        ),
    }
    return Layout(stored, expected, mimo_config(2))


def comfy_fp8(label, block, scale_shape=None):
    weight, q = fp8_matrix(16, 16)
    grid, s = floats("F32", 16 // block[0], 16 // block[1], scale_shape)
    return module(
        {"weight": weight, "weight_scale": grid, "comfy_quant": raw(json.dumps(label))},
        dense([16, 16], lambda r, c: q[r][c] * s[r // block[0]][c // block[1]]),
    )


def hadamard(a, b):
    """A Kronecker power of the 4 by 4 matrix with -1 on its anti-diagonal."""
    return 1 if a == b == 0 else (-1 if a % 4 + b % 4 == 3 else 1) * hadamard(a // 4, b // 4)


def comfy_integers(label, block, scale_shape=None, k=40, group=1, smoothed=False):
    n, bits = 9, 4 if label.get("params", label).get("format") == "convrot_w4a4" else 8
    q = integers(n, k, 1 << bits - 1, -(1 << bits - 1))
    grid, s = floats("F32", cdiv(n, block[0]), cdiv(k, block[1]), scale_shape)
    parts = {
        "weight": along_rows([[code % (1 << bits) for code in row] for row in q], bits, "I8"),
        "weight_scale": grid,
        "comfy_quant": raw(json.dumps(label)),
    }
    factors = [1] * k
    if smoothed:
        parts["pre_quant_scale"], (factors,) = floats("BF16", 1, k, [k])
    signs = [[hadamard(a, b) for a in range(group)] for b in range(group)]

    def value(r, c):
        total = sum(map(operator.mul, q[r][c - c % group :], signs[c % group]))
        return f32(total * (s[r // block[0]][c // block[1]] / math.sqrt(group))) * factors[c]

    return module(parts, dense([n, k], value))


def comfy_integer_layouts():
    plain, rotated = {"format": "int8_tensorwise"}, {"format": "int8_tensorwise", "convrot": True}
    row, fours = (1, 1000), {"convrot": True, "convrot_groupsize": 4}
    return {
        "ComfyUI INT8": comfy_integers(plain, (9, 40), []),
        "ComfyUI INT8 rows": comfy_integers({"per_row": True}, row, [9], k=9),
        "ComfyUI INT8 blocks": comfy_integers(
            {"format": "int8_blockwise", "group_size": 6}, (6, 6)
        ),
        "ConvRot": comfy_integers(rotated, row, k=512, group=256),
        "ConvRot in fours": comfy_integers({"params": fours}, (9, 44), [], k=44, group=4),
        "ConvRot, smoothed": comfy_integers(
            rotated | {"convrot_groupsize": 16}, row, k=80, group=16, smoothed=True
        ),
        "ConvRot nibbles": comfy_integers(
            {"format": "convrot_w4a4", "convrot_groupsize": 64}, row, [9], k=192, group=64
        ),
        "ConvRot nibbles in params": comfy_integers(
            {"params": fours | {"format": "convrot_w4a4"}}, row, [9], group=4
        ),
    }


def nvfp4_parts(n, k, group=16):
    """The codes, the block scales, the global scale, and the formula."""
    q, b, g = integers(n, k, 16), integers(n, k // group, 0x7F, 1), f32(0.37)
    return q, b, g, lambda r, c: E2M1[q[r][c]] * f32(fp8_value(b[r][c // group]) * g)


def nvfp4(config, n=128, group=16, high_first=False, tiled=False):
    q, b, g, value = nvfp4_parts(n, 64, group)
    parts = {
        "weight": high_nibble_first(q) if high_first else along_rows(q, 4, "U8"),
        "weight_scale": swizzled(b, "F8_E4M3") if tiled else words("F8_E4M3", b),
        "weight_scale_2": filled("F32", [], g),
    }
    return module(parts, dense([n, 64], value), config)


def modelopt(**settings):
    return quantized_by("modelopt", quant_algo="NVFP4", **settings)


def comfy_padded():
    q, b, g, value = nvfp4_parts(32, 48)
    parts = {
        "weight": high_nibble_first(q),
        "weight_scale": swizzled(b, "F8_E4M3"),
        "weight_scale_2": filled("F32", [], g),
        "comfy_quant": raw('{"format": "nvfp4", "orig_shape": [21, 37]}'),
    }
    return module(parts, dense([21, 37], value))


def stacked_fp4(e=3, n=5, k=32):
    """Codes and block scales of stacked experts, and their product."""
    q, b = integers(e * n, k, 16), integers(e * n, k // 16, 0x7F, 1)

    def parts(expert, r, c):
        return E2M1[q[expert * n + r][c]], fp8_value(b[expert * n + r][c // 16])

    return along_rows(q, 4, "U8", [e, n, k // 2]), words("F8_E4M3", b, [e, n, k // 16]), parts


def inkling(version):
    name, (codes, scales, parts), (outer, (g,)) = "w13", stacked_fp4(), floats("F32", 1, 3, [3])
    if version == 1:
        stored = {".scale": scales, ".scale2": outer, ".input_amax": filled("F32", [1])}
    else:
        stored = {"_scale": scales, "_amax": outer}
        stored["_outer_scale_denominator"] = filled("F32", [1], 2688)

    def value(e, r, c):
        q, block = parts(e, r, c)
        return q * f32(block * g[e]) if version == 1 else q * block * f32(g[e] / 2688)

    stored = {name: codes} | {name + ending: part for ending, part in stored.items()}
    return Layout(stored, {name: dense([3, 5, 32], value)}, {})


def stacked_nvfp4():
    name, (codes, scales, parts) = "mlp.experts.gate_up_proj", stacked_fp4()
    g = [3.0, 5.0, 7.0]
    stored = {
        f"{name}.weight_packed": codes,
        f"{name}.weight_scale": scales,
        f"{name}.weight_global_scale": tensor("F32", [3, 2], [x for x in g for _ in "gu"]),
    }
    values = dense([3, 5, 32], lambda e, r, c: parts(e, r, c)[0] * f32(parts(e, r, c)[1] / g[e]))
    config = compressed_tensors("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)
    return Layout(stored, {name: values}, config)


def stacked_integers(nested):
    name, q, (scales, s) = (
        "mlp.experts.down_proj",
        integers(8, 64, 16),
        floats("BF16", 8, 2, [2, 4, 2]),
    )
    stem = f"{name}.weight" if nested else name
    stored = {f"{stem}_packed": along_rows(q, 4, shape=[2, 4, 8]), f"{stem}_scale": scales}
    if nested:
        stored[f"{stem}_shape"] = tensor("I64", [2, 2], [4, 64, 4, 64])
    values = dense([2, 4, 64], lambda e, r, c: (q[4 * e + r][c] - 8) * s[4 * e + r][c // 32])
    config = compressed_tensors(
        "pack-quantized", num_bits=4, type="int", symmetric=True, strategy="group", group_size=32
    )
    return Layout(stored, {name: values}, config)


def mxfp4_with_float_scales():
    q, b = integers(5, 64, 16), integers(5, 2, 10, -10)
    scales = tensor("BF16", [5, 2], (2.0**x for row in b for x in row))
    return module(
        {"weight": along_rows(q, 4, "I8"), "weight_scale_inv": scales},
        dense([5, 64], lambda r, c: math.ldexp(E2M1[q[r][c]], b[r][c // 32])),
        quantized_by("fp8", store_dtype="mxfp4"),
    )


def quark_e5m3():
    """Every scale but 255, which is NaN."""
    q, b = integers(85, 48, 16), [[3 * r + c for c in range(3)] for r in range(85)]

    def scale(byte):
        exponent, mantissa = divmod(byte, 8)
        return math.ldexp(8 + mantissa, exponent - 18) if exponent else math.ldexp(mantissa, -17)

    return module(
        {"weight": along_rows(q, 4, "U8"), "weight_scale": words("U8", b)},
        dense([85, 48], lambda r, c: E2M1[q[r][c]] * scale(b[r][c // 16])),
        quark({"dtype": "fp4", "scale_format": "e5m3", "group_size": 16}),
    )


def quark_columns():
    (weight, q), (scales, (s,)) = fp8_matrix(9, 9), floats("F32", 1, 9, [9])
    return module(
        {"weight": weight, "weight_scale": scales},
        dense([9, 9], lambda r, c: q[r][c] * s[c]),
        quark({"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 1}),
    )


def dialect_layouts():
    blockwise = {"format": "float8_e4m3fn_blockwise"}
    stages = [{"dtype": "fp4", "group_size": 16}, {"dtype": "fp8_e4m3", "is_scale_quant": True}]
    return {
        "GPTQModel FP8 tensor": inverse_fp8((12, 20), []),
        "GPTQModel FP8 rows": inverse_fp8((1, 20), [12]),
        "GPTQModel FP8 blocks": inverse_fp8((4, 8), weight_block_size=[4, 8]),
        "split table": split_table(),
        "MiMo qkv_proj": mimo_fused(),
        "MiMo k_proj and v_proj": mimo_keys_and_values(),
        "ComfyUI rows": comfy_fp8({"format": "float8_e4m3fn_rowwise"}, (1, 16), [16]),
        "ComfyUI blocks": comfy_fp8(blockwise | {"group_size": 4}, (4, 4)),
        "ComfyUI old blocks": comfy_fp8(blockwise | {"params": {"group_size": 8}}, (8, 8)),
        "ComfyUI rows, labelled blocks": comfy_fp8(blockwise | {"group_size": 5}, (1, 16), [16]),
        "ComfyUI padded": comfy_padded(),
        **comfy_integer_layouts(),
        "NVFP4 in groups of 32": nvfp4(modelopt(group_size=32), n=6, group=32),
        "SGLang high first": nvfp4(modelopt(swap_weight_nibbles=True), high_first=True),
        "SGLang packed qkv": nvfp4(modelopt(checkpoint_uses_packed_qkv=True), high_first=True),
        "SGLang tiled": nvfp4(modelopt(checkpoint_weight_scale_layout="swizzled"), tiled=True),
        "Inkling": inkling(1),
        "Inkling 2": inkling(2),
        "stacked NVFP4": stacked_nvfp4(),
        "stacked integers, flat": stacked_integers(nested=False),
        "stacked integers, nested": stacked_integers(nested=True),
        "MXFP4 with float scales": mxfp4_with_float_scales(),
        "Quark E5M3": quark_e5m3(),
        "Quark columns": quark_columns(),
        "Quark NVFP4": nvfp4(quark(stages), n=6),
        "EXL2 head padded by 40 rows": exl2(vocabulary=24),
    }
