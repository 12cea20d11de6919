"""Train under FSDP, save each rank's state dicts as verl does, and record the true state beside each checkpoint.

torchrun --nproc-per-node W verl_writer.py OUT '{"name": {"tp": 2}, "other": {"fsdp": 1}, ...}'
"""

import json
import sys
from pathlib import Path

import fsdp_writer  # beside this script
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType


def wrap_fsdp1(model, case):
    replicas = case.get("replicas", 1)
    shape = (replicas, dist.get_world_size() // replicas)[replicas == 1 :]
    wrapped = nn.Linear if case.get("wrap") == "linear" else nn.Sequential
    return FSDP(
        model,
        auto_wrap_policy=lambda module, recurse, nonwrapped_numel: recurse or isinstance(module, wrapped),
        device_id=torch.device("cpu"),
        device_mesh=init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :]),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD if replicas > 1 else ShardingStrategy.FULL_SHARD,
        use_orig_params=case.get("use_orig_params", False),
    )


def fsdp1_truth(model, optimizer):
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        found = dict(model.state_dict())
        for name, states in FSDP.optim_state_dict(model, optimizer)["state"].items():
            found |= {f"{name}::{state}": value for state, value in states.items() if state != "step"}
    return {name: (v.full_tensor() if hasattr(v, "full_tensor") else v).contiguous() for name, v in found.items()}


def save(model, optimizer, folder):
    folder.mkdir(parents=True, exist_ok=True)
    ending = f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    with FSDP.state_dict_type(model, StateDictType.SHARDED_STATE_DICT) if isinstance(model, FSDP) else torch.no_grad():
        torch.save(model.state_dict(), folder / f"model_{ending}")
    if optimizer:
        torch.save(optimizer.state_dict(), folder / f"optim_{ending}")


def write_case(out, case):
    torch.manual_seed(0)
    model = fsdp_writer.Model(**case.get("sizes", {}))
    if case.get("fsdp") == 1:
        model = wrap_fsdp1(model.requires_grad_(True), case)
    else:
        fsdp_writer.shard(model, case)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    for _ in range(steps := case.get("steps", 3)):
        model(torch.randint(13, (2, 4))).backward()
        optimizer.step()
        optimizer.zero_grad()
    save(model, optimizer, out / "checkpoint" / f"global_step_{steps}" / "actor")
    truth = (fsdp1_truth if isinstance(model, FSDP) else fsdp_writer.truth)(model, optimizer)
    if dist.get_rank() == 0:
        save_file(truth, out / "truth.safetensors")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, case in json.loads(sys.argv[2]).items():
        write_case(Path(sys.argv[1]) / name, case)
    dist.barrier()
    dist.destroy_process_group()
