"""One failure at each file operation in turn."""

import signal

from faults.job import JobTest, visible
from support.folders import contents
from support.program import Outcome


class Sweep(JobTest):
    def sweep(self, action, check, names=None):
        source, seen = contents(self.source), []
        for operation in self.operations:
            if names and operation.name not in names:
                continue
            with self.subTest(action=action, at=operation):
                self.reset()
                outcome = Outcome(self.start(action=action, at=operation))
                check(operation, outcome)
                self.assertEqual(contents(self.source), source)
                self.assert_old_new_or_nothing()
                if outcome.status == 0:
                    self.assertEqual(visible(contents(self.target)), self.new)
                if self.leaves_a_new_state(seen):
                    self.assert_succeeds(self.start())
                    self.assert_complete()

    def both_ways(self, *sweep):
        self.sweep(*sweep)
        self.prepare_overwrite()
        self.sweep(*sweep)

    def check_error(self, operation, outcome):
        """Only a failure that loses no data, such as one in tidying up, may be passed over."""
        vital = operation.name in ("pread", "pwrite") or (
            operation.name in ("open", "fsync", "close", "rename")
            and operation.path.endswith(".tmp")
        )
        self.assertIn(outcome.status, [3] if vital else [0, 3], outcome)
        self.assertEqual(outcome.report["ok"], outcome.status == 0)

    def check_killed(self, _, outcome):
        self.assertEqual(outcome.status, -signal.SIGKILL, outcome)


class DiskFull(Sweep):
    def test_enospc(self):
        self.both_ways("ENOSPC", self.check_error)

    def test_quotas_and_late_errors_count_as_a_full_disk(self):
        for action, name in (("EDQUOT", "pwrite"), ("EIO", "fsync"), ("EIO", "close")):
            with self.subTest(action=action, name=name):
                self.reset()
                self.assert_fails(
                    self.start(action=action, at=self.last(name, ".tmp")), 3, "disk-full"
                )


class IoErrors(Sweep):
    def test_eio(self):
        self.both_ways("EIO", self.check_error)


class Hiccups(Sweep):
    def check_unharmed(self, operation, outcome):
        # close() cannot be tried again, so its error leaves a written file in doubt.
        doubtful = operation.name == "close" and operation.path.endswith(".tmp")
        self.assertIn(outcome.status, [0, 3] if doubtful else [0], outcome)

    def test_eintr(self):
        self.both_ways("EINTR", self.check_unharmed)

    def test_short_transfers(self):
        self.both_ways("short", self.check_unharmed, ("pread", "pwrite"))


class Crashes(Sweep):
    def test_kill(self):
        self.both_ways("SIGKILL", self.check_killed)


class OtherLayouts(Sweep):
    CHANGES = ("pwrite", "rename", "mkdir", "rmdir", "unlink", "unlinkat", "remove")

    def test_shards_replace_one_file(self):
        self.prepare_overwrite(old_shard_size="1GB")
        self.sweep("SIGKILL", self.check_killed, self.CHANGES)

    def test_one_file_replaces_shards(self):
        self.prepare_overwrite(flags=())
        self.sweep("SIGKILL", self.check_killed, self.CHANGES)

    def test_a_file_as_dest(self):
        self.prepare(dest="dense.safetensors", flags=())
        self.sweep("SIGKILL", self.check_killed, self.CHANGES)
        self.prepare_overwrite(old_shard_size="1GB", dest="dense.safetensors", flags=())
        self.sweep("SIGKILL", self.check_killed, self.CHANGES)
        self.sweep("EIO", self.check_error, self.CHANGES)


class Signals(Sweep):
    def check_stopped(self, _, outcome):
        """A signal that comes too late to matter may let the run finish."""
        self.assertIn(outcome.status, (0, 128 + signal.SIGTERM), outcome)

    def test_sigterm(self):
        self.prepare_overwrite()
        self.sweep("SIGTERM", self.check_stopped)

    def test_a_signal_keeps_finished_shards_and_says_how_to_continue(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            with self.subTest(number.name):
                self.reset()
                process = self.start(action=number.name, at=self.in_shard(1), report=())
                outcome = Outcome(process)
                self.assertEqual(outcome.status, 128 + number, outcome)
                self.assertIn("again to continue", outcome.stdout + outcome.stderr)
                self.assertEqual(list(self.target.rglob("*.tmp")), [])
                finished = self.staged_shards()
                self.assertIn(len(finished), (1, 2))
                self.assert_succeeds(self.start())
                self.assertLessEqual(finished, self.published())
