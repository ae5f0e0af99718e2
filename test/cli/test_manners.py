"""How the program treats the person at the terminal."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import termios
import threading

from cli.remote.hub_test import HubTest, is_data, noise
from cli.samples import checkpoint, fp8, quantized_by, scaled
from support.program import PATIENCE, Outcome, ProgramTest, start
from support.tensors import filled


class Mistakes(ProgramTest):
    def complaint(self, *arguments):
        return self.unquant(*arguments, status=2, error="usage").finding("usage")

    def test_a_mistyped_command(self):
        for typed, meant in (("covnert", "convert"), ("Validate", "validate"), ("insp", "inspect")):
            self.assertIn(f"did you mean '{meant}'?", self.complaint(typed, "a", "b"))
        self.assertNotIn("did you mean", self.complaint("frobnicate"))

    def test_a_mistyped_flag(self):
        for arguments, meant in (
            (["convert", "a", "b", "--dytpe", "fp16"], "--dtype"),
            (["convert", "--max_shard_size=1GB", "a", "b"], "--max-shard-size"),
            (["validate", "a", "--relase"], "--release"),
            (["convert", "a", "--overwirte"], "--overwrite"),
            (["--verison"], "--version"),
        ):
            with self.subTest(arguments):
                self.assertIn(f"did you mean '{meant}'?", self.complaint(*arguments))

    def test_another_commands_flag_is_not_suggested(self):
        complaint = self.complaint("inspect", "a", "--overwrite")
        self.assertIn("inspect has no flag '--overwrite'", complaint)
        self.assertNotIn("did you mean", complaint)


class Terminal(ProgramTest):
    def on_terminal(self, columns, *arguments):
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        with start(*arguments, stdout=theirs, stderr=theirs, env={"TERM": "xterm"}):
            os.close(theirs)
            shown = b""
            with contextlib.suppress(OSError):  # That is how a closed terminal ends.
                while piece := os.read(ours, 1 << 16):
                    shown += piece
        return re.sub(r"\x1b\[[\d;]*m", "", shown.decode()).splitlines()

    def test_help_is_wrapped_and_keeps_every_word(self):
        lines = self.on_terminal(72, "convert", "--help")
        prose = [line for line in lines[: lines.index("Examples:")] if "|" not in line]
        self.assertLessEqual(max(map(len, prose)), 72)
        piped = self.plain("convert", "--help").stdout
        self.assertEqual(" ".join(lines).split(), piped.split())
        self.assertIn("Formats:", piped)

    def test_findings_are_wrapped_only_on_a_terminal(self):
        source = self.folder(checkpoint(scaled() | {"b.weight": fp8()}))
        arguments = ("convert", source, self.vacant())
        (whole,) = self.plain(*arguments, status=1).stderr.splitlines()
        lines = self.on_terminal(60, *arguments)
        self.assertEqual(" ".join(lines).split(), whole.split())
        self.assertLessEqual(max(len(line) for line in lines if str(source) not in line), 60)


class LongRuns(HubTest):
    def outcome_after_early(self, code, is_held, *arguments):
        """The run cannot end until it has logged `code`, since the Hub holds some reads back."""
        heard = threading.Event()
        self.addCleanup(heard.set)
        deadline = threading.Timer(PATIENCE, heard.set)
        self.addCleanup(deadline.cancel)
        deadline.start()

        def hold_back(request, reply):
            if is_data(request) and is_held(request):
                reply.held_until = heard

        self.hub.script = hold_back
        process = start(*arguments)
        self.addCleanup(process.kill)
        self.assertTrue(any(f"[{code}]" in line for line in process.stderr))
        self.assertFalse(heard.is_set(), "it came only when the reads were answered")
        heard.set()
        return Outcome(process)

    def test_a_warning_comes_while_the_run_goes_on_and_only_once(self):
        self.publish(checkpoint({"a": noise(300_000)}))
        arguments = ("convert", "hf://owner/tiny", self.vacant(), "--exclude", "nothing")
        outcome = self.outcome_after_early("unused-glob", lambda _: True, *arguments)
        self.assertEqual(outcome.status, 0, outcome)
        self.assertNotIn("unused-glob", outcome.stderr)

    def test_a_deep_scan_tells_of_a_bad_tensor_before_it_has_read_the_rest(self):
        bad, rest = filled("F32", [2**18], float("nan")), filled("F32", [2**23], 1)
        self.publish(checkpoint({"a": bad, "b": rest}))

        def is_near_the_end(request):
            return request.span[0] > 24 * 2**20

        arguments = ("validate", "--deep", "hf://owner/tiny", "--threads=2")
        outcome = self.outcome_after_early("non-finite", is_near_the_end, *arguments)
        self.assertIn("262,144 NaNs", outcome.stdout)


class Inspecting(ProgramTest):
    def test_a_scale_for_each_row_is_called_that(self):
        codes = filled("U8", [4, 8], 1)._replace(dtype="I8")
        weights = {"a.weight": codes, "a.weight_scale": filled("F32", [4, 1], 1)}
        scheme = {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}
        config = quantized_by(
            "compressed-tensors", format="int-quantized", config_groups={"group_0": scheme}
        )
        self.assertIn(
            "per row", self.plain("inspect", self.folder(checkpoint(weights, config))).stdout
        )


class Chart(ProgramTest):
    def model(self, **by_kind):
        return self.folder(
            checkpoint(
                {
                    f"layers.{layer}.{kind}": filled("F32", [4], value)
                    for kind, values in by_kind.items()
                    for layer, value in enumerate(values)
                }
            )
        )

    def test_a_bar_for_each_layer_of_each_kind_that_differs(self):
        original = self.model(up=[8] * 11, down=[8] * 11, norm=[1] * 11)
        changed = self.model(up=[8] * 9 + [10, 12], down=[9] * 11, norm=[1] * 11)
        text = self.plain("diff", changed, original, "--chart", status=1).stdout
        self.assertRegex(text, r"layers\.\*\.down +0\.125  ▃{11}\n")
        self.assertRegex(text, r"layers\.\*\.up +0\.169  ·{9}▅█\n")
        self.assertIn("a full one is 0.5,", text)
        self.assertNotIn("norm", text)

    def test_more_layers_than_columns(self):
        original, changed = self.model(up=[8] * 180), self.model(up=[8] * 179 + [9])
        text = self.plain("diff", changed, original, "--chart", status=1).stdout
        self.assertIn("·" * 89 + "█\n", text)
        self.assertIn("the worst of 2 layers", text)
