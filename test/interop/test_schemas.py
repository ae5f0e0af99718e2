"""The table of schemas, and the gate that reads it, with transformers' own loader as the judge."""

import copy
import inspect
import json
import math
import random
import subprocess
import sys

import diffusers
import pytest
import torch
import transformers
from program import ROOT, run
from skeletons import (
    ALL_CLASSES,
    DIFFUSERS_CLASSES,
    IS_LONG_RUN,
    MOST_VALUES,
    TABLE,
    buildable_settings,
    change_setting,
    classes_of,
    on_meta_device,
    sample,
    save_shapes,
    save_skeleton,
    value_count,
)

GENERATIVE = classes_of("FOR_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_")
OTHERS = classes_of("FOR_MASKED_LM_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_IMAGE_CLASSIFICATION_")


def errors_by_folder(folders):
    report = run("validate", *folders, statuses=(0, 1))
    errors = {folder: [] for folder in folders}
    for finding in report["findings"]:
        folder = next(each for each in folders if f"{finding['file']}/".startswith(f"{each}/"))
        errors[folder] += [finding["message"]] * (finding["severity"] == "error")
    return errors, report["sources"]


def test_the_table_is_what_the_generator_writes():
    about = json.loads(TABLE[0].removeprefix("about table "))
    assert about["transformers"] == transformers.__version__
    assert about["diffusers"] == diffusers.__version__
    assert set(GENERATIVE) - set(ALL_CLASSES) <= {
        c for c in GENERATIVE if not buildable_settings(c)
    }

    classes = sample(
        ALL_CLASSES, 40, ["Gemma4ForConditionalGeneration", "diffusers.WanTransformer3DModel"]
    )
    command = [sys.executable, ROOT / "tools" / "schemas" / "main.py", *classes]
    rows = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert len(rows) > len(classes)
    assert [row[:80] for row in set(rows) - set(TABLE)] == []


TRICKY = [
    "BigBirdPegasusForCausalLM",
    "Gemma4ForConditionalGeneration",
    "LlavaForConditionalGeneration",
    "MllamaForConditionalGeneration",
    "NemotronHForCausalLM",
    "RemBertForCausalLM",
    "SwinForImageClassification",
]


def variations(class_name, settings, count):
    """Settings with a few random changes each, for which the class can still be built."""
    chance = random.Random(class_name)
    for _ in range(count):
        changed = copy.deepcopy(settings)
        for _ in range(3):
            change_setting(changed, chance)
        try:
            model, _ = on_meta_device(getattr(transformers, class_name), changed)
        except Exception:
            continue
        if all(parameter.numel() > 0 for parameter in model.parameters()):
            yield changed


@pytest.mark.parametrize("class_name", sample(ALL_CLASSES, 30, sample(GENERATIVE, 40, TRICKY)))
def test_no_healthy_model_is_failed(tmp_path, class_name):
    settings = buildable_settings(class_name)
    if settings is None:
        pytest.skip("transformers cannot build it from its default config")
    folders = []
    for each in [settings, *variations(class_name, settings, 4)]:
        folders.append(tmp_path / str(len(folders)))
        save_skeleton(folders[-1], class_name, each)
    errors, sources = errors_by_folder(folders)
    # transformers itself cannot load all that it saves.
    model_class = getattr(transformers, class_name)
    for folder in folders:
        assert not errors[folder] or verdict_of_transformers(model_class, folder) is False, errors
    assert not errors[folders[0]]
    if class_name in TRICKY:
        (coverage,) = sources[0]["schemas"]
        assert (coverage["class"], coverage["named"], coverage["unplaced"]) == (class_name, 0, 0)


@pytest.mark.parametrize("class_name", sample(DIFFUSERS_CLASSES, 12, ["FluxTransformer2DModel"]))
def test_no_healthy_diffusers_transformer_is_failed(tmp_path, class_name):
    model_class = getattr(diffusers, class_name)
    parameters = inspect.signature(model_class).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    chance, folders = random.Random(class_name), []
    for number in range(8):
        settings = {
            k: min(v, 3) if "layers" in k and type(v) is int else v for k, v in defaults.items()
        }
        try:
            for _ in range(min(number, 3)):
                change_setting(settings, chance)
            with torch.device("meta"):
                model = model_class(**settings)
        except Exception:
            continue
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        if all(map(math.prod, shapes.values())):
            folders.append(tmp_path / str(number))
            model.save_config(folders[-1])
            save_shapes(folders[-1] / "diffusion_pytorch_model.safetensors", shapes)
    if not folders:
        pytest.skip("diffusers cannot build it from its defaults")
    errors, sources = errors_by_folder(folders)
    assert errors == {folder: [] for folder in folders}
    (coverage,) = sources[0]["schemas"]
    assert coverage["judged"] > 0
    assert coverage["named"] + coverage["unplaced"] == 0 or "Flux" not in class_name


def change_config(config, tensors, chance):
    return change_setting(config, chance)


def remove_setting(config, tensors, chance):
    key = chance.choice(sorted(config.keys() - {"architectures", "model_type"}))
    del config[key]
    return f"no {key}"


def rename_setting(config, tensors, chance):
    """Published configs often have a setting under another of its names."""
    aliases = transformers.CONFIG_MAPPING[config["model_type"]].attribute_map
    pairs = [pair for each in aliases.items() for pair in (each, each[::-1])]
    pairs = [(old, new) for old, new in pairs if type(config.get(old)) is int]
    if not pairs:
        return change_setting(config, chance)
    old, new = chance.choice(pairs)
    config[new] = chance.choice([config.pop, config.get])(old) * chance.choice([1, 2])
    return f"{old} as {new}: {config[new]}"


def change_tensor(config, tensors, chance):
    name = chance.choice(sorted(tensors))
    shape = list(tensors.pop(name))
    how, changed = chance.choice(
        [
            ("lost", {}),
            ("misspelt", {name.replace(".", "s.", 1): shape}),
            ("transposed", {name: shape[::-1]}),
            ("longer", {name: [length + 1 for length in shape[:1]] + shape[1:]}),
            ("flat", {name: [math.prod(shape)]}),
            ("unmerged", {".base_layer.".join(name.rsplit(".", 1)): shape}),
        ]
    )
    tensors |= changed
    return f"{name} {how}"


def remove_module(config, tensors, chance):
    parts = chance.choice(sorted(tensors)).split(".")
    start = ".".join(parts[: chance.randint(min(2, len(parts)), len(parts))])
    for name in [name for name in tensors if f"{name}.".startswith(f"{start}.")]:
        del tensors[name]
    return f"no {start}"


CHANGES = [
    change_config,
    change_config,
    change_config,
    remove_setting,
    rename_setting,
    change_tensor,
    change_tensor,
    remove_module,
]


def verdict_of_transformers(model_class, folder):
    """False if it raises or fills a tensor at random, and None if it leaves one out."""
    try:
        # A lost setting may give way to a default of billions of values, which the file lacks.
        config = model_class.config_class.from_pretrained(folder)
        with torch.device("meta"):
            if value_count(model_class(config)) > 4 * MOST_VALUES:
                return False
        _, report = model_class.from_pretrained(folder, output_loading_info=True)
    except Exception:
        return False
    if report["missing_keys"] or report["mismatched_keys"]:
        return False
    return None if report["unexpected_keys"] else True


def changed_folders(root, class_name, count):
    """Yields a folder with one random change, what that was, and transformers' verdict."""
    settings = buildable_settings(class_name)
    if settings is None:
        return
    model_class = getattr(transformers, class_name)
    healthy = root / class_name
    shapes = save_skeleton(healthy, class_name, settings)
    if sum(map(math.prod, shapes.values())) > MOST_VALUES:
        return
    if not verdict_of_transformers(model_class, healthy):
        return
    chance = random.Random(class_name)
    for number in range(count):
        config = json.loads((healthy / "config.json").read_text())
        tensors = dict(shapes)
        what = chance.choice(CHANGES)(config, tensors, chance)
        folder = root / f"{class_name}-{number}"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_shapes(folder / "model.safetensors", tensors)
        yield folder, f"{class_name}: {what}", verdict_of_transformers(model_class, folder)


def test_the_gate_agrees_with_from_pretrained(tmp_path):
    broken, missed, failed = 0, [], []
    # Misses cluster in a few classes, so a short run takes fewer changes and not fewer classes.
    for class_name in sorted({*GENERATIVE, *OTHERS}):
        cases = list(changed_folders(tmp_path, class_name, 16 if IS_LONG_RUN else 3))
        errors = errors_by_folder([folder for folder, _, _ in cases])[0] if cases else {}
        for folder, what, loads in cases:
            broken += loads is False
            missed += [what] * (loads is False and not errors[folder])
            failed += [(what, errors[folder])] * bool(loads and errors[folder])
    print(f"{broken} folders do not load, and the gate misses these:", *missed, sep="\n")
    assert failed == []
    assert broken > 200 and len(missed) <= 0.02 * broken
