"""Folders with all that transformers saves of a model but its values, built on the meta device."""

import copy
import json
import math
import os
import random
import struct

import torch
import transformers
from architectures import CHANGES, merged, shallow, shrunk
from program import ROOT
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

TABLE = (ROOT / "data" / "schemas.txt").read_text().splitlines()
MODELS = [line.split()[1] for line in TABLE if line.startswith("model ")]
ALL_CLASSES = [name for name in MODELS if name in transformers._class_to_module]
DIFFUSERS_CLASSES = [name.partition(".")[2] for name in MODELS if "." in name]

# The tests then take every class, and need more than an hour and much memory.
IS_LONG_RUN = bool(os.environ.get("UNQUANT_ALL_CLASSES"))

# A larger model is not given values.
MOST_VALUES = 20_000_000

# What a default config leaves unset, though its model needs it.
SEEDS = {
    "emu3": {"vocabulary_map": {}},
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "granitemoehybrid": {"mamba_d_head": "auto"},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_vl": {"text_config": {"head_dim": 16}},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"is_decoder": True},
}


def sample(classes, count, always=()):
    some = classes if IS_LONG_RUN else random.Random(count).sample(classes, count)
    return sorted({*some, *always})


def value_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def classes_of(*tables):
    names = set()
    for table in tables:
        for entry in getattr(modeling_auto, f"MODEL_{table}MAPPING_NAMES").values():
            names.update([entry] if isinstance(entry, str) else entry)
    return sorted(names)


def candidate_settings(config_class):
    """Small settings first, since a skeleton of some default configs has 50,000 tensors."""
    default = config_class().to_dict()
    changes = CHANGES.get(config_class.model_type, {}) | SEEDS.get(config_class.model_type, {})
    yield shallow(merged(shrunk(default), changes), 6)
    yield merged(shrunk(default), changes)
    yield merged(default, changes)


def on_meta_device(model_class, settings):
    config_class = model_class.config_class
    config = config_class.from_dict(copy.deepcopy(settings))
    config.architectures = [model_class.__name__]
    saved = config.to_json_string()  # Some models change their config.
    with torch.device("meta"):
        return model_class(
            config_class(**config_class._decode_special_floats(json.loads(saved)))
        ), saved


def buildable_settings(class_name):
    """None if the class needs a library, or settings, that are not at hand."""
    try:
        model_class = getattr(transformers, class_name)
        candidates = list(candidate_settings(model_class.config_class))
    except Exception:
        return None
    for settings in candidates:
        try:
            on_meta_device(model_class, settings)
        except Exception:
            continue
        return settings
    return None


def leaves(settings):
    for key, value in settings.items():
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            yield from leaves(value)
        else:
            yield settings, key


def change_setting(settings, chance):
    """Changes a number, a switch or the order of a list, and says which."""
    level, key = chance.choice(
        [
            (level, key)
            for level, key in leaves(settings)
            if key != "architectures" and isinstance(level[key], int | list | None)
        ]
    )
    value = level[key]
    if isinstance(value, bool):
        level[key] = not value
    elif isinstance(value, list):
        level[key] = chance.sample(value, len(value))
    elif value is None:
        level[key] = chance.choice([1, 2, 4, 16, True])
    else:
        level[key] = chance.choice([value * 2, value // 2, value + 1, value + 2, None])
    return f"{key}: {value} -> {level[key]}"


def save_shapes(path, shapes):
    """The file is sparse, so a model of any size costs nothing."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        if end > 0:
            # A file that ends in zeros looks like a download that was cut off.
            file.seek(end - 1, 1)
            file.write(b"\x01")


def save_skeleton(folder, class_name, settings):
    model, config = on_meta_device(getattr(transformers, class_name), settings)
    left_out = {*model.all_tied_weights_keys, *model._keys_to_ignore_on_save}
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in left_out}
    shapes = {name: t.shape for name, t in revert_weight_conversion(model, state).items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(config)
    save_shapes(folder / "model.safetensors", shapes)
    return shapes
