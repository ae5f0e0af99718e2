"""huggingface_hub's cache is read where it helps, and never written."""

from cli.remote.hub_test import FIRST, REPO, SOURCE, TINY, HubTest
from support.folders import contents, identities, write_files

OFFLINE = {"env": {"HF_HUB_OFFLINE": "1"}}


class Cache(HubTest):
    def setUp(self):
        super().setUp()
        self.cached = self.home / "hub/models--owner--tiny"
        self.snapshot = self.cached / "snapshots" / self.hub.commit
        self.snapshot.mkdir(parents=True)
        write_files(self.cached, {"refs/main": self.hub.commit, "refs/refs/pr/1": self.hub.commit})
        for name, blob in self.hub.commits[self.hub.commit].items():
            write_files(self.cached, {f"blobs/{blob.content_id(name)}": blob[:]})
            (self.snapshot / name).symlink_to(f"../../blobs/{blob.content_id(name)}")

    def test_cached_files_are_not_fetched(self):
        before = identities(self.home)
        self.assert_converts_as(SOURCE, TINY)
        self.assertEqual([request.kind for request in self.hub.requests], ["pin", "list"])
        self.assertEqual(identities(self.home), before)
        self.assertNotIn(str(self.home), self.unquant("inspect", SOURCE, "--tensors").stdout)

    def test_missing_and_short_files_are(self):
        (self.snapshot / "config.json").unlink()
        (self.snapshot / FIRST).write_bytes((TINY / FIRST).read_bytes()[:-1])
        before = identities(self.home)
        self.assert_converts_as(SOURCE, TINY, env={"HF_HUB_CACHE": ""})
        self.assertEqual({r.file for r in self.hub.asked("read")}, {"config.json", FIRST})
        self.assertEqual(identities(self.home), before)

    def test_another_commit_is_not_used(self):
        files = contents(TINY)
        self.assert_converts_as(SOURCE, self.publish(files | {FIRST: files[FIRST][:-1] + b"\1"}))

    def test_it_is_never_dest(self):
        before = identities(self.home)
        for options in ({}, OFFLINE):
            arguments = ("convert", SOURCE, self.snapshot, "--overwrite")
            self.unquant(*arguments, status=2, error="dest-is-source", **options)
        self.assertEqual(identities(self.home), before)

    def test_offline(self):
        for value in ("1", "ON", "yes", "True"):
            self.assert_converts_as(SOURCE, TINY, env={"HF_HUB_OFFLINE": value})
        for revision in ("refs/pr/1", self.hub.commit):
            self.assert_converts_as(f"{SOURCE}@{revision}/{FIRST}", TINY / FIRST, **OFFLINE)
        self.assertEqual(self.hub.requests, [])
        self.unquant("inspect", SOURCE, env={"HF_HUB_OFFLINE": "0"})
        self.assertNotEqual(self.hub.requests, [])

    def test_offline_and_not_cached(self):
        url = self.hub.put(FIRST, TINY / FIRST)
        for source in (
            "hf://owner/other",
            f"{SOURCE}@v2",
            f"{SOURCE}@{'a' * 40}",
            f"{SOURCE}/x",
            url,
        ):
            self.assert_fails(source, "not-found", source, "HF_HUB_OFFLINE", **OFFLINE)
        (self.snapshot / FIRST).unlink()
        self.unquant("validate", SOURCE, status=1, error="missing-shard", **OFFLINE)
        self.assertEqual(self.hub.requests, [])

    def test_jobs_with_and_without_it_work_together(self):
        dest, flag = self.vacant(), "--max-shard-size=100KB"
        jobs = ({"env": {"HF_HUB_CACHE": str(self.folder())}}, {}, OFFLINE)
        for number, options in enumerate(jobs):
            self.unquant("convert", f"hf://{REPO}", dest, flag, f"--part={number}/3", **options)
        self.assertEqual(contents(dest), contents(self.convert(TINY, flag)))
