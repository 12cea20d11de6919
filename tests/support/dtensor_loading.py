"""What each rank runs to test `load_into` on models of DTensors."""

import json

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ckptsvc
from ckptsvc.storage import Reader


def build(config, layout):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(config))
    model.float()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    if "tp" in layout:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        for layer in model.model.layers:
            parallelize_module(layer.mlp, mesh["tp"], plan)
    if layout == "columns":
        fully_shard(model, shard_placement_fn=lambda p: Shard(p.dim() - 1) if p.shape[-1] % 4 == 0 else None)
    elif layout != "tp":
        fully_shard(model, mesh={"fsdp": None, "hybrid": mesh, "fsdp+tp": mesh["dp"]}[layout])
    return model.to_empty(device="cpu")


def load_all(out, cases):
    """Records the model and its optimizer in full, and the bytes that each rank read or the error that it raised."""
    read_into, counts = Reader.read_into, []
    Reader.read_into = lambda self, file, offset, buffer: (
        counts.append(len(buffer)),
        read_into(self, file, offset, buffer),
    )
    for name, case in cases.items():
        model = build(case["config"], case["layout"])
        groups = [{"params": [p for p in model.parameters() if (p.dim() > 1) == wanted]} for wanted in (False, True)]
        optimizer, checkpoint = torch.optim.AdamW(groups), ckptsvc.open(case["source"])
        counts.clear()
        try:
            checkpoint.load_into(model, optimizer)
            outcome = sum(counts)
        except ckptsvc.CkptsvcError as error:
            outcome = error.code
        outcomes = [None] * dist.get_world_size()
        dist.all_gather_object(outcomes, outcome)
        found = {}
        for key, parameter in model.named_parameters():
            states = {
                f"{key}::{state}": value for state, value in optimizer.state[parameter].items() if state != "step"
            }
            for label, value in {key: parameter, **states}.items():
                found[label] = getattr(value, "full_tensor", value.clone)().detach().contiguous()
        if dist.get_rank() == 0:
            save_file(found, out / f"{name}.safetensors")
            (out / f"{name}.json").write_text(json.dumps(outcomes))
