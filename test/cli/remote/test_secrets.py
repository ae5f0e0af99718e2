"""The token goes to the endpoint's origin alone, and no secret is ever printed or written."""

import base64

from cli.remote.hub_test import REPO, SOURCE, TINY, TOKEN, HubTest, one_file
from support.folders import contents
from support.hub import Reply, redirect, refusal


class Token(HubTest):
    def tokens_seen(self, requests):
        return {request.headers.get("authorization") for request in requests}

    def test_where_it_comes_from(self):
        place = self.folder(
            {
                "named": "\ufeff named\r\n",
                "home/token": "home\n",
                "xdg/huggingface/token": "xdg",
                ".cache/huggingface/token": "default",
            }
        )
        env = {
            "HF_TOKEN": " variable\n",
            "HF_TOKEN_PATH": "~/named",
            "HF_HOME": f"{place}/home",
            "XDG_CACHE_HOME": f"{place}/xdg",
            "HOME": str(place),
        }
        for name, token in zip(env, ("variable", "named", "home", "xdg", "default"), strict=True):
            self.hub.requests.clear()
            self.unquant("inspect", SOURCE, env=env)
            self.assertEqual(self.tokens_seen(self.hub.asked("pin")), {f"Bearer {token}"})
            env[name] = ""
        self.hub.requests.clear()
        self.unquant("inspect", SOURCE)
        self.assertEqual(self.tokens_seen(self.hub.requests), {None})

    def test_another_port_does_not_get_it_by_redirect_or_link(self):
        def lead_away(request, reply):
            if request.kind == "pin" or (request.kind, request.file) == ("read", "config.json"):
                return redirect(other.endpoint + request.target)
            if "Link" in reply.headers:
                reply.headers["Link"] = reply.headers["Link"].replace(hub.endpoint, other.endpoint)
            return None

        self.use_hub(page_size=2)
        hub, other = self.hub, self.new_hub(page_size=2)
        hub.script = lead_away
        self.assert_converts_as(SOURCE, TINY, env={"HF_TOKEN": TOKEN})
        self.assertEqual({request.kind for request in other.requests}, {"pin", "list", "read"})
        elsewhere = other.requests + [request for request in hub.requests if request.at_storage]
        self.assertEqual(self.tokens_seen(elsewhere), {None})
        at_endpoint = [request for request in hub.requests if not request.at_storage]
        self.assertEqual(self.tokens_seen(at_endpoint), {f"Bearer {TOKEN}"})

    def test_a_plain_url_does_not_get_it_even_at_the_endpoint(self):
        self.answer("other", Reply(body=one_file()))
        self.convert(f"{self.hub.endpoint}/a/b/c.safetensors", env={"HF_TOKEN": TOKEN})
        self.assertEqual(self.tokens_seen(self.hub.requests), {None})


class Printing(HubTest):
    def setUp(self):
        super().setUp()
        url = self.hub.put("a.safetensors", one_file())
        self.url = url.replace("://", "://user:SecretPassword@") + "?sig=SecretQuery&a=b"
        self.hub.signature = "SecretSignature"

    def assert_discreet(self, *arguments, status):
        for flags in (["-v"], ["--json"]):
            outcome = self.plain(*arguments, *flags, status=status, env={"HF_TOKEN": TOKEN})
            self.assertNotIn("Secret", outcome.stdout + outcome.stderr)

    def test_the_server_gets_them_and_no_output_does(self):
        dest = self.vacant()
        self.assert_discreet("convert", self.url, dest, status=0)
        self.assertNotIn("Secret", repr(contents(dest)))
        self.assert_discreet("inspect", self.url, "--tensors", status=0)
        self.assert_discreet("validate", self.url, TINY, "--against", self.url, status=1)
        self.assert_discreet("diff", self.url, TINY, status=1)
        self.assert_discreet("validate", TINY, "--config", self.url, status=1)
        basic = "Basic " + base64.b64encode(b"user:SecretPassword").decode()
        sent = {(r.target.partition("?")[2], r.headers["authorization"]) for r in self.hub.requests}
        self.assertEqual(sent, {("sig=SecretQuery&a=b", basic)})

    def test_a_password_is_not_redirected_to_another_origin(self):
        other = self.new_hub()
        self.answer("read", redirect(other.put("a.safetensors", one_file())))
        self.convert(self.url)
        self.assertEqual({r.headers.get("authorization") for r in other.requests}, {None})

    def test_a_server_that_repeats_them(self):
        def echo(request, _):
            words = f"{request.target} {request.headers.get('authorization', '')[7:]}"
            return refusal(403, message=words) if chosen(request) else None

        self.hub.script, chosen = echo, lambda request: request.at_storage
        self.assert_discreet("inspect", self.url, status=3)
        self.assert_discreet("inspect", SOURCE, status=3)
        chosen = lambda request: request.kind == "pin"  # noqa: E731
        self.assert_discreet("inspect", SOURCE, status=3)

    def test_wrong_command_lines(self):
        for arguments in (
            [self.url],
            ["inspect", TINY, self.url],
            ["inspect", TINY, f"--unknown={self.url}"],
            ["inspect", TINY, "--dtype", self.url],
            ["generate", self.url],
            ["convert", TINY, self.url],
            ["inspect", self.url.replace("Password", "/Secret?Secret")],
            ["inspect", TINY, self.url.replace("Password", "/Secret?Secret")],
            ["inspect", f"hf://user:Secret@{REPO}"],
            ["inspect", f"{SOURCE}@main?token=Secret"],
        ):
            with self.subTest(arguments):
                self.assert_discreet(*arguments, status=2)
        self.assertNotIn("Secret", self.plain("generate", self.url, status=2).stderr)
