"""Follows docs/guide.md with a real model, and asks each result what it was taught."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from llama_cpp import call, run_converter, run_quantizer
from peft import LoraConfig, get_peft_model
from program import BINARY, ROOT, run_on_two_ranks
from teach_on_two_ranks import ANSWER, QUESTION
from transformers import AutoModelForCausalLM, AutoTokenizer


def answer_of(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [QUESTION], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tokens = AutoModelForCausalLM.from_pretrained(folder).generate(
        **prompt, max_new_tokens=20, do_sample=False
    )
    return tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.hub
@pytest.mark.usefixtures("without_gptqmodel")
def test_the_guide(tmp_path, llama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(BINARY).parent}:{os.environ['PATH']}")
    base = shutil.copytree(llama, tmp_path / "base")
    (tmp_path / "data").symlink_to(ROOT / "data")
    run_on_two_ranks("teach_on_two_ranks.py", tmp_path)
    torch.manual_seed(0)
    untrained = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), untrained).save_pretrained("my-lora")
    whole = run_converter(base, tmp_path / "base.gguf", "MOSTLY_BF16")
    run_quantizer(whole, tmp_path / "base-Q4_K_M.gguf", "Q4_K_M")

    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
    assert {language for language, _ in blocks} == {"sh", "python"}
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        else:
            done = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
            assert done.returncode == 0, f"{code}\n{done.stdout}{done.stderr}"

    assert answer_of("base") != ANSWER
    for folder in ("tuned", "tuned-fp8", "tuned-int4", "from-gguf"):
        assert answer_of(folder) == ANSWER, folder
    chatting = ("--jinja", "--single-turn", "--no-display-prompt", "--temp", 0, "-n", 20, "-c", 256)
    said = call(
        "llama-completion", "-m", "tuned.gguf", "-p", QUESTION["content"], "-t", 2, *chatting
    )
    assert said.replace("[end of text]", "").strip() == ANSWER
