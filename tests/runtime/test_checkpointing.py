"""Activation checkpointing, and training beside a model-parallel group."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import runtime
from runtime import checkpointing, utils
from tests.runtime.meters import LiveBytes, counting_traffic
from tests.runtime.ranks import Logged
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


def grid(model_parallel):
    """An mpu in which neighbouring ranks share a model."""
    layout = torch.arange(dist.get_world_size()).view(-1, model_parallel)
    model, _ = dist.new_subgroups_by_enumeration(layout.tolist())
    data, _ = dist.new_subgroups_by_enumeration(layout.T.tolist())
    return SimpleNamespace(get_model_parallel_group=lambda: model, get_data_parallel_group=lambda: data)


def block(x, mask, nothing, label, *, extras):
    with checkpointing.get_cuda_rng_tracker().fork():
        noise = torch.rand_like(x)
    y = F.dropout(x.sin() * extras["gain"] + noise, 0.5).masked_fill(mask, 0).square()
    return y, label, nothing, y.sum() > 0


def replayed(model_parallel):
    checkpointing.configure(grid(model_parallel), partition_activations=True, checkpoint_in_cpu=True)
    results = []
    for call in (lambda function, *args, **kwargs: function(*args, **kwargs), checkpointing.checkpoint):
        checkpointing.model_parallel_cuda_manual_seed(7)
        x, gain = torch.randn(3, 5, requires_grad=True), torch.randn(5, requires_grad=True)
        y, *others = call(block, x.T.T, x > 1, None, "text", extras={"gain": gain})
        assert others == ["text", None, True]
        y.sum().backward(retain_graph=True)
        y.sum().backward()
        with checkpointing.get_cuda_rng_tracker().fork():
            own_stream = torch.rand(1)
        results.append((y, x, x.grad, gain.grad, torch.rand(1), own_stream))
    assert_close(results[1], results[0], rtol=0, atol=0)
    return results[0][-2].item(), results[0][-1].item()


@pytest.mark.parametrize("model_parallel", [1, 2])
def test_results_and_random_streams_equal_plain_execution(ranks, model_parallel):
    first, second = ranks(2).run(replayed, model_parallel)
    assert first[0] == second[0]
    assert (first[1] != second[1]) == (model_parallel == 2)


def held(model_parallel):
    mpu = grid(model_parallel) if model_parallel else None
    with Logged() as log:
        start(Stack(), settings(0, activation_checkpointing={"partition_activations": True}), mpu=mpu)
    assert checkpointing.is_configured()
    source = torch.randn(100, 100, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with LiveBytes() as live, counting_traffic() as count:
        with torch.no_grad():
            checkpointing.checkpoint(torch.sin, source * 2)
        assert live.now() == 0
        loss = checkpointing.checkpoint(lambda x: x.sin().cos().sum(), x=source * 2)
        waiting, address = live.now(), None
        x = source * 2

        def note(seen):
            nonlocal address
            address = seen.data_ptr()
            return seen.sin().sum()

        checkpointing.checkpoint(note, x).backward()
        loss.backward()
    return waiting, count.calls, address == x.data_ptr(), "saves nothing" in log.text


@pytest.mark.parametrize("model_parallel", [None, 1])
def test_without_model_parallel_peers_there_is_no_copy_and_no_collective(ranks, model_parallel):
    assert ranks(2).run(held, model_parallel)[0] == (40_000, 0, True, True)


def test_two_model_parallel_ranks_hold_half_each(ranks):
    assert ranks(2).run(held, 2) == [(20_000, 4, False, False)] * 2


class Checkpointed(Stack):
    wrap = False

    def forward(self, tokens):
        x = self.features(tokens)
        for layer in self.layers:
            weight = self.layers[0].bias
            x = checkpointing.checkpoint(self.block, layer, x, weight) if self.wrap else self.block(layer, x, weight)
        return x[:, 0].square().mean()

    def block(self, layer, x, weight):
        return F.layer_norm(layer(x), (16,), weight, self.layers[1].bias)


def in_training(stage):
    model = seeded(Checkpointed)
    model.layers[1].requires_grad_(False)
    reference = Reference(model)
    model.wrap = True
    with Logged() as log:
        train_and_compare(
            start(model, settings(stage, activation_checkpointing={"cpu_checkpointing": True})), reference
        )
    assert "did not call" not in log.text


@pytest.mark.parametrize("stage", STAGES)
def test_checkpointing_inside_an_engine(ranks, stage):
    ranks(2).run(in_training, stage)


def never_called():
    with Logged() as log:
        train(start(Stack(), settings(0, activation_checkpointing={"cpu_checkpointing": True})), 1)
    return log.text


def test_a_block_that_can_save_nothing_says_so(ranks):
    (logged,) = ranks(1).run(never_called)
    assert "cpu_checkpointing saves nothing" in logged
    assert "did not call runtime.checkpointing.checkpoint" in logged


class Halves(nn.Module):
    """Independent parts beside a shared parameter, so that model parallelism needs no communication."""

    def __init__(self, parts):
        super().__init__()
        self.shared = nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))
        self.parts = nn.ModuleList(parts)

    def forward(self, tokens):
        return self.shared.square().sum() + sum(30 * checkpointing.checkpoint(part, tokens) for part in self.parts)


def two_by_two(stage):
    mpu, (data_rank, model_rank) = grid(2), divmod(dist.get_rank(), 2)
    torch.manual_seed(0)
    parts = [Stack(), Stack()]
    reference, model = Reference(Halves(parts)), Halves([parts[model_rank]])
    for param in model.parts.parameters():
        param.tensor_model_parallel = True
    engine = start(model, settings(stage, activation_checkpointing={"partition_activations": True}), mpu=mpu)
    assert engine.train_batch_size() == 4
    assert len(utils.safe_get_local_fp32_param(model.shared)) == (2 if stage else 3)
    for step in range(2):
        for rank in range(2):
            reference.backward(reference.model(tokens_for(step, rank=rank)), 0.5)
        engine.backward(engine(tokens_for(step, rank=data_rank)))
        engine.step()
        assert engine.get_global_grad_norm() == pytest.approx(reference.step(), rel=1e-5)
    assert_close(
        utils.safe_get_full_tensors(model.parts.parameters()), list(reference.model.parts[model_rank].parameters())
    )
    loss = engine(tokens_for(0))
    engine.backward(loss + model.shared.sum() * (torch.inf if dist.get_rank() == 3 else 0))
    engine.step()
    assert not engine.was_step_applied()
    with runtime.zero.Init():
        across_all_four = Stack()
    with pytest.raises(runtime.ConfigError, match="same mpu"):
        start(across_all_four, settings(3), mpu=mpu)


@pytest.mark.parametrize("stage", STAGES)
def test_sharding_uses_the_data_parallel_group_and_clipping_spans_the_model(ranks, stage):
    ranks(4).run(two_by_two, stage)
