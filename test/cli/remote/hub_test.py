"""What the tests of remote sources share. No run of theirs knows of any server but their own."""

import contextlib
import random
from unittest import mock

from support.folders import contents, shard_name, sharded
from support.hub import Hub
from support.program import ROOT, ProgramTest
from support.tensors import Tensor, encode

TINY = ROOT / "data/tiny-fp8"
REPO = "owner/tiny"
SOURCE = f"hf://{REPO}"
FIRST = shard_name(1, 2)
TOKEN = "hf_SecretTokenOfTheTests"
HEAD = 64 << 10  # What the first read of a file takes.
TAIL = 4 << 10  # What is read of its end, to see whether a download was cut off.


def noise(size, seed=0):
    """A tensor that is copied as it is, in which a misplaced byte shows."""
    return Tensor("U8", [size], random.Random(seed).randbytes(size))


def one_file(size=300_000, seed=0):
    return encode({"a": noise(size, seed)})


def many_shards(count, size=300_000, seed=0):
    return sharded(*({f"t{i}": noise(size, seed + i)} for i in range(count)))


def is_data(request):
    """Whether it reads past a header, and is more than a look at a file's end or a sample."""
    if request.kind != "read":
        return False
    first, last = request.span
    return last >= HEAD and last + 1 - first > TAIL


class HubTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.closing = contextlib.ExitStack()
        self.addCleanup(self.closing.close)
        self.home = self.folder()
        self.use_hub()

    def new_hub(self, **options):
        hub = self.closing.enter_context(Hub(**options))
        hub.commit = hub.publish(REPO, TINY)
        return hub

    def use_hub(self, **options):
        """Every run from now on has a new Hub as its endpoint."""
        self.hub = self.new_hub(**options)
        self.closing.enter_context(mock.patch.dict("os.environ", self.hub.environment(self.home)))

    def publish(self, files, revision="main"):
        """Replaces the repository's files, and returns a local copy."""
        folder = self.folder(files)
        self.hub.commit = self.hub.publish(REPO, folder, revision)
        return folder

    def answer(self, kind, reply):
        """The Hub gives this reply to every request of a kind."""
        self.hub.script = lambda request, _: reply if request.kind == kind else None

    def assert_converts_as(self, source, local, *flags, **options):
        remote = contents(self.convert(source, *flags, **options))
        self.assertTrue(remote == contents(self.convert(local, *flags)), f"{source} differs")

    def assert_fails(self, source, code, *words, status=3, flags=(), **options):
        """The conversion has this one error, with these words, and publishes nothing."""
        dest = self.vacant()
        outcome = self.unquant("convert", source, dest, *flags, status=status, **options)
        self.assertEqual(outcome.codes("error"), {code}, outcome)
        for word in words:
            self.assertIn(word, outcome.report["findings"][-1]["message"], outcome)
        self.assertEqual(list(dest.glob("[!.]*")), [], outcome)
        return outcome
