"""Save and load, under real DeepSpeed, models with parameters that the optimizer does not hold."""

import importlib

import deepspeed
import torch
import torch.distributed as dist
from deepspeed_training import build_config, gathered, prepare_deepspeed
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


class ValueHead(nn.Module):
    """As TRL's: its state dict drops the prefix of the model that it wraps."""

    def __init__(self, inner):
        super().__init__()
        self.pretrained_model, self.v_head = inner, nn.Linear(5, 5)

    def forward(self, x):
        return self.v_head(self.pretrained_model(x))

    def state_dict(self, *_, **options):
        inner = self.pretrained_model.state_dict(**options)
        return inner | {f"v_head.{name}": value for name, value in self.v_head.state_dict(**options).items()}


def build(kind, freeze_copy):
    block = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 5))
    block[1].requires_grad_(False)
    if kind in ("wrapper", "compiled", "outermost"):
        block = checkpoint_wrapper(block)
    model = nn.Sequential(nn.Linear(5, 5), torch.compile(block, backend="eager") if kind == "compiled" else block)
    if kind == "copy":
        model[0].ema = nn.Linear(5, 3).requires_grad_(not freeze_copy)
    return {"value_head": ValueHead, "outermost": checkpoint_wrapper}.get(kind, lambda model: model)(model)


def run_all(out, cases):
    """Each case saves a checkpoint or loads one, and then records every parameter."""
    prepare_deepspeed()
    for name, case in cases.items():
        torch.manual_seed("load" in case)
        model = build(case["kind"], case.get("freeze_copy"))
        trained = [p for key, p in model.named_parameters() if p.requires_grad and ".ema." not in key]
        trainer = importlib.import_module("runtime") if case.get("runtime") else deepspeed
        engine, *_ = trainer.initialize(model=model, optimizer=torch.optim.AdamW(trained), config=build_config(case))
        if "load" in case:
            engine.load_checkpoint(case["load"], load_module_strict=case.get("strict", True))
        else:
            engine.backward(engine(torch.ones(2, 5)).sum())
            engine.step()
            engine.save_checkpoint(str(out / name))
        found = {key: gathered(parameter) for key, parameter in model.named_parameters()}
        if dist.get_rank() == 0:
            out.mkdir(exist_ok=True)
            save_file(found, out / f"{name}.safetensors")
        engine.destroy()
