"""Optimizers and schedulers that the user brings."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import runtime
from runtime.ops.adam import DeepSpeedCPUAdam, FusedAdam
from runtime.ops.lion import FusedLion
from tests.runtime.reference import (
    STAGES,
    EdgeCases,
    Reference,
    Stack,
    seeded,
    settings,
    start,
    train,
    train_and_compare,
)


class Counting(optim.Optimizer):
    """Elementwise, but it counts calls of `step`, so a step cannot be split into chunks."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.data = param.data - group["lr"] / self.calls * self.direction(param)

    def direction(self, param):
        return param.grad


class Normalised(Counting):
    def direction(self, param):
        return param.grad / param.grad.norm()


class Noisy(Counting):
    def direction(self, param):
        return param.grad + 0.01 * torch.randn_like(param)


class Subclassed(optim.Adam):
    pass


OPTIMIZERS = {
    "SGD": (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    "amsgrad": (optim.Adam, {"amsgrad": True, "eps": 1e-3}),
    "Adagrad": (optim.Adagrad, {"initial_accumulator_value": 0.1}),
    "RMSprop": (optim.RMSprop, {"centered": True, "momentum": 0.5, "eps": 1e-2}),
    "NAdam": (optim.NAdam, {"eps": 1e-3}),
    "RAdam": (optim.RAdam, {}),
    "Adamax": (optim.Adamax, {"eps": 1e-3}),
    "Adadelta": (optim.Adadelta, {}),
    "ASGD": (optim.ASGD, {}),
    "Counting": (Counting, {}),
    "Subclassed": (Subclassed, {"eps": 1e-3}),
}


def grouped(named, cls, options):
    matrices = [param for param in named.values() if param.ndim == 2]
    others = [param for param in named.values() if param.ndim != 2]
    return cls([{"params": matrices}, {"params": others, "lr": 0.03}], lr=0.01, **options)


def own_optimizer(stage, name):
    cls, options = OPTIMIZERS[name]
    model = seeded(Stack if name == "Adagrad" else EdgeCases)
    reference = Reference(model, optimizer=lambda named: grouped(named, cls, options))
    optimizer = grouped(dict(model.named_parameters()), cls, options)
    schedulers = [optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (optimizer, reference.optimizer)]
    engine = start(model, settings(stage, optimizer=None), optimizer=optimizer, lr_scheduler=schedulers[0])
    train_and_compare(engine, reference, after_step=schedulers[1].step, tolerance=2e-5)
    assert engine.get_lr() == [0.01 / 8, 0.03 / 8]


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_elementwise_optimizers_with_groups_and_a_scheduler(ranks, stage, name):
    ranks(2).run(own_optimizer, stage, name)


def scheduler_built_afterwards():
    model = seeded(Stack)
    reference, engine = Reference(model), start(model, settings(2))
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (engine.optimizer, reference.optimizer)]
    train_and_compare(engine, reference, after_step=lambda: [scheduler.step() for scheduler in schedulers])


def test_a_scheduler_on_the_returned_optimizer(ranks):
    ranks(2).run(scheduler_built_afterwards)


def matrices_only():
    model = Stack()
    for layer in model.layers:
        layer.bias = None
    return model


def refused(cls):
    model = matrices_only()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(runtime.ConfigError) as error:
        start(model, settings(3), optimizer=cls(model.parameters(), lr=0.1))
    assert_close(model.state_dict(), before)
    return str(error.value)


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (optim.Muon, "whole matrices"),
        (optim.Adafactor, "row and column"),
        (optim.LBFGS, "many times"),
        (Normalised, "in a trial"),
        (Noisy, "zero_allow_untested_optimizer"),
    ],
)
def test_optimizers_that_sharding_would_make_wrong_are_refused(ranks, cls, reason):
    assert reason in ranks(1).run(refused, cls)[0]


def whole_tensors(cls):
    model = seeded(matrices_only)
    reference = Reference(model, optimizer=lambda named: cls(named.values(), lr=0.01))
    train_and_compare(start(model, settings(0), optimizer=cls(model.parameters(), lr=0.01)), reference, tolerance=2e-3)


@pytest.mark.parametrize("cls", [optim.Adafactor, optim.Muon, Normalised])
def test_stage_0_takes_whole_tensor_optimizers(ranks, cls):
    ranks(2).run(whole_tensors, cls)


def round_trip(stage):
    straight = start(seeded(EdgeCases), settings(stage, "fp16"))
    train(straight, 2)
    saved = straight.optimizer.state_dict()
    train(straight, 2, first=2)
    resumed = start(seeded(EdgeCases), settings(stage, "fp16"))
    if stage:
        with pytest.raises(ValueError, match="another rank"):
            resumed.optimizer.load_state_dict(saved | {"rank": 0})
    resumed.optimizer.load_state_dict(saved)
    train(resumed, 2, first=2)
    assert_close(resumed.consolidated_state_dict(), straight.consolidated_state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stage", STAGES)
def test_the_optimizers_state_dict_resumes_exactly(ranks, stage):
    ranks(2).run(round_trip, stage)


def three_steps(build):
    param = nn.Parameter(torch.linspace(-1, 1, 9))
    optimizer = build([param])
    for step in range(3):
        param.grad = torch.cos(param.detach() * (step + 2))
        optimizer.step()
    return param.detach()


@pytest.mark.parametrize(
    ("cls", "options", "plain"),
    [
        (FusedAdam, {}, optim.AdamW),
        (FusedAdam, {"adam_w_mode": False}, optim.Adam),
        (DeepSpeedCPUAdam, {}, optim.AdamW),
        (DeepSpeedCPUAdam, {"adamw_mode": False}, optim.Adam),
    ],
)
def test_deepspeeds_adams_match_torchs(cls, options, plain):
    ours = three_steps(lambda params: cls(params, lr=0.1, weight_decay=0.5, **options))
    assert_close(ours, three_steps(lambda params: plain(params, lr=0.1, weight_decay=0.5)))


def test_lion_follows_its_paper():
    weight, momentum = torch.linspace(-1, 1, 9), torch.zeros(9)
    for step in range(3):
        grad = torch.cos(weight * (step + 2))
        weight = weight - 0.1 * (torch.sign(0.9 * momentum + 0.1 * grad) + 0.5 * weight)
        momentum = 0.99 * momentum + 0.01 * grad
    assert_close(three_steps(lambda params: FusedLion(params, 0.1, (0.9, 0.99), 0.5)), weight)
