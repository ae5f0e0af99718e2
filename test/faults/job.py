"""A small conversion that a test can fail, kill or pause at any of its file operations."""

import os
import random
import re
import shutil
import signal
from pathlib import Path
from typing import NamedTuple

from support.folders import INDEX, contents, identities, sharded, write_files
from support.program import ROOT, Outcome, ProgramTest, start
from support.tensors import Tensor, filled

FAULTS = Path(os.environ.get("UNQUANT_FAULTS", ROOT / "build/test/faults/libfaults.so")).resolve()
SHARDS = 3
RANDOM = re.compile(r"(-\d+-)?[0-9a-f]{8,}")  # A writer's process, and any unique text.


class Operation(NamedTuple):
    number: int
    name: str
    path: str


def model(seed, size=64, scales=(0.5,) * SHARDS):
    """One FP8 matrix in each shard. No two seeds share a file but the index."""
    generator = random.Random(seed)
    finite = bytes(code % 0x7F for code in range(256))
    shards = [
        {
            f"layers.{i}.weight_scale": filled("F32", [], scale),
            f"layers.{i}.weight": Tensor(
                "F8_E4M3", [size, size], generator.randbytes(size * size).translate(finite)
            ),
        }
        for i, scale in enumerate(scales)
    ]
    config = {"seed": seed, "quantization_config": {"quant_method": "fp8"}}
    return sharded(*shards) | {"config.json": config, "tokenizer.json": {"seed": seed}}


def visible(files):
    return {k: v for k, v in files.items() if not any(p[0] == "." for p in Path(k).parts)}


def stands_still(process):
    """Waits until the process is stopped, or has ended."""
    event = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    return event.si_code == os.CLD_STOPPED


class JobTest(ProgramTest):
    """`self.target` is a folder that holds DEST; `self.new` is what an undisturbed run leaves."""

    def setUp(self):
        super().setUp()
        self.root = self.folder()
        self.source = self.root / "source"
        self.target = self.root / "target"
        self.log = self.scratch / "operations.log"
        self.prepare()

    def prepare(self, files=None, dest="dense", flags=("--max-shard-size", "8KiB"), old=None):
        """Defines the job, and learns its operations. `old` is what it has to overwrite."""
        shutil.rmtree(self.source, ignore_errors=True)
        write_files(self.source, files or model(1))
        self.dest = self.target / dest
        self.flags = ["--threads", 1, "--device", "cpu", *flags] + (["--overwrite"] if old else [])
        self.old = old or {}
        self.reset()
        self.assert_succeeds(self.start())
        self.operations = self.logged()
        self.new = contents(self.target)
        self.assertEqual(self.new, visible(self.new))
        self.assertTrue(self.operations, "the fault library was not loaded")
        self.reset()

    def prepare_overwrite(self, old_shard_size="8KiB", **job):
        earlier = self.folder({"dense/notes.txt": "not ours"})
        source = self.folder(model(2))
        self.unquant(
            "convert",
            source,
            earlier / job.get("dest", "dense"),
            "--max-shard-size",
            old_shard_size,
        )
        self.prepare(old=contents(earlier), **job)

    def reset(self):
        shutil.rmtree(self.target, ignore_errors=True)
        self.target.mkdir()
        write_files(self.target, self.old)

    def environment(self):
        return {"LD_PRELOAD": str(FAULTS), "FAULT_ROOT": str(self.root)}

    def start(self, *flags, action="", at=None, report=("--json",)):
        self.log.unlink(missing_ok=True)
        env = self.environment() | {
            "FAULT_LOG": str(self.log),
            "FAULT_ACTION": action,
            "FAULT_AT": str(at.number if at else 0),
        }
        process = start("convert", self.source, self.dest, *report, *self.flags, *flags, env=env)
        self.addCleanup(process.kill)
        return process

    def logged(self):
        """The operations of the last run."""
        lines = self.log.read_text().splitlines()
        return [Operation(number, *line.split(" ", 1)) for number, line in enumerate(lines, 1)]

    def last(self, name, path_part):
        return [op for op in self.operations if op.name == name and path_part in op.path][-1]

    def in_shard(self, index=SHARDS - 1):
        """The last write to a shard. A scratch file's name starts with its place in the plan."""
        return self.last("pwrite", f"/{index}.")

    def crash(self, at, *flags):
        outcome = Outcome(self.start(*flags, action="SIGKILL", at=at))
        self.assertEqual(outcome.status, -signal.SIGKILL, outcome)

    def pause(self, at, *flags):
        process = self.start(*flags, action="SIGSTOP", at=at)
        self.assertTrue(stands_still(process))
        return process

    def resume(self, process):
        process.send_signal(signal.SIGCONT)
        return process

    def leaves_a_new_state(self, seen):
        """Whether no run in `seen` left the same files, but for the random parts of their names.

        Many faults leave the same, and running again from there could show nothing new.
        """
        state = sorted(
            (RANDOM.sub("", name), repr(data)) for name, data in contents(self.target).items()
        )
        is_new = state not in seen
        seen.append(state)
        return is_new

    def staged_shards(self):
        """The identities of the finished shards that are not published yet."""
        return {
            identity
            for path, identity in identities(self.target).items()
            if ".unquant-" in str(path)
            and path.name.split("+")[0].isdigit()
            and b"data_offsets" in path.read_bytes()
        }

    def published(self):
        return set(identities(self.dest).values())

    def assert_succeeds(self, process):
        outcome = Outcome(process)
        self.assertEqual(outcome.status, 0, outcome)
        return outcome

    def assert_fails(self, process, status, code):
        outcome = Outcome(process)
        self.assertEqual(outcome.status, status, outcome)
        self.assertIn(code, outcome.codes("error"), outcome)
        return outcome

    def assert_complete(self):
        """The bytes of an undisturbed run, and nothing else."""
        found = contents(self.target)
        self.assertEqual(sorted(found), sorted(self.new))
        self.assertTrue(found == self.new, "the files differ from an undisturbed run's")

    def assert_old_new_or_nothing(self):
        """A loader starts from the config or the index, or is handed a lone file."""
        found = {k: v for k, v in visible(contents(self.target)).items() if v is not None}
        for name, data in found.items():
            self.assertTrue(data in (self.old.get(name), self.new.get(name)), f"{name} is torn")
        entries = {f"dense/{INDEX}", "dense/config.json"}
        if entries & found.keys():
            self.assertTrue(
                any(
                    found.items() <= whole.items() and whole.keys() - found.keys() <= entries
                    for whole in (self.old, self.new)
                ),
                f"a loader would see a mix or a part: {sorted(found)}",
            )
        if self.old:
            self.assertIn("dense/notes.txt", found)
