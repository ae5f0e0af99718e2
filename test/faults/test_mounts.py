"""One run at a time on each kind of mount."""

import os
import shutil

from faults.job import SHARDS, model, visible
from faults.mounted_job import IN_PLACE, KINDS, NO_DELETE, ONE_FILE, RENAMING, MountedJobTest
from support.folders import INDEX, contents, identities, shard_name, write_files


def pipeline():
    parts = {"unet": model(1), "text_encoder": model(2)}
    files = {f"{part}/{name}": data for part in parts for name, data in parts[part].items()}
    return files | {"model_index.json": {}, "scheduler/scheduler_config.json": {}}


class Converting(MountedJobTest):
    def test_then_validating_and_running_again(self):
        def check():
            self.assert_succeeds(self.start("--dry-run"))
            self.assertEqual(contents(self.target), {})
            self.assertTrue(self.assert_succeeds(self.start()).report["published"])
            self.validate()
            before = identities(self.target)
            for flags in ((), ("--overwrite",), ("--part", "1/2"), ("--dry-run",)):
                report = self.assert_succeeds(self.start("--strict", *flags)).report
                self.assertTrue(report["already_done"])
                self.assertEqual(identities(self.target), before)

        self.each(*KINDS, check=check)
        self.each(*KINDS, check=check, **ONE_FILE)
        self.each(RENAMING, IN_PLACE, check=check, files=pipeline())

    def test_many_threads_write_in_order(self):
        def check():
            self.flags = ["--threads", 4, "--chunk-rows", 3, "--max-shard-size", "300KiB"]
            self.assert_succeeds(self.start())
            self.assert_complete()

        job = {"files": model(1, size=256), "flags": ("--max-shard-size", "300KiB")}
        self.each(RENAMING, IN_PLACE, check=check, **job)

    def test_each_file_is_renamed_once_with_the_index_and_config_last(self):
        self.mount(RENAMING)
        renamed = [op.path for op in self.operations if op.name == "rename"][1:]
        written = [op.path for op in self.operations if op.name == "fsync" and ".data" in op.path]
        self.assertEqual(renamed, written)
        self.assertEqual(len(renamed), len(self.new))

    def test_in_place_the_index_and_config_wait_for_every_other_file(self):
        self.mount(IN_PLACE)
        events = [
            (op.name, os.path.basename(op.path))
            for op in self.operations
            if os.path.dirname(op.path) == str(self.dest) and ".unquant-" not in op.path
            if op.name in ("open", "close")
        ]
        last = [(event, name) for name in (INDEX, "config.json") for event in ("open", "close")]
        self.assertEqual(events[-4:], last)
        self.assertEqual(len(events), 2 * len(self.new))

    def test_a_run_with_nothing_finished_removes_what_it_made(self):
        def check():
            first = next(op for op in self.operations if op.name == "pwrite")
            self.assert_fails(self.start(action="ENOSPC", at=first), 3, "disk-full")
            self.assertEqual(contents(self.target), {})

        self.each(RENAMING, IN_PLACE, check=check, dest="deep/er/dense")
        self.each(IN_PLACE, check=check, files=pipeline())

    def test_files_that_no_marker_claims_are_in_the_way(self):
        def check():
            self.crash(self.in_shard(0))
            write_files(self.dest, {shard_name(SHARDS, SHARDS): "mine"})
            self.assert_fails(self.start(), 2, "dest-in-the-way")
            self.assertEqual((self.dest / shard_name(SHARDS, SHARDS)).read_text(), "mine")

        self.each(RENAMING, IN_PLACE, NO_DELETE, check=check)

    def test_a_file_that_appears_just_before_ours_is_spared(self):
        self.mount(IN_PLACE)
        process = self.pause(self.last("open", "dense/tokenizer.json"))
        write_files(self.dest, {"tokenizer.json": "mine"})
        self.assert_fails(self.resume(process), 2, "dest-in-the-way")
        self.assert_fails(self.start(), 2, "dest-in-the-way")
        self.assertEqual((self.dest / "tokenizer.json").read_text(), "mine")


class Continuing(MountedJobTest):
    def test_finished_shards_are_not_written_again(self):
        def check():
            self.crash(self.in_shard())
            self.validate(status=1, error="unfinished-work")
            self.assertEqual(self.assert_succeeds(self.start()).report["shards_reused"], 2)
            self.assertEqual(len(self.written()), len(self.new) - 2)
            self.assert_complete()

        self.each(*KINDS[:-1], check=check)

    def test_a_failed_close_earns_no_marker(self):
        def check():
            path = self.in_shard(1).path
            self.assert_fails(self.start(action="EIO", at=self.last("close", path)), 3, "disk-full")
            self.assertEqual(self.assert_succeeds(self.start()).report["shards_reused"], 1)
            self.assert_complete()

        self.each(RENAMING, IN_PLACE, check=check)

    def test_the_right_size_is_not_enough(self):
        self.mount(IN_PLACE)
        shard = self.dest / shard_name(2, SHARDS)
        self.crash(self.last("close", str(shard)))
        shard.write_bytes(bytes(len(self.new[f"dense/{shard.name}"])))
        self.assert_succeeds(self.start())
        self.assert_complete()

    def test_a_marker_is_not_enough_and_the_config_goes_before_the_shard_is_rewritten(self):
        def check():
            self.crash(self.last("open", ".finished"))
            os.truncate(self.dest / shard_name(1, SHARDS), 100)
            self.assert_succeeds(self.start())
            removed = [op.path for op in self.logged() if op.name == "unlink"]
            removed = [os.path.basename(path) for path in removed if ".unquant-" not in path]
            self.assertEqual(removed[:2], ["config.json", INDEX])
            self.assert_complete()

        self.each(RENAMING, IN_PLACE, check=check)

    def test_a_rename_that_was_cut_off_while_copying(self):
        self.mount(RENAMING)
        self.crash(self.last("rename", "/r0.1."))
        name = f"dense/{shard_name(2, SHARDS)}"
        write_files(self.target, {name: bytes(len(self.new[name]))})
        self.assert_succeeds(self.start())
        self.assertEqual(self.written(), set())
        self.assert_complete()

    def test_a_shard_that_needed_a_relaxation_is_not_used_without_it(self):
        def check():
            write_files(self.source, model(1, scales=(3e38, 1, 1)))
            self.assert_succeeds(self.start("--part", "0/3", "--on-overflow", "saturate"))
            self.assert_succeeds(self.start("--on-overflow", "inf"))
            fresh = self.convert(self.source, *self.flags, "--on-overflow", "inf")
            self.assertEqual(contents(self.dest), contents(fresh))

        self.each(RENAMING, IN_PLACE, check=check)

    def test_the_shards_of_another_plan_need_overwrite_only_if_they_have_their_final_names(self):
        def check():
            self.crash(self.in_shard(), "--dtype", "fp16")
            flags = []
            if self.kind == IN_PLACE:
                self.assert_fails(self.start(), 2, "dest-in-the-way")
                flags = ["--overwrite"]
            self.assertIn("other-work", self.assert_succeeds(self.start(*flags)).codes("warning"))
            self.assert_complete()

        self.each(RENAMING, IN_PLACE, check=check)

    def test_a_file_as_dest_beside_its_source(self):
        self.mount(IN_PLACE, **ONE_FILE)
        self.source = write_files(self.target, {"a.safetensors": model(1)[shard_name(1, 3)]})
        self.dest = self.source / "dense.safetensors"
        self.assert_succeeds(self.start())
        whole, self.operations = self.dest.read_bytes(), self.logged()
        self.dest.unlink()
        for at in [op for op in self.operations if op.path == str(self.dest)][1:]:
            with self.subTest(at=at):
                self.crash(at)
                self.assert_succeeds(self.start())
                self.assertEqual(self.dest.read_bytes(), whole)
                self.dest.unlink()

    def test_a_short_config_of_a_lone_file_is_not_taken_for_the_users(self):
        weights = model(1)[shard_name(1, SHARDS)]
        write_files(self.source, {"consolidated.safetensors": weights, "params.json": {"dim": 64}})
        self.source /= "consolidated.safetensors"
        self.kind = IN_PLACE
        self.assert_succeeds(self.start())
        self.new, self.operations = contents(self.target), self.logged()
        self.reset()
        self.crash(self.last("pwrite", "params.json"))
        self.assert_succeeds(self.start())
        self.assert_complete()


class Overwriting(MountedJobTest):
    def deleted(self):
        paths = [op.path for op in self.logged() if op.name == "unlink"]
        return [os.path.basename(path) for path in paths if ".unquant-" not in path]

    def test_only_in_place_does_it_warn(self):
        def check():
            warned = "dest-in-the-way" in self.assert_succeeds(self.start()).codes("warning")
            self.assertEqual(warned, self.kind == IN_PLACE)
            self.assertEqual(self.deleted()[:2], ["config.json", INDEX])

        self.each(*KINDS[:-1], check=check, overwrite=True)

    def test_with_renames_the_old_checkpoint_outlives_a_failure(self):
        self.mount(RENAMING, overwrite=True)
        self.assert_fails(self.start(action="ENOSPC", at=self.in_shard()), 3, "disk-full")
        self.assertEqual(visible(contents(self.target)), self.old)

    def test_strict_stops_before_anything_is_deleted(self):
        self.mount(IN_PLACE, overwrite=True)
        self.assert_fails(self.start("--strict"), 1, "dest-in-the-way")
        self.assertEqual(contents(self.target), self.old)
        self.assert_succeeds(self.start("--strict", "--allow", "dest-in-the-way"))
        self.assert_complete()


class WithoutDelete(MountedJobTest):
    def assert_must_delete(self, process, name):
        finding = self.assert_fails(process, 3, "io-error").finding("io-error")
        self.assertIn(name, finding)
        self.assertIn("--allow-delete", finding)

    def test_a_short_file_stops_the_rerun_until_deleting_is_allowed(self):
        self.mount(NO_DELETE)
        self.crash(self.in_shard())
        self.assert_must_delete(self.start(), shard_name(SHARDS, SHARDS))
        self.kind = IN_PLACE
        self.assertEqual(self.assert_succeeds(self.start()).report["shards_reused"], 2)
        self.assert_complete()

    def test_a_refused_overwrite_leaves_a_checkpoint_that_validates(self):
        self.mount(NO_DELETE)
        self.assert_succeeds(self.start())
        for _ in range(2):
            self.assert_must_delete(self.start("--overwrite", "--dtype", "fp16"), "config.json")
            self.assert_complete()
            self.validate()

    def test_a_work_folder_that_stayed_is_used_again(self):
        self.mount(NO_DELETE)
        for flags in ((), (), ("--dtype", "fp16")):
            for name in visible(contents(self.target)):
                (self.target / name).unlink()
            report = self.assert_succeeds(self.start("--strict", *flags)).report
            self.assertEqual(report["shards_reused"], 0)
            self.validate()

    def test_a_run_that_comes_too_early_does_no_harm(self):
        self.mount(NO_DELETE)
        first = self.pause(self.in_shard(1))
        self.assert_must_delete(self.start(), shard_name(2, SHARDS))
        self.assert_succeeds(self.resume(first))
        self.assert_complete()


class Parts(MountedJobTest):
    def part(self, index, **fault):
        return self.start("--part", f"{index}/{SHARDS}", **fault)

    def test_the_last_part_publishes(self):
        def check():
            for done, index in enumerate((2, 0, 1), 1):
                report = self.assert_succeeds(self.part(index)).report
                self.assertEqual(report["shards_missing"], SHARDS - done)
                self.assertEqual(report["published"], done == SHARDS)
                self.assert_loads_whole_or_not()
            self.assert_complete()

        self.each(*KINDS, check=check)
        self.each(RENAMING, IN_PLACE, check=check, overwrite=True)
        self.each(RENAMING, IN_PLACE, check=check, overwrite=True, old_shard_size="1GB")

    def test_a_job_deletes_only_its_own_shards(self):
        self.mount(IN_PLACE, overwrite=True)
        self.assert_succeeds(self.part(0))
        for number in (2, 3):
            name = f"dense/{shard_name(number, SHARDS)}"
            self.assertEqual((self.target / name).read_bytes(), self.old[name])

        self.mount(IN_PLACE)
        self.crash(self.in_shard(1))
        unfinished = self.dest / shard_name(2, SHARDS)
        before = identities(self.target)[unfinished]
        self.assertEqual(self.assert_succeeds(self.part(2)).report["shards_missing"], 1)
        self.assertEqual(identities(self.target)[unfinished], before)

    def test_a_job_leaves_side_files_that_another_has_begun(self):
        self.mount(IN_PLACE)
        self.crash(self.last("close", "dense/tokenizer.json"))
        before = identities(self.target)
        report = self.assert_succeeds(self.part(0)).report
        self.assertEqual((report["published"], report["shards_missing"]), (False, 0))
        self.assertEqual(identities(self.target), before)
        self.assert_succeeds(self.start())
        self.assert_complete()


class ChangingInodes(MountedJobTest):
    def test_dest_is_still_known_for_the_source(self):
        self.mount(RENAMING)
        before = contents(self.source)
        (self.root / "link").symlink_to(self.source)
        shard = self.root / "link" / shard_name(1, SHARDS)
        for dest in (self.source, self.root / "link", self.source / "x/..", shard):
            with self.subTest(dest):
                self.dest = dest
                self.assert_fails(self.start("--overwrite"), 2, "dest-is-source")
                self.assertEqual(contents(self.source), before)

    def test_a_dest_inside_the_source_and_a_circle_of_links_are_passed_over(self):
        self.mount(RENAMING)
        (self.source / "circle").symlink_to(self.source)
        self.dest = self.source / "dense"
        for _ in range(2):
            self.assert_succeeds(self.start("--strict"))
        self.assertEqual({f"dense/{k}": v for k, v in contents(self.dest).items()}, self.new)

    def test_links_from_a_disk_into_the_mount(self):
        self.mount(RENAMING)
        links = self.folder({"tokenizer.json": (self.source / "tokenizer.json").read_bytes()})
        for path in self.source.iterdir():
            if path.name != "tokenizer.json":
                (links / path.name).symlink_to(path)
        self.source = links
        self.assert_succeeds(self.start())
        self.assert_complete()

    def test_a_source_changes_only_with_its_size_or_time(self):
        self.mount(IN_PLACE)
        shard = self.source / shard_name(SHARDS, SHARDS)
        process = self.pause(self.in_shard(0))
        os.replace(shutil.copy2(shard, self.root / "copy"), shard)
        self.assert_succeeds(self.resume(process))
        self.reset()
        process = self.pause(self.in_shard(0))
        os.utime(shard, (1e9, 1e9))
        self.assert_fails(self.resume(process), 3, "source-changed")
        self.assertFalse((self.dest / INDEX).exists())
