"""Two different checkpoints, with files of the same names and sizes, converted to one DEST."""

import os
import random

from faults.job import JobTest, model, stands_still, visible
from support.folders import INDEX, contents, write_files
from support.program import Outcome

ROUNDS = int(os.environ.get("UNQUANT_RACE_ROUNDS", 60))  # More, for a longer search.


class Rivals(JobTest):
    def prepare_rivals(self, overwrite, **job):
        """`self.wholes` are the two checkpoints, and `self.late` the operations of publishing."""
        self.sources, self.wholes = [], []
        for seed in (3, 4):
            self.source = self.root / f"source-{seed}"
            if overwrite:
                self.prepare_overwrite(files=model(seed), **job)
            else:
                self.prepare(model(seed), **job)
            self.sources.append(self.source)
            self.wholes.append(self.new)
        self.late = self.operations[self.last("rename", ".tmp").number :]

    def start_side(self, side, **fault):
        self.source = self.sources[side]
        return self.start(**fault)

    def assert_no_mix(self):
        found = {k: v for k, v in visible(contents(self.target)).items() if v is not None}
        self.assertTrue(
            any(found.items() <= whole.items() for whole in (self.old, *self.wholes)),
            f"DEST mixes checkpoints: {sorted(found)}",
        )

    def assert_settled(self, outcomes):
        """One has won whole. The other was refused, unless it could overwrite."""
        statuses = [outcome.status for outcome in outcomes]
        self.assertEqual(sorted(statuses), [0, 0] if self.old else [0, 2], list(map(str, outcomes)))
        winners = [whole for whole, status in zip(self.wholes, statuses, strict=True) if not status]
        self.assertIn(visible(contents(self.target)), winners)

    def every_way(self, check):
        for overwrite in (False, True):
            for job in ({}, {"dest": "dense.safetensors", "flags": ()}):
                self.prepare_rivals(overwrite, **job)
                with self.subTest(overwrite=overwrite, **job):
                    check()


class OnePaused(Rivals):
    def test_while_the_other_runs(self):
        self.every_way(self.sweep)

    def sweep(self):
        for operation in self.late:
            with self.subTest(at=operation):
                self.reset()
                slow = self.start_side(0, action="SIGSTOP", at=operation)
                self.assertTrue(stands_still(slow))
                quick = Outcome(self.start_side(1))
                self.assert_no_mix()
                if quick.status == 0:
                    self.assertEqual(visible(contents(self.target)), self.wholes[1])
                self.assert_settled([Outcome(self.resume(slow)), quick])


class OneKilled(Rivals):
    def test_blocks_nobody(self):
        self.every_way(self.sweep)

    def sweep(self):
        for operation in self.late:
            with self.subTest(at=operation):
                self.reset()
                Outcome(self.start_side(0, action="SIGKILL", at=operation))
                in_the_way = visible(contents(self.target)) and not self.old
                self.assertEqual(Outcome(self.start_side(1)).status, 2 if in_the_way else 0)
                if in_the_way:
                    self.assert_succeeds(self.start_side(0))
                self.assertEqual(contents(self.target), self.wholes[0 if in_the_way else 1])


class BothPaused(Rivals):
    def test_at_random_steps(self):
        self.every_way(self.explore)

    def explore(self):
        for seed in range(ROUNDS):
            with self.subTest(seed=seed):
                self.reset()
                generator, processes = random.Random(seed), []
                for side in range(2):
                    stop = generator.choice(self.late)
                    processes.append(self.start_side(side, action="SIGSTOP", at=stop))
                    stands_still(processes[-1])
                    self.assert_no_mix()
                outcomes = {}
                for side in generator.sample(range(2), 2):
                    outcomes[side] = Outcome(self.resume(processes[side]))
                    self.assert_no_mix()
                self.assert_settled([outcomes[0], outcomes[1]])

    def test_free_running(self):
        def race():
            for _ in range(15):
                self.reset()
                processes = [self.start_side(side) for side in range(2)]
                self.assert_settled([Outcome(process) for process in processes])

        self.every_way(race)


class DryRun(JobTest):
    def test_dest_changes_while_it_is_compared(self):
        write_files(self.target, self.new)
        self.assert_succeeds(self.start("--dry-run"))
        for operation in [op for op in self.logged() if str(self.dest) in op.path]:
            with self.subTest(at=operation):
                write_files(self.target, self.new)
                process = self.pause(operation, "--dry-run")
                for name in (INDEX, "config.json", os.path.basename(operation.path)):
                    (self.dest / name).unlink(missing_ok=True)
                self.assert_fails(self.resume(process), 2, "dest-in-the-way")
