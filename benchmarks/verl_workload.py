"""Save a Llama under FSDP2 as verl does, after one step of Adam on random gradients.

torchrun --nproc-per-node W benchmarks/verl_workload.py OUT LLAMA_CONFIG_JSON
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

dist.init_process_group("gloo")
out, config = Path(sys.argv[1]), LlamaConfig(**json.loads(sys.argv[2]), architectures=["LlamaForCausalLM"])
with torch.device("meta"):
    model = LlamaForCausalLM(config)
mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",))
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
model.to_empty(device="cpu")
for parameter in model.parameters():
    parameter.detach().to_local().normal_(std=0.02)
    parameter.grad = parameter.detach().clone()
optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
optimizer.step()
out.mkdir(parents=True, exist_ok=True)
for part, holder in (("model", model), ("optim", optimizer)):
    torch.save(holder.state_dict(), out / f"{part}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")
dist.barrier()
if dist.get_rank() == 0:
    config.save_pretrained(out / "huggingface")
dist.destroy_process_group()
