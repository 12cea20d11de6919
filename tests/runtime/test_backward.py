"""The ways to run backward and step other than `engine.backward` and `engine.step` after every micro-batch."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import runtime
from runtime import utils
from tests.runtime.meters import counting_traffic
from tests.runtime.reference import (
    DTYPES,
    STAGES,
    EdgeCases,
    Reference,
    Stack,
    seeded,
    settings,
    start,
    tokens_for,
    train,
)
from tests.runtime.zero.test_parity import Recomputed


def assert_same_weights(engine, reference, tolerance=2e-5):
    trained = {name: param for name, param in engine.module.named_parameters() if param.requires_grad}
    expected = [reference.masters[name].detach() for name in trained]
    assert_close(utils.safe_get_full_tensors(trained.values()), expected, rtol=tolerance, atol=tolerance)


def reference_step(reference, step, accumulation=1):
    for micro in range(accumulation):
        for rank in range(2):
            reference.backward(reference.model(tokens_for(step, micro, rank)), 1 / (2 * accumulation))
    return reference.step()


def in_accelerates_order(stage):
    reference, engine = Reference(seeded(Stack)), start(seeded(Stack), settings(stage, accumulation=4))
    for step in range(2):
        for micro in range(4):
            engine.set_gradient_accumulation_boundary(is_boundary=micro == 3)
            engine.backward(engine(tokens_for(step, micro)))
            if micro == 3:
                engine.step()
            engine.zero_grad()
        assert engine.get_global_grad_norm() == pytest.approx(reference_step(reference, step, 4), rel=1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_grad_keeps_the_sums_when_step_is_called_only_at_the_boundary(ranks, stage):
    ranks(2).run(in_accelerates_order, stage)


def plain_backward(stage, precision, build, through_engine=True):
    reference = Reference(seeded(build), DTYPES[precision], loss_scale=256 if precision == "fp16" else 1)
    engine = start(seeded(build), settings(stage, precision, accumulation=3))
    for step in range(2):
        for micro in range(3):
            loss = (engine if through_engine else engine.module)(tokens_for(step, micro))
            (engine.scale(loss) if precision == "fp16" else loss).backward()
            engine.step()
        tolerance = 2e-5 if precision == "fp32" else 5e-3
        assert engine.get_global_grad_norm() == pytest.approx(reference_step(reference, step, 3), rel=tolerance)
    assert_same_weights(engine, reference, tolerance)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "case", [("fp32", EdgeCases), ("fp16", EdgeCases), ("fp32", Recomputed), ("fp32", Recomputed, False)]
)
def test_loss_backward_trains_as_pytorch_does(ranks, stage, case):
    ranks(2).run(plain_backward, stage, *case)


def traffic_of_both_kinds(stage):
    sent = []
    for plain in (False, True):
        engine = start(seeded(Recomputed), settings(stage))
        train(engine, 2)
        with counting_traffic() as count:
            loss = engine(tokens_for(2))
            loss.backward() if plain else engine.backward(loss)
        sent.append(count.sent)
    return sent


@pytest.mark.parametrize("stage", [2, 3])
def test_loss_backward_reduces_once_under_reentrant_checkpoints(ranks, stage):
    for with_engine, plain in ranks(2).run(traffic_of_both_kinds, stage):
        assert plain == with_engine


def unscaled_and_failing(stage):
    engine = start(seeded(Stack), settings(stage, "fp16"))
    with pytest.raises(runtime.PhaseError, match=r"engine\.scale"):
        engine(tokens_for(0)).backward()

    reference, engine = Reference(seeded(Stack)), start(seeded(Stack), settings(stage))
    hook = engine.module.layers[0].bias.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine(tokens_for(5)).backward()
    hook.remove()
    engine.zero_grad()
    torch.autograd.grad(engine(tokens_for(5)), [engine.module.layers[0].weight])  # accumulates nothing
    engine(tokens_for(0)).backward()
    engine.step()
    reference_step(reference, 0)
    assert_same_weights(engine, reference)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_unscaled_fp16_loss_is_refused_and_a_failed_backward_does_no_harm(ranks, stage):
    ranks(2).run(unscaled_and_failing, stage)


def stepped_by_the_optimizer(stage):
    """As Lightning Fabric does it."""
    reference, engine = Reference(seeded(EdgeCases)), start(seeded(EdgeCases), settings(stage, accumulation=2))
    for step in range(3):
        for micro in range(2):
            engine.backward(engine(tokens_for(step, micro)))
        engine.optimizer.step()
        engine.optimizer.zero_grad()
        reference_step(reference, step, 2)
    assert_same_weights(engine, reference)


@pytest.mark.parametrize("stage", STAGES)
def test_optimizer_step_updates(ranks, stage):
    ranks(2).run(stepped_by_the_optimizer, stage)


def two_engines(stage, how):
    plain = seeded(lambda: nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 1)))
    parts = seeded(lambda: [nn.Linear(5, 4), nn.Linear(4, 1)])
    options = {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}, "gradient_clipping": 0}
    scales = [{"fp16": {"enabled": True, "loss_scale": scale}} if "fp16" in how else {} for scale in (4, 64)]
    first, second = (
        start(part, settings(stage, accumulation=2, **options, **scale))
        for part, scale in zip(parts, scales, strict=True)
    )
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for step in range(2):
        for micro in range(2):
            for rank in range(2):
                (plain(tokens_for(step, micro, rank) / 9).square().mean() / 4).backward()
            loss = second(first((tokens_for(step, micro) / 9).to(parts[0].weight.dtype))).float().square().mean()
            first.backward(loss) if "engine" in how else first.scale(loss).backward()
            first.step()
            second.step()
        optimizer.step()
        optimizer.zero_grad()
    weights = [utils.safe_get_full_fp32_param(param) for part in parts for param in part.parameters()]
    assert_close(weights, list(plain.parameters()), rtol=0, atol=2e-3 if "fp16" in how else 1e-6)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("how", ["plain", "plain fp16", "engine", "engine fp16"])
def test_two_engines_under_one_loss(ranks, stage, how):
    ranks(2).run(two_engines, stage, how)


def with_a_tensor_rate(stage, folder):
    schedule = {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear", "warmup_min_lr": 1e-3}}
    engines, rate = [], torch.tensor(0.01)
    for lr in (0.01, rate):
        model = seeded(Stack)
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr, eps=1e-3)
        engines.append(start(model, settings(stage, optimizer=None, scheduler=schedule), optimizer=optimizer))
        train(engines[-1], 2)
        engines[-1].save_checkpoint(folder)
        train(engines[-1], 2, first=2)
    assert_close(*(utils.safe_get_full_tensors(engine.parameters()) for engine in engines))
    assert engines[1].get_lr()[0] is rate
    assert rate.item() == pytest.approx(0.001 + 0.009 * 3 / 4)
    engines[1].load_checkpoint(folder)
    assert engines[1].get_lr()[0] is rate
    assert rate.item() == pytest.approx(0.001 + 0.009 / 4)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_tensor_learning_rate_is_filled_in_place(ranks, tmp_path, stage):
    ranks(2).run(with_a_tensor_rate, stage, tmp_path)


def dropped(stage):
    engine = start(seeded(Stack), settings(stage))
    train(engine, 1)
    weight = weakref.ref(engine.module.layers[0].weight)
    del engine
    gc.collect()
    gc.collect()
    dist.barrier()
    return weight() is None


@pytest.mark.parametrize("stage", [2, 3])
def test_the_hooks_do_not_keep_a_dropped_engine_alive(ranks, stage):
    assert all(ranks(2).run(dropped, stage))
