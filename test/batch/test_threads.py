"""Many workers on many small tasks, for ThreadSanitizer to watch."""

from batch.job import model
from support.folders import contents
from support.program import ProgramTest

BUSY = ("--threads", 6, "--chunk-rows", 8)


class Threads(ProgramTest):
    def setUp(self):
        super().setUp()
        self.source = self.folder(model(1, size=256, scales=[0.5] * 8))

    def test_convert_validate_and_diff(self):
        for method in ("read", "mmap"):
            for shard_size in ("256KiB", "1GB"):
                with self.subTest(method=method, shard_size=shard_size):
                    busy, layout = (*BUSY, "--io", method), ("--max-shard-size", shard_size)
                    dest = self.convert(self.source, *busy, *layout)
                    alone = self.convert(self.source, "--threads", 1, *layout)
                    self.assertEqual(contents(dest), contents(alone))
                    self.unquant("convert", self.source, dest, *busy, *layout)
                    self.unquant("validate", "--deep", self.source, dest, *busy)
                    self.unquant("diff", self.source, dest, *busy)

    def test_many_headers(self):
        self.unquant("validate", self.folder(model(1, size=8, scales=[0.5] * 40)), *BUSY)

    def test_findings_from_every_worker(self):
        broken = self.folder(model(1, size=256, scales=[3e38] * 8))
        self.refuse(broken, "overflow", *BUSY)
        self.convert(broken, *BUSY, "--on-overflow", "saturate", warning="out-of-range")
        self.unquant("validate", "--deep", broken, *BUSY, status=1)
        self.unquant("diff", self.source, self.folder(model(2, 256, [1] * 8)), *BUSY, status=1)
