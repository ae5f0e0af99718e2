"""A remote source gives what a local copy gives, in the requests that the Hub expects."""

import json
import subprocess

from cli.remote.hub_test import (
    FIRST,
    HEAD,
    REPO,
    SOURCE,
    TINY,
    HubTest,
    is_data,
    many_shards,
    noise,
)
from cli.samples import checkpoint, quantized_by, scaled
from support.folders import INDEX, contents, sharded
from support.program import ROOT
from support.tensors import encode, filled, tensor


def gptq_layers(count, size=1024):
    tensors = {}
    for i in range(count):
        tensors |= {
            f"l{i}.g_idx": tensor("I32", [size], [row // 128 for row in range(size)]),
            f"l{i}.qweight": filled("I32", [size // 8, size], 0x12345678),
            f"l{i}.qzeros": filled("I32", [size // 128, size // 8], 0x77777777),
            f"l{i}.scales": filled("F16", [size // 128, size]),
        }
    return checkpoint(tensors, quantized_by("gptq", bits=4, group_size=128))


class SameAsLocal(HubTest):
    def assert_same_report(self, local, *arguments, status=0):
        reports = []
        for source in (SOURCE, str(local)):
            given = [str(argument).replace("SOURCE", source) for argument in arguments]
            report = self.unquant(*given, status=status).report | {"seconds": 0, "threads": 0}
            reports.append(json.dumps(report).replace(source, "SOURCE"))
        self.assertEqual(*reports)

    def test_every_command(self):
        self.assert_converts_as(SOURCE, TINY)
        self.assert_same_report(TINY, "inspect", "SOURCE", "--tensors", "--modules")
        self.assert_same_report(TINY, "validate", "SOURCE", "--deep", "--against", "SOURCE")
        self.assert_same_report(TINY, "validate", "SOURCE", "--release", status=1)
        self.assert_same_report(TINY, "diff", "SOURCE", self.convert(TINY))

    def test_every_format(self):
        for local in sorted(ROOT.glob("data/golden/*/in")):
            with self.subTest(local.parent.name):
                self.hub.publish(REPO, local)
                self.assert_converts_as(SOURCE, local)

    def test_strips_of_a_transposed_weight_in_little_memory(self):
        files = gptq_layers(1, size=512)
        codes = files["model.safetensors"]["l0.qweight"]
        files["model.safetensors"]["l0.qweight"] = codes._replace(data=noise(len(codes.data)).data)
        self.assert_converts_as(SOURCE, self.publish(files), "--max-memory=256KiB", "--threads=3")

    def test_faults_are_found_at_the_url(self):
        files = contents(TINY)
        local = self.publish(files | {FIRST: files[FIRST][:-5], "empty.safetensors": b""})
        self.assert_same_report(local, "validate", "SOURCE", status=1)
        findings = self.unquant("validate", SOURCE, status=1).report["findings"]
        self.assertIn(
            ("truncated", f"{SOURCE}/{FIRST}"), [(f["code"], f["file"]) for f in findings]
        )

    def test_a_pipeline_listed_in_pages_with_odd_names(self):
        self.use_hub(page_size=2)
        local = self.publish(
            {
                "model_index.json": {},
                "text encoder/model.safetensors": scaled(),
                "vae/model.safetensors": scaled("b"),
                "notes/50% é+?#.txt": "odd",
                "notes/empty": "",
                ".gitattributes": "hidden",
            }
        )
        self.assert_converts_as(SOURCE, local)
        self.assertEqual([r for r in self.hub.requests if r.file == "empty"], [])

    def test_a_subfolder_an_index_and_a_shard(self):
        weight, scale = ({name: part} for name, part in reversed(scaled().items()))
        files = sharded(weight, scale) | {"config.json": {"dtype": "float16"}}
        local = self.publish({f"sub/{name}": content for name, content in files.items()})
        for path in ("sub", "sub/", f"sub/{INDEX}", f"sub/{FIRST}"):
            with self.subTest(path):
                self.assert_converts_as(f"{SOURCE}/{path}", local / path)

    def test_config_and_scales_from_urls(self):
        weight, scale = ({name: part} for name, part in reversed(scaled().items()))
        local = self.publish({"w.safetensors": weight, "c.json": {"dtype": "float16"}})
        scales = self.folder({"s.safetensors": scale}) / "s.safetensors"
        url = self.hub.put("s.safetensors", scales)
        source = local / "w.safetensors"
        remote = self.convert(source, "--config", f"{SOURCE}/c.json", "--scales-from", url)
        expected = self.convert(source, "--config", local / "c.json", "--scales-from", scales)
        self.assertEqual(contents(remote), contents(expected))

    def test_a_plain_url_has_nothing_beside_it(self):
        local = self.folder({"model.safetensors": scaled()}) / "model.safetensors"
        self.hub.put("config.json", b'{"dtype": "float16"}')
        self.assert_converts_as(self.hub.put("model.safetensors", local), local)
        self.assertEqual([(r.kind, r.span) for r in self.hub.requests], [("read", (0, HEAD - 1))])

    def test_a_mirror_under_a_path(self):
        self.use_hub(mirror=True, prefix="/mirror/hf")
        self.assert_converts_as(SOURCE, TINY, env={"HF_ENDPOINT": self.hub.endpoint + "/"})

    def test_io_does_not_apply(self):
        self.assertEqual(
            contents(self.convert(SOURCE, "--io=direct")), contents(self.convert(TINY))
        )

    def test_a_proxy(self):
        def relay(request, _):
            request.target = request.target.removeprefix(self.hub.endpoint)
            return self.hub.answer(request)

        self.use_hub(mirror=True)
        proxy = self.new_hub()
        proxy.script = relay
        self.assert_converts_as(
            SOURCE, TINY, env={"http_proxy": proxy.endpoint, "no_proxy": "none"}
        )
        self.assertEqual(self.hub.requests, [])


class Requests(HubTest):
    def bytes_sent(self):
        return sum(request.sent for request in self.hub.requests)

    def test_one_commit_and_each_file_resolved_once(self):
        def push(request, _):
            if request.kind == "pin":
                self.hub.publish(REPO, {"other": b"pushed meanwhile"})

        self.hub.script = push
        dest = self.vacant()
        outcome = self.plain("convert", SOURCE, dest, "--config", f"{SOURCE}@main/config.json")
        self.assertIn(self.hub.commit, outcome.stderr)
        self.assertEqual(contents(dest), contents(self.convert(TINY)))
        self.assertEqual(len(self.hub.asked("pin")), 1)
        self.assertCountEqual([r.file for r in self.hub.asked("resolve")], contents(TINY))
        for request in self.hub.requests[1:]:
            self.assertTrue(request.at_storage or self.hub.commit in request.target, request)
            self.assertEqual("range" in request.headers, request.kind == "read", request)
        for request in self.hub.asked("read"):
            self.assertLess(request.span[1], (TINY / request.file).stat().st_size)
            self.assertEqual(request.headers["accept-encoding"], "identity")

    def test_a_long_header_takes_two_reads(self):
        file = encode({f"tensor.{i}": noise(100) for i in range(3000)})
        self.publish({"model.safetensors": file})
        self.unquant("inspect", SOURCE)
        end = 8 + int.from_bytes(file[:8], "little")
        self.assertEqual([r.span for r in self.hub.asked("read")], [(0, HEAD - 1), (HEAD, end - 1)])

    def test_headers_are_read_at_once_on_few_connections(self):
        self.publish(many_shards(80, size=10))
        self.hub.latency = 0.02
        self.unquant("validate", SOURCE, "--deep", "--threads=64")
        self.assertGreater(self.hub.most_connections, 8)
        self.assertLessEqual(self.hub.connections_made, 32)

    def test_descriptors_are_fetched_at_once_and_little_else(self):
        local = self.publish(gptq_layers(24))
        self.hub.latency = 0.02
        for command in ("inspect", "validate"):
            self.hub.requests.clear()
            self.unquant(command, SOURCE)
            self.assertLess(self.bytes_sent(), 0.02 * (local / "model.safetensors").stat().st_size)
            self.assertLessEqual(len(self.hub.asked("read", "model.safetensors")), 2 * 24 + 1)
        self.assertGreater(self.hub.most_connections, 8)

    def test_parts_fetch_only_their_share(self):
        local = self.publish(many_shards(4))
        dest, fetched = self.vacant(), []
        for part in ("0/2", "1/2"):
            self.hub.requests.clear()
            source = f"{SOURCE}@{self.hub.commit}"
            self.unquant("convert", source, dest, "--max-shard-size=300KB", "--part", part)
            fetched.append({request.file for request in self.hub.requests if is_data(request)})
        self.assertEqual((len(fetched[0]), len(fetched[1]), fetched[0] & fetched[1]), (2, 2, set()))
        self.assertTrue(contents(dest) == contents(self.convert(local, "--max-shard-size=300KB")))

    def test_nothing_but_the_output_is_written(self):
        place = self.folder()
        elsewhere = {name: str(place) for name in ("HOME", "TMPDIR", "HF_HOME", "HF_HUB_CACHE")}
        self.plain("convert", SOURCE, "out", cwd=place, env=elsewhere, stdin=subprocess.DEVNULL)
        self.assertEqual([path.name for path in place.iterdir()], ["out"])
