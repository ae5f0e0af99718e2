"""Small quantized weights, each with the values that its format's formula gives."""

import json
import math
import random
from itertools import product
from typing import NamedTuple

from cli.samples import quantized_by, raw
from support.tensors import Tensor, f16, f32, filled, from_bits, tensor

E2M1 = [sign * size for sign in (1, -1.0) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]
FP8 = {  # Mantissa bits, exponent bias, and the largest finite code.
    "F8_E4M3": (3, 7, 0x7E),
    "F8_E5M2": (2, 15, 0x7B),
    "F8_E4M3FNUZ": (3, 8, 0x7F),
    "F8_E5M2FNUZ": (2, 16, 0x7F),
}
WORD_BITS = {"U8": 8, "I8": 8, "I16": 16, "I32": 32, "U32": 32, "I64": 64}

generator = random.Random(0)


class Layout(NamedTuple):
    stored: dict
    dense: dict
    config: dict


def cdiv(a, b):
    return -(-a // b)


def dense(shape, formula):
    return tensor("F32", shape, (formula(*index) for index in product(*map(range, shape))))


def transposed(matrix):
    return [list(column) for column in zip(*matrix, strict=True)]


def integers(rows, columns, end, start=0):
    return [[generator.randrange(start, end) for _ in range(columns)] for _ in range(rows)]


def floats(dtype, rows, columns, shape=None):
    """Positive scales: the tensor, and its values as a matrix."""
    drawn = [generator.uniform(0.01, 0.5) for _ in range(rows * columns)]
    stored = tensor(dtype, [rows, columns] if shape is None else shape, drawn)
    values = stored.values()
    return stored, [values[r * columns : (r + 1) * columns] for r in range(rows)]


def stream(fields, bits, word_bits):
    """Words whose lowest bits hold the first field."""
    number = sum(field << i * bits for i, field in enumerate(fields))
    count = cdiv(len(fields) * bits, word_bits)
    return [number >> i * word_bits & (1 << word_bits) - 1 for i in range(count)]


def words(dtype, matrix, shape=None):
    size = WORD_BITS.get(dtype, 8) // 8
    data = b"".join(word.to_bytes(size, "little") for row in matrix for word in row)
    return Tensor(dtype, shape or [len(matrix), len(matrix[0])], data)


def along_rows(matrix, bits, dtype="I32", shape=None):
    return words(dtype, [stream(row, bits, WORD_BITS[dtype]) for row in matrix], shape)


def down_columns(matrix, bits, dtype="I32"):
    return words(dtype, transposed(stream(c, bits, WORD_BITS[dtype]) for c in transposed(matrix)))


def high_nibble_first(matrix, shape=None):
    return words(
        "U8", [[a << 4 | b for a, b in zip(r[::2], r[1::2], strict=True)] for r in matrix], shape
    )


def fp8_value(code, dtype="F8_E4M3"):
    bits, bias, _ = FP8[dtype]
    exponent, mantissa = divmod(code & 0x7F, 1 << bits)
    size = math.ldexp(mantissa + (exponent > 0 and 1 << bits), max(exponent, 1) - bias - bits)
    return -size if code & 0x80 else size


def fp8_matrix(rows, columns, dtype="F8_E4M3", shape=None):
    finite = [c for c in range(256) if c & 0x7F <= FP8[dtype][2]]
    if dtype.endswith("FNUZ"):
        finite.remove(0x80)
    codes = [generator.choices(finite, k=columns) for _ in range(rows)]
    return words(dtype, codes, shape), [[fp8_value(c, dtype) for c in row] for row in codes]


def swizzled(matrix, dtype):
    rows, columns = 128 * cdiv(len(matrix), 128), 4 * cdiv(len(matrix[0]), 4)
    flat = [0] * (rows * columns)
    for r, c in product(range(len(matrix)), range(len(matrix[0]))):
        tile = r // 128 * (columns // 4) + c // 4
        flat[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = matrix[r][c]
    return words(dtype, [flat], [rows, columns])


def module(parts, weight, config=None, prefix="p"):
    stored = {f"{prefix}.{name}": part for name, part in parts.items()}
    return Layout(stored, {f"{prefix}.weight": weight}, config or {})


def compressed_tensors(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return quantized_by("compressed-tensors", format=layout, config_groups=groups)


def scaled_fp8(scale, block, config=None, scale_shape=None, dtype="F8_E4M3", scale_dtype="F32"):
    n, k = 37, 70
    weight, q = fp8_matrix(n, k, dtype)
    grid, s = floats(scale_dtype, cdiv(n, block[0]), cdiv(k, block[1]), scale_shape)
    values = dense([n, k], lambda r, c: q[r][c] * s[r // block[0]][c // block[1]])
    return module({"weight": weight, scale: grid}, values, config)


def fused_fp8_experts():
    weight, q = fp8_matrix(3 * 10, 12, shape=[3, 10, 12])
    grid, s = floats("F32", 3 * 3, 2, [3, 3, 2])
    values = dense([3, 10, 12], lambda e, r, c: q[e * 10 + r][c] * s[e * 3 + r // 4][c // 8])
    stored = {"experts.down_proj": weight, "experts.down_proj_scale_inv": grid}
    config = quantized_by("fp8", weight_block_size=[4, 8])
    return Layout(stored, {"experts.down_proj": values}, config)


def fbgemm_experts(name, scale_shape):
    weight, q = fp8_matrix(2 * 6, 6, shape=[2, 6, 6])
    grid, s = floats("F32", 2, 6, scale_shape)
    values = dense([2, 6, 6], lambda e, r, c: q[e * 6 + r][c] * s[e][c])
    return Layout({name: weight, name + "_scale": grid}, {name: values}, quantized_by("fbgemm_fp8"))


def gpt_oss(separator):
    experts, rows, groups = 3, 37, 3
    q, b = integers(experts * rows, groups * 32, 16), integers(experts * rows, groups, 250)

    def value(e, r, c):
        return math.ldexp(E2M1[q[e * rows + r][c]], b[e * rows + r][c // 32] - 127)

    name = "mlp.experts.down_proj"
    stored = {
        f"{name}{separator}blocks": along_rows(q, 4, "U8", [experts, rows, groups, 16]),
        f"{name}{separator}scales": words("U8", b, [experts, rows, groups]),
    }
    if separator == ".":
        return Layout(stored, {name: dense([experts, rows, groups * 32], value)}, {})
    swapped = dense([experts, groups * 32, rows], lambda e, c, r: value(e, r, c))
    return Layout(stored, {name: swapped}, quantized_by("mxfp4"))


def mxfp4(weight, dtype, scale, scale_dtype, config):
    q, b = integers(5, 96, 16), integers(5, 3, 140, 100)
    values = dense([5, 96], lambda r, c: math.ldexp(E2M1[q[r][c]], b[r][c // 32] - 127))
    return module({weight: along_rows(q, 4, dtype), scale: words(scale_dtype, b)}, values, config)


def mxfp8(comfy):
    (weight, q), b = fp8_matrix(160, 160), integers(160, 5, 140, 100)
    parts = {"weight": weight, "weight_scale": swizzled(b, "U8") if comfy else words("U8", b)}
    if comfy:
        parts["comfy_quant"] = raw('{"format": "mxfp8"}\0\0')
    return module(parts, dense([160, 160], lambda r, c: math.ldexp(q[r][c], b[r][c // 32] - 127)))


def nvfp4(producer, smoothed=False):
    n, k = (128, 64) if producer == "unknown" else (144, 80)
    q, b, g = integers(n, k, 16), integers(n, k // 16, 0x7F, 1), f32(0.37)
    parts = {"weight_scale": words("F8_E4M3", b), "input_scale": filled("F32", [])}
    config = {}
    if producer == "compressed-tensors":
        parts |= {"weight_packed": along_rows(q, 4, "U8")}
        parts |= {"weight_global_scale": filled("F32", [1], g)}
        config = compressed_tensors("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)
    else:
        parts |= {"weight": along_rows(q, 4, "U8"), "weight_scale_2": filled("F32", [], g)}
    if producer == "modelopt":
        config = quantized_by("modelopt", quant_algo="NVFP4_AWQ" if smoothed else "NVFP4")
    if producer == "comfy":
        parts |= {"weight": high_nibble_first(q), "weight_scale": swizzled(b, "F8_E4M3")}
        parts["comfy_quant"] = raw('{"format": "nvfp4"}')
    smoothing = [1] * k
    if smoothed:
        parts["pre_quant_scale"], (smoothing,) = floats("BF16", 1, k, [k])

    def value(r, c):
        block = fp8_value(b[r][c // 16])
        scale = f32(block / g if producer == "compressed-tensors" else block * g)
        return f32(E2M1[q[r][c]] * scale) * smoothing[c]

    return module(parts, dense([n, k], value), config)


def exl2(vocabulary=None):
    padded, groups = 64, [(8, 32), (6, 32), (5, 64), (4, 32), (3, 32), (2, 16)]
    q, group_of, packed, table = [], [], [], []
    for g, (bits, size) in enumerate(groups):
        codes = integers(size, padded, 1 << bits)
        table += [bits, len(packed)]
        packed += transposed(stream(column, bits, 32) for column in transposed(codes))
        q += [[code - (1 << bits - 1) for code in row] for row in codes]
        group_of += [g] * size
    position = generator.sample(range(len(q)), len(q))
    nibbles = integers(len(groups), padded, 16)
    largest = tensor("F16", [len(groups)], (0.003 * 3**g for g in range(len(groups))))
    steps = [f16(value / 256) for value in largest.values()]

    def value(n, k):
        g = group_of[position[k]]
        return q[position[k]][n] * f16((nibbles[g][n] + 1) ** 2 * steps[g])

    parts = {
        "q_weight": words("I32", packed),
        "q_groups": tensor("I16", [len(table)], table),
        "q_scale": along_rows(nibbles, 4),
        "q_scale_max": largest,
        "q_invperm": tensor("I32", [len(q)], position),
    }
    values = dense([vocabulary or padded, len(q)], value)
    if vocabulary:
        return module(parts, values, {"model_type": "llama", "vocab_size": vocabulary}, "lm_head")
    return module(parts, values, {"model_type": "llama"})


def gptq(bits, version="gptq", word="I32", shuffled=False, conv1d=False):
    n, k, size = 64, 160, 64
    q, z = integers(k, n, 1 << bits), integers(cdiv(k, size), n, 1 << bits, 1)
    scales, s = floats("F16", len(z), n)
    group = [i // size for i in range(k)]
    zeros = [[zero - (version == "gptq") for zero in row] for row in z]
    parts = {
        "qweight": down_columns(q, bits, word),
        "qzeros": along_rows(zeros, bits, word),
        "scales": scales,
    }
    if shuffled:
        generator.shuffle(group)
        parts["g_idx"] = tensor("I32", [k], group)
    config = quantized_by("gptq", bits=bits, group_size=size, checkpoint_format=version, sym=False)

    def value(r, c):
        return (q[c][r] - z[group[c]][r]) * s[group[c]][r]

    if conv1d:
        values = dense([k, n], lambda c, r: value(r, c))
        return module(parts, values, config | {"model_type": "gpt2"}, "transformer.h.0.mlp.c_fc")
    return module(parts | {"bias": filled("F16", [n], 0)}, dense([n, k], value), config)


def awq(activation_scales=False):
    n, k, size = 40, 96, 32
    q, z = integers(k, n, 16), integers(k // size, n, 16)
    scales, s = floats("F16", len(z), n)
    divisors, (d,) = floats("F16", 1, k, [k]) if activation_scales else (None, [[1] * k])

    def packed(matrix):
        order = [first + i for first in range(0, n, 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
        return along_rows([[row[i] for i in order] for row in matrix], 4)

    layout = module(
        {"qweight": packed(q), "qzeros": packed(z), "scales": scales},
        dense([n, k], lambda r, c: (q[c][r] - z[c // size][r]) * s[c // size][r] / d[c]),
        quantized_by("awq", bits=4, group_size=size, version="GEMM") | {"model_type": "gpt_neox"},
        "layers.0.mlp.dense_4h_to_h",
    )
    if activation_scales:
        layout.stored["layers.0.mlp.act.scales"] = divisors
    return layout


def packed_integers(bits, symmetric=True, old_packing=False):
    n, k, size = 11, 96, 32
    q = integers(n, k, 1 << bits)
    z = [[1 << bits - 1] * 3] * n if symmetric else integers(n, 3, 1 << bits)
    scales, s = floats("BF16", n, 3)
    parts = {
        "weight_packed": along_rows(q, bits),
        "weight_scale": scales,
        "weight_shape": tensor("I64", [2], [n, k]),
    }
    if old_packing:
        each = 32 // bits
        rows = [[stream(row[i : i + each], bits, 32)[0] for i in range(0, k, each)] for row in q]
        parts["weight_packed"] = words("I32", rows)
    if not symmetric:
        parts["weight_zero_point"] = down_columns(z, bits)
    config = compressed_tensors(
        "pack-quantized",
        num_bits=bits,
        type="int",
        symmetric=symmetric,
        strategy="group",
        group_size=size,
    )
    values = dense([n, k], lambda r, c: (q[r][c] - z[r][c // size]) * s[r][c // size])
    return module(parts, values, config)


def int8(scale, factor=1, config=None):
    q = integers(7, 33, 128, -128)
    scales, s = floats("F32", 7, 1, [7] if scale == "SCB" else None)
    parts = {"weight": tensor("I8", [7, 33], (code for row in q for code in row)), scale: scales}
    return module(parts, dense([7, 33], lambda r, c: f32(q[r][c] * s[r][0]) * factor), config)


def bitsandbytes(nested=False, storage="U8"):
    """Blocks and bytes both cross the ends of rows."""
    n, k, size = 12, 45, 64
    (q,), blocks = integers(1, n * k, 16), cdiv(n * k, size)
    codebook, (book,) = floats("F32", 1, 16, [16])
    absmax, (a,) = floats("F32", 1, blocks, [blocks])
    state = {"quant_type": "nf4", "blocksize": size, "dtype": "bfloat16", "shape": [n, k]}
    parts = {"weight.quant_map": codebook, "weight.absmax": absmax}
    if nested:
        parts["weight.nested_quant_map"], (inner,) = floats("F32", 1, 256, [256])
        parts["weight.nested_absmax"], ((outer,),) = floats("F32", 1, 1, [1])
        (codes,) = integers(1, blocks, 256)
        parts["weight.absmax"] = tensor("U8", [blocks], codes)
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": f32(0.1)}
        a = [f32(f32(inner[code] * outer) + f32(0.1)) for code in codes]
    length = n * k // (2 if storage == "U8" else 4)
    parts["weight"] = high_nibble_first([q], [length, 1])._replace(dtype=storage)
    parts["weight.quant_state.bitsandbytes__nf4"] = raw(json.dumps(state))
    return module(parts, dense([n, k], lambda r, c: book[q[r * k + c]] * a[(r * k + c) // size]))


def mlx(bits, model_type="llama"):
    q = integers(5, 96, 1 << bits)
    (scales, s), (biases, b) = floats("F32", 5, 3), floats("F32", 5, 3)
    return module(
        {"weight": along_rows(q, bits, "U32"), "scales": scales, "biases": biases},
        dense([5, 96], lambda r, c: f32(q[r][c] * s[r][c // 32]) + b[r][c // 32]),
        {"model_type": model_type, "quantization": {"group_size": 32, "bits": bits}},
    )


def float_layouts():
    blocks, whole, row = quantized_by("fp8", weight_block_size=[16, 32]), (37, 70), (1, 70)
    return {
        **{dtype: scaled_fp8("weight_scale_inv", (16, 32), blocks, dtype=dtype) for dtype in FP8},
        "DeepSeek native": scaled_fp8("scale", (16, 32), blocks, scale_dtype="BF16"),
        "Mistral native": scaled_fp8("qscale_weight", row, scale_shape=[37]),
        "AutoFP8": scaled_fp8("weight_scale", whole, quantized_by("fp8"), []),
        "FBGEMM": scaled_fp8("weight_scale", row, quantized_by("fbgemm_fp8"), scale_dtype="F16"),
        "FBGEMM gate_up_proj": fbgemm_experts("experts.gate_up_proj", [2, 1, 6]),
        "FBGEMM down_proj": fbgemm_experts("experts.down_proj", [2, 6, 1]),
        "ComfyUI legacy": scaled_fp8("scale_weight", whole, scale_shape=[]),
        "compressed-tensors groups": scaled_fp8(
            "weight_scale",
            (1, 10),
            compressed_tensors(
                "float-quantized", num_bits=8, type="float", strategy="group", group_size=10
            ),
        ),
        "fused experts": fused_fp8_experts(),
        "gpt-oss original": gpt_oss("."),
        "gpt-oss transposed": gpt_oss("_"),
        "DeepSeek-V4": mxfp4("weight", "I8", "scale", "F8_E8M0", blocks | {"expert_dtype": "fp4"}),
        "Quark MXFP4": mxfp4("weight", "U8", "weight_scale", "U8", quantized_by("quark")),
        "compressed-tensors MXFP4": mxfp4(
            "weight_packed",
            "U8",
            "weight_scale",
            "U8",
            compressed_tensors("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32),
        ),
        "MXFP8": mxfp8(comfy=False),
        "ComfyUI MXFP8": mxfp8(comfy=True),
        **{f"NVFP4 {name}": nvfp4(name) for name in ("modelopt", "compressed-tensors", "comfy")},
        "pre_quant_scale": nvfp4("modelopt", smoothed=True),
    }


def integer_layouts():
    channels = compressed_tensors("int-quantized", num_bits=8, type="int", strategy="channel")
    return {
        "EXL2": exl2(),
        "EXL2 padded head": exl2(vocabulary=41),
        **{f"GPTQ {bits}-bit": gptq(bits) for bits in (2, 3, 4, 8)},
        **{f"GPTQ in {word}": gptq(4, word=word) for word in ("I8", "I16", "I64")},
        "GPTQ v2 act-order": gptq(3, "gptq_v2", shuffled=True),
        "GPTQ Conv1D": gptq(4, shuffled=True, conv1d=True),
        "AWQ": awq(),
        "AWQ act.scales": awq(activation_scales=True),
        **{f"packed {bits}-bit": packed_integers(bits) for bits in (2, 4, 5, 8)},
        **{f"old packed {bits}-bit": packed_integers(bits, old_packing=True) for bits in (3, 7)},
        "packed with zero points": packed_integers(4, symmetric=False),
        "int8 channels": int8("weight_scale", config=channels),
        "LLM.int8": int8("SCB", from_bits(0x3C010204)),
        "NF4": bitsandbytes(),
        "NF4 nested, labelled BF16": bitsandbytes(nested=True, storage="BF16"),
        **{f"MLX {bits}-bit": mlx(bits) for bits in (3, 4, 6)},
    }
