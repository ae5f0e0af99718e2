"""Real models from the Hub, as folders."""

import gc
import os
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError

# The libraries would spend longer in torch.compile than the whole suite spends decoding.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

# GPTQModel would choose one worker on a machine with two cores, and then demand two.
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"

# It would also spend half a minute compiling a faster form of its packer.
os.environ["GPTQMODEL_DISABLE_PACK_EXT"] = "1"

# Quark compiles a small extension on its first import, with the ninja that was installed beside it.
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)

pytest.register_assert_rewrite("checks", "producers", "program")


@pytest.fixture
def without_gptqmodel(monkeypatch):
    """Where it finds that package, peft demands another that no test needs."""
    monkeypatch.setitem(sys.modules, "gptqmodel", None)


def download(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


@pytest.fixture(scope="session")
def gpt2():
    """F32, with Conv1D layers."""
    return download("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def llama():
    """BF16, with sizes that are no multiples of 128."""
    try:
        return download("HuggingFaceTB/SmolLM2-135M-Instruct")
    except HfHubHTTPError as error:
        if error.response.status_code not in (403, 404):
            raise
        pytest.skip(f"this Hub mirror does not serve SmolLM2: {error}")


@pytest.fixture(params=["llama", "gpt2"])
def either_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def small_heap():
    """The quantizers collect garbage after every layer, and would walk all that is imported."""
    gc.collect()
    gc.freeze()
