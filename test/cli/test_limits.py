"""Absurd input and tight limits get a result or a refusal, never a crash."""

import resource

from cli.samples import ONE, checkpoint, fp8, scaled
from support.folders import INDEX, sharded
from support.program import Outcome, ProgramTest, is_sanitized, needs_plain_build, start
from support.tensors import Tensor, filled, frame, load

# Sanitizers reserve terabytes of address space.
MEMORY = None if is_sanitized() else {resource.RLIMIT_AS: 4_000_000 * 1024}
ENTRY = b'{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'


class Absurdities(ProgramTest):
    def answers(
        self, files, status, code=None, commands=("validate", "inspect", "convert", "diff")
    ):
        source = self.folder(files)
        for command in commands:
            more = {"convert": [self.vacant()], "diff": [source], "validate": ["--deep"]}
            outcome = Outcome(start(command, source, *more.get(command, []), limits=MEMORY))
            self.assertEqual(outcome.status, status, outcome)
            self.assertIn(code or "", outcome.stdout + outcome.stderr)

    @needs_plain_build
    def test_a_100_mb_header_of_tensors(self):
        header = b"{%s}" % b",".join(b'"%07d":%s' % (i, ENTRY) for i in range(1_720_000))
        self.assertGreater(len(header), 99_000_000)
        self.answers(checkpoint(frame(header)), 0, "large-header", ["validate"])

    @needs_plain_build
    def test_100_mb_headers_of_nonsense(self):
        some = b"".join(b'"@%03x":0,' % i for i in range(4096))
        distinct_keys = b"".join(some.replace(b"@", b"%x" % i) for i in range(2200))
        for code, header in (
            (
                "limit-exceeded",
                b'{"t":%s}' % ENTRY.replace(b"[0]", b"[%s0]" % (b"0," * 49_900_000)),
            ),
            ("limit-exceeded", b'{"t":%s%s}' % (b"[" * 49_000_000, b"]" * 49_000_000)),
            ("duplicate-key", b'{%s"t":0}' % (b'"t":0,' * 16_000_000)),
            ("bad-entry", b'{%s"t":0}' % distinct_keys),
        ):
            with self.subTest(header[:20]):
                self.answers(checkpoint(frame(header)), 1, code, ["validate"])

    def test_deep_nesting(self):
        deep = '{"a":' * 100_000 + "0" + "}" * 100_000
        self.answers(checkpoint(frame(deep)), 1, "limit-exceeded")
        for name in ("config.json", INDEX):
            self.answers(sharded({"a": ONE}) | {name: deep}, 1, "limit-exceeded")

    def test_depth_128_is_the_limit(self):
        for depth, status in ((128, 0), (129, 1)):
            config = '{"a":' * depth + "0" + "}" * depth
            self.answers(checkpoint({"a": ONE}, config), status, commands=["convert"])

    def test_absurd_shapes(self):
        self.answers(checkpoint({"t": Tensor("F32", [2**63] * 64, b"")}), 1, "size-overflow")
        self.answers(checkpoint({"t": Tensor("U8", [2**50], b"")}), 1, "size-mismatch")
        for shape in ([2**55, 0], [0, 2**55], [2**27, 2**27, 0]):
            with self.subTest(shape):
                empty = Tensor("F8_E4M3", shape, b"")
                self.answers(
                    checkpoint(scaled() | {"a.weight": empty, "b": empty._replace(dtype="F32")}), 0
                )

    def test_an_absurd_block_size(self):
        config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [2**53, 1]}}
        tensors = {"a.weight": fp8([3, 2]), "a.weight_scale_inv": filled("F32", [1, 2])}
        self.answers(checkpoint(tensors, config), 0)

    @needs_plain_build
    def test_a_large_config_takes_little_memory(self):
        for bulk in ("[%s0]" % ("0," * 20_000_000), "[%s0]" % ("[0,{}]," * 5_000_000)):
            source = self.folder(checkpoint({"a": ONE}, '{"a":%s}' % bulk))  # noqa: UP031
            self.convert(source, "--threads=1", limits={resource.RLIMIT_AS: 2**30})

    @needs_plain_build
    def test_many_unscaled_weights_beside_many_names_like_scales(self):
        tensors = {f"w{i}": fp8([2, 2]) for i in range(50_000)}
        tensors |= {f"scale{i}": Tensor("U8", [0, i, 1], b"") for i in range(50_000)}
        # A limit on processor time, which a busy machine does not affect. It needs under a second.
        self.plain("validate", self.folder(checkpoint(tensors)), limits={resource.RLIMIT_CPU: 10})

    def test_an_oversized_config(self):
        source = self.folder(checkpoint({"a": ONE}, {}))
        with open(source / "config.json", "ab") as sparse:
            sparse.truncate(256 * 2**20 + 1)
        self.assertIn("256", self.refuse(source, "limit-exceeded").finding("limit-exceeded"))


class Descriptors(ProgramTest):
    def test_findings_keep_their_order_whatever_the_threads(self):
        files = sharded(*({f"t{i}": ONE} for i in range(50)))
        broken = list(files)[2:50:5]
        source = self.folder(files | dict.fromkeys(broken, b""))
        for threads in (1, 4):
            report = self.unquant("validate", source, "--threads", threads, status=1).report
            self.assertEqual(
                [f["file"] for f in report["findings"]], [str(source / n) for n in broken]
            )

    def test_600_shards_with_256_descriptors(self):
        source = self.folder(sharded(*(scaled(f"l{i}", i + 1) for i in range(600))))
        few = {"limits": {resource.RLIMIT_NOFILE: 256}}
        flags = ("--max-shard-size=1", "--dtype=fp32", "--no-sync", "--threads=300")
        dest = self.convert(source, *flags, **few)
        self.assertEqual(
            load(dest), {f"l{i}.weight": filled("F32", [2, 2], i + 1) for i in range(600)}
        )
        self.unquant("convert", source, dest, *flags, **few)
        self.unquant("validate", "--deep", source, dest, **few)
        self.unquant("diff", source, dest, **few)
