"""Each way in which a server says no, or makes no sense, has its own error."""

import json

from cli.remote.hub_test import FIRST, REPO, SOURCE, TINY, TOKEN, HubTest, is_data, one_file
from support.folders import shard_name
from support.hub import Reply, as_json, redirect, refusal


class Missing(HubTest):
    def test_a_repository(self):
        for token in ("", TOKEN):
            words = ("owner/other", "private", "HF_TOKEN")
            self.assert_fails("hf://owner/other", "not-found", *words, env={"HF_TOKEN": token})
        self.answer("pin", refusal(401))
        self.assert_fails(SOURCE, "not-found", REPO, "private", "HF_TOKEN")

    def test_the_code_comes_before_the_status(self):
        self.answer("pin", refusal(503, "RepoNotFound"))
        self.assert_fails(SOURCE, "not-found", "private")
        self.assertEqual(len(self.hub.requests), 1)

    def test_a_revision(self):
        self.assert_fails(f"{SOURCE}@v9", "not-found", REPO, "revision", "v9")

    def test_a_path(self):
        self.assert_fails(f"{SOURCE}/a/b.safetensors", "not-found", REPO, "a/b.safetensors")
        self.assert_fails(TINY, "not-found", "c.json", flags=("--config", f"{SOURCE}/c.json"))
        self.answer("resolve", refusal(404, "EntryNotFound"))
        self.assert_fails(f"{SOURCE}/{FIRST}", "not-found", REPO, FIRST)

    def test_a_plain_url(self):
        url = f"{self.hub.storage}/files/none.safetensors"
        self.assert_fails(url, "not-found", url, "404")

    def test_a_neighbour_that_cannot_be_fetched_is_not_passed_over(self):
        self.hub.script = lambda r, _: refusal(404) if r.file == shard_name(2, 2) else None
        self.assert_fails(f"{SOURCE}/{FIRST}", "not-found", shard_name(2, 2))

    def test_a_file_that_vanishes_once_its_header_is_read(self):
        self.publish({"model.safetensors": one_file()})
        self.hub.script = lambda request, _: refusal(404) if is_data(request) else None
        self.assert_fails(SOURCE, "not-found", "404")

    def test_validate_goes_on_to_the_next_source(self):
        outcome = self.unquant("validate", "hf://owner/other", SOURCE, status=3)
        verdicts = [(verdict["source"], verdict["ok"]) for verdict in outcome.report["sources"]]
        self.assertEqual(verdicts, [("hf://owner/other", False), (SOURCE, True)])


class Forbidden(HubTest):
    def test_a_gated_repository(self):
        for status in (401, 403):
            self.answer("resolve", refusal(status, "GatedRepo"))
            self.assert_fails(SOURCE, "no-access", REPO, "gated", "terms", "HF_TOKEN")
        for command in ("inspect", "validate"):
            self.assertEqual(self.unquant(command, SOURCE, status=3).codes(), {"no-access"})

    def test_a_refused_token_is_traced_to_its_source(self):
        self.answer("pin", refusal(401, message="Invalid credentials in Authorization header"))
        self.assert_fails(SOURCE, "no-access", REPO, "refused", "HF_TOKEN", env={"HF_TOKEN": TOKEN})
        (self.home / "token").write_text(TOKEN)
        self.assert_fails(SOURCE, "no-access", "refused", str(self.home / "token"))

    def test_the_servers_reason_is_given_escaped(self):
        for status in (402, 403):
            self.answer("resolve", refusal(status, message="Over quota\x1b[2J"))
            outcome = self.assert_fails(SOURCE, "no-access", REPO, str(status), "Over quota")
            self.assertNotIn("\x1b", outcome.report["findings"][0]["message"])

    def test_signed_urls_that_never_work(self):
        self.hub.script = lambda request, _: refusal(403) if request.at_storage else None
        self.assert_fails(f"{SOURCE}/{FIRST}", "no-access", FIRST, "403")
        self.assertEqual(len(self.hub.asked("resolve", FIRST)), 3)


class Nonsense(HubTest):
    def assert_network_error(self, *words):
        host = self.hub.endpoint.removeprefix("http://")
        self.assert_fails(SOURCE, "network-error", REPO, host, *words)

    def test_answers_that_are_not_the_hubs(self):
        entry = {"type": "file", "path": "a", "size": 1, "oid": "1"}
        for kind, body in (
            ("pin", "<html>Sign in to the network</html>"),
            ("pin", '{"sha": "../../../../../../../../../../../../../x"}'),
            ("pin", "[]"),
            ("list", "{}"),
            ("list", "[1]"),
            ("list", json.dumps([entry | {"size": -1}])),
            ("list", json.dumps([entry | {"oid": None}])),
            ("list", json.dumps([entry, entry | {"size": 2}])),
            ("list", json.dumps([entry, entry | {"path": "a/b"}])),
        ):
            with self.subTest(body):
                self.answer(kind, Reply(body=body.encode()))
                self.assert_network_error("JSON")

    def test_a_page_that_is_linked_twice(self):
        self.hub.script = lambda r, reply: reply.headers.update(Link=f'<{r.target}>; rel="next"')
        self.assert_network_error("twice")

    def test_twenty_redirects_and_no_more(self):
        def detour(request, _):
            if request.kind == "pin" and len(self.hub.requests) <= most:
                return redirect(f"?turn={len(self.hub.requests)}")
            return None

        self.hub.script, most = detour, 20
        self.unquant("inspect", SOURCE)
        self.hub.requests.clear()
        most = 21
        self.assert_network_error("20 redirects")

    def test_a_redirect_to_another_scheme(self):
        for kind in ("pin", "resolve", "read"):
            for target in (f"file://{TINY}/{FIRST}", self.hub.storage.replace("http", "ftp")):
                self.answer(kind, redirect(target))
                self.assert_network_error("redirect")

    def test_a_status_that_will_not_pass(self):
        self.answer("list", refusal(400))
        self.assert_network_error("400")
        self.assertEqual(len(self.hub.asked("list")), 1)

    def test_paths_that_leave_the_repository(self):
        for path in ("/etc/a", "../a", "a/../../b", "a//b", "./a", "a/", "", "a\0b"):
            for kind in ("file", "directory"):
                self.answer("list", as_json([{"type": kind, "path": path, "size": 1, "oid": "1"}]))
                self.assert_fails(SOURCE, "unsafe-path", f"'{path}'", status=1)
        self.unquant("inspect", SOURCE, status=1, error="unsafe-path")
        self.unquant("validate", SOURCE, "--allow=unsafe-path", status=1, error="unsafe-path")
