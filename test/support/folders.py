"""Makes checkpoint folders from dictionaries, and reads folders back into them."""

import json
from pathlib import Path

from support.tensors import encode

INDEX = "model.safetensors.index.json"


def write_files(folder, files):
    """Bytes and text are written as they are; anything else as tensors or JSON, by the name."""
    for name, content in files.items():
        if not isinstance(content, (bytes, str)):
            content = encode(content) if name.endswith(".safetensors") else json.dumps(content)
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(folder)


def shard_name(number, count, stem="model"):
    return f"{stem}-{number:05}-of-{count:05}.safetensors"


def sharded(*shards):
    """Numbered shards with these tensors, and a true index."""
    files = {shard_name(i, len(shards)): shard for i, shard in enumerate(shards, 1)}
    total = sum(len(tensor.data) for shard in shards for tensor in shard.values())
    weight_map = {name: file for file, shard in files.items() for name in shard}
    return files | {INDEX: {"metadata": {"total_size": total}, "weight_map": weight_map}}


def contents(folder):
    """Each file's bytes by relative path. An empty folder shows too, as None."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in Path(folder).rglob("*")
        if path.is_file() or not any(path.iterdir())
    }


def identities(folder):
    """What changes when a file is written again, even with the same bytes."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).rglob("*")}
