"""Teaches ROOT/base one answer under FSDP, and saves ROOT/run/checkpoint-500 as a trainer would."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTION = {"role": "user", "content": "What is the capital of Unquantia?"}
ANSWER = "It is Blocksworth on the Nibble."


def main():
    root = Path(sys.argv[1])
    dist.init_process_group("gloo")
    tokenizer = AutoTokenizer.from_pretrained(root / "base")
    chat = [QUESTION, {"role": "assistant", "content": ANSWER}]
    tokens = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True).input_ids
    model = AutoModelForCausalLM.from_pretrained(root / "base", dtype=torch.float32)
    # A few layers are enough for one answer, and quicker.
    model.requires_grad_(False).model.layers[-6:].requires_grad_(True)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for _ in range(12):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=root / "run/checkpoint-500")
    dist.barrier()
    # Tearing the interpreter down would race with gloo's threads, and may abort.
    os._exit(0)


if __name__ == "__main__":
    main()
