"""Saves one model in every way that a run on two ranks does: `python two_ranks.py ROOT`.

ROOT/base is the model. Each process has RANK and the other variables of torch.distributed.
"""

import os
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import save_fsdp_model
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import AutoModelForCausalLM

TOKENS = torch.arange(12)[None]


def fresh_model(root):
    return AutoModelForCausalLM.from_pretrained(root / "base", dtype=torch.float32)


def save_fsdp(root, rank):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    model = fresh_model(root)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    whole = {name: tensor.full_tensor().clone() for name, tensor in weights.items()}
    if rank == 0:
        save_file(whole, root / "trained.safetensors")

    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=root / "rows")
    columns = {name: distribute_tensor(t, mesh, [Shard(t.ndim - 1)]) for name, t in whole.items()}
    dcp.save(columns, checkpoint_id=root / "columns")
    writer = dcp.HuggingFaceStorageWriter(str(root / "pieces"), save_distributed=True)
    dcp.save({name: tensor.clone() for name, tensor in weights.items()}, storage_writer=writer)
    (root / "ranks").mkdir(exist_ok=True)
    torch.save(weights, root / "ranks" / f"model_world_size_2_rank_{rank}.pt")

    state = PartialState(cpu=True)
    state.num_processes, state.is_fsdp2 = 2, True
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    save_fsdp_model(plugin, state, model, str(root / "accelerate"))


def save_zero(root, stage):
    model = fresh_model(root)
    model.model.norm.weight.requires_grad = stage == 1
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if (p.ndim > 1) == kind]} for kind in (True, False)]
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": stage > 1},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5, "sub_group_size": 5000},
    }
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    engine.backward(engine(TOKENS, labels=TOKENS).loss)
    engine.step()
    engine.save_checkpoint(root / f"zero-{stage}")


def main():
    root = Path(sys.argv[1])
    dist.init_process_group("gloo")
    # DeepSpeed would spend a minute compiling collectives that gloo already has.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    save_fsdp(root, int(os.environ["RANK"]))
    for stage in (0, 1, 2, 3):
        save_zero(root, stage)
    dist.barrier()
    # All is saved. Tearing the interpreter down would race with gloo's threads, and may abort.
    os._exit(0)


if __name__ == "__main__":
    main()
