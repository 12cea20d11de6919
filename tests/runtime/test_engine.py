"""The engine's loop, as a script sees it."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import runtime
from runtime import utils
from tests.runtime.meters import counting_traffic
from tests.runtime.ranks import LOCAL_ONLY, ROOT, Logged
from tests.runtime.reference import (
    STAGES,
    Reference,
    Stack,
    seeded,
    settings,
    start,
    tokens_for,
    train,
    train_and_compare,
)

WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 10, "warmup_type": "linear", "warmup_min_lr": 0.001}}


def snapshot(engine):
    return [utils.safe_get_full_tensors(engine.parameters(), key) for key in ("weight", "exp_avg", "step")]


def overflowing(stage, precision):
    engine = start(seeded(Stack), settings(stage, precision, scheduler=WARMUP))
    train(engine, 2)
    before, rate = snapshot(engine), engine.get_lr()
    poison = torch.zeros(16)
    poison[0] = torch.nan if dist.get_rank() == 2 else 0  # made on one rank, and owned by another
    hook = engine.module.layers[1].bias.register_hook(lambda grad: grad + poison.to(grad.dtype))
    with Logged() as log:
        train(engine, 2)
    assert (engine.was_step_applied(), engine.optimizer.overflow) == (False, True)
    assert (engine.global_steps, engine.skipped_steps, engine.get_lr()) == (4, 2, rate)
    assert engine.optimizer.loss_scale == (128 if precision == "fp16" else 1)
    assert_close(snapshot(engine), before, rtol=0, atol=0)
    hook.remove()
    train(engine, 1)
    assert engine.was_step_applied()
    return log.text


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_non_finite_gradient_on_one_rank_skips_the_step_on_all(ranks, stage, precision):
    assert "Step 3 was skipped" in ranks(3).run(overflowing, stage, precision)[0]


def finding_a_scale():
    fp16 = {"enabled": True, "initial_scale_power": 28, "hysteresis": 1, "min_loss_scale": 2**12}
    engine = start(seeded(Stack), settings(2, fp16=fp16))
    train(engine, 14)
    assert 0 < engine.skipped_steps < 14
    assert engine.optimizer.cur_scale == 2 ** (28 - engine.skipped_steps)
    utils.safe_set_full_fp32_param(engine.module.layers[0].bias, torch.full((16,), torch.nan))
    with pytest.raises(FloatingPointError, match="min_loss_scale"):
        train(engine, 17)


def test_the_loss_scale_falls_until_gradients_fit(ranks):
    ranks(2).run(finding_a_scale)


def clipped(stage, clip):
    model = seeded(Stack)
    reference = Reference(model, clip=clip)
    train_and_compare(
        start(model, settings(stage, gradient_clipping=clip)), reference, loss_of=lambda net, x, _: 100 * net(x)
    )


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("clip", [0, 0.05])
def test_clipping(ranks, stage, clip):
    ranks(2).run(clipped, stage, clip)


def own_boundaries(stage):
    model = seeded(Stack)
    reference, engine = Reference(model), start(model, settings(stage))
    engine.backward(engine(tokens_for(9)))
    engine.zero_grad()
    with engine.no_sync(), counting_traffic() as count:
        engine.backward(engine(tokens_for(0, 0)))
        with pytest.raises(runtime.PhaseError, match="no_sync"):
            engine.step()
    assert (count.calls == 0) == (stage < 2)
    for micro, last in ((1, False), (2, True)):
        engine.set_gradient_accumulation_boundary(last)
        loss = engine(tokens_for(0, micro))
        engine.backward(loss / 2, retain_graph=True)
        engine.backward(loss / 2)
        engine.step()
        assert engine.was_step_applied() == last
    for micro in range(3):
        for rank in range(2):
            reference.backward(reference.model(tokens_for(0, micro, rank)), 0.5)
    assert engine.get_global_grad_norm() == pytest.approx(reference.step(), rel=1e-5)
    assert_close(utils.safe_get_full_tensors(model.parameters()), list(reference.masters.values()))


@pytest.mark.parametrize("stage", STAGES)
def test_a_script_may_decide_the_boundaries(ranks, stage):
    ranks(2).run(own_boundaries, stage)


def edited(stage, precision):
    model, other = seeded(Stack), Stack()
    engine = start(model, settings(stage, precision, optimizer={"type": "SGD", "params": {"lr": 0}}))
    model.load_state_dict(other.state_dict())
    model.layers[0].bias.data = torch.ones_like(model.layers[0].bias)
    train(engine, 1)
    other.layers[0].bias.data.fill_(1)
    if (full := engine.consolidated_state_dict()) is not None:
        assert_close(full, other.to(model.layers[0].bias.dtype).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_weights_loaded_after_initialize_survive_the_next_step(ranks, stage, precision):
    ranks(2).run(edited, stage, precision)


def own_gradients():
    model = seeded(Stack)
    engine = start(model, settings(0, optimizer={"type": "SGD", "params": {"lr": 1}}, gradient_clipping=0))
    before = copy.deepcopy(model)
    engine.backward(engine(tokens_for(0)))
    model.layers[0].weight.grad = None
    model.layers[0].bias.grad = torch.ones(16)
    model.layers[1].bias.grad.fill_(2)
    engine.step()
    assert_close(model.layers[0].weight, before.layers[0].weight)
    assert_close([model.layers[i].bias for i in (0, 1)], [before.layers[i].bias - i - 1 for i in (0, 1)])


def test_in_stage_0_a_script_may_edit_param_grad(ranks):
    ranks(2).run(own_gradients)


def again(first, second):
    model = seeded(Stack)
    old = start(model, settings(first))
    train(old, 1)
    with runtime.zero.GatheredParameters(model.parameters()):
        reference = Reference(model)
    train_and_compare(start(model, settings(second)), reference)
    with pytest.raises(runtime.PhaseError, match="later initialize"):
        train(old, 1)


@pytest.mark.parametrize(("first", "second"), [(2, 3), (3, 1), (3, 3)])
def test_a_model_can_be_initialized_again(ranks, first, second):
    ranks(2).run(again, first, second)


def misuse():
    model = Stack()
    own = torch.optim.SGD(model.parameters(), lr=0.1)
    engine, optimizer, *_ = runtime.initialize(model=model, optimizer=own, config=settings(3))
    for call, message in (
        (engine.step, "after engine.backward"),
        (own.step, "engine.step"),
        (optimizer.step, "after engine.backward"),
        (own.state_dict, "sharded"),
        (lambda: engine.backward(torch.ones(2)), "one element"),
        (lambda: start(Stack(), settings(1), optimizer=torch.optim.SGD(Stack().parameters())), "not parameters of"),
        (lambda: start(Stack(), settings(1), model_parameters=iter(())), "empty"),
        (lambda: start(Stack(depth=2 + dist.get_rank()), settings(1)), "different parameters"),
        (lambda: start(Stack().to("meta"), settings(1)), "meta device"),
        (lambda: start(torch.compile(Stack(), backend="eager"), settings(3)), "torch.compile"),
        (lambda: runtime.initialize(model=Stack()), "no config"),
        (lambda: train(start(Stack(), settings(3, optimizer=None)), 1), "no optimizer"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    engine.backward(engine(tokens_for(0)))
    with (
        runtime.zero.GatheredParameters(model.parameters()),
        pytest.raises(runtime.PhaseError, match="after that block"),
    ):
        engine.step()
    aliased = Stack()
    aliased.layers[1].weight.data = aliased.layers[0].weight.data
    with pytest.raises(runtime.ConfigError, match="same memory"):
        start(aliased, settings(1))


def test_misuse_is_explained(ranks):
    ranks(2).run(misuse)


def logged():
    with Logged() as log:
        engine = start(Stack(), settings(2, accumulation=2, steps_per_print=2, wall_clock_breakdown=True))
        train(engine, 2)
    return log.text


def test_settings_and_progress_are_logged_once(ranks):
    first, second = ranks(2).run(logged)
    assert "gradient_clipping: 1 (the default" in first
    assert "train_batch_size: 8 = 2 per micro-batch x 2 accumulated x 2 rank(s)" in first
    assert "Step 2: lr [0.01]" in first
    assert "backward" in first
    assert not second


def epochs():
    loader = runtime.initialize(model=Stack(), config=settings(1), training_data=list(range(12)))[2]
    return [[batch.tolist() for batch in loader] for _ in range(2)]


def test_the_loader_splits_and_reshuffles(ranks):
    first, second = ranks(2).run(epochs)
    assert sorted(item for batch in first[0] + second[0] for item in batch) == list(range(12))
    assert len(first[0]) == 3
    assert first[0] != first[1]


def other_precisions(stage):
    normed = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    engine = start(normed, settings(stage, fp16={"enabled": True, "auto_cast": True}))
    assert engine(torch.randn(3, 4)).dtype == torch.float16
    engine = start(nn.Linear(4, 4), settings(stage, torch_autocast={"enabled": True, "dtype": "bfloat16"}))
    output = engine(torch.ones(3, 4))
    engine.backward(output.sum())
    assert (output.dtype, engine.module.weight.dtype) == (torch.bfloat16, torch.float32)
    assert_close(utils.safe_get_full_grad(engine.module.weight), torch.full((4, 4), 3.0))


@pytest.mark.parametrize("stage", [1, 3])
def test_input_casting_and_autocast(ranks, stage):
    ranks(2).run(other_precisions, stage)


def test_the_example_trains_as_a_single_process(tmp_path):
    example = ROOT / "examples" / "train_zero.py"
    command = [sys.executable, example, "--deepspeed_config", example.with_suffix(".json"), "--out", tmp_path / "out"]
    environment = os.environ | LOCAL_ONLY | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    losses = [float(line.split()[-1]) for line in run.stdout.splitlines()]
    assert losses[-1] < losses[0] / 3
    assert "Effective settings" in run.stderr
