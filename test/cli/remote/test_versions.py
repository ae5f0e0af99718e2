"""An output never has a byte from the wrong place, or bytes of two versions of a file."""

import gzip

from cli.remote.hub_test import HEAD, SOURCE, HubTest, is_data, many_shards, one_file
from support.folders import contents
from support.hub import Reply, refusal

NAME = "model.safetensors"
SMALL_SHARDS = ("--max-shard-size=300KB", "--threads=1")


class Ranges(HubTest):
    def setUp(self):
        super().setUp()
        self.file = one_file()
        self.local = self.publish({NAME: self.file})
        self.sources = (SOURCE, self.hub.put(NAME, self.file))

    def test_a_small_file_may_be_sent_whole(self):
        for chunked in (False, True):
            self.answer("read", Reply(body=self.file, chunked=chunked))
            for source in self.sources:
                self.assert_converts_as(source, self.local)

    def test_a_large_one_may_not(self):
        file = one_file(16 << 20)
        self.publish({NAME: file})
        for chunked in (False, True):
            self.answer("read", Reply(body=file, chunked=chunked))
            for source in self.sources:
                self.assert_fails(source, "network-error", NAME, "ignores Range")

    def test_a_range_may_end_early_or_late(self):
        def other_length(request, _):
            if request.kind != "read":
                return None
            request.headers["range"] = f"bytes={request.span[0]}-{request.span[0] + length}"
            return self.hub.answer(request)

        self.hub.script = other_length
        for length in (20_000, 1 << 20):
            for source in self.sources:
                with self.subTest(length=length):
                    self.assert_converts_as(source, self.local)

    def test_a_body_that_is_not_shown_to_be_the_range(self):
        size = len(self.file)
        for headers, body in (
            ({"Content-Range": f"bytes 0-{size - 1}/{size}"}, self.file),
            ({"Content-Range": f"bytes {HEAD}-{size - 1}/*"}, self.file[HEAD:]),
            ({}, self.file[HEAD:]),
            (
                {"Content-Range": f"bytes {HEAD}-{size - 1}/{size}", "Content-Encoding": "gzip"},
                gzip.compress(self.file[HEAD:]),
            ),
        ):
            reply = Reply(206, headers, body)
            self.hub.script = lambda request, _, reply=reply: reply if is_data(request) else None
            for source in self.sources:
                self.assert_fails(source, "network-error", "ignores Range")

    def test_another_size(self):
        size = len(self.file)
        for reply in (
            Reply(206, {"Content-Range": f"bytes {HEAD}-{size - 1}/{size + 1}"}, self.file[HEAD:]),
            Reply(416, {"Content-Range": "bytes */10"}),
            Reply(body=self.file[:-1]),
            Reply(body=self.file[:-1], chunked=True),
            Reply(body=self.file + b"!", chunked=True),
        ):
            self.hub.script = lambda request, _, reply=reply: reply if is_data(request) else None
            for source in self.sources:
                self.assert_fails(source, "source-changed", NAME)

    def test_another_content_id(self):
        def change(request, reply):
            reply.headers.pop("ETag")
            reply.headers[header] = "new" if is_data(request) else "old"

        self.hub.script, url = change, self.sources[1]
        for header in ("ETag", "Last-Modified"):
            with self.subTest(header):
                self.assert_fails(url, "source-changed", NAME, header)
                self.unquant("validate", url, "--deep", status=3, error="source-changed")

    def test_a_content_id_that_goes_missing(self):
        def untag(request, reply):
            if is_data(request):
                del reply.headers["ETag"]

        self.hub.script = untag
        self.assert_fails(self.sources[1], "source-changed", NAME, "ETag")
        self.assert_converts_as(SOURCE, self.local)

    def test_a_change_is_not_taken_for_one_of_dest(self):
        dest = self.convert(self.sources[1])
        self.hub.script = lambda r, reply: reply.headers.update(ETag=str(is_data(r)))
        self.unquant("convert", self.sources[1], dest, status=3, error="source-changed")

    def test_an_empty_file(self):
        self.assert_fails(self.hub.put("empty.safetensors", b""), "not-safetensors", status=1)


class Continuing(HubTest):
    def fetched(self):
        return {request.file for request in self.hub.requests if is_data(request)}

    def stop_early(self):
        """Returns a DEST in which one shard is finished and a run has failed, and its source."""
        dest = self.vacant()
        self.unquant("convert", SOURCE, dest, *SMALL_SHARDS, "--part=0/3")
        (used,) = self.fetched()
        self.hub.script = lambda request, _: refusal(400) if is_data(request) else None
        self.unquant("convert", SOURCE, dest, *SMALL_SHARDS, status=3, error="network-error")
        self.assertEqual(list(dest.glob("[!.]*")), [])
        self.hub.script = lambda *_: None
        self.hub.requests.clear()
        return dest, used

    def finish(self, source, dest, local):
        """Returns whether any shard was reused."""
        report = self.unquant("convert", source, dest, *SMALL_SHARDS).report
        self.assertTrue(contents(dest) == contents(self.convert(local, *SMALL_SHARDS)))
        return report["shards_reused"] > 0

    def test_finished_shards_are_not_fetched_again(self):
        self.publish(many_shards(3))
        dest, used = self.stop_early()
        local = self.publish(many_shards(3) | {"README.md": "another commit of the same weights"})
        self.assertTrue(self.finish(SOURCE, dest, local))
        self.assertNotIn(used, self.fetched())

    def test_they_are_not_used_after_a_push_of_the_same_sizes(self):
        self.publish(many_shards(3))
        dest, _ = self.stop_early()
        self.assertFalse(self.finish(SOURCE, dest, self.publish(many_shards(3, seed=9))))

    def test_a_plain_url_by_its_content_id_and_not_its_query(self):
        def put(seed):
            shards = [s for n, s in many_shards(3, seed=seed).items() if n.endswith("tensors")]
            local = self.folder({NAME: shards[0] | shards[1] | shards[2]})
            return self.hub.put(NAME, local / NAME), local

        for header, seed, reused in (
            ("ETag", 0, True),
            ("ETag", 9, False),
            ("Last-Modified", 0, True),
            ("Last-Modified", 9, False),
            ("X-Neither", 0, False),
        ):

            def tag(_, reply, header=header):
                reply.headers[header] = reply.headers.pop("ETag")

            with self.subTest(header=header, seed=seed):
                url, local = put(0)
                dest = self.vacant()
                self.hub.script = tag
                self.unquant("convert", f"{url}?key=1", dest, *SMALL_SHARDS, "--part=0/3")
                url, local = put(seed)
                self.assertEqual(self.finish(f"{url}?key=2", dest, local), reused)
