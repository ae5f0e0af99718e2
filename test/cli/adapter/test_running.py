"""A merge is a conversion like any other: in parts, continued, from the Hub, on any resources."""

import os
import re
import resource

from cli.adapter.lora import AdapterTest
from cli.remote.hub_test import SOURCE, TINY, HubTest
from support.folders import contents, write_files
from support.program import ROOT, needs_plain_build
from support.tensors import filled, load

SMALL_SHARDS = ("--max-shard-size", "100KB")


class Running(AdapterTest, HubTest):
    def every_layer(self, base, **settings):
        tensors = {}
        for name, weight in load(self.convert(base, "--include", "*layers.0.*")).items():
            module = name.removesuffix(".weight")
            if name.endswith("proj.weight"):
                tensors |= self.pair(module, *weight.shape)
                if settings.get("use_dora"):
                    tensors[f"{module}.lora_magnitude_vector"] = self.noise(weight.shape[0])
            elif name.endswith("experts.gate_up_proj") and not settings:
                experts, inputs, outputs = weight.shape
                module = name.removesuffix(".gate_up_proj")
                tensors |= self.pair(module, outputs, inputs, rank=3 * experts)
        files = {"tokenizer_config.json": "{}"}
        return self.adapter(tensors, files, target_parameters=["gate_up_proj"], **settings)

    def test_no_resource_changes_a_byte(self):
        refusal = self.plain("convert", TINY, self.vacant(), env={"UNQUANT_SIMD": "?"}, status=3)
        instruction_sets = re.search(r"runs only: (.*) \[", refusal.stderr)[1].split(", ")
        for base in (TINY, ROOT / "data/tiny-gpt-oss"):
            flags = ("--adapter", self.every_layer(base), "--no-sync", "--dtype", "fp32")
            flags += ("--adapter", self.every_layer(base, use_dora=True))
            expected = contents(self.convert(base, *flags, "--threads", 1))
            for limits in (("--threads", 5), ("--max-memory", 1), ("--chunk-rows", 7)):
                self.assertTrue(contents(self.convert(base, *flags, *limits)) == expected, limits)
            for name in instruction_sets:
                dest = self.convert(base, *flags, env={"UNQUANT_SIMD": name})
                self.assertTrue(contents(dest) == expected, name)

    def test_parts_make_the_whole_and_a_rerun_finds_it_done(self):
        flags, dest = ("--adapter", self.every_layer(TINY), *SMALL_SHARDS), self.vacant()
        self.assertFalse(
            self.unquant("convert", TINY, dest, *flags, "--part", "0/2").report["published"]
        )
        report = self.unquant("convert", TINY, dest, *flags).report
        self.assertGreater(report["shards_reused"], 0)
        self.assertTrue(contents(dest) == contents(self.convert(TINY, *flags)))
        self.assertTrue(self.unquant("convert", TINY, dest, *flags).report["already_done"])
        self.unquant("convert", TINY, dest, *SMALL_SHARDS, status=2, error="dest-in-the-way")

    def test_work_for_another_adapter_is_never_continued(self):
        """Not even if the files have the same sizes and times."""
        adapter = self.every_layer(TINY)
        flags = ("--adapter", adapter, *SMALL_SHARDS)
        config = adapter / "adapter_config.json"
        for name, content in (
            (config.name, config.read_text().replace("6", "7")),
            (
                "adapter_model.safetensors",
                contents(self.every_layer(TINY))["adapter_model.safetensors"],
            ),
        ):
            dest, before = self.vacant(), (adapter / name).stat()
            self.unquant("convert", TINY, dest, *flags, "--part", "0/2")
            write_files(adapter, {name: content})
            os.utime(adapter / name, ns=(before.st_atime_ns, before.st_mtime_ns))
            self.assertEqual(self.unquant("convert", TINY, dest, *flags).report["shards_reused"], 0)

    def test_a_dry_run_says_what_would_be_merged(self):
        names = [f"layers.{i}.weight" for i in range(3)]
        base = self.base({name: self.noise(2, 2) for name in names})
        tensors = self.pair("layers.0", 2, 2) | self.pair("layers.1", 2, 2)
        adapter, dest = self.adapter(tensors | {names[2]: self.noise(2, 2)}), self.vacant()
        command = ("convert", base, dest, "--adapter", adapter, "--exclude", names[0], "--dry-run")
        report = self.unquant(*command).report
        counts = {"path": str(adapter), "updated": 1, "replaced": 1, "unselected": 1}
        self.assertEqual(report["adapters"], [counts | {"strength": 1}])
        self.assertEqual((report["adapted"], report["cast"], report["kept"]), (2, 0, 0))
        self.assertIn("1 tensor updated, 1 replaced, 1 left out", self.plain(*command).stdout)
        self.assertFalse(dest.exists())

    def test_either_may_come_from_the_hub(self):
        adapter = self.every_layer(TINY)
        self.hub.publish("owner/lora", adapter)
        expected = contents(self.convert(TINY, "--adapter", adapter))
        for base, path in (
            (SOURCE, adapter),
            (TINY, "hf://owner/lora"),
            (SOURCE, "hf://owner/lora/adapter_model.safetensors"),
        ):
            self.assertTrue(contents(self.convert(base, "--adapter", path)) == expected, path)

    def test_a_plain_url_has_no_config_beside_it(self):
        weights = self.every_layer(TINY) / "adapter_model.safetensors"
        self.assert_refused(TINY, self.hub.put(weights.name, weights), "adapter_config.json")

    def test_an_adapter_that_lies_beside_its_base_is_not_copied(self):
        """A loader would apply it again."""
        both = self.folder(contents(TINY) | contents(self.every_layer(TINY)))
        self.assertEqual(list(self.convert(both, "--adapter", both).glob("adapter*")), [])

    @needs_plain_build
    def test_memory_holds_one_tensors_factors_at_a_time(self):
        """The factors are 128 MiB in all, and 4 MiB for each tensor."""
        modules = [f"layers.{i}" for i in range(32)]
        base = self.base({f"{m}.weight": filled("BF16", [1, 16384]) for m in modules})
        pair = {"A": filled("F32", [64, 16384]), "B": filled("F32", [1, 64])}
        tensors = {f"{m}.lora_{x}.weight": t for m in modules for x, t in pair.items()}
        flags = ("--adapter", self.adapter(tensors, r=64), "--threads", 2, "--no-sync")
        self.convert(base, *flags, limits={resource.RLIMIT_DATA: 100 << 20})
