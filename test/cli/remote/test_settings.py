"""Settings and links mean what they do to huggingface_hub."""

from cli.remote.hub_test import REPO, SOURCE, TINY, HubTest, many_shards, one_file
from support.folders import write_files
from support.hub import refusal

PROFILES = "[oauth-home]\nhf_token = home\n\n[oauth-work]\r\nhf_token = work\r\n"


class Settings(HubTest):
    def test_which_token_is_sent(self):
        write_files(self.home, {"token": "login", "stored_tokens": PROFILES})
        for env, expected in (
            ({"HF_PROFILE": "work"}, "Bearer work"),
            ({"HF_PROFILE": "absent"}, None),
            ({"HUGGING_FACE_HUB_TOKEN": "older"}, "Bearer older"),
            ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
        ):
            self.hub.requests.clear()
            self.unquant("inspect", SOURCE, env=env)
            self.assertEqual(self.hub.requests[0].headers.get("authorization"), expected)

    def test_a_login_that_is_renewed_during_the_run(self):
        def expire(request, _):
            if request.kind != "pin" and request.headers.get("authorization") == "Bearer old":
                write_files(self.home, {"token": "new"})
                return refusal(401)
            return None

        write_files(self.home, {"token": "old"})
        self.hub.script = expire
        self.assert_converts_as(SOURCE, TINY)

    def test_transformers_offline(self):
        self.assert_fails(SOURCE, "not-found", env={"TRANSFORMERS_OFFLINE": "1"})
        self.assertEqual(self.hub.requests, [])

    def test_a_repository_with_long_hashes(self):
        commit = "c" * 64
        self.hub.commits[commit] = self.hub.commits[self.hub.commit]
        self.hub.revisions |= {(REPO, "main"): commit, (REPO, commit): commit}
        self.assert_converts_as(SOURCE, TINY)

    def test_links_to_the_hub_lead_to_the_mirror(self):
        # Should a link be taken for a plain URL, this proxy keeps its request on this machine.
        env = {"https_proxy": self.hub.storage, "no_proxy": "127.0.0.1"}
        for host in ("huggingface.co", "hf.co"):
            self.assert_converts_as(f"https://{host}/{REPO}/tree/main", TINY, env=env)

    def test_a_url_as_scripts_garble_it_keeps_its_secret(self):
        url = self.hub.put("a.safetensors", one_file()) + "?sig=SECRET"
        for garbled in (url.replace("//", "/"), f" {url}"):
            outcome = self.plain("inspect", garbled, "-v")
            self.assertNotIn("SECRET", outcome.stdout + outcome.stderr)
            missing = self.plain("inspect", garbled.replace("a.safe", "b.safe"), status=3)
            self.assertNotIn("SECRET", missing.stdout + missing.stderr)

    def test_side_files_are_fetched_at_once(self):
        self.publish(many_shards(1, size=10) | {f"notes/{i}.md": str(i) for i in range(40)})
        self.hub.latency = 0.02
        self.convert(SOURCE)
        self.assertGreater(self.hub.most_connections, 8)
