"""Few, large reads; and the same bytes however they are read and written."""

from cli.large import StorageTest, awq, counts_reads, evict, fp8, gpt_oss, gptq, small_tensors
from support.folders import contents


class Storage(StorageTest):
    @counts_reads
    def test_the_data_is_read_once_in_large_pieces(self):
        for make in (gptq, awq, gpt_oss, fp8, small_tensors):
            with self.subTest(make.__name__):
                source = self.source(make)
                stored = (source / "model.safetensors").stat().st_size
                command = ("convert", source, self.vacant(), "-q", "--threads=2", "--device=cpu")
                planning = self.reads_of(*command, "--dry-run")
                calls, size = (
                    a - b for a, b in zip(self.reads_of(*command), planning, strict=True)
                )
                self.assertGreater(size / calls, 256 * 1024)
                self.assertLess(size, 1.1 * stored)

    def test_bytes_do_not_depend_on_how_they_travel(self):
        for make in (gptq, awq, gpt_oss, fp8, small_tensors):
            source = self.source(make)
            expected = contents(self.convert(source, "--io=read", "--no-sync", "--threads=1"))
            for flags in (["--threads=3"], ["--threads=2", "--max-memory=2MiB"]):
                with self.subTest(make.__name__, flags=flags):
                    evict(source)
                    self.assertTrue(contents(self.convert(source, *flags)) == expected)
