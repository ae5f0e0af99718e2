"""Runs the program that $UNQUANT names, as a user would."""

import json
import os
import resource
import subprocess
import tempfile
import unittest
from pathlib import Path

from support.folders import write_files

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("UNQUANT", ROOT / "build/unquant")).resolve()
PATIENCE = 300  # Seconds after which a run counts as hung.

# A status of their own, so that a sanitizer's report cannot pass for a refusal.
SANITIZER_OPTIONS = {
    name: os.environ.get(name, "") + ":halt_on_error=1:exitcode=99"
    for name in ("ASAN_OPTIONS", "TSAN_OPTIONS", "UBSAN_OPTIONS")
}
SANITIZER_OPTIONS["ASAN_OPTIONS"] += ":verify_asan_link_order=0"  # Lets a test preload a library.


def is_sanitized():
    code = PROGRAM.read_bytes()
    return b"__asan_init" in code or b"__tsan_init" in code


needs_plain_build = unittest.skipIf(is_sanitized(), "too large for a sanitizer")


def start(*arguments, env=None, limits=None, **options):
    def set_limits():
        for kind, most in limits.items():
            resource.setrlimit(kind, (most, most))

    return subprocess.Popen(
        [PROGRAM, *map(str, arguments)],
        env=os.environ | SANITIZER_OPTIONS | (env or {}),
        preexec_fn=set_limits if limits else None,
        encoding="utf-8",
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )


class Outcome:
    """How a process ended."""

    def __init__(self, process):
        with process:
            try:
                self.stdout, self.stderr = process.communicate(timeout=PATIENCE)
            finally:
                process.kill()
        self.status = process.returncode
        self.command = " ".join(map(str, process.args))

    def __str__(self):
        return f"\n{self.command}\nexit {self.status}\n{self.stdout!s:.3000}\n{self.stderr:.3000}"

    @property
    def report(self):
        def refuse(word):
            raise AssertionError(f"{word} is not JSON{self}")

        return json.loads(self.stdout, parse_constant=refuse)

    def codes(self, *severities):
        findings = self.report["findings"]
        return {f["code"] for f in findings if not severities or f["severity"] in severities}

    def finding(self, code):
        """All that the findings with this code say, as one text."""
        return json.dumps([f for f in self.report["findings"] if f["code"] == code])


class ProgramTest(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory(prefix="unquant-test-")
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name).resolve()

    def folder(self, files=None):
        """A new folder with these files."""
        return write_files(tempfile.mkdtemp(dir=self.scratch), files or {})

    def vacant(self, name="out"):
        """A path with nothing at it, alone in its folder."""
        return self.folder() / name

    def require_direct_io(self):
        try:
            os.close(os.open(self.vacant(), os.O_CREAT | os.O_RDWR | os.O_DIRECT))
        except OSError:
            self.skipTest("the temporary folder's file system has no direct I/O")

    def plain(self, *arguments, status=0, **options):
        outcome = Outcome(start(*arguments, **options))
        self.assertEqual(outcome.status, status, outcome)
        return outcome

    def unquant(self, *arguments, status=0, error=None, warning=None, **options):
        """Runs with --json, and checks the status, the report's envelope and the codes given."""
        outcome = self.plain(*arguments, "--json", status=status, **options)
        self.assertEqual((outcome.report["schema"], outcome.report["ok"]), (1, status == 0))
        for finding in outcome.report["findings"]:
            self.assertLessEqual({"severity", "code", "message"}, finding.keys())
        for severity, code in (("error", error), ("warning", warning)):
            if code:
                self.assertIn(code, outcome.codes(severity), outcome)
        return outcome

    def convert(self, source, *flags, **expected):
        """Converts into a new folder, and returns that."""
        dest = self.vacant()
        self.unquant("convert", source, dest, *flags, **expected)
        return dest

    def refuse(self, source, code, *flags, status=1):
        """The conversion fails with this error, and leaves nothing behind."""
        dest = self.vacant()
        outcome = self.unquant("convert", source, dest, *flags, status=status, error=code)
        self.assertEqual(list(dest.parent.iterdir()), [], outcome)
        return outcome
