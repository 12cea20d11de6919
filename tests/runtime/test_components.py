import pytest
import torch

from runtime import ConfigError
from runtime.components import build_optimizer, build_scheduler
from runtime.config import Component


def optimizer(kind="Adam", **params):
    return build_optimizer(Component(type=kind, params=params), [torch.nn.Parameter(torch.ones(1))])


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("Adam", {}, {"decoupled_weight_decay": True, "weight_decay": 0, "fused": True}),
        ("adam", {"adam_w_mode": False}, {"decoupled_weight_decay": False}),
        ("AdamW", {"lr": "3e-4", "betas": [0, 0.95]}, {"lr": 3e-4, "betas": (0, 0.95), "weight_decay": 0}),
        ("AdamW", {"torch_adam": True}, {"weight_decay": 0.01}),
        ("SGD", {"lr": 1, "momentum": 0.9, "nesterov": "false"}, {"momentum": 0.9, "nesterov": False}),
        ("Lion", {"lr": 0.5}, {"lr": 0.5}),
    ],
)
def test_optimizer_settings(kind, params, expected):
    assert expected.items() <= optimizer(kind, **params).param_groups[0].items()


@pytest.mark.parametrize(
    ("kind", "params", "message"),
    [
        ("AdamWW", {}, "Did you mean AdamW"),
        ("Lamb", {}, "whole tensors"),
        ("Adam", {"weight_decy": 1}, "Did you mean weight_decay"),
        ("Adam", {"learning_rate": 1}, "Did you mean lr"),
        ("Adam", {"lr": "fast"}, "optimizer.params.lr is 'fast'"),
        ("Adam", {"lr": -1}, "learning rate"),
        ("Adam", {"max_grad_norm": 1}, "gradient_clipping"),
    ],
)
def test_bad_optimizer_settings(kind, params, message):
    with pytest.raises(ConfigError, match=message):
        optimizer(kind, **params)


def test_adam_without_bias_correction():
    built = optimizer(lr=0.1, betas=[0.9, 0.999], eps=0.01, weight_decay=0.5, bias_correction=False)
    (param,), expected, first, second = built.param_groups[0]["params"], 1.0, 0.0, 0.0
    for grad in (0.5, -2.0, 3.0):
        param.grad = torch.tensor([grad])
        built.step()
        first, second = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
        expected = expected * (1 - 0.1 * 0.5) - 0.1 * first / (second**0.5 + 0.01)
    assert (param.item(), built.state[param]["step"].item()) == (pytest.approx(expected), 3)


def test_schedulers_by_name():
    built = optimizer(lr=1)
    scheduler = build_scheduler(Component(type="StepLR", params={"step_size": 1.0, "gamma": 0.5}), built)
    built.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [0.5]
    with pytest.raises(ConfigError, match="total_num_steps is missing"):
        build_scheduler(Component(type="WarmupDecayLR"), built)
