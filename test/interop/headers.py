"""Random safetensors files, sound and damaged."""

import json
import math
import re
import struct

BITS = {
    "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "BOOL": 8, "U8": 8, "I8": 8, "F8_E5M2": 8, "F8_E4M3": 8,
    "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "I16": 16, "U16": 16, "F16": 16, "BF16": 16,
    "I32": 32, "U32": 32, "F32": 32, "C64": 64, "F64": 64, "I64": 64, "U64": 64,
}  # fmt: skip
NAMES = ["a", "b.c", "", " ", "é", "\U0001f600", 'q"uote', "back\\slash", "nul\0", "x" * 300]
VALUES = [
    "null", "true", "0", "1", "-1", "-0", "1.0", "1e1", "01", "+1", "0x1", "NaN", "1e999", '"1"',
    '""', "[]", "{}", "[0]", "[0,0]", "[0,0,0]", "[[1]]", '{"a":"b"}', '{"a":1,"a":2}',
    '"f32"', '"F8_E4M3FN"', '{"F32":null}', r'"\u0046\u0033\u0032"', r'"\ud800"', r'"\x"',
    str(2**32), str(2**61), str(2**63), str(2**64 - 1), str(2**64), "[" * 200 + "]" * 200,
    f"[0,{2**63},4]", f"[{2**63},4,0]", str([1] * 65),
]  # fmt: skip
PADDING = [b" ", b"\t\r\n", b"\0", b"\f", b"\xef\xbb\xbf", b"\xc2\xa0", b"{}", b",", b"//"]


def sound_parts(random, dtypes=tuple(BITS)):
    """A header, as a dict, and its data."""
    entries, size = [], 0
    for name in random.sample(NAMES, random.randrange(5)):
        dtype = random.choice(dtypes)
        shape = [random.choice([0, 1, 1, 2, 3, 4]) for _ in range(random.randrange(4))]
        if math.prod(shape) * BITS[dtype] % 8:
            shape.append(4)
        end = size + math.prod(shape) * BITS[dtype] // 8
        fields = [("dtype", dtype), ("shape", shape), ("data_offsets", [size, end])]
        entries.append((name, dict(random.sample(fields, 3))))
        size = end
    if random.random() < 0.7:
        entries.append(("__metadata__", random.choice([None, {}, {"format": "pt", "é": "\n"}])))
    random.shuffle(entries)
    return dict(entries), random.randbytes(size)


def spell(random, header):
    indent = random.choice([None, None, 1, "\t"])
    return json.dumps(header, indent=indent, ensure_ascii=random.random() < 0.5).encode()


def assemble(text, data):
    return struct.pack("<Q", len(text)) + text + data


def sound_file(random, dtypes=tuple(BITS)):
    header, data = sound_parts(random, dtypes)
    return assemble(spell(random, header) + b" " * random.randrange(8), data)


def change_a_field(random, header, data):
    entries = [entry for entry in header.values() if entry]
    if entries:
        entry = random.choice(entries)
        entry[random.choice([*entry, "extra"])] = "HERE"
    text = spell(random, header).replace(b'"HERE"', random.choice(VALUES).encode())
    return assemble(text, data)


def reshape_an_entry(random, header, data):
    name = random.choice([*header, "new"])
    entry = header.get(name) or {}
    as_list = [entry.get(key) for key in ("dtype", "shape", "data_offsets")]
    header[name] = random.choice([as_list, dict(list(entry.items())[1:]), None, "text"])
    return assemble(spell(random, header), data)


def change_a_number(random, header, data):
    text = spell(random, header)
    numbers = list(re.finditer(rb"(?<=[\s\[])\d+", text))
    if numbers:
        found = random.choice(numbers)
        new = random.choice([int(found[0]) + random.choice([-1, 1, 8]), random.choice(VALUES)])
        text = text[: found.start()] + str(new).encode() + text[found.end() :]
    return assemble(text, data)


def move_a_tensor(random, header, data):
    ranges = [entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"]
    step = random.choice([-4, -1, 1, 4])
    if ranges:
        offsets = random.choice(ranges)
        offsets[:] = [offset + step for offset in offsets]
    return assemble(spell(random, header), data + bytes(random.choice([0, abs(step)])))


def repeat_a_key(random, header, data):
    objects = [value for value in (header, *header.values()) if value]
    if not objects:
        return assemble(b'{"__metadata__":{},"__metadata__":{}}', data)
    parent = random.choice(objects)
    key = random.choice(list(parent))
    parent["HERE"] = parent[key]
    return assemble(spell(random, header).replace(b'"HERE"', json.dumps(key).encode()), data)


def pad(random, header, data):
    text, padding = spell(random, header), random.choice(PADDING)
    return assemble(random.choice([padding + text, text + padding]), data)


def change_a_byte(random, header, data):
    text = spell(random, header)
    place = random.randrange(len(text))
    new = random.choice([b"", random.randbytes(1), bytes([random.choice(b'{}[]",:\\ 0-.e')])])
    return assemble(text[:place] + new + text[place + random.randrange(2) :], data)


def change_the_length(random, header, data):
    text = spell(random, header) + b"  "
    length = random.choice([0, len(text) - 1, len(text) + 1, 100_000_001, 2**63, 2**64 - 1])
    return struct.pack("<Q", length) + text + data


def resize_the_file(random, header, data):
    whole = assemble(spell(random, header), data)
    return random.choice([whole[: random.randrange(len(whole))], whole[:-1], whole + b"\0"])


MUTATIONS = [
    change_a_field,
    reshape_an_entry,
    change_a_number,
    move_a_tensor,
    repeat_a_key,
    pad,
    change_a_byte,
    change_the_length,
    resize_the_file,
]
