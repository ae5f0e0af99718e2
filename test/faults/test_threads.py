"""Many workers on many small tasks, for ThreadSanitizer to watch."""

from faults.job import FAULTS, model
from support.folders import contents, shard_name
from support.program import ProgramTest, needs_plain_build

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

    @needs_plain_build
    def test_buffers_own_whole_pages_of_64_kib(self):
        shards = (model(1, size, [0.5])[shard_name(1, 1)] for size in (8, 100, 300))
        growing = {f"{i}.{k}": v for i, shard in enumerate(shards) for k, v in shard.items()}
        source = self.folder({"model.safetensors": growing})
        env = {"LD_PRELOAD": str(FAULTS), "FAULT_PAGE": "65536"}
        dest = self.convert(source, "--threads=1", env=env)
        self.assertEqual(contents(dest), contents(self.convert(source)))

    def test_many_headers(self):
        self.unquant("validate", self.folder(model(1, size=8, scales=[0.5] * 40)), *BUSY)

    def test_findings_from_every_worker(self):
        broken = self.folder(model(1, size=256, scales=[3e38] * 8))
        self.refuse(broken, "overflow", *BUSY)
        self.convert(broken, *BUSY, "--on-overflow", "saturate", warning="out-of-range")
        self.unquant("validate", "--deep", broken, *BUSY, status=1)
        self.unquant("diff", self.source, self.folder(model(2, 256, [1] * 8)), *BUSY, status=1)
