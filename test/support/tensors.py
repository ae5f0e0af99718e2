"""Reads and writes safetensors files and their number types, with the standard library alone."""

import json
import math
import struct
from pathlib import Path
from typing import NamedTuple

STRUCT_CODES = {
    "U8": "B",
    "I8": "b",
    "I16": "h",
    "I32": "i",
    "U32": "I",
    "I64": "q",
    "U64": "Q",
    "F16": "e",
    "F32": "f",
    "F64": "d",
}


class Tensor(NamedTuple):
    dtype: str
    shape: list
    data: bytes

    def values(self):
        if self.dtype == "BF16":
            return [from_bits(half << 16) for (half,) in struct.iter_unpack("<H", self.data)]
        return [value for (value,) in struct.iter_unpack("<" + STRUCT_CODES[self.dtype], self.data)]


def from_bits(bits):
    return struct.unpack("<f", struct.pack("<I", bits))[0]


def f32(value):
    """A double has room for the exact product of two floats, so f32(a * b) is F32 arithmetic."""
    return struct.unpack("<f", struct.pack("<f", value))[0]


def f16(value):
    return struct.unpack("<e", struct.pack("<e", value))[0]


def tensor(dtype, shape, values):
    """Floats are rounded to nearest-even."""
    values = list(values)
    assert len(values) == math.prod(shape)
    if dtype == "BF16":
        words = struct.unpack(f"<{len(values)}I", struct.pack(f"<{len(values)}f", *values))
        values = [(word + 0x7FFF + (word >> 16 & 1)) >> 16 for word in words]
    code = "H" if dtype == "BF16" else STRUCT_CODES[dtype]
    return Tensor(dtype, list(shape), struct.pack(f"<{len(values)}{code}", *values))


def filled(dtype, shape, value=1):
    return Tensor(dtype, list(shape), tensor(dtype, [], [value]).data * math.prod(shape))


def frame(header, data=b""):
    """A file with this header, an object or its text, whether or not it is valid."""
    if not isinstance(header, bytes):
        header = (header if isinstance(header, str) else json.dumps(header)).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header + data


def encode(tensors, metadata=None):
    header = {"__metadata__": {"format": "pt"} if metadata is None else metadata}
    offset = 0
    for name, (dtype, shape, data) in tensors.items():
        span = [offset, offset + len(data)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        offset += len(data)
    return frame(header, b"".join(entry.data for entry in tensors.values()))


def read_header(path):
    """The header, and the offset at which the data starts."""
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return json.loads(file.read(length)), 8 + length


def load(path):
    """The tensors of a file, or of all the shards in a folder."""
    path = Path(path)
    if path.is_dir():
        return {k: v for file in sorted(path.glob("*.safetensors")) for k, v in load(file).items()}
    header, start = read_header(path)
    header.pop("__metadata__", None)
    data = path.read_bytes()[start:]
    return {
        name: Tensor(entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }
