"""As a job: stopped and continued, in parts, from the Hub, onto a mount, and in little memory."""

import os
import random
import resource
import signal

from cli.quantize.rules import QuantizeTest
from cli.samples import checkpoint, quantized_by
from faults.job import FAULTS, model, visible
from faults.mounted_job import KINDS, MOUNTS
from support.folders import contents, identities
from support.hub import Hub
from support.program import Outcome, needs_plain_build, start
from support.tensors import Tensor, filled, load, tensor

SHARDED = "--max-shard-size=5KiB"


def repeated(dtype, shape, values):
    """Large, and quick to make."""
    pattern = tensor(dtype, [len(values)], values).data
    size = len(filled(dtype, shape, 0).data)
    return Tensor(dtype, shape, (pattern * (size // len(pattern) + 1))[:size])


def large_model(rows):
    """Transposed MXFP4, FP8 under one scale and FP8 in blocks; and new values for them."""
    generator = random.Random(0)
    values = [generator.gauss(0, 3) for _ in range(1009)]
    codes = repeated("U8", [rows, 1024], list(range(101)))._replace(dtype="F8_E4M3")
    stored = {
        "b.weight_scale": filled("F32", [], 0.01),
        "c.weight_scale": filled("F32", [rows // 128, 8], 0.01),
        "a_blocks": repeated("U8", [2, rows, 16, 16], list(range(251))),
        "a_scales": filled("U8", [2, rows, 16], 127),
        "b.weight": codes,
        "c.weight": codes,
    }
    shapes = {"a": [2, 512, rows], "b.weight": [rows, 1024], "c.weight": [rows, 1024]}
    dense = {name: repeated("BF16", shape, values) for name, shape in shapes.items()}
    return checkpoint(dense), checkpoint(stored, quantized_by("fp8"))


class Jobs(QuantizeTest):
    def setUp(self):
        super().setUp()
        self.reference = self.folder(model(1))
        self.dense = self.convert(self.folder(model(2, scales=(2, 0.5, 0.5))))
        self.expected = contents(self.quantize(self.dense, self.reference, SHARDED)[0])
        self.dest = self.vacant()

    def run_job(self, *flags, **expected):
        return self.unquant(
            "quantize", self.dense, self.dest, "--like", self.reference, SHARDED, *flags, **expected
        ).report

    def test_a_killed_run_continues(self):
        log = self.scratch / "operations.log"
        env = {"LD_PRELOAD": str(FAULTS), "FAULT_LOG": str(log)}
        trial = self.vacant()
        flags = ("--like", self.reference, SHARDED, "--threads=1")
        self.unquant("quantize", self.dense, trial, *flags, env=env | {"FAULT_ROOT": str(trial)})
        lines = log.read_text().splitlines()
        at = max(
            i for i, line in enumerate(lines, 1) if line.startswith("pwrite") and "/2." in line
        )
        env |= {"FAULT_ROOT": str(self.dest), "FAULT_ACTION": "SIGKILL", "FAULT_AT": str(at)}
        self.assertEqual(
            Outcome(start("quantize", self.dense, self.dest, *flags, env=env)).status,
            -signal.SIGKILL,
        )
        self.assertEqual(visible(contents(self.dest)), {})

        report = self.run_job()
        self.assertEqual(
            (report["shards_reused"], len(report["weights"]), report["weights_total"]), (2, 1, 3)
        )
        self.assertEqual(contents(self.dest), self.expected)

    def test_parts(self):
        self.assertEqual(
            [self.run_job("--part", part)["published"] for part in ("1/2", "0/2")], [False, True]
        )
        self.assertEqual(contents(self.dest), self.expected)

    def test_work_for_other_scales_or_another_reference_is_not_used(self):
        self.run_job("--part=0/2", "--scales=keep")
        self.assertEqual(self.run_job("--part=0/2", warning="other-work")["shards_reused"], 0)
        os.utime(max(self.reference.glob("*.safetensors")), ns=(1, 1))
        self.assertEqual(self.run_job()["shards_reused"], 0)
        self.assertEqual(contents(self.dest), self.expected)

    def test_a_second_run_and_a_dry_one_touch_nothing(self):
        self.assertEqual(self.run_job("--dry-run")["shards_total"], 3)
        self.assertFalse(self.dest.exists())
        self.run_job()
        before = identities(self.dest)
        self.assertTrue(self.run_job()["already_done"])
        self.run_job("--scales=keep", status=2, error="dest-in-the-way")
        self.assertEqual(identities(self.dest), before)

    def test_a_lost_update_stops_every_part_before_it_writes(self):
        values = load(self.convert(self.reference, "--dtype=fp32"))
        self.dense = self.folder(
            checkpoint(
                {
                    k: tensor("F32", t.shape, (1.01 * x for x in t.values()))
                    for k, t in values.items()
                }
            )
        )
        for flags in ((), ("--part=0/2",), ("--part=1/2",), ("--dry-run",)):
            self.run_job(*flags, status=1, error="update-lost")
            self.assertFalse(self.dest.exists())
        self.assertTrue(self.run_job("--strict", "--allow=update-lost")["published"])
        _, outcome = self.quantize(
            self.dense, self.reference, "--scales=keep", warning="update-lost"
        )
        self.assertEqual(outcome.report["update_kept"], 0)

    def test_mounts_get_each_file_once_and_in_order(self):
        dense, reference = map(self.folder, large_model(512))
        expected = contents(self.quantize(dense, reference)[0])
        for kind in KINDS:
            with self.subTest(kind):
                dest = self.vacant()
                env = {
                    "LD_PRELOAD": str(MOUNTS),
                    "MOUNT_ROOT": str(dest.parent),
                    "MOUNT_KIND": kind,
                }
                flags = ("--like", reference, "--threads=3", "--max-memory=1MiB")
                self.unquant("quantize", dense, dest, *flags, env=env)
                self.assertTrue(visible(contents(dest)) == expected)

    def test_large_inputs_and_shards_made_at_once_change_no_byte(self):
        dense, reference = map(self.folder, large_model(3 * 1024))
        plain = ("--max-shard-size=4MiB", "--io=read", "--threads=1")
        expected = contents(self.quantize(dense, reference, *plain)[0])
        self.assertEqual(sum(name.endswith(".safetensors") for name in expected), 3)
        for threads in (2, 5):
            dest, _ = self.quantize(dense, reference, plain[0], "--io=auto", "--threads", threads)
            self.assertTrue(contents(dest) == expected)

    def test_both_sides_from_the_hub(self):
        dense, reference = map(self.folder, large_model(512))
        expected = contents(self.quantize(dense, reference)[0])
        with Hub() as hub:
            hub.publish("owner/dense", dense)
            hub.publish("owner/reference", reference)
            for flags in ((), ("--max-memory=256KiB", "--threads=1")):
                dest, _ = self.quantize(
                    "hf://owner/dense",
                    "hf://owner/reference",
                    *flags,
                    env=hub.environment(self.folder()),
                )
                self.assertTrue(contents(dest) == expected)

    @needs_plain_build
    def test_memory_does_not_grow_with_a_weight(self):
        """Each of the three weights alone would be over the limit."""
        dense, reference = map(self.folder, large_model(32 * 1024))
        self.quantize(dense, reference, "--threads=2", limits={resource.RLIMIT_DATA: 64 * 2**20})
