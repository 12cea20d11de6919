"""A sharded run goes on in one process, with a plain torch optimizer."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckptsvc
from runtime import CheckpointError, load_optimizer
from tests.support.cases import Case, load_export


def groups_of(model, **first):
    named = list(model.parameters())
    return [{"params": [p for p in named if p.dim() > 1], **first}, {"params": [p for p in named if p.dim() <= 1]}]


def train(model, optimizer, seed):
    for step in range(2):
        optimizer.zero_grad()
        model(torch.randn(5, 3, generator=torch.Generator().manual_seed(seed + step))).square().sum().backward()
        optimizer.step()


@pytest.fixture
def llama(out):
    from transformers import AutoModelForCausalLM

    ckptsvc.convert(Case.named("hf-trainer-z3").run, out, optimizer=True)
    return AutoModelForCausalLM.from_pretrained(out)


def test_a_deepspeed_runs_states_arrive_by_name(llama, out):
    groups = groups_of(llama)[::-1]
    groups[0]["params"].reverse()
    optimizer = torch.optim.AdamW(groups, lr=5.0)
    assert load_optimizer(optimizer, llama, out) == 3
    truth = Case.named("hf-trainer-z3").truth
    for name, parameter in llama.named_parameters():
        state = optimizer.state[parameter]
        assert state["step"] == torch.tensor(3.0)
        assert all(torch.equal(state[key], truth[f"{name}::{key}"]) for key in ("exp_avg", "exp_avg_sq"))
    assert [(group["lr"], group["betas"]) for group in optimizer.param_groups] == [(0.0, (0.9, 0.999))] * 2


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "RMSprop", "SGD"])
def test_the_next_steps_are_those_of_the_uninterrupted_run(kind, tmp_path, out):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    resumed = copy.deepcopy(model)
    extra = {"momentum": 0.8} if kind == "SGD" else {}
    optimizer = getattr(torch.optim, kind)(groups_of(model, weight_decay=0.2), lr=0.01, **extra)
    train(model, optimizer, 0)
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path / "a"
    )
    ckptsvc.convert(tmp_path / "a", out, optimizer=True)
    resumed.load_state_dict(load_export(out))
    fresh = getattr(torch.optim, kind)(groups_of(resumed)[::-1], lr=9.0)
    load_optimizer(fresh, resumed, out)
    train(model, optimizer, 10)
    train(resumed, fresh, 10)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_what_does_not_match_is_named_and_nothing_changes(llama, out):
    def refused(optimizer, complaint, model=llama):
        with pytest.raises(CheckpointError, match=complaint):
            load_optimizer(optimizer, model, out)
        assert not optimizer.state

    refused(torch.optim.SGD(groups_of(llama)), "with betas")
    refused(torch.optim.AdamW(list(llama.parameters())[:-1]), "model.norm.weight, which the optimizer was not given")
    refused(torch.optim.AdamW(llama.parameters()), "no optimizer state for wrapped", nn.ModuleDict({"wrapped": llama}))
    llama.model.norm.weight = nn.Parameter(torch.ones(5))
    refused(torch.optim.AdamW(groups_of(llama)), r"model.norm.weight \(\[12\] saved, \[5\] in the model")


def test_groups_with_different_hyperparameters_are_not_merged():
    checkpoint = ckptsvc.open(Case.named("z3-sub-groups").run)
    model = nn.Module()
    for row in checkpoint.parameters():
        *path, last = row.name.split(".")
        holder = model
        for part in path:
            holder = holder._modules.setdefault(part, nn.Module())
        holder.register_parameter(last, nn.Parameter(torch.zeros(row.shape)))
    with pytest.raises(CheckpointError, match="different hyperparameters"):
        load_optimizer(torch.optim.AdamW(model.parameters()), model, checkpoint.path)
