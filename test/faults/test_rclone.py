"""A real FUSE mount: rclone, with no cache, over a local folder."""

import os
import re
import shutil
import subprocess
import time

from faults.job import SHARDS, JobTest, model
from support.folders import contents, write_files


class Rclone(JobTest):
    def setUp(self):
        super().setUp()
        self.prepare(model(1, size=512), flags=("--max-shard-size", "512KiB"))
        self.bucket = self.folder()
        # Whoever may open the device can mount, so from here on any failure is the test's.
        try:
            os.close(os.open("/dev/fuse", os.O_RDWR))
        except OSError as error:
            self.skipTest(f"this machine allows no FUSE: {error}")
        self.assertTrue(shutil.which("rclone"), "install rclone and fuse3")

        places = ["--config", self.vacant(), "--cache-dir", self.folder()]
        flags = ["--vfs-cache-mode", "off", "-vv", *places]
        command = ["rclone", "mount", self.bucket, self.target, *flags]
        self.messages = self.scratch / "rclone.log"
        with self.messages.open("w") as messages:
            rclone = subprocess.Popen(command, stderr=messages)
        self.addCleanup(rclone.wait)
        self.addCleanup(rclone.terminate)  # It unmounts as it ends.
        while not self.target.is_mount() and rclone.poll() is None:
            time.sleep(0.05)
        said = self.messages.read_text()
        if not self.target.is_mount() and ("not permitted" in said or "denied" in said):
            self.skipTest(f"this machine allows no FUSE: {said}")
        self.assertTrue(self.target.is_mount(), said)

    def environment(self):
        # Only what is written is numbered, since other threads may read ahead.
        return super().environment() | {"FAULT_ROOT": str(self.target)}

    def assert_complete(self):
        super().assert_complete()
        self.assertTrue(contents(self.bucket) == self.new, "the bucket differs from the mount")

    def empty(self):
        shutil.rmtree(self.dest)

    def test_converting_overwriting_and_reading_back(self):
        self.flags = ["--threads", 3, "--chunk-rows", 7, "--max-shard-size", "512KiB"]
        self.assert_succeeds(self.start("--dtype", "fp32"))
        self.assert_fails(self.start(), 2, "dest-in-the-way")
        self.assert_succeeds(self.start("--overwrite"))
        self.assert_complete()
        self.assertTrue(self.assert_succeeds(self.start()).report["already_done"])
        self.unquant("validate", "--deep", self.dest)
        self.unquant("diff", self.source, self.dest)

    def test_every_file_is_stored_by_the_time_that_it_is_closed(self):
        """One that is stored later, in the background, comes back after it has been deleted."""
        write_files(self.source, {"__init__.py": ""})
        self.assert_succeeds(self.start())
        self.assertEqual((self.bucket / "dense/__init__.py").read_bytes(), b"")
        releases = re.findall(r"WriteFileHandle.Release (.*)", self.messages.read_text())
        self.assertEqual(set(releases), {"nothing to do"})

    def test_continuing(self):
        self.assert_succeeds(self.start())
        self.operations = self.logged()
        self.empty()
        self.crash(self.last("pwrite", f"/r0.{SHARDS - 1}."))
        self.assertEqual(self.assert_succeeds(self.start()).report["shards_reused"], SHARDS - 1)
        self.assert_complete()

    def test_parts_at_once(self):
        for process in [self.start("--part", f"{i}/{SHARDS}") for i in range(SHARDS)]:
            self.assert_succeeds(process)
        self.assert_succeeds(self.start())
        self.assert_complete()

    def test_dest_is_the_source_seen_through_the_mount(self):
        files = contents(self.source)
        write_files(self.target / "model", files)
        for source, dest in ((self.bucket, self.target), (self.target, self.bucket)):
            arguments = ("convert", source / "model", dest / "model", "--overwrite")
            self.unquant(*arguments, status=2, error="dest-is-source")
        self.assertTrue(contents(self.bucket / "model") == files)

    def test_a_source_on_the_mount_and_a_file_as_dest(self):
        source = write_files(self.target / "source", contents(self.source))
        self.unquant("convert", source, self.target / "one.safetensors")
        self.unquant("diff", self.source, self.bucket / "one.safetensors")
        self.unquant("convert", source, source, status=2, error="dest-is-source")
