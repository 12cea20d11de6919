"""A model with every kind of state, and the engine's whole state as the fragment getters give it."""

import random

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import runtime
from runtime import utils
from tests.runtime.reference import EdgeCases, offload, settings


class Stateful(EdgeCases):
    """Draws from every generator, and keeps buffers and extra state that differ between ranks."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(()))
        self.calls = 0

    def forward(self, tokens):
        loss = super().forward(tokens)
        self.calls += 1 + dist.get_rank()
        self.average += 0.1 * (loss.detach() - self.average)
        noise = nn.functional.dropout(torch.ones(16), 0.3).mean() + random.random() + numpy.random.rand()
        return loss * (noise + self.average.item() + 0.01 * self.calls)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def engine_of(stage, precision="fp32", device=None, folder=None, model=EdgeCases, seed=0, **top):
    """Two groups and a scheduler. Another `seed` gives other weights, so that a load has something to undo."""
    torch.manual_seed(seed)
    module = model()
    for generator in (torch.manual_seed, random.seed, numpy.random.seed):
        generator(100 * seed + dist.get_rank())
    params = list(module.parameters())
    groups = [
        {"params": [p for p in params if p.dim() > 1]},
        {"params": [p for p in params if p.dim() <= 1], "lr": 0.02},
    ]
    schedule = {
        "type": "WarmupDecayLR",
        "params": {"warmup_num_steps": 3, "total_num_steps": 12, "warmup_min_lr": 1e-3},
    }
    zero = offload(device, folder / "swap", params=stage == 3) if device else None
    config = settings(stage, precision, zero=zero, **{"scheduler": schedule} | top)
    if precision == "fp16":
        config["fp16"]["loss_scale_window"] = 2
    return runtime.initialize(model=module, model_parameters=groups, config=config)[0]


def state_of(engine, states=("exp_avg", "exp_avg_sq")):
    """Keyed like the fixtures' truth. Collective."""
    found = {name: buffer.clone() for name, buffer in engine.module.named_buffers()}
    for name, param in engine.module.named_parameters(remove_duplicate=False):
        with runtime.zero.GatheredParameters([param]):
            found[name] = param.detach().float().clone()
        if (master := utils.safe_get_full_fp32_param(param)) is not None:
            found[name] = master
            moments = {f"{name}::{state}": utils.safe_get_full_optimizer_state(param, state) for state in states}
            found |= {key: value for key, value in moments.items() if value is not None}
    return found


def assert_identical(found, expected):
    assert_close(found, expected, rtol=0, atol=0)
