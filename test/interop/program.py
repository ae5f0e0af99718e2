"""Runs the binary under test."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("UNQUANT", ROOT / "build" / "unquant")


def run(*arguments, statuses=(0,)):
    """Returns the --json report."""
    command = [BINARY, *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, timeout=600)
    assert result.returncode in statuses, f"{command}\n{result.stdout}\n{result.stderr}"
    return json.loads(result.stdout)


def convert(source, dest, *options):
    run("convert", source, dest, "--no-sync", *options)
    return dest
