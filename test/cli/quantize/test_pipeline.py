"""Decoding, merging and encoding are one pass, which reads each stored byte about once."""

import json
import os
import signal
from pathlib import Path

from cli.adapter.lora import EMBEDDING, LAYER, WEIGHT, AdapterTest, config_of, delta_of, merged
from cli.large import INPUTS, OUTPUTS, StorageTest, awq, counts_reads, evict, gpt_oss, gptq, noise
from cli.quantize.rules import QuantizeTest
from cli.samples import checkpoint, quantized_by
from faults.job import FAULTS, stands_still
from support.folders import contents, write_files
from support.hub import Hub
from support.program import Outcome, start
from support.tensors import filled, load, tensor

FRESH = "--scales=fresh"


def fp8_blocks():
    return {
        "a.weight": noise("F8_E4M3", [OUTPUTS, INPUTS], 0xF7),
        "a.weight_scale_inv": filled("F32", [OUTPUTS // 128, INPUTS // 128], 0.5),
    }, {"quant_method": "fp8", "weight_block_size": [128, 128]}


def fp8_under_one_scale():
    tensors, _ = fp8_blocks()
    return {"a.weight": tensors["a.weight"], "a.weight_scale": filled("F32", [], 0.5)}, {
        "quant_method": "fp8"
    }


def nvfp4():
    return {
        "a.weight": noise("U8", [OUTPUTS, INPUTS // 2]),
        "a.weight_scale": noise("F8_E4M3", [OUTPUTS, INPUTS // 16], 0x37),
        "a.weight_scale_2": filled("F32", [], 0.5),
    }, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def small_gpt_oss():
    """Its values fit any type."""
    tensors, config = gpt_oss()
    name = "a.mlp.experts.down_proj_scales"
    return tensors | {name: filled("U8", tensors[name].shape, 125)}, config


def llama4_experts():
    tensors = {}
    for expert in range(2):
        for name, shape in (("gate", [2048, 512]), ("up", [2048, 512]), ("down", [512, 2048])):
            weight = f"model.layers.0.feed_forward.experts.{expert}.{name}_proj.weight"
            tensors[weight] = noise("F8_E4M3", shape, 0xF7)
            tensors[f"{weight}_scale"] = filled("F32", [shape[0], 1], 0.5)
    return checkpoint(tensors, {"model_type": "llama4"} | quantized_by("fp8"))


def exl2(names):
    parts = {
        "q_weight": noise("I32", [64, 256]),
        "q_groups": tensor("I16", [2], [8, 0]),
        "q_scale": noise("I32", [1, 32]),
        "q_scale_max": filled("F16", [1]),
        "q_invperm": tensor("I32", [256], reversed(range(256))),
    }
    tensors = {f"{name}.{part}": value for name in names for part, value in parts.items()}
    return tensors, {"quant_method": "exl2"}


ONE_VISIT = ((awq, fp8_blocks), (gptq, fp8_blocks), (small_gpt_oss, small_gpt_oss))
SURVEYED = ((awq, nvfp4), (fp8_blocks, fp8_under_one_scale))


def size_of(*folders):
    return sum(path.stat().st_size for f in folders for path in f.glob("*.safetensors"))


class Reading(StorageTest, QuantizeTest):
    def pairs(self, makers):
        for dense, reference in makers:
            yield f"{dense.__name__} as {reference.__name__}", *map(self.source, (dense, reference))

    @counts_reads
    def test_a_local_source_is_read_about_once(self):
        for title, dense, reference in self.pairs(ONE_VISIT):
            with self.subTest(title):
                flags = ("--like", reference, FRESH, "-q", "--threads=2", "--io=read")
                _, size = self.reads_of("quantize", dense, self.vacant(), *flags)
                self.assertLess(size, 1.25 * size_of(dense, reference))

    def download(self, dense, *flags):
        """Quantizes from the Hub. Returns DEST, and how many times over the source was sent."""
        dest = self.vacant()
        with Hub() as hub:
            hub.publish("owner/dense", dense)
            env = hub.environment(self.folder())
            self.unquant("quantize", "hf://owner/dense", dest, *flags, env=env)
            return dest, sum(r.span[1] + 1 - r.span[0] for r in hub.asked("read")) / size_of(dense)

    def test_a_source_on_the_hub_is_downloaded_about_once(self):
        """Weights stay in memory between their survey and their encoding."""
        for title, dense, reference in self.pairs(ONE_VISIT + SURVEYED):
            with self.subTest(title):
                dest, times = self.download(dense, "--like", reference, FRESH)
                self.assertLess(times, 1.35)
                two_steps, _ = self.quantize(
                    self.convert(dense, "--dtype=fp32", "--no-sync"), reference, FRESH
                )
                self.assertTrue(load(dest) == load(two_steps))

    def test_gate_and_up_come_from_one_download_of_the_rows_that_they_share(self):
        reference = self.folder(llama4_experts())
        dense = self.convert(reference, "--no-sync")
        _, sampled = self.download(dense, "--like", reference, "--dry-run")
        dest, times = self.download(dense, "--like", reference)
        self.assertLess(times - sampled, 1.1)
        self.assertTrue(load(dest) == load(reference))

    @counts_reads
    def test_few_permuted_weights_are_sampled(self):
        names = [f"w{i}" for i in range(96)]
        dense = self.source(lambda: exl2(names))
        codes = {f"{name}.weight": noise("F8_E4M3", [256, 256], 0x77) for name in names}
        scales = {f"{name}_scale": filled("F32", []) for name in codes}
        reference = self.folder(checkpoint(codes | scales, quantized_by("fp8")))
        flags = ("--like", reference, FRESH, "-q", "--dry-run")
        _, size = self.reads_of("quantize", dense, self.vacant(), *flags)
        self.assertLess(size, 0.75 * size_of(dense))

    def test_bytes_do_not_depend_on_how_they_travel(self):
        for title, dense, reference in self.pairs(ONE_VISIT[::2] + SURVEYED):
            expected = contents(self.quantize(dense, reference, FRESH, "--threads=1")[0])
            for flags in (["--threads=3"], ["--threads=2", "--max-memory=6MiB"]):
                with self.subTest(title, flags=flags):
                    evict(dense)
                    evict(reference)
                    dest = self.vacant()
                    self.unquant("quantize", dense, dest, "--like", reference, FRESH, *flags)
                    self.assertTrue(contents(dest) == expected)

    def test_a_disk_is_written_past_the_page_cache(self):
        self.require_direct_io()
        source, log = self.source(fp8_blocks), self.scratch / "operations.log"

        def begin(**fault):
            dest = self.vacant()
            env = {"LD_PRELOAD": str(FAULTS), "FAULT_ROOT": str(dest), "FAULT_LOG": str(log)}
            return start("quantize", source, dest, "--like", source, "--io=direct", env=env | fault)

        self.assertEqual(Outcome(begin()).status, 0)
        lines = enumerate(log.read_text().splitlines(), 1)
        first = next(i for i, line in lines if line.startswith("pwrite") and "/0." in line)
        process = begin(FAULT_ACTION="SIGSTOP", FAULT_AT=str(first))
        self.addCleanup(process.kill)
        self.assertTrue(stands_still(process))
        own = Path(f"/proc/{process.pid}")
        (shard,) = (link for link in (own / "fd").iterdir() if link.resolve().suffix == ".tmp")
        words = (own / "fdinfo" / shard.name).read_text().split()
        self.assertTrue(int(words[words.index("flags:") + 1], 8) & os.O_DIRECT)
        process.send_signal(signal.SIGCONT)
        self.assertEqual(Outcome(process).status, 0)

    def test_a_zero_scale_of_dense_is_not_blamed_on_the_reference(self):
        tensors, config = fp8_under_one_scale()
        blank = tensors | {"a.weight_scale": filled("F32", [], 0)}
        dense, reference = self.source(lambda: (blank, config)), self.source(nvfp4)
        flags = (FRESH, "--allow=zero-scale", "--max-shard-size=1")
        dest, outcome = self.quantize(dense, reference, *flags)
        blamed = [f["file"] for f in outcome.report["findings"] if f["code"] == "zero-scale"]
        self.assertEqual(len(blamed), 3)  # The codes, the scales and the global scale lie apart.
        self.assertLessEqual(set(blamed), set(contents(dest)))


class Merging(AdapterTest, QuantizeTest):
    def setUp(self):
        super().setUp()
        self.weight = self.noise(16, 64, dtype="BF16")
        self.embedding = self.noise(7, 4, dtype="BF16")
        self.others = {f"{EMBEDDING}.weight": self.embedding}
        self.dense = self.base({WEIGHT: self.weight} | self.others, vocab_size=7)
        codes = {
            WEIGHT: noise("F8_E4M3", [16, 64], 0x77),
            f"{WEIGHT}_scale": filled("F32", [16, 1]),
        }
        self.reference = self.folder(checkpoint(codes | self.others, quantized_by("fp8")))
        self.tensors = self.pair(LAYER, 16, 64)

    def test_the_sum_is_rounded_once(self):
        def encoded(dtype):
            weight = merged(self.weight, delta_of(self.tensors, LAYER), dtype=dtype)
            dense = self.base({WEIGHT: weight} | self.others, vocab_size=7)
            return contents(self.quantize(dense, self.reference)[0])

        self.assertNotEqual(encoded("F32"), encoded("BF16"))
        for flags in ((), ("--threads=3", "--chunk-rows=5"), ("--max-memory=1",)):
            with self.subTest(flags):
                adapter = ("--adapter", self.adapter(self.tensors))
                dest, outcome = self.quantize(self.dense, self.reference, *adapter, *flags)
                self.assertEqual(contents(dest), encoded("F32"))
                self.assertEqual(outcome.report["adapters"][0]["updated"], 1)

    def test_a_quantized_base_is_its_own_reference(self):
        base = self.quantize(self.dense, self.reference)[0]
        weight = load(self.convert(base, "--dtype=fp32"))[WEIGHT]
        tuned = self.base({WEIGHT: merged(weight, delta_of(self.tensors, LAYER))} | self.others)
        dest, _ = self.quantize(base, base, "--adapter", self.adapter(self.tensors))
        self.assertEqual(load(dest), load(self.quantize(tuned, base)[0]))

    def test_new_tokens_reach_the_config(self):
        name = f"{EMBEDDING}.weight"
        grown = tensor("F32", [9, 4], range(36))
        flags = ("--adapter", self.adapter(self.tensors | {name: grown, "lm_head.weight": grown}))
        dest, _ = self.quantize(self.dense, self.reference, *flags)
        self.assertEqual(load(dest)[name], tensor("BF16", [9, 4], range(36)))
        self.assertEqual(config_of(dest)["vocab_size"], 9)

        lone = self.vacant("model.safetensors")
        self.unquant(
            "quantize",
            self.dense,
            lone,
            "--like",
            self.reference,
            *flags,
            status=1,
            error="config-shape",
        )

    def test_what_was_trained_reaches_the_files_that_come_from_the_reference(self):
        settings = {"model_type": "own", "rope_theta": 10000, "eos_token_id": 2}
        config = self.reference / "config.json"
        config.write_text(json.dumps(config_of(self.reference) | settings))
        write_files(self.reference, {"tokenizer.json": {}, "chat_template.jinja": "base"})
        trained = {"config.json": settings | {"rope_theta": 500000}, "tokenizer.json": {"new": 1}}
        grown = dict.fromkeys((f"{EMBEDDING}.weight", "lm_head.weight"), filled("F32", [9, 4]))
        adapter = self.adapter(self.tensors | grown, trained)
        (self.dense / "config.json").unlink()

        for dense in (self.dense / "model.safetensors", self.dense):
            dest, _ = self.quantize(dense, self.reference, "--adapter", adapter)
            written = config_of(dest)
            self.assertEqual((written["rope_theta"], written["vocab_size"]), (500000, 9))
        self.assertEqual((dest / "chat_template.jinja").read_text(), "base")

    def test_an_untied_head_is_refused_for_what_it_is(self):
        flags = ("--adapter", self.adapter(self.embedding_pair(EMBEDDING, 7, 4)))
        self.refuse_to_quantize(
            self.dense, self.reference, "not-in-reference", *flags, naming="adapter has untied"
        )

    def test_an_untied_head_cannot_be_excluded(self):
        adapter = self.adapter(self.embedding_pair(EMBEDDING, 7, 4))
        flags = ("--adapter", adapter, "--exclude=lm_head.*")
        self.refuse_to_quantize(self.dense, self.reference, "missing-lm-head", *flags)
        self.quantize(self.dense, self.reference, *flags, "--allow=missing-lm-head")

    def test_work_for_another_adapter_is_not_used(self):
        dest = self.vacant()
        for tensors, status in ((self.tensors, 0), (self.pair(LAYER, 16, 64), 2)):
            flags = ("--like", self.reference, "--adapter", self.adapter(tensors))
            self.unquant("quantize", self.dense, dest, *flags, status=status)
