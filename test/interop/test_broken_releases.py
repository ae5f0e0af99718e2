"""`validate --release` fails a healthy folder once it is damaged, and says what is wrong."""

import json
import re
import shutil

import pytest
import torch
from architectures import WIDTH, save_release, tiny_config
from pipelines import flux, stable_diffusion
from program import run
from safetensors.torch import load_file, save_file

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUERY = "model.layers.1.self_attn.q_proj.weight"
UNET = "unet/diffusion_pytorch_model.safetensors"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def transformers_model(model_type, shard="1GB", **changes):
    return lambda folder: save_release(
        folder, tiny_config(model_type, layers=4, **changes), max_shard_size=shard
    )


HEALTHY = {
    "llama": transformers_model("llama"),
    "sharded": transformers_model("llama", shard="200KB", head_dim=16),
    "tied": transformers_model("llama", tie_word_embeddings=True),
    "mixtral": transformers_model("mixtral"),
    "gpt_oss": transformers_model("gpt_oss"),
    "bart": transformers_model("bart"),
    "llava": transformers_model("llava"),
    "flux": lambda folder: flux().save_pretrained(folder),
    "pipeline": lambda folder: stable_diffusion().save_pretrained(folder),
}
SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """Each passes, so that a failure below comes from the damage alone."""
    root = tmp_path_factory.mktemp("healthy")
    for name, save in HEALTHY.items():
        save(root / name)
        run("validate", root / name, "--release")
    return root


def tensors(change, file=WEIGHTS):
    return lambda folder: save_file(
        change(load_file(folder / file)), folder / file, {"format": "pt"}
    )


def without(text, file=WEIGHTS):
    return tensors(lambda old: {n: t for n, t in old.items() if text not in n}, file)


def renamed(change):
    return tensors(lambda old: {change(name): tensor for name, tensor in old.items()})


def replaced(name, change, file=WEIGHTS):
    return tensors(lambda old: old | {name: change(old.get(name)).contiguous()}, file)


def one_value(value):
    return lambda tensor: tensor.put(torch.tensor(5), torch.tensor(value))


def contents(file, change):
    return lambda folder: (folder / file).write_bytes(change((folder / file).read_bytes()))


def written(file, text):
    return lambda folder: (folder / file).write_text(text)


def edited(file, change):
    def edit(folder):
        document = json.loads((folder / file).read_text())
        change(document)
        (folder / file).write_text(json.dumps(document))

    return edit


def config(within=None, **changes):
    return edited("config.json", lambda old: (old[within] if within else old).update(changes))


def removed(name):
    return lambda folder: (shutil.rmtree if (folder / name).is_dir() else type(folder).unlink)(
        folder / name
    )


def cut_short(file):
    return contents(file, lambda data: data[:-20])


def dangling_link(folder):
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("blobs/absent")


def no_format(folder):
    save_file(load_file(folder / WEIGHTS), folder / WEIGHTS, {"author": "someone"})


def stale_single_file(folder):
    shutil.copy(folder / SHARD, folder / WEIGHTS)


def add_token(tokenizer):
    tokenizer["added_tokens"].append({"id": 64, "content": "<tool>", "special": False})


def quantizer_names(name):
    return (
        name.replace(".w1.", ".gate_proj.")
        .replace(".w3.", ".up_proj.")
        .replace(".w2.", ".down_proj.")
    )


POOLING = [{"idx": 1, "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}

# The healthy folder, the damage, the finding's code, and what the finding must name.
BROKEN = {
    "weights cut short": ("llama", cut_short(WEIGHTS), "truncated", WEIGHTS),
    "bytes after the weights": (
        "llama",
        contents(WEIGHTS, lambda data: data + b"junk"),
        "trailing-bytes",
        WEIGHTS,
    ),
    "weights are an LFS pointer": ("llama", written(WEIGHTS, POINTER), "not-safetensors", "LFS"),
    "weights are a web page": (
        "llama",
        written(WEIGHTS, "<!DOCTYPE html><html></html>"),
        "not-safetensors",
        "HTML",
    ),
    "no weights": ("llama", removed(WEIGHTS), "no-safetensors", "safetensors"),
    "no format": ("llama", no_format, "missing-format", "format"),
    "NaN": ("llama", replaced(QUERY, one_value(torch.nan)), "non-finite", QUERY),
    "infinity": ("llama", replaced(HEAD, one_value(torch.inf)), "non-finite", HEAD),
    "zeros at the end": (
        "llama",
        replaced("z.weight", lambda _: torch.zeros(600, 600)),
        "zero-tail",
        "zero",
    ),
    "no shard": ("sharded", removed(SHARD), "missing-shard", SHARD),
    "no index": ("sharded", removed(INDEX), "missing-index", "index"),
    "index cut short": ("sharded", cut_short(INDEX), "bad-index", INDEX),
    "indexed tensor is absent": (
        "sharded",
        without("model.norm.", SHARD),
        "missing-tensor",
        "model.norm.weight",
    ),
    "tensor is not indexed": (
        "sharded",
        edited(INDEX, lambda index: index["weight_map"].pop(QUERY)),
        "unindexed-tensor",
        QUERY,
    ),
    "old single file beside shards": ("sharded", stale_single_file, "ambiguous-set", WEIGHTS),
    "no config": ("llama", removed("config.json"), "missing-config", "config.json"),
    "config cut short": ("llama", cut_short("config.json"), "bad-config", "config.json"),
    "quantization config over dense weights": (
        "llama",
        config(quantization_config=FP8),
        "stale-config",
        "quantization_config",
    ),
    "no custom code": (
        "llama",
        config(auto_map={"AutoModel": "modeling_mine.Mine"}),
        "missing-code",
        "modeling_mine.py",
    ),
    "no last layer": ("llama", without(".layers.3."), "layer-count", "num_hidden_layers"),
    "config has too few layers": (
        "llama",
        config(num_hidden_layers=3),
        "layer-count",
        "num_hidden_layers",
    ),
    "no last decoder layer": (
        "bart",
        without("decoder.layers.11."),
        "layer-count",
        "decoder_layers",
    ),
    "config has too many vision layers": (
        "llava",
        config("vision_config", num_hidden_layers=5),
        "layer-count",
        "vision",
    ),
    "no middle layer": ("llama", without(".layers.2."), "missing-layer", "model.layers"),
    "layer lacks a matrix": ("llama", without(QUERY), "incomplete-layer", "q_proj"),
    "layer lacks a norm": (
        "llama",
        without("layers.2.input_layernorm"),
        "incomplete-layer",
        "input_layernorm",
    ),
    "config has too many experts": (
        "mixtral",
        config(num_local_experts=8),
        "expert-count",
        "num_local_experts",
    ),
    "stacks have too many experts": (
        "gpt_oss",
        config(num_local_experts=2),
        "expert-count",
        "num_local_experts",
    ),
    "no middle expert": (
        "mixtral",
        without("layers.1.block_sparse_moe.experts.2."),
        "missing-expert",
        "experts",
    ),
    "expert lacks a matrix": (
        "mixtral",
        without("layers.1.block_sparse_moe.experts.2.w3"),
        "missing-expert",
        "w3",
    ),
    "experts under a quantizer's names": (
        "mixtral",
        renamed(quantizer_names),
        "foreign-names",
        "convert",
    ),
    "wrong vocabulary size": ("llama", config(vocab_size=80), "config-shape", "vocab_size"),
    "wrong width": ("llama", config(hidden_size=2 * WIDTH), "config-shape", "hidden_size"),
    "head is transposed": ("llama", replaced(HEAD, torch.t), "config-shape", HEAD),
    "embedding lacks rows": (
        "tied",
        replaced(EMBEDDING, lambda old: old[:60]),
        "config-shape",
        EMBEDDING,
    ),
    "no head": ("llama", without(HEAD), "missing-lm-head", "lm_head"),
    "tied head has other values": ("llama", config(tie_word_embeddings=True), "tied-head", HEAD),
    "tied head has another shape": (
        "tied",
        replaced(HEAD, lambda _: torch.ones(64, 8)),
        "config-shape",
        HEAD,
    ),
    "saved from torch.compile": (
        "llama",
        renamed("_orig_mod.{}".format),
        "wrapper-prefix",
        "--rename",
    ),
    "saved from DistributedDataParallel": (
        "llama",
        renamed("module.{}".format),
        "wrapper-prefix",
        "module.",
    ),
    "saved from PEFT": (
        "llama",
        renamed("base_model.model.{}".format),
        "wrapper-prefix",
        "base_model.model.",
    ),
    "saved from FSDP": (
        "llama",
        renamed(lambda name: name.replace(".mlp.", "._fsdp_wrapped_module.mlp.")),
        "wrapper-prefix",
        "_fsdp_wrapped_module",
    ),
    "saved from ZeRO-3": (
        "llama",
        replaced(QUERY, lambda _: torch.zeros(0)),
        "empty-weight",
        "ZeRO-3",
    ),
    "no tokenizer": ("llama", removed("tokenizer.json"), "missing-tokenizer", "tokenizer"),
    "tokenizer is an LFS pointer": (
        "llama",
        written("tokenizer.json", POINTER),
        "bad-side-file",
        "LFS",
    ),
    "tokenizer cut short": (
        "llama",
        cut_short("tokenizer.json"),
        "bad-side-file",
        "tokenizer.json",
    ),
    "generation config cut short": (
        "llama",
        cut_short("generation_config.json"),
        "bad-side-file",
        "generation_config.json",
    ),
    "link leads nowhere": ("llama", dangling_link, "broken-link", "generation_config.json"),
    "token added without resizing": (
        "llama",
        edited("tokenizer.json", add_token),
        "token-range",
        "64",
    ),
    "no pooling module": (
        "llama",
        written("modules.json", json.dumps(POOLING)),
        "missing-component",
        "1_Pooling",
    ),
    "pipeline lacks a component": ("pipeline", removed("vae"), "missing-component", "vae"),
    "component lacks weights": ("pipeline", removed(UNET), "missing-component", "unet"),
    "component lacks a config": (
        "pipeline",
        removed("unet/config.json"),
        "missing-config",
        "config.json",
    ),
    "NaN in a component": (
        "pipeline",
        replaced("conv_in.weight", one_value(torch.nan), UNET),
        "non-finite",
        "conv_in.weight",
    ),
    "transformer lacks a matrix": (
        "flux",
        without("context_embedder.weight", "transformer/diffusion_pytorch_model.safetensors"),
        "missing-weight",
        "context_embedder",
    ),
    "no final norm": ("llama", without("model.norm."), "missing-weight", "model.norm.weight"),
    "text encoder lacks a layer": (
        "pipeline",
        without("layers.1.", f"text_encoder/{WEIGHTS}"),
        "layer-count",
        "num_hidden_layers",
    ),
}

# What the message tells the user to do about each.
REMEDIES = {
    "ambiguous-set": "remove the other",
    "bad-config": "repair it",
    "bad-index": "repair it",
    "bad-side-file": "repair it|git lfs pull",
    "broken-link": "finish the download",
    "config-shape": "use the config that belongs",
    "empty-weight": "gather them",
    "expert-count": "(correct|use) the config",
    "foreign-names": "unquant convert",
    "incomplete-layer": "save the model again",
    "layer-count": "correct the config",
    "missing-code": "add it",
    "missing-component": "restore",
    "missing-config": "add it",
    "missing-expert": "save the model again",
    "missing-format": "add format",
    "missing-index": "restore the index",
    "missing-layer": "save the model again",
    "missing-lm-head": "save the head",
    "missing-shard": "finish the download",
    "missing-tensor": "restore it",
    "missing-tokenizer": "save the tokenizer",
    "missing-weight": "save the model again",
    "no-safetensors": "pass the folder",
    "non-finite": "check whether",
    "not-safetensors": "git lfs pull|download",
    "stale-config": "remove quantization_config",
    "tied-head": "set that key to false",
    "token-range": "resize the embedding",
    "trailing-bytes": "download it again",
    "truncated": "download it again",
    "unindexed-tensor": "rebuild the index",
    "wrapper-prefix": "--rename",
    "zero-tail": "compare its checksum",
}


@pytest.mark.parametrize("kind", BROKEN)
def test_broken_folder(tmp_path, healthy, kind):
    original, damage, code, cause = BROKEN[kind]
    folder = shutil.copytree(healthy / original, tmp_path / "model")
    damage(folder)
    findings = run("validate", folder, "--release", statuses=(1,))["findings"]

    # The user reads the file and the tensor with the message. The test's own path must not match.
    shown = [
        f"{f.get('file', '')} {f.get('tensor', '')} {f['message']}".replace(str(folder), "")
        for f in findings
        if (f["severity"], f["code"]) == ("error", code)
    ]
    assert any(cause in line and re.search(REMEDIES[code], line) for line in shown), findings


def test_only_a_reference_shows_what_an_unknown_class_has_lost(tmp_path, healthy):
    folder = shutil.copytree(healthy / "llama", tmp_path / "model")
    config(architectures=["NewForCausalLM"])(folder)
    run("validate", folder, "--against", healthy / "llama")
    without("model.norm.")(folder)
    run("validate", folder, "--release")
    findings = run("validate", folder, "--against", healthy / "llama", statuses=(1,))["findings"]
    assert [(f["code"], f["tensor"]) for f in findings] == [("one-sided", "model.norm.weight")]
