"""The job of job.py, with everything that it touches on an imitated mount."""

from faults.job import FAULTS, JobTest, visible
from support.folders import contents

MOUNTS = FAULTS.with_name("libmounts.so")
RENAMING, IN_PLACE, NO_DELETE = "gcsfuse", "mountpoint", "mountpoint-no-delete"
KINDS = (RENAMING, "rclone", "databricks", IN_PLACE, NO_DELETE)
ONE_FILE = {"dest": "dense.safetensors", "flags": ()}


class MountedJobTest(JobTest):
    """`self.new` comes from a run on a plain disk, and `self.operations` from one on the mount."""

    kind = None

    def environment(self):
        if not self.kind:
            return super().environment()
        return {
            "LD_PRELOAD": f"{FAULTS}:{MOUNTS}",
            # Sources are read ahead on other threads, which would shuffle the numbers.
            "FAULT_ROOT": str(self.target),
            "MOUNT_ROOT": str(self.root),
            "MOUNT_KIND": self.kind,
        }

    def mount(self, kind, overwrite=False, **job):
        self.kind = None
        (self.prepare_overwrite if overwrite else self.prepare)(**job)
        self.kind = kind
        self.assert_succeeds(self.start())
        self.assert_complete()
        self.operations = self.logged()
        self.assertTrue(self.last("rename", ".probe"), "the mount was not taken for one")
        self.reset()

    def each(self, *kinds, check, **job):
        for kind in kinds:
            with self.subTest(kind, **{key: job[key] for key in job.keys() - {"files"}}):
                self.mount(kind, **job)
                check()

    def changes(self):
        """The operations before which the mount is in a new state."""
        first = next(op for op in self.operations if op.name == "mkdir")
        written = {op.path for op in self.operations if op.name == "pwrite"}
        return [
            op
            for op in self.operations[first.number - 1 :]
            if op.name not in ("open", "fsync", "close")
            or (op.name == "open" and "/r0." in op.path)
            or (op.name != "fsync" and op.path in written)
        ]

    def in_shard(self, index=2):
        """The last write to a shard, under whichever name."""
        marks = (f"/r0.{index}.", f"/model-{index + 1:05}-")
        writes = [op for op in self.operations if op.name == "pwrite"]
        return [op for op in writes if any(mark in op.path for mark in marks)][-1]

    def written(self):
        """The files that the last run wrote bytes to."""
        return {op.path for op in self.logged() if op.name == "pwrite"}

    def validate(self, **expected):
        return self.unquant("validate", self.dest, env=self.environment(), **expected)

    def assert_complete(self):
        if self.kind != NO_DELETE:
            return super().assert_complete()
        self.assertTrue(visible(contents(self.target)) == self.new, "the files differ")
        self.assertTrue(list(self.target.rglob("*.finished")))
        return None

    def assert_loads_whole_or_not(self, *wholes):
        """A file may be short here, but not if an index or a config leads a loader to it."""
        found = {k: v for k, v in visible(contents(self.target)).items() if v is not None}
        entries = {name for name in found if name.endswith((".index.json", "/config.json"))}
        self.assertTrue(
            not entries
            or any(
                all(whole.get(name, b"?").startswith(found[name]) for name in entries)
                and without_entries(found) == without_entries(whole)
                for whole in (self.old, self.new, *wholes)
            ),
            f"a loader would see a mix or a part: {sorted(found)}",
        )


def without_entries(files):
    return {k: v for k, v in files.items() if not k.endswith((".index.json", "/config.json"))}
