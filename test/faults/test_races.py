"""Several runs of one plan at once, with no locks between them."""

import os
import random

from faults.job import SHARDS, JobTest, model, stands_still, visible
from support.folders import contents, identities
from support.program import Outcome

ROUNDS = int(os.environ.get("UNQUANT_RACE_ROUNDS", 40))  # More, for a longer search.


class Overtaking(JobTest):
    def sweep(self):
        """One run stands still at each operation in turn while another does the whole job."""
        for operation in self.operations:
            with self.subTest(at=operation):
                self.reset()
                slow = self.pause(operation)
                self.assert_succeeds(self.start())
                self.assert_old_new_or_nothing()
                self.assert_succeeds(self.resume(slow))
                self.assert_complete()

    def test_into_nothing(self):
        self.sweep()

    def test_over_an_old_checkpoint(self):
        self.prepare_overwrite()
        self.sweep()


class Interleavings(JobTest):
    def explore(self):
        """Three runs each stop at a random operation. One may die there; the others go on."""
        for seed in range(ROUNDS):
            with self.subTest(seed=seed):
                self.reset()
                generator, processes = random.Random(seed), []
                for _ in range(3):
                    # The first run gets far, which leaves the others less to do.
                    middle = len(self.operations) // 2
                    choices = self.operations[:middle] if processes else self.operations[middle:]
                    processes.append(self.start(action="SIGSTOP", at=generator.choice(choices)))
                    stands_still(processes[-1])
                    self.assert_old_new_or_nothing()
                generator.shuffle(processes)
                if seed % 2:
                    processes[-1].kill()
                    Outcome(processes.pop())
                for process in processes:
                    self.assert_succeeds(self.resume(process))
                    self.assertEqual(visible(contents(self.target)), self.new)
                self.assert_complete()

    def test_into_nothing(self):
        self.explore()

    def test_over_an_old_checkpoint(self):
        self.prepare_overwrite()
        self.explore()


class FreeRunning(JobTest):
    def race(self, *flags_of_each):
        for _ in range(10):
            self.reset()
            processes = [self.start(*flags) for flags in flags_of_each]
            outcomes = [self.assert_succeeds(process) for process in processes]
            self.assertTrue(any(outcome.report["published"] for outcome in outcomes))
            self.assert_complete()

    def test_identical_runs(self):
        self.race((), (), ())

    def test_identical_runs_that_overwrite(self):
        self.prepare_overwrite()
        self.race((), (), ())

    def test_parts(self):
        self.race(*(("--part", f"{i}/4") for i in range(4)))


class Parts(JobTest):
    def part(self, index, count):
        return self.assert_succeeds(self.start("--part", f"{index}/{count}")).report

    def test_the_last_part_publishes(self):
        for done, index in enumerate((2, 0, 1), 1):
            report = self.part(index, SHARDS)
            self.assertEqual(report["shards_missing"], SHARDS - done)
            self.assertEqual(report["published"], done == SHARDS)
            self.assertEqual((self.dest / "config.json").exists(), done == SHARDS)
        self.assert_complete()

    def test_more_parts_than_shards(self):
        for index in range(8):
            self.part(index, 8)
            self.assert_old_new_or_nothing()
        self.assert_complete()

    def test_shares_are_balanced(self):
        self.prepare(model(1, scales=[1] * 12))
        self.assertEqual([self.part(i, 4)["shards_missing"] for i in range(4)], [9, 6, 3, 0])

    def test_a_run_without_part_finishes_what_is_left(self):
        self.part(1, SHARDS)
        finished = self.staged_shards()
        self.assertEqual(len(finished), 1)
        self.assert_succeeds(self.start())
        self.assertLessEqual(finished, self.published())
        self.assert_complete()

    def test_the_old_checkpoint_stays_until_the_last_part(self):
        self.prepare_overwrite()
        for index in range(SHARDS):
            for name, data in self.old.items():
                self.assertEqual((self.target / name).read_bytes(), data)
            self.part(index, SHARDS)
        self.assert_complete()

    def test_a_late_part_touches_nothing(self):
        self.assert_succeeds(self.start())
        before = identities(self.target)
        self.part(1, 2)
        self.assertEqual(identities(self.target), before)

    def test_bad_parts(self):
        for part in ("2/2", "0/0", "-1/2", "1", "a/b"):
            with self.subTest(part):
                self.assert_fails(self.start(f"--part={part}"), 2, "usage")
