"""Asks the safetensors package for every shape in a folder: list_shapes.py FOLDER"""

import sys
from pathlib import Path

from safetensors import safe_open


def list_shapes(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            for name in file.keys():
                file.get_slice(name).get_shape()


if __name__ == "__main__":
    list_shapes(Path(sys.argv[1]))
