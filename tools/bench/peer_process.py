"""Starts peers.py and talks to it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import BUILD, Run, remove

WORK = BUILD / "bench"

# Kept apart, and without dependencies: those would replace the environment's CPU-only torch.
GPTQMODEL = (
    *("gptqmodel==7.7.0", "defuser==0.0.28", "device-smi==0.5.7", "logbar==0.4.15"),
    *("pypcre==0.6.4", "threadpoolctl==3.8.0", "tokenicer==0.0.14", "torchao==0.18.0"),
)


def install_gptqmodel() -> Path:
    folder = WORK / "gptqmodel"
    record = folder / ".packages"
    if not record.exists() or record.read_text() != " ".join(GPTQMODEL):
        remove(folder)
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--root-user-action=ignore",
        ]
        subprocess.run([*pip, "--target", str(folder), *GPTQMODEL], check=True)
        record.write_text(" ".join(GPTQMODEL))
    return folder


class PeerProcess:
    """Ready once constructed: the peer has warmed up and found its best settings."""

    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self.process = process
        self.log = log
        self.title = str(self.answer())

    def answer(self) -> Any:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"the peer failed; see {self.log}")
        return json.loads(line)

    def ask(self, request: str) -> Any:
        print(request, file=self.process.stdin, flush=True)
        return self.answer()

    def convert(self) -> Run:
        return Run(**self.ask("run"))

    def compare(self, ours: Path) -> str:
        return str(self.ask(f"compare {ours}"))


@contextmanager
def start_peer(name: str, source: Path, output: Path) -> Iterator[PeerProcess]:
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(WORK / "inductor")}
    if name == "gptq":
        environment["PYTHONPATH"] = str(install_gptqmodel())
    log = WORK / f"{name}.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [sys.executable, Path(__file__).with_name("peers.py"), name, source, output],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment,
            cwd=WORK,
            text=True,
        ) as process,
    ):
        yield PeerProcess(process, log)
