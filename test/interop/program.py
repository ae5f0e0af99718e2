"""Runs the binary under test."""

import json
import os
import socket
import subprocess
import sys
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


def run_on_two_ranks(script, root):
    """Runs one of the scripts here as the two processes of a training run."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name(script), root]
    ranks = [subprocess.Popen(command, env=shared | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
