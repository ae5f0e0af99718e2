"""Files are held to the hashes that the Hub lists, at little cost in bytes."""

from cli.remote.hub_test import SOURCE, HubTest, is_data, many_shards, noise
from cli.samples import checkpoint, quantized_by
from support.folders import contents, shard_name, write_files
from support.tensors import filled

SMALL_SHARDS = "--max-shard-size=300KB"


def flipped(data, at=-1):
    data = bytearray(data)
    data[at] ^= 1
    return bytes(data)


def fp8_layers(order, count=8, side=1024):
    """With a scale for each 16 codes, so that the scales are a fifth of the file."""
    finite = bytes(code % 0x7F for code in range(256))
    codes = noise(side * side).data.translate(finite)
    weight = filled("U8", [side, side])._replace(dtype="F8_E4M3", data=codes)
    scale = filled("F32", [side, side // 16])
    tensors = {
        f"l{i}.{k}": v
        for i in range(count)
        for k, v in (("weight", weight), ("weight_scale_inv", scale))
    }
    config = quantized_by("fp8", weight_block_size=[1, 16])
    return checkpoint(dict(sorted(tensors.items(), key=lambda item: order(item[0]))), config)


ORDERS = {
    "scales beside codes": lambda name: name,
    "scales first": lambda name: "scale" not in name,
    "scales last": lambda name: "scale" in name,
}


class Hashes(HubTest):
    def damage(self, name, at=-1):
        """The server goes on listing the true hash."""
        blob = self.hub.commits[self.hub.commit][name]
        whole, blob.content = blob.content, flipped(blob[:], at)
        return lambda: setattr(blob, "content", whole)

    def test_a_flipped_bit_in_any_file(self):
        local = self.publish(many_shards(2) | {"vocab.txt": "words", "empty": ""})
        for name, at in (("vocab.txt", 0), (shard_name(1, 2), 1000), (shard_name(2, 2), -1)):
            with self.subTest(name):
                mend = self.damage(name, at)
                self.assert_fails(SOURCE, "hash-mismatch")
                mend()
        self.assertEqual(self.unquant("convert", SOURCE, self.vacant()).report["unchecked"], [])
        self.assert_converts_as(SOURCE, local)

    def test_no_shard_of_a_damaged_file_is_reused(self):
        local = self.publish(checkpoint({f"t{i}": noise(300_000, i) for i in range(4)}))
        mend, dest = self.damage("model.safetensors", 100_000), self.vacant()
        arguments = ("convert", SOURCE, dest, SMALL_SHARDS)
        for _ in range(2):
            self.unquant(*arguments, status=3, error="hash-mismatch")
        mend()
        self.unquant(*arguments)
        self.assertTrue(contents(dest) == contents(self.convert(local, SMALL_SHARDS)))

    def test_a_damaged_copy_in_the_cache(self):
        self.publish(many_shards(1))
        name = shard_name(1, 1)
        blob = self.hub.commits[self.hub.commit][name]
        cached = self.home / "hub/models--owner--tiny"
        write_files(
            cached, {f"blobs/{blob.sha256}": flipped(blob[:]), "refs/main": self.hub.commit}
        )
        link = cached / "snapshots" / self.hub.commit / name
        link.parent.mkdir(parents=True)
        link.symlink_to(f"../../blobs/{blob.sha256}")
        for offline in ("", "1"):
            self.assert_fails(SOURCE, "hash-mismatch", "cache", env={"HF_HUB_OFFLINE": offline})

    def test_what_a_part_could_not_check_is_named(self):
        self.publish(checkpoint({f"t{i}": noise(300_000, i) for i in range(4)}))
        outcome = self.unquant("convert", SOURCE, self.vacant(), SMALL_SHARDS, "--part=0/2")
        self.assertEqual(outcome.report["unchecked"], [f"{SOURCE}/model.safetensors"])
        self.assertIn("unchecked-hash", outcome.codes("note"))

    def test_an_etag_of_another_version(self):
        self.publish(many_shards(1))

        def retag(request, reply):
            if is_data(request):
                reply.headers["ETag"] = f'"{"a" * 64}"'

        self.hub.script = retag
        self.assert_fails(SOURCE, "source-changed", "another version")

    def test_only_scales_are_ever_fetched_twice(self):
        for title, order in ORDERS.items():
            local = self.publish(fp8_layers(order))
            size = (local / "model.safetensors").stat().st_size
            for flags in ((), ("--threads=3", "--max-memory=4MiB", "--max-shard-size=5MB")):
                with self.subTest(title, flags=flags):
                    self.hub.requests.clear()
                    dest = self.vacant()
                    report = self.unquant("convert", SOURCE, dest, *flags).report
                    self.assertEqual(report["unchecked"], [])
                    self.assertLess(sum(request.sent for request in self.hub.requests), 1.3 * size)
                    self.assertTrue(contents(dest) == contents(self.convert(local, *flags)))

    def test_quantize_checks_both_of_its_inputs(self):
        reference = self.publish(fp8_layers(ORDERS["scales first"], count=2))
        dense = self.convert(reference)
        self.damage("model.safetensors")
        arguments = ("quantize", dense, self.vacant(), "--like", SOURCE)
        self.unquant(*arguments, status=3, error="hash-mismatch")
        self.publish(contents(dense))
        self.damage("model.safetensors", -2)
        arguments = ("quantize", SOURCE, self.vacant(), "--like", reference)
        self.unquant(*arguments, status=3, error="hash-mismatch")
