"""The forms of a remote source's name."""

from cli.remote.hub_test import REPO, SOURCE, TINY, HubTest, one_file
from cli.samples import scaled
from support.hub import redirect
from support.tensors import encode, load


class Names(HubTest):
    def test_each_form_leads_to_its_revision_and_path(self):
        self.use_hub(prefix="/hub")
        for revision in ("main", "v1.0", "refs/pr/7", "feature/a b"):
            paths = ("", "sub dir/", "a%20b@c/")
            files = {f"{p}model.safetensors": encode(scaled(f"{revision}:{p}")) for p in paths}
            self.hub.publish(REPO, files, revision)
        page = f"{self.hub.endpoint}/{REPO}"
        for source, expected in {
            f"hf://{REPO}": "main:",
            f"HF://{REPO}/": "main:",
            f"hf://models/{REPO}@v1.0": "v1.0:",
            f"hf://{REPO}@v1.0/sub dir/": "v1.0:sub dir/",
            f"hf://{REPO}/a%20b@c": "main:a%20b@c/",
            f"hf://{REPO}@refs/pr/7": "refs/pr/7:",
            f"hf://{REPO}@refs/pr/7/sub dir/model.safetensors": "refs/pr/7:sub dir/",
            f"hf://{REPO}@feature%2Fa%20b/sub dir": "feature/a b:sub dir/",
            f"{page}": "main:",
            f"{page}/?library=transformers#usage": "main:",
            f"{page}/tree/v1.0": "v1.0:",
            f"{page}/tree/refs%2Fpr%2F7/sub%20dir": "refs/pr/7:sub dir/",
            f"{page}/tree/refs/pr/7/sub dir": "refs/pr/7:sub dir/",
            f"{page}/blob/main/a%2520b@c/model.safetensors": "main:a%20b@c/",
            f"{page}/resolve/main/model.safetensors?download=true": "main:",
        }.items():
            with self.subTest(source):
                self.assertEqual(list(load(self.convert(source))), [f"{expected}.weight"])
        self.assertIn("/revision/refs%2Fpr%2F7", {r.target[-23:] for r in self.hub.asked("pin")})

    def test_wrong_names_are_refused_before_any_request(self):
        host = self.hub.storage.removeprefix("http://")
        for source in (
            *("hf://", "hf://owner", "hf://owner/", "hf://models/name", "hf://owner/.."),
            *(f"{SOURCE}@", f"{SOURCE}@/config.json", f"{SOURCE}@..", f"{SOURCE}?a=b"),
            *(f"hf://{kind}/{REPO}" for kind in ("datasets", "spaces", "buckets")),
            *(f"ftp://{host}/a.safetensors", "http://", f"http://{host}x/a.safetensors"),
        ):
            with self.subTest(source):
                self.assert_fails(source, "usage", status=2)
        self.assertEqual(self.hub.requests, [])

    def test_a_url_is_no_dest(self):
        place = self.folder()
        for dest in (
            SOURCE,
            f"{self.hub.storage}/a.safetensors",
            self.hub.storage.replace("http", "s3"),
        ):
            self.unquant("convert", TINY, dest, status=2, error="usage", cwd=place)
        self.assertEqual((list(place.iterdir()), self.hub.requests), ([], []))

    def test_wrong_settings_are_named(self):
        for name, value in (
            ("HF_ENDPOINT", self.hub.endpoint.removeprefix("http://")),
            ("HF_HUB_DOWNLOAD_TIMEOUT", "soon"),
            ("HF_TOKEN", "one\r\nX-Other: two"),
        ):
            self.assert_fails(SOURCE, "usage", name, status=2, env={name: value})
            self.unquant("validate", TINY, env={name: value})
        self.assertEqual(self.hub.requests, [])

    def test_urls_that_differ_only_in_their_query_are_two_files(self):
        def by_query(request, _):
            request.target = "/files/" + request.target.rpartition("=")[2]
            return self.hub.answer(request)

        for seed in (1, 2):
            self.hub.put(str(seed), one_file(seed=seed))
        self.hub.script = by_query
        url = f"{self.hub.storage}/files/get?id="
        self.unquant("diff", f"{url}1", f"{url}1")
        self.unquant("diff", f"{url}1", f"{url}2", status=1, error="values-differ")

    def test_a_renamed_repository(self):
        def rename(request, _):
            if "/owner/old/" in request.target:
                return redirect(request.target.replace("/owner/old/", f"/{REPO}/"), 307)
            return None

        self.hub.script = rename
        self.assert_converts_as("hf://owner/old", TINY)
