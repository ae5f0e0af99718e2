"""What all commands share: exit statuses, streams, and the manuals."""

import os
import re
import signal

from cli.samples import ONE, checkpoint, fp8, scaled
from support.program import ROOT, Outcome, ProgramTest, start
from support.tensors import load

COMMANDS = ("convert", "validate", "inspect", "diff", "quantize")


class CommandLine(ProgramTest):
    def setUp(self):
        super().setUp()
        self.source = self.folder(checkpoint(scaled()))

    def test_wrong_usage(self):
        for flag in (
            "--frobnicate",
            "--dtype=int8",
            "--threads=0",
            "--threads=-1",
            "--chunk-rows=0",
            "--max-memory=lots",
            "--max-shard-size=0",
            "--max-shard-size=99999999999TB",
            "--io=uring",
            "--device=tpu",
            "--block-size=0x128",
            "--allow=no-such-code",
            "--assume=gptq=v3",
            "--scale=a.weight",
            "--on-overflow=wrap",
        ):
            with self.subTest(flag):
                self.refuse(self.source, "usage", flag, status=2)
        self.unquant("diff", self.source, status=2)
        self.unquant("diff", self.source, self.source, "--atol=-1", status=2)
        self.plain(status=2)

    def test_choices_ignore_case(self):
        self.convert(
            self.source, "--io=MMAP", "--device=CPU", "--on-overflow=Inf", "--max-memory=1.5 gb"
        )

    def test_the_environment_failing(self):
        missing = self.vacant()
        self.refuse(missing, "not-found", status=3)
        self.refuse(self.source, "not-found", "--config", missing, status=3)
        self.refuse(self.source, "not-found", "--scales-from", missing, status=3)
        self.refuse(self.source, "device-failed", "--device=cuda:99", status=3)
        self.refuse(self.source, "device-failed", "--device=cuda:99", "--dry-run", status=3)
        self.unquant("inspect", missing, status=3)
        self.unquant("diff", self.source, missing, status=3)

    def test_the_highest_status_wins(self):
        broken = self.folder({"model.safetensors": b""})
        self.unquant("validate", self.vacant(), broken, status=3, error="not-safetensors")

        broken, dest = (
            self.folder(checkpoint(scaled() | {"b.weight": fp8()})),
            self.convert(self.source),
        )
        self.unquant("convert", broken, dest, status=2, error="missing-scale")

    def test_brackets_reach_a_glob(self):
        source = self.folder(checkpoint({"a": ONE, "b": ONE, "c": ONE}))
        self.assertEqual(load(self.convert(source, "--include", "[ab]")).keys(), {"a", "b"})

    def test_results_go_to_stdout_without_colour(self):
        for arguments in (
            ["convert", self.vacant()],
            ["validate"],
            ["inspect"],
            ["diff", self.source],
        ):
            outcome = self.plain(arguments[0], self.source, *arguments[1:])
            self.assertRegex(outcome.stdout, r"\A[^\x1b]+\n\Z")
        self.assertEqual(self.plain("convert", "-q", self.source, self.vacant()).stderr, "")

    def test_a_closed_pipe_ends_quietly(self):
        reader, writer = os.pipe()
        os.close(reader)
        outcome = Outcome(start("inspect", self.source, stdout=writer))
        os.close(writer)
        self.assertIn(outcome.status, (0, -signal.SIGPIPE, 128 + signal.SIGPIPE))
        self.assertEqual(outcome.stderr, "")

    def test_results_that_cannot_be_written_are_a_failure(self):
        with open("/dev/full", "w") as full:
            self.plain("inspect", self.source, stdout=full, status=3)

    def test_paths_need_not_be_utf8(self):
        source = self.folder({os.fsdecode(b"\xff.safetensors"): {"a": ONE}})
        self.unquant("inspect", source, "--tensors")

    def test_relative_paths(self):
        self.unquant("convert", ".", "dense/", cwd=self.source)
        self.unquant("convert", "model.safetensors", "x.safetensors", cwd=self.source)
        self.unquant("diff", "dense", "x.safetensors", cwd=self.source)


class Manuals(ProgramTest):
    def test_generated_manuals_mention_every_flag(self):
        flags = set()
        for command in COMMANDS:
            flags |= set(re.findall(r"--[a-z][a-z-]+", self.plain(command, "--help").stdout))
        self.assertLessEqual({"--dtype", "--deep", "--modules", "--rtol", "--part"}, flags)
        for kind in ("man", "bash", "zsh"):
            text = self.plain("generate", kind).stdout.replace("\\-", "-")
            self.assertEqual(
                {word for word in (*flags, *COMMANDS) if word not in text}, set(), kind
            )

    def test_the_manual_lists_exactly_the_finding_codes(self):
        codes = re.findall(r'X\(\w+, +"([\w-]+)"', (ROOT / "src/base/codes.h").read_text())
        listed = re.findall(r"(?m)^\| `([\w-]+)` \|", (ROOT / "docs/findings.md").read_text())
        self.assertIn("truncated", codes)
        self.assertCountEqual(listed, codes)

    def test_the_cluster_page_shows_the_script_that_is_tested(self):
        script = (ROOT / "tools/slurm-convert").read_text()
        self.assertIn(script, (ROOT / "docs/cluster.md").read_text())
