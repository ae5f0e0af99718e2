"""What pip and uv call to build the wheel (PEP 517)."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from portable import GLIBC, ROOT, build_portable

VERSION = re.findall(r"^ *version: '(.*)',$", (ROOT / "meson.build").read_text(), re.MULTILINE)[0]
NAME = f"unquant-{VERSION}"
TAG = f"py3-none-manylinux_{GLIBC.replace('.', '_')}_{platform.machine()}"

METADATA = f"""\
Metadata-Version: 2.4
Name: unquant
Version: {VERSION}
Summary: Convert quantized checkpoints to dense safetensors, and check them before a release
License-Expression: Apache-2.0
Requires-Python: >=3.10
Description-Content-Type: text/markdown

"""

WHEEL = f"""\
Wheel-Version: 1.0
Generator: unquant
Root-Is-Purelib: false
Tag: {TAG}
"""


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    about = Path(metadata_directory, f"{NAME}.dist-info")
    about.mkdir()
    (about / "METADATA").write_bytes(METADATA.encode() + (ROOT / "README.md").read_bytes())
    (about / "WHEEL").write_text(WHEEL)
    return about.name


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    """Installers put `data` under their prefix and `scripts` in its bin, so the tree is kept."""
    with TemporaryDirectory() as scratch:
        data = Path(scratch, f"{NAME}.data")
        shutil.copytree(build_portable(), data / "data")
        (data / "data/bin").rename(data / "scripts")
        compiled = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / "tools/module/unquant", Path(scratch, "unquant"), ignore=compiled)
        prepare_metadata_for_build_wheel(scratch)
        pack = [sys.executable, "-m", "wheel", "pack", "--dest-dir", wheel_directory, scratch]
        subprocess.run(pack, check=True)
    return f"{NAME}-{TAG}.whl"


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    """Of the last commit."""
    archive = Path(sdist_directory, f"{NAME}.tar.gz").resolve()
    about = f"--add-virtual-file={NAME}/PKG-INFO:{METADATA}"
    command = ["git", "archive", f"--prefix={NAME}/", about, f"--output={archive}", "HEAD"]
    subprocess.run(command, cwd=ROOT, check=True)
    return archive.name
