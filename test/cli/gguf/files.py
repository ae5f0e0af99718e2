"""Writes GGUF files, sound or not, with a few block types and their values; and reads them back."""

import io
import math
import random
import struct
from typing import NamedTuple

from support.tensors import f16, f32, tensor

PLAIN = {"F32": 0, "F16": 1, "I8": 24, "I16": 25, "I32": 26, "I64": 27, "F64": 28, "BF16": 30}
SCALARS = {code: number for number, code in enumerate("BbHhIif?__Qqd")}
STRING, ARRAY = 8, 9
E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]


class Stored(NamedTuple):
    type: int
    shape: list
    data: bytes
    values: list = ()
    offset: int | None = None  # What the header says, if not where the data is.


def string(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(data)) + data


class Value(NamedTuple):
    """A key's type and value, as they are stored."""

    data: bytes


def scalar(code, number):
    return Value(struct.pack(f"<I{code}", SCALARS[code], number))


def array(code, items):
    return Value(struct.pack(f"<IIQ{len(items)}{code}", ARRAY, SCALARS[code], len(items), *items))


def strings(items):
    return Value(struct.pack("<IIQ", ARRAY, STRING, len(items)) + b"".join(map(string, items)))


def encode_value(value):
    if isinstance(value, (str, bytes)):
        return struct.pack("<I", STRING) + string(value)
    return (scalar("I", value) if isinstance(value, int) else value).data


def pairs(entries):
    return list(entries.items() if isinstance(entries, dict) else entries)


def gguf(tensors, keys=(), version=3, alignment=32):
    """Both are dictionaries, or lists of pairs where a name must come twice."""
    tensors, keys = pairs(tensors), pairs(keys)
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    header += b"".join(string(key) + encode_value(value) for key, value in keys)
    data = b""
    for name, stored in tensors:
        rank = len(stored.shape)
        offset = len(data) if stored.offset is None else stored.offset
        header += string(name)
        header += struct.pack(f"<I{rank}QIQ", rank, *stored.shape[::-1], stored.type, offset)
        data += stored.data + bytes(-len(stored.data) % alignment)
    return header + bytes(-len(header) % alignment) + data


def split(parts, keys=(), stem="m", edit=lambda number, own: own):
    """Files as llama-gguf-split writes them. `edit` may change the keys of each."""
    files = {}
    for number, tensors in enumerate(parts, 1):
        own = {
            "split.no": scalar("H", number - 1),
            "split.count": scalar("H", len(parts)),
            "split.tensors.count": scalar("i", sum(map(len, parts))),
        }
        name = f"{stem}-{number:05}-of-{len(parts):05}.gguf"
        files[name] = gguf(tensors, dict(keys if number == 1 else ()) | edit(number, own))
    return files


def parse(data):
    """The keys and the tensors of a sound file. A tensor's data ends with its padding."""
    stream = io.BytesIO(data)

    def number(code):
        return struct.unpack(f"<{code}", stream.read(struct.calcsize(code)))[0]

    def value(kind):
        if kind == STRING:
            return stream.read(number("Q")).decode()
        if kind == ARRAY:
            kind, count = number("I"), number("Q")
            return [value(kind) for _ in range(count)]
        return number("BbHhIif?__Qqd"[kind])

    assert (stream.read(4), number("I")) == (b"GGUF", 3)
    tensor_count, key_count = number("Q"), number("Q")
    keys = {value(STRING): value(number("I")) for _ in range(key_count)}
    entries = [
        (value(STRING), [number("Q") for _ in range(number("I"))][::-1], number("I"), number("Q"))
        for _ in range(tensor_count)
    ]
    data = data[stream.tell() + -stream.tell() % keys.get("general.alignment", 32) :]
    ends = [offset for *_, offset in entries[1:]] + [len(data)]
    return keys, {
        name: Stored(kind, shape, data[offset:end])
        for (name, shape, kind, offset), end in zip(entries, ends, strict=True)
    }


def plain(dtype, shape, seed=0):
    chance = random.Random(seed)
    draw = (lambda: chance.randrange(-99, 99)) if dtype[0] == "I" else lambda: chance.gauss(0, 1)
    dense = tensor(dtype, shape, (draw() for _ in range(math.prod(shape))))
    return Stored(PLAIN[dtype], list(shape), dense.data, dense.values())


def fields(data, bits):
    return [byte >> shift & (1 << bits) - 1 for byte in data for shift in range(0, 8, bits)]


def halves(data):
    """The low nibbles, and then the high ones."""
    return fields(data, 4)[::2] + fields(data, 4)[1::2]


def with_one_scale(size, codes_of):
    def block(chance, _):
        scale, data = f16(chance.uniform(-0.1, 0.1)), chance.randbytes(size)
        return struct.pack("<e", scale) + data, [code * scale for code in codes_of(data)]

    return block


def mxfp4_block(chance, _):
    exponent, data = chance.randrange(118, 130), chance.randbytes(16)
    return bytes([exponent]) + data, [E2M1[code] * 2.0 ** (exponent - 127) for code in halves(data)]


def nvfp4_block(chance, global_scale):
    scales, data, values = [chance.randrange(8, 127) for _ in range(4)], chance.randbytes(32), []
    for i, byte in enumerate(scales):
        scale = f32((8 + byte % 8) * 2.0 ** (byte // 8 - 10) * global_scale)
        values += [f32(E2M1[code] * scale) for code in halves(data[8 * i : 8 * i + 8])]
    return bytes(scales) + data, values


BLOCKS = {
    "Q8_0": (8, with_one_scale(32, lambda data: struct.unpack("32b", data))),
    "Q4_0": (2, with_one_scale(16, lambda data: [code - 8 for code in halves(data)])),
    "Q1_0": (41, with_one_scale(16, lambda data: [2 * bit - 1 for bit in fields(data, 1)])),
    "Q2_0": (42, with_one_scale(16, lambda data: [code - 1 for code in fields(data, 2)])),
    "MXFP4": (39, mxfp4_block),
    "NVFP4": (40, nvfp4_block),
}


def stored(kind, shape, seed=0, global_scales=(1,)):
    """Of any type above. Each global scale serves an equal share of NVFP4 values."""
    if kind in PLAIN:
        return plain(kind, shape, seed)
    (number, block), chance, count = BLOCKS[kind], random.Random(seed), math.prod(shape)
    data, values = [], []
    while len(values) < count:
        more_data, more = block(chance, global_scales[len(values) * len(global_scales) // count])
        data.append(more_data)
        values += more
    return Stored(number, list(shape), b"".join(data), values)


def dense(dtype, source, shape=None):
    return tensor(dtype, source.shape if shape is None else shape, source.values)
