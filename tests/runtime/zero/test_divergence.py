"""Ranks whose graphs differ train correctly. Ranks that make different collective calls get an error that says so."""

import contextlib
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import runtime
from runtime import utils, zero
from tests.runtime.reference import (
    Reference,
    Stack,
    nccl_code_path,
    seeded,
    settings,
    start,
    tokens_for,
    train,
    train_and_compare,
)
from tests.runtime.zero.test_parity import language_loss


class Sliced(nn.Module):
    """All experts in one weight, as transformers has them."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 16, 16) / 4)

    def forward(self, x, chosen):
        return sum(x @ self.weight[index] for index in chosen)


class Separate(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x, chosen):
        return sum(self.experts[index](x) for index in chosen)


class Mixture(Stack):
    def __init__(self, block, reentrant=None):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in self.layers)
        self.reentrant = reentrant

    def forward(self, tokens, rank):
        x = self.features(tokens)
        chosen = [int(tokens[0, 0]) % 3] if rank else [0, 1, 2]  # no rank ever uses the fourth
        for layer, block in zip(self.layers, self.blocks, strict=True):
            x = layer(x)
            x = (
                block(x, chosen)
                if self.reentrant is None
                else checkpoint(block, x, chosen, use_reentrant=self.reentrant)
            )
            x = x.tanh()
        return x.square().mean()


def mixture(block, reentrant, packed=False, by_config=False):
    model = seeded(Mixture, block, reentrant)
    reference = Reference(model)
    if block is Separate and not by_config:
        assert utils.set_z3_leaf_modules(model, [Separate]) == list(model.blocks) == utils.get_z3_leaf_modules(model)
    with nccl_code_path() if packed else contextlib.nullcontext():
        leaves = {"leaf_module": {"classes": "Separate"}} if by_config else None
        engine = start(model, settings(3, accumulation=2, zero=leaves))
    train_and_compare(engine, reference, loss_of=lambda net, tokens, rank: net(tokens, rank))


@pytest.mark.parametrize("block", [Sliced, Separate])
@pytest.mark.parametrize(("reentrant", "packed"), [(None, False), (None, True), (False, False), (True, False)])
def test_ranks_that_use_different_experts(ranks, block, reentrant, packed):
    ranks(2).run(mixture, block, reentrant, packed)


def test_leaf_modules_from_the_config(ranks):
    ranks(2).run(mixture, Separate, None, by_config=True)


def mixture_with_a_plain_backward():
    engines = [start(seeded(Mixture, Sliced), settings(3)) for _ in range(2)]
    for step in range(3):
        engines[0].backward(engines[0](tokens_for(step), dist.get_rank()))
        engines[0].step()
        engines[1](tokens_for(step), dist.get_rank()).backward()
        engines[1].step()
    assert_close(*(utils.safe_get_full_tensors(engine.parameters()) for engine in engines), rtol=0, atol=0)


def test_different_experts_under_loss_backward(ranks):
    ranks(2).run(mixture_with_a_plain_backward)


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = MixtralConfig(vocab_size=11, num_key_value_heads=2, num_local_experts=16, **sizes)
    config._experts_implementation = "eager"
    model = seeded(MixtralForCausalLM, config)
    reference = Reference(model)
    engine = start(model, settings(3, zero={"leaf_module": {"classes": []}}))

    def loss_of(net, tokens, rank):
        return language_loss(net, tokens if rank else tokens[:1, :2])  # so rank 0 uses at most four experts

    train_and_compare(engine, reference, loss_of=loss_of, tolerance=5e-5)


def test_mixtrals_eager_experts(ranks):
    ranks(2).run(mixtral)


class TwoHeads(Stack):
    def __init__(self, recompute):
        super().__init__()
        self.recompute = recompute

    def forward(self, tokens):
        x = self.layers[0](self.features(tokens))
        last = checkpoint(self.layers[2], x, use_reentrant=False) if self.recompute else self.layers[2](x)
        return SimpleNamespace(first=self.layers[1](x), last=last)


def heads_that_differ_later(recompute):
    model = seeded(TwoHeads, recompute)
    reference, engine = Reference(model), start(model, settings(3))
    for step in range(4):

        def loss_of(net, tokens, rank, step=step):
            output = net(tokens)
            return (output.first if step >= 2 and rank == step % 2 else output.last).square().mean()

        train_and_compare(engine, reference, 1, loss_of, first=step)


@pytest.mark.parametrize("recompute", [False, True])
def test_losses_that_start_to_use_different_outputs_after_the_first_step(ranks, recompute):
    ranks(2).run(heads_that_differ_later, recompute)


def called_by_one_rank():
    model = seeded(Stack)
    model.small = nn.Linear(2, 2)
    engine = start(model, settings(3, zero={"stage3_param_persistence_threshold": 4}))
    if dist.get_rank() == 0:
        model.small(torch.ones(2))
    with zero.GatheredParameters(model.parameters()), torch.no_grad():
        if dist.get_rank() == 0:
            assert engine(tokens_for(0)) == seeded(Stack)(tokens_for(0))
    train(engine, 2)


def test_one_rank_may_call_a_module_that_needs_no_gather(ranks):
    ranks(2).run(called_by_one_rank)


def engine_with_a_short_timeout(model, stage):
    group = dist.new_group(timeout=timedelta(seconds=3))
    dist.distributed_c10d._get_process_group_store(group).set_timeout(timedelta(seconds=3))
    return start(model, settings(stage), mpu=SimpleNamespace(get_data_parallel_group=lambda: group))


def message_of(call):
    with pytest.raises(runtime.PartitionedParameterError) as error:
        call()
    return str(error.value)


def different_modules():
    model = Stack(depth=2)
    model.forward = lambda tokens: model.layers[dist.get_rank()](torch.ones(16)).sum()
    engine = engine_with_a_short_timeout(model, 3)
    return message_of(lambda: engine(tokens_for(0)))


def getter_on_one_rank(stage, packed):
    with nccl_code_path() if packed else contextlib.nullcontext():
        engine = engine_with_a_short_timeout(seeded(Stack), stage)
    train(engine, 1)
    if dist.get_rank() == 0:
        return message_of(lambda: utils.safe_get_full_optimizer_state(engine.module.layers[1].bias, "exp_avg"))
    return message_of(lambda: train(engine, 1))


def test_ranks_that_call_different_modules_are_told_which(ranks):
    for rank, message in enumerate(ranks(2).run(different_modules)):
        assert f"Rank {rank} was gathering layers.{rank}.weight" in message
        assert "set_z3_leaf_modules" in message
    ranks(2).close()


@pytest.mark.parametrize(("stage", "packed"), [(2, False), (3, False), (3, True)])
def test_a_getter_that_one_rank_calls_alone_is_named(ranks, stage, packed):
    alone, other = ranks(2).run(getter_on_one_rank, stage, packed)
    assert "Rank 0 was gathering the exp_avg of layers.1.bias, and another rank did not take part" in alone
    assert "the ranks have diverged" in other
    ranks(2).close()
