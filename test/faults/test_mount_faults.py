"""One failure at each change to a mount in turn, and then the same command again."""

import signal

from faults.job import visible
from faults.mounted_job import IN_PLACE, NO_DELETE, ONE_FILE, RENAMING, MountedJobTest
from support.folders import contents
from support.program import Outcome


class Sweeps(MountedJobTest):
    def sweep(self, action, operations, statuses):
        seen = []
        for operation in operations:
            with self.subTest(action=action, at=operation):
                self.reset()
                outcome = Outcome(self.start(action=action, at=operation))
                self.assertIn(outcome.status, statuses, outcome)
                self.assert_loads_whole_or_not()
                if outcome.status == 0:
                    self.assertEqual(visible(contents(self.target)), self.new)
                if not self.leaves_a_new_state(seen):
                    continue
                again = Outcome(self.start())
                if self.kind == NO_DELETE and again.status == 3:
                    self.assertIn("--allow-delete", again.finding("io-error"))
                    self.kind = IN_PLACE
                    self.assert_succeeds(self.start())
                    self.assert_complete()
                    self.kind = NO_DELETE
                    continue
                self.assertEqual(again.status, 0, again)
                self.assert_complete()

    def kill(self):
        self.sweep("SIGKILL", self.changes(), [-signal.SIGKILL])

    def test_kill(self):
        self.each(RENAMING, IN_PLACE, NO_DELETE, check=self.kill)

    def test_kill_while_overwriting(self):
        self.each(RENAMING, IN_PLACE, check=self.kill, overwrite=True)

    def test_kill_with_a_file_as_dest(self):
        job = {"overwrite": True, "old_shard_size": "1GB", **ONE_FILE}
        self.each(RENAMING, IN_PLACE, check=self.kill, **job)

    def test_io_error(self):
        def check():
            self.sweep("EIO", self.operations[::4], [0, 3])

        self.each(RENAMING, IN_PLACE, check=check, overwrite=True)
