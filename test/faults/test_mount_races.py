"""Several runs on one mount at once: of one plan, and of two."""

import os

from faults.job import SHARDS, model, stands_still, visible
from faults.mounted_job import IN_PLACE, NO_DELETE, RENAMING, MountedJobTest
from support.folders import contents
from support.program import Outcome

ROUNDS = int(os.environ.get("UNQUANT_RACE_ROUNDS", 5))  # More, for a longer search.
STRIDE = 1 if ROUNDS > 5 else 11


class OnePlan(MountedJobTest):
    def test_parts(self):
        def check():
            for _ in range(ROUNDS):
                self.reset()
                processes = [self.start("--part", f"{i}/4") for i in range(4)]
                outcomes = [self.assert_succeeds(process) for process in processes]
                self.assertTrue(any(outcome.report["published"] for outcome in outcomes))
                self.assert_complete()

        self.each(RENAMING, IN_PLACE, NO_DELETE, check=check)
        self.each(RENAMING, IN_PLACE, check=check, overwrite=True)

    def assert_succeeds_unless_busy(self, outcome):
        """Mountpoint does not let one run take over a file that another has open."""
        if self.kind == IN_PLACE and outcome.status == 3:
            self.assertIn("no other run may be writing it", outcome.finding("io-error"))
        else:
            self.assertEqual(outcome.status, 0, outcome)

    def test_identical_runs(self):
        def check():
            for _ in range(ROUNDS):
                self.reset()
                outcomes = [Outcome(process) for process in [self.start() for _ in range(3)]]
                self.assertIn(0, [outcome.status for outcome in outcomes])
                for outcome in outcomes:
                    # A run may look while another is writing again a file that it has deleted.
                    if "dest-in-the-way" not in outcome.codes("error"):
                        self.assert_succeeds_unless_busy(outcome)
                self.assert_complete()

        self.each(RENAMING, IN_PLACE, check=check)

    def test_one_stands_still_while_another_does_the_whole_job(self):
        def check():
            for operation in self.changes()[:: min(STRIDE, 2)]:
                with self.subTest(at=operation):
                    self.reset()
                    slow = self.pause(operation)
                    self.assert_succeeds_unless_busy(Outcome(self.start()))
                    self.assert_loads_whole_or_not()
                    self.assert_succeeds(self.resume(slow))
                    self.assert_complete()

        self.each(RENAMING, IN_PLACE, check=check, overwrite=True)

    def test_a_retry_stands_still_before_deleting_its_leftover_while_another_run_publishes(self):
        self.mount(IN_PLACE)
        in_shard = self.in_shard()
        self.crash(in_shard)
        self.assert_succeeds(self.start())
        self.operations = self.logged()
        self.reset()
        self.crash(in_shard)
        slow = self.pause(self.last("unlink", "dense/model-00003-"))
        self.assert_succeeds(self.start())
        self.assert_succeeds(self.resume(slow))
        self.assert_complete()

    def test_a_part_that_begins_its_shard_after_another_run_has_published_leaves_nothing(self):
        self.mount(RENAMING, overwrite=True)
        self.assert_succeeds(self.start("--part", f"0/{SHARDS}"))
        self.operations = self.logged()
        self.reset()
        slow = self.pause(self.last("open", ".data"), "--part", f"0/{SHARDS}")
        (work,) = self.dest.glob(".unquant-*")
        self.assert_succeeds(self.start())
        work.mkdir()  # As any other late job would.
        self.assert_succeeds(self.resume(slow))
        self.assert_complete()

    def test_a_part_stands_still_before_deleting_an_old_file_while_another_run_publishes(self):
        """It goes on to delete the new file of that name, and so has to write it again."""

        def other_parts():
            self.reset()
            for part in range(SHARDS - 1):
                self.assert_succeeds(self.start("--part", f"{part}/{SHARDS}"))

        def check():
            last_part = ("--part", f"{SHARDS - 1}/{SHARDS}")
            other_parts()
            self.assert_succeeds(self.start(*last_part))
            deletions = [
                op for op in self.logged() if op.name == "unlink" and ".unquant-" not in op.path
            ]
            self.assertTrue(deletions)
            for deletion in deletions:
                with self.subTest(at=deletion):
                    other_parts()
                    slow = self.pause(deletion, *last_part)
                    self.assert_succeeds(self.start())
                    self.assert_succeeds(self.resume(slow))
                    self.assert_complete()

        self.each(RENAMING, IN_PLACE, check=check, overwrite=True)


class TwoPlans(MountedJobTest):
    """Their files have the same names and sizes."""

    def every_way(self, check):
        for kind in (RENAMING, IN_PLACE):
            for overwrite in (False, True):
                self.sources, self.wholes = [], []
                for seed in (3, 4):
                    self.source = self.root / f"source-{seed}"
                    self.mount(kind, overwrite, files=model(seed))
                    self.sources.append(self.source)
                    self.wholes.append(self.new)
                with self.subTest(kind, overwrite=overwrite):
                    check()

    def start_side(self, side, **fault):
        self.source = self.sources[side]
        return self.start(**fault)

    def assert_one_has_won(self, outcomes):
        winners = [self.wholes[side] for side in range(2) if outcomes[side].status == 0]
        self.assertIn(visible(contents(self.target)), winners, list(map(str, outcomes)))
        self.assertTrue(self.old or len(winners) == 1)

    def test_one_stands_still_while_the_other_runs(self):
        def check():
            announced = self.last("open", ".placing").number
            sealed = self.last("open", ".finished").number
            operations = [op for op in self.changes() if announced < op.number <= sealed]
            for operation in operations[1::STRIDE]:
                with self.subTest(at=operation):
                    self.reset()
                    slow = self.start_side(0, action="SIGSTOP", at=operation)
                    self.assertTrue(stands_still(slow))
                    quick = Outcome(self.start_side(1))
                    if quick.status == 0:
                        self.assertEqual(visible(contents(self.target)), self.wholes[1])
                    self.assert_one_has_won([Outcome(self.resume(slow)), quick])

        self.every_way(check)

    def test_a_run_that_stalled_before_creating_its_file_adds_none_to_the_winners(self):
        self.mount(IN_PLACE, flags=())
        slow = self.pause(self.last("open", "dense/model.safetensors"))
        self.assert_succeeds(self.start("--max-shard-size", "8KiB"))
        winner = contents(self.target)
        self.assert_fails(self.resume(slow), 2, "dest-in-the-way")
        self.assertEqual(contents(self.target), winner)

    def test_free_running(self):
        def check():
            for _ in range(ROUNDS // 2):
                self.reset()
                processes = [self.start_side(side) for side in range(2)]
                self.assert_one_has_won([Outcome(process) for process in processes])

        self.every_way(check)
