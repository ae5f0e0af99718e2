"""Failures that may pass are waited out. The waits are real, so the cases run side by side."""

import itertools
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

from cli.remote.hub_test import HEAD, REPO, SOURCE, TAIL, TINY, HubTest, is_data, one_file
from support.folders import contents
from support.hub import Reply, refusal
from support.program import PATIENCE, Outcome, start

NAME = "model.safetensors"


def gaps(requests):
    return [later.time - earlier.time for earlier, later in itertools.pairwise(requests)]


def at_first(kind, *replies):
    """A script that gives these replies to the first requests of a kind."""
    remaining = iter(replies)
    return lambda request, _: next(remaining, None) if request.kind == kind else None


class Waiting(HubTest):
    def scripted(self, script, **variables):
        """A Hub of its own with one file, and the arguments that make a run use it."""
        hub = self.new_hub()
        hub.publish(REPO, self.local)
        hub.script = script
        return hub, {"env": hub.environment(self.home) | variables}

    def test_all_cases(self):
        self.local = self.folder({NAME: one_file()})
        cases = [getattr(self, name) for name in dir(self) if name.startswith("case_")]
        with ThreadPoolExecutor(len(cases) + 1) as pool:
            for case, running in [(case, pool.submit(case)) for case in cases]:
                with self.subTest(case.__name__):
                    running.result()

    def case_retries_are_spent(self):
        statuses = (408, 429, 500, 502, 504, 503, 200)
        hub, options = self.scripted(at_first("read", *map(refusal, statuses)))
        host = hub.storage.removeprefix("http://")
        self.assert_fails(SOURCE, "network-error", REPO, host, "503", **options)
        for gap, least in zip(gaps(hub.asked("read")), (1, 2, 4, 8, 8), strict=True):
            self.assertGreaterEqual(gap, least)

    def case_nothing_listens(self):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            host = f"127.0.0.1:{closed.getsockname()[1]}"
            self.assert_fails(f"http://{host}/a.safetensors", "network-error", host, "connect")

    def case_every_step_is_retried(self):
        scripts = [at_first(kind, refusal(503)) for kind in ("pin", "list", "resolve", "read")]
        _, options = self.scripted(
            lambda *asked: next(filter(None, (s(*asked) for s in scripts)), 0)
        )
        self.assert_converts_as(SOURCE, self.local, **options)

    def case_a_cut_listing_is_fetched_again(self):
        _, options = self.scripted(at_first("list", Reply(body=b"[]    ", cut_after=2)))
        self.assert_converts_as(SOURCE, self.local, **options)

    def case_cuts_are_resumed_for_as_long_as_there_is_progress(self):
        def cut(request, reply):
            if is_data(request):
                reply.cut_after = 30_000

        hub, options = self.scripted(cut)
        self.assert_converts_as(SOURCE, self.local, **options)
        self.assertGreater(len(hub.asked("read")), 7)
        first, second, *_ = filter(is_data, hub.requests)
        self.assertEqual(second.span[0], first.span[0] + 30_000)
        size = (self.local / NAME).stat().st_size
        self.assertLessEqual(sum(r.sent for r in hub.asked("read")), size + HEAD + TAIL)

    def case_a_plain_urls_first_answer_is_cut(self):
        def cut(request, reply):
            reply.cut_after = 5 if request.span[0] == 0 else None

        hub, options = self.scripted(cut)
        self.assert_converts_as(hub.put(NAME, self.local / NAME), self.local, **options)

    def case_silence(self):
        script = at_first("read", Reply(silent=True))
        hub, options = self.scripted(script, HF_HUB_DOWNLOAD_TIMEOUT="0.5")
        self.assert_converts_as(SOURCE, self.local, **options)
        self.assertEqual(hub.asked("read")[0].span, hub.asked("read")[1].span)

    def case_a_slow_answer_is_not_silence(self):
        hub, options = self.scripted(lambda *_: None, HF_HUB_DOWNLOAD_TIMEOUT="3")
        hub.rate = 60_000
        self.assert_converts_as(SOURCE, self.local, **options)
        ends = [request.span[1] for request in hub.requests if is_data(request)]
        self.assertCountEqual(ends, set(ends))

    def case_a_longer_wait_is_announced(self):
        for headers in ({"Retry-After": "3"}, {"RateLimit": '"api";r=0;t=3'}):
            hub, options = self.scripted(at_first("pin", Reply(429, headers)))
            self.assertIn("Waiting 3 s", self.plain("inspect", SOURCE, **options).stderr)
            self.assertGreaterEqual(gaps(hub.asked("pin"))[0], 3)

    def case_a_wait_may_be_asked_for_as_a_date(self):
        date = formatdate(time.time() + 6, usegmt=True)
        hub, options = self.scripted(at_first("pin", Reply(429, {"Retry-After": date})))
        self.plain("inspect", SOURCE, **options)
        self.assertGreaterEqual(gaps(hub.asked("pin"))[0], 2)

    def case_a_limit_that_is_not_reached_asks_for_no_wait(self):
        _, options = self.scripted(at_first("pin", Reply(503, {"RateLimit": '"api";r=9;t=900'})))
        self.assertNotIn("Waiting", self.plain("inspect", SOURCE, **options).stderr)


class WithoutWaiting(HubTest):
    def test_an_expired_url_is_resolved_again(self):
        def expire(request, reply):
            if request.kind == "read" and reply.status == 206:
                self.hub.signature += "0"
                request.headers["range"] = f"bytes={request.span[0]}-{request.span[0] + 40_000}"
                request.target += "0"
                return self.hub.answer(request)
            return None

        local = self.publish({NAME: one_file()})
        self.hub.script = expire
        self.assert_converts_as(SOURCE, local)
        self.assertGreater(len(self.hub.asked("resolve")), 5)

    def test_a_signal_ends_a_wait_or_a_transfer(self):
        for kind in ("pin", "resolve", "read"):
            for reply in (Reply(429, {"Retry-After": "3600"}), Reply(silent=True)):
                self.answer(kind, reply)
                self.hub.requests.clear()
                dest = self.vacant()
                run = start("convert", SOURCE, dest, env={"HF_HUB_DOWNLOAD_TIMEOUT": "3600"})
                deadline = time.monotonic() + PATIENCE
                while not self.hub.asked(kind) and time.monotonic() < deadline:
                    time.sleep(0.01)
                run.send_signal(signal.SIGTERM)
                self.assertEqual(Outcome(run).status, 128 + signal.SIGTERM)
        self.hub.script = lambda *_: None
        self.unquant("convert", SOURCE, dest)
        self.assertEqual(contents(dest), contents(self.convert(TINY)))
