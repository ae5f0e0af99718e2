"""Which earlier work a run takes up, and which it does not."""

import os
import shutil
import subprocess

from cli import layouts
from faults.job import SHARDS, JobTest, model, visible
from support.folders import contents, identities, shard_name, sharded, write_files
from support.program import Outcome
from support.tensors import filled


class Continuing(JobTest):
    def test_finished_shards_are_reused_under_any_resource_flags(self):
        self.crash(self.in_shard())
        finished = self.staged_shards()
        self.assertEqual(len(finished), SHARDS - 1)
        self.flags = ["--max-shard-size", "8KiB", "--threads", 3, "--io", "mmap", "--chunk-rows", 5]
        self.assert_succeeds(self.start())
        self.assertLessEqual(finished, self.published())
        self.assert_complete()

    def test_a_copy_of_the_source_with_the_same_times_continues(self):
        self.crash(self.in_shard())
        finished = self.staged_shards()
        self.source = shutil.copytree(self.source, self.root / "on-another-node")
        self.assert_succeeds(self.start())
        self.assertLessEqual(finished, self.published())

    def test_a_run_with_nothing_finished_removes_what_it_made(self):
        self.prepare(dest="deep/er/dense")
        self.assert_fails(self.start(action="ENOSPC", at=self.in_shard(0)), 3, "disk-full")
        self.assertEqual(contents(self.target), {})

    def test_a_finished_job_touches_nothing(self):
        self.assert_succeeds(self.start())
        before = identities(self.target)
        for flags in ((), ("--overwrite",)):
            self.assert_succeeds(self.start(*flags))
            self.assertEqual(identities(self.target), before)

    def test_one_wrong_byte_in_any_file_is_in_the_way(self):
        for name, data in self.new.items():
            with self.subTest(name):
                write_files(self.target, self.new | {name: data[:-1] + bytes([data[-1] ^ 1])})
                self.assert_fails(self.start(), 2, "dest-in-the-way")
                self.assert_succeeds(self.start("--overwrite"))
                self.assert_complete()

    def test_parts_replace_a_dest_in_which_only_one_shard_differs(self):
        name = f"dense/{shard_name(SHARDS, SHARDS)}"
        write_files(self.target, self.new | {name: self.new[name][:-2] + b"\x01\x01"})
        for index in range(SHARDS):
            self.assert_succeeds(self.start("--overwrite", "--part", f"{index}/{SHARDS}"))
        self.assert_complete()

    def test_rolling_forward_spares_a_file_put_there_since(self):
        self.crash(self.last("rename", ".publishing/"))
        (self.dest / "config.json").write_text("mine")
        self.assert_fails(self.start(), 2, "dest-in-the-way")
        self.assertEqual((self.dest / "config.json").read_text(), "mine")
        self.assert_succeeds(self.start("--overwrite"))
        self.assert_complete()

    def test_unfinished_work_fails_validation(self):
        self.crash(self.in_shard())
        write_files(self.target, self.new)
        self.unquant("validate", self.dest, status=1, error="unfinished-work")

    def test_scratch_files_of_killed_runs_do_not_pile_up(self):
        self.crash(self.in_shard())
        (local,) = self.target.rglob("*.tmp")
        busy, idle = (local.with_name(f"2.another_node-1-{i}.tmp") for i in range(2))
        busy.touch()
        idle.touch()
        os.utime(idle, (0, 0))
        self.assert_succeeds(self.start("--part", f"0/{SHARDS}"))
        self.assertEqual(list(self.target.rglob("*.tmp")), [busy])
        self.assert_succeeds(self.start())
        self.assert_complete()

    def test_the_scratch_file_of_a_live_run_is_left_alone(self):
        other = self.pause(self.in_shard())
        (scratch,) = self.target.rglob("*.tmp")
        self.assert_succeeds(self.start("--part", f"0/{SHARDS}"))
        self.assertTrue(scratch.exists())
        self.assert_succeeds(self.resume(other))
        self.assert_complete()


class RelaxedChecks(JobTest):
    RELAXATIONS = (
        (0.0, "zero-scale", ("--allow", "zero-scale")),
        (3e38, "overflow", ("--on-overflow", "saturate")),
    )

    def test_finished_shards_survive_relaxing_a_check(self):
        for scale, code, relaxation in self.RELAXATIONS:
            with self.subTest(code):
                self.reset()
                write_files(self.source, model(1, scales=(1, 1, scale)))
                self.assert_fails(self.start(), 1, code)
                finished = self.staged_shards()
                self.assertEqual(len(finished), 2)
                self.assert_succeeds(self.start(*relaxation))
                self.assertLessEqual(finished, self.published())

    def make_relaxed_shard(self, scale, relaxation):
        self.reset()
        write_files(self.source, model(1, scales=(scale, 1, 1)))
        self.assert_succeeds(self.start("--part", f"0/{SHARDS}", *relaxation))
        self.assertEqual(len(self.staged_shards()), 1)

    def test_a_shard_that_needed_a_relaxation_is_not_used_without_it(self):
        for scale, code, relaxation in self.RELAXATIONS:
            with self.subTest(code):
                self.make_relaxed_shard(scale, relaxation)
                self.assert_fails(self.start(), 1, code)
                self.assertEqual(visible(contents(self.target)), {})

    def test_a_saturated_shard_is_not_used_when_infinities_are_asked_for(self):
        self.make_relaxed_shard(3e38, ("--on-overflow", "saturate"))
        self.assert_succeeds(self.start("--on-overflow", "inf"))
        fresh = self.convert(self.source, *self.flags, "--on-overflow", "inf")
        self.assertEqual(contents(self.dest), contents(fresh))


class OtherWork(JobTest):
    def test_work_of_another_plan_is_named_and_removed_after_publishing(self):
        self.crash(self.in_shard(), "--dtype", "fp16")
        (work,) = self.dest.iterdir()
        outcome = self.assert_succeeds(self.start("--part", "0/2"))
        self.assertIn(work.name, outcome.finding("other-work"))
        self.assertTrue(work.exists())
        self.assert_succeeds(self.start())
        self.assert_complete()

    def test_overwrite_removes_it_at_once(self):
        self.crash(self.in_shard(), "--dtype", "fp16")
        (work,) = self.dest.iterdir()
        self.assert_succeeds(self.start("--part", "0/2", "--overwrite"))
        self.assertFalse(work.exists())

    def test_options_that_change_values_but_no_header_make_another_plan(self):
        blocks = layouts.scaled_fp8("weight_scale_inv", (32, 64))
        for layout, flag, first, second in (
            (blocks, "--block-size", "32x64", "33x64"),
            (layouts.gptq(4, shuffled=True), "--assume", "gptq=v1", "gptq=v2"),
            (layouts.nvfp4("unknown"), "--assume", "nvfp4=modelopt", "nvfp4=comfy"),
        ):
            with self.subTest(second):
                files = sharded(layout.stored, {"norm": filled("F32", [1])})
                self.prepare(files, flags=("--max-shard-size", 1, flag, second))
                self.flags[-1] = first
                self.assert_succeeds(self.start("--part", "0/2"))
                self.assertTrue(self.staged_shards())
                self.flags[-1] = second
                self.assert_succeeds(self.start())
                self.assert_complete()

    def test_work_from_other_weights_with_the_same_headers_is_not_used(self):
        write_files(self.source, model(2))
        for path in self.source.iterdir():
            os.utime(path, (1e9, 1e9))
        self.crash(self.in_shard())
        write_files(self.source, model(1))
        self.assertIn("other-work", self.assert_succeeds(self.start()).codes("warning"))
        self.assert_complete()


class Syncing(JobTest):
    def test_each_file_is_synced_before_it_gets_its_name(self):
        scratch_files = {op.path for op in self.operations if op.name == "pwrite"}
        self.assertGreaterEqual(len(scratch_files), len(self.new))
        for path in scratch_files:
            names = [op.name for op in self.operations if op.path == path]
            self.assertEqual(names[-4:], ["pwrite", "fsync", "close", "rename"], path)

    def test_no_sync(self):
        self.assert_succeeds(self.start("--no-sync"))
        self.assertNotIn("fsync", [op.name for op in self.logged()])
        self.assert_complete()

    def test_unsynced_shards_are_reused_until_a_reboot(self):
        for index in range(2):
            self.assert_succeeds(self.start("--no-sync", "--part", f"{index}/{SHARDS}"))
        kept, lost = sorted(self.target.rglob("*+unsynced-*"))
        identity = identities(self.target)[kept]
        # What a power cut may leave: the mark of another boot, the right size, and no data.
        lost.write_bytes(bytes(lost.stat().st_size))
        lost.rename(lost.with_name(lost.name[:-8] + "0" * 8))
        self.assert_succeeds(self.start("--no-sync"))
        self.assertIn(identity, self.published())
        self.assert_complete()

    def test_a_large_file_is_written_back_as_it_grows(self):
        self.prepare(model(1, size=3072, scales=[1]), flags=("--dtype", "fp32", "--io", "read"))
        write_back = self.last("sync_file_range", ".tmp")
        self.assertLess(write_back.number, self.last("fsync", write_back.path).number)
        self.assert_fails(self.start(action="EIO", at=write_back), 3, "disk-full")


class ChangingSource(JobTest):
    def check(self, change):
        for method in ("read", "mmap", "direct"):
            with self.subTest(method):
                if method == "direct":
                    self.require_direct_io()
                self.prepare(model(1, size=256), flags=("--io", method, "--chunk-rows", 16))
                writes = [op for op in self.operations if op.name == "pwrite"]
                process = self.pause(writes[len(writes) // 4])
                shard = self.source / shard_name(SHARDS, SHARDS)
                change(shard)
                outcome = self.assert_fails(self.resume(process), 3, "source-changed")
                self.assertIn(shard.name, outcome.finding("source-changed"))
                self.assertEqual(visible(contents(self.target)), {})

    def test_truncated(self):
        self.check(lambda shard: os.truncate(shard, 4096))

    def test_replaced(self):
        self.check(lambda shard: os.replace(shutil.copy2(shard, self.vacant()), shard))

    def test_modified(self):
        self.check(lambda shard: os.utime(shard, (1e9, 1e9)))

    def test_removed(self):
        self.check(os.unlink)

    def test_a_shard_made_from_a_changing_file_is_not_kept(self):
        """Even if the file then gets its old time back, as under `rsync --inplace`."""
        shard = self.source / shard_name(SHARDS, SHARDS)
        data, status = shard.read_bytes(), shard.stat()
        process = self.pause(self.last("pread", shard.name))
        shard.write_bytes(data[:-64] + bytes(64))
        os.utime(shard, (1e9, 1e9))
        self.assert_fails(self.resume(process), 3, "source-changed")
        shard.write_bytes(data)
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
        self.assert_succeeds(self.start())
        self.assert_complete()


class FullFileSystem(JobTest):
    def mount(self, options):
        command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", self.target]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    def test_refuses_then_fills_then_continues(self):
        self.prepare(model(1, size=256), flags=("--max-shard-size", "128KiB"))
        if not (shutil.which("mount") and self.mount("size=320k")):
            self.skipTest("mounting a small tmpfs is not permitted")
        self.addCleanup(subprocess.run, ["umount", self.target], check=True)

        self.assert_fails(self.start(), 3, "low-space")
        self.assertEqual(contents(self.target), {})
        self.assertIn("low-space", Outcome(self.start("--dry-run")).codes())

        self.assert_fails(self.start("--allow", "low-space"), 3, "disk-full")
        finished = self.staged_shards()
        self.assertEqual(len(finished), 2)
        self.assertEqual(list(self.target.rglob("*.tmp")), [])

        # Room for the missing shard, but not for all three again.
        self.assertTrue(self.mount("remount,size=500k"))
        self.assert_succeeds(self.start())
        self.assertLessEqual(finished, self.published())
        self.assert_complete()
