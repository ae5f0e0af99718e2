#!/usr/bin/env python3
"""Writes data/schemas.txt: the tensors that each model class wants.

tools/python tools/schemas/main.py            the whole table, in about two minutes
tools/python tools/schemas/main.py CLASS...   prints the rows that these classes need
"""

import argparse
import inspect
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # Some config classes fetch their defaults.

import diffusers
import transformers
from library import AUTO_CLASSES, first_of
from rows import Row, about_row, config_row, diffusers_rows, encoded, model_row, renaming_row
from transformers import CONFIG_MAPPING, PreTrainedConfig

TABLE = Path(__file__).resolve().parents[2] / "data" / "schemas.txt"


def auto_classes() -> dict[str, dict[str, str]]:
    """For each auto class, the name of the class that it builds for each model_type."""
    return {
        name: {key: first_of(each) for key, each in auto._model_mapping._model_mapping.items()}
        for name, auto in AUTO_CLASSES.items()
    }


def all_classes() -> list[str]:
    """Every public name that may be that of a model class."""
    names = [
        name
        for name, module in transformers._class_to_module.items()
        if ".modeling_" in module and "pretrained" not in name.lower()
    ]
    # Transformer2DModel is left out, since its loader chooses another class by the config.
    names += [
        f"diffusers.{name}"
        for name, module in diffusers.models._class_to_module.items()
        if module.startswith("transformers.") and name != "Transformer2DModel"
    ]
    return sorted(names)


def class_named(name: str) -> Any:
    library = diffusers if name.startswith("diffusers.") else transformers
    return getattr(library, name.removeprefix("diffusers."), None)


def rows_for(class_names: Iterable[str]) -> dict[str, Row]:
    """The rows of these model classes, and all that those refer to by name."""
    rows: dict[str, Row] = {}
    autos = auto_classes()
    pending: list[Any] = ["legacy", *filter(inspect.isclass, map(class_named, class_names))]
    done = set()
    while pending:
        wanted = pending.pop()
        if wanted is None or wanted in done:
            continue
        done.add(wanted)
        logging.getLogger("tracer").debug("%s", wanted)
        if isinstance(wanted, str):
            rows[f"renaming {wanted}"] = renaming_row(wanted)
        elif issubclass(wanted, PreTrainedConfig):
            rows[f"config {wanted.__name__}"] = config_row(wanted)
            pending += wanted.sub_configs.values()
            if wanted.model_type in CONFIG_MAPPING:
                rows[f"type {wanted.model_type}"] = type_row(wanted.model_type, autos)
        elif issubclass(wanted, diffusers.ModelMixin):
            rows |= diffusers_rows(wanted)
        # A class that needs a library which is not installed is a placeholder with no config.
        elif issubclass(wanted, transformers.PreTrainedModel) and wanted.config_class:
            rows[f"model {wanted.__name__}"], needs = model_row(wanted)
            pending += [*needs, wanted.config_class]
    return rows


def type_row(model_type: str, autos: dict[str, dict[str, str]]) -> Row:
    classes = {auto: table[model_type] for auto, table in autos.items() if model_type in table}
    return {"config": CONFIG_MAPPING[model_type].__name__, "classes": classes}


def whole_table() -> dict[str, Row]:
    rows = rows_for(all_classes())
    autos = auto_classes()
    for model_type, config_class in CONFIG_MAPPING.items():
        rows[f"type {model_type}"] = type_row(model_type, autos)
        if (key := f"config {config_class.__name__}") not in rows:
            rows[key] = config_row(config_class)
    rows["about table"] = about_row()
    return rows


def lines(rows: dict[str, Row]) -> list[str]:
    """They are sorted, so that the program can find a row by bisection."""
    compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
    return sorted(f"{key} {compact.encode(encoded(row))}\n" for key, row in rows.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("classes", nargs="*", metavar="CLASS")
    parser.add_argument("--verbose", action="store_true", help="list the code that is not followed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    logging.basicConfig(format="%(message)s", force=True)
    logging.getLogger("tracer").setLevel(logging.DEBUG if options.verbose else logging.ERROR)
    sys.setrecursionlimit(20_000)
    if options.classes:
        sys.stdout.writelines(lines(rows_for(options.classes)))
    else:
        TABLE.write_text("".join(lines(whole_table())), encoding="utf-8")


if __name__ == "__main__":
    main()
