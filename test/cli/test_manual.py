"""The commands that the README and the manual show still work."""

import os
import re
import shutil
import subprocess
import unittest

from cli.gguf.files import gguf, stored
from cli.gguf.test_like import CONFIG, in_layer, keys_of
from cli.llama import llama
from cli.remote.hub_test import TINY, HubTest
from cli.training.saved import saved, state_dict
from support.folders import contents, write_files
from support.program import PATIENCE, PROGRAM, ROOT, SANITIZER_OPTIONS
from support.tensors import encode, filled, load

GPT_OSS = ROOT / "data/tiny-gpt-oss"


def blocks(page, heading, language):
    """The code blocks from a heading on."""
    text = (ROOT / page).read_text().split(heading + "\n")[1]
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def without_timing(text):
    return re.sub(r" in [\d.]+ s .*", "", text).strip()


class Manual(HubTest):
    def setUp(self):
        super().setUp()
        self.here = self.folder()
        self.programs = self.folder()
        (self.programs / "unquant").symlink_to(PROGRAM)

    def shell(self, script):
        env = {"PATH": f"{self.programs}:{os.environ['PATH']}", "HOME": str(self.home)}
        return subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script],
            cwd=self.here,
            env=os.environ | SANITIZER_OPTIONS | env,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def test_the_transcript(self):
        (self.here / "data").symlink_to(ROOT / "data")
        (transcript,) = blocks("README.md", "# unquant", "console")
        steps = [step.split("\n", 1) for step in re.split(r"(?m)^\$ ", transcript)[1:]]
        self.assertEqual(len(steps), 2)
        for command, shown in steps:
            self.assertEqual(without_timing(self.shell(command).stdout), without_timing(shown))

    def provide_small_models(self):
        """Under the names of the large ones."""
        self.hub.publish("deepseek-ai/DeepSeek-V3", TINY)
        shutil.copytree(GPT_OSS, self.here / "gpt-oss-120b")
        query = "base_model.model.model.layers.0.self_attn.q_proj"
        factors = {
            f"{query}.lora_A.weight": filled("F32", [2, 96], 0.5),
            f"{query}.lora_B.weight": filled("F32", [64, 2], 0.5),
        }
        tuned = in_layer({"attn_v.weight": stored("Q4_0", [16, 32])})
        original = {
            "model.embed_tokens.weight": filled("BF16", [5, 32], 1),
            "model.layers.0.self_attn.v_proj.weight": filled("BF16", [16, 32], 1),
        }
        files = {
            "gpt-oss-120b/tokenizer.model": "a vocabulary",
            "my-lora/adapter_config.json": {"peft_type": "LORA", "r": 2, "lora_alpha": 2},
            "my-lora/adapter_model.safetensors": encode(factors),
            "flux1-dev-fp8.safetensors": encode(load(TINY)),
            "tuned-Q4_K_M.gguf": gguf(tuned, keys_of("llama")),
            "Llama-3-8B/config.json": CONFIG | {"model_type": "llama"},
            "Llama-3-8B/model.safetensors": encode(original),
        }
        files["Llama-3-8B-Q4_K_M.gguf"] = files["tuned-Q4_K_M.gguf"]
        for name in ("config.json", "model.safetensors"):
            files[f"Llama-3-8B-tuned/{name}"] = files[f"Llama-3-8B/{name}"]
        files["Qwen3-8B-tuned/config.json"] = {"model_type": "qwen3"}
        down = {"model.layers.0.mlp.down_proj.weight": filled("BF16", [128, 128], 1)}
        files["Qwen3-8B-tuned/model.safetensors"] = encode(down)
        base = llama()
        self.hub.publish("Qwen/Qwen3-8B", self.folder(base))
        files["run/checkpoint-500/pytorch_model.bin"] = saved(state_dict(base["model.safetensors"]))
        write_files(self.here, files)

    def test_the_recipes(self):
        self.provide_small_models()
        recipes = blocks("README.md", "## Recipes", "sh")[0]
        *others, chart = re.findall(r"(?m)^unquant .*", recipes)
        for command in others:
            result = self.shell(command)
            self.assertEqual(result.returncode, 0, f"{command}\n{result.stdout}{result.stderr}")
        self.assertRegex(self.shell(chart).stdout, r"v_proj\.weight .* █\n")

    @unittest.skipUnless(shutil.which("parallel"), "needs GNU parallel, which tools/test installs")
    def test_gnu_parallel(self):
        (self.here / "fp8").symlink_to(TINY)
        (self.here / "nodes.txt").write_text(":\n")  # This machine, with no ssh.
        lines = blocks("docs/cluster.md", "## GNU parallel", "sh")[0].replace("/shared/", "")
        parts, last = lines.splitlines()
        result = self.shell(parts)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertTrue(contents(self.here / "bf16") == contents(self.convert(TINY)))
        self.assertIn("already holds this conversion", self.shell(last).stdout)
