"""Only what decides a shard's bytes decides whether it is reused."""

import os
from functools import partial

from faults.job import model
from support.folders import contents, write_files
from support.program import ProgramTest

SMALL_SHARDS = "--max-shard-size=8KiB"


class Sources(ProgramTest):
    def stored(self, files):
        """As Nix or a normalised archive leaves them."""
        folder = self.folder(files)
        for path in folder.iterdir():
            os.utime(path, (1, 1))
        return folder

    def reused_after(self, first, change):
        """One part is done from `first`, and the rest from what `change` returns."""
        dest = self.vacant()
        self.unquant("convert", first, dest, SMALL_SHARDS, "--part=0/3")
        second = change()
        report = self.unquant("convert", second, dest, SMALL_SHARDS).report
        self.assertTrue(contents(dest) == contents(self.convert(second, SMALL_SHARDS)))
        return report["shards_reused"]

    def test_side_files_may_change(self):
        for files in ({"README.md": "edited"}, {"slurm-7.out": "x"}, {"tokenizer.json": {}}):
            source = self.folder(model(1) | {"README.md": "first"})
            self.assertEqual(self.reused_after(source, partial(write_files, source, files)), 1)

    def test_another_model_of_the_same_names_sizes_and_times(self):
        def twin(seed):
            return self.stored(model(seed) | {"config.json": model(1)["config.json"]})

        self.assertEqual(self.reused_after(twin(1), lambda: twin(2)), 0)
        self.assertEqual(self.reused_after(twin(1), lambda: twin(1)), 1)

    def test_a_log_in_the_source_folder(self):
        source = self.folder(model(1))
        expected, dest = contents(self.convert(source)), self.vacant()
        for _ in range(2):
            with open(source / "job.txt", "a") as log:
                self.plain("convert", ".", dest, "-v", cwd=source, stdout=log, stderr=log)
            self.assertTrue(contents(dest) == expected)
