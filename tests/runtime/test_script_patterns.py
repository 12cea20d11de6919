"""Patterns from real scripts, which must train as they do under DeepSpeed or plain PyTorch."""

import argparse

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version
from torch import nn
from torch.testing import assert_close

import ckptsvc
import runtime
from tests.runtime.ranks import Logged
from tests.runtime.reference import STAGES, Reference, Stack, offload, seeded, settings, start, tokens_for, train


def zero_grad_before_every_micro_batch(stage):
    tidy, eager = (start(seeded(Stack), settings(stage, accumulation=2)) for _ in range(2))
    train(tidy, 2)
    with Logged() as log:
        for step in range(4):
            (eager.optimizer if step < 2 else eager).zero_grad()
            eager.backward(eager(tokens_for(*divmod(step, 2))))
            eager.step()
    weights = [runtime.utils.safe_get_full_fp32_param(e.module.layers[0].weight) for e in (tidy, eager)]
    return torch.equal(*weights), log.text.count("zero_grad() between")


@pytest.mark.parametrize("stage", STAGES)
def test_zero_grad_between_micro_batches_does_what_deepspeeds_does_and_warns_once(stage, ranks):
    assert ranks(2).run(zero_grad_before_every_micro_batch, stage)[0] == (stage >= 2, 1)


def gan(stage):
    models = [seeded(nn.Linear, 5, 4), seeded(nn.Linear, 4, 1)]
    references = [Reference(model) for model in models]
    maker, critic = engines = [start(model, settings(stage)) for model in models]
    for step in range(3):
        for turn, sign in ((1, 1), (0, -1)):
            for rank in range(dist.get_world_size()):
                references[turn].model.zero_grad()
                references[turn].backward(
                    sign * references[1].model(references[0].model(tokens_for(step, 0, rank) / 9)).mean(), 0.5
                )
            references[turn].step()
            engines[turn].zero_grad()
            engines[turn].backward(sign * critic(maker(tokens_for(step) / 9)).mean())
            engines[turn].step()
    for engine, reference in zip(engines, references, strict=True):
        assert_close(runtime.utils.safe_get_full_fp32_param(engine.module.weight), reference.masters["weight"].detach())


@pytest.mark.parametrize("stage", STAGES)
def test_a_backward_through_another_engines_model(stage, ranks):
    ranks(2).run(gan, stage)


class Shrinking(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data * 0.9
        return super().forward(x)


class ShrinkingInPlace(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.9)
        return super().forward(x)


class WithTeacher(Stack):
    def __init__(self, how):
        super().__init__(depth=1)
        self.how = how
        self.teacher = {"own": Shrinking, "own in place": ShrinkingInPlace}.get(how, nn.Linear)(16, 16).requires_grad_(
            False
        )

    def forward(self, tokens):
        student, teacher = self.layers[0].weight, self.teacher.weight
        if self.how == "in place":
            teacher.data.mul_(0.5).add_(student.data, alpha=0.5)
        if self.how == "assigned":
            teacher.data = 0.5 * (teacher.data + student.data)
        features = self.features(tokens)
        return (self.layers[0](features) + self.teacher(features)).square().mean()


def teacher(how):
    plain, engine = seeded(WithTeacher, how), start(seeded(WithTeacher, how), settings(3))
    for step in range(3):
        loss = engine(tokens_for(step))
        assert_close(loss, plain(tokens_for(step)))
        engine.backward(loss)
        engine.zero_grad()


@pytest.mark.parametrize("how", ["in place", "assigned", "own", "own in place"])
def test_stage_3_keeps_what_the_forward_writes_through_data(how, ranks):
    ranks(2).run(teacher, how)


def shrinking_while_it_trains(precision, persistent):
    model = seeded(ShrinkingInPlace, 5, 3)
    expected = model.weight.detach() * 0.9**3
    zero = {"stage3_param_persistence_threshold": persistent}
    engine = start(model, settings(3, precision, zero=zero, optimizer={"type": "SGD", "params": {"lr": 0}}))
    for _ in range(3):
        engine.backward(engine(torch.ones(5, dtype=model.weight.dtype)).sum())
        engine.step()
    assert_close(runtime.utils.safe_get_full_fp32_param(model.weight), expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("persistent", [0, 100])
def test_a_write_through_data_reaches_the_master(precision, persistent, ranks):
    ranks(2).run(shrinking_while_it_trains, precision, persistent)


class OwnSGD(torch.optim.SGD):
    """An unknown class, so the runtime tests whether it is elementwise."""


def with_a_default_device(folder):
    for own in (False, True):
        model, tokens = seeded(Stack), tokens_for(0)
        model.register_buffer("one_of_a_column", torch.ones(1, 3)[:, 0])
        optimizer = OwnSGD(model.parameters(), 0.1, 0.9) if own else None
        with torch.device("meta"):  # stands for "cuda": whatever is made without a device is of no use
            engine = start(model, settings(3, zero=offload("nvme", folder)), optimizer=optimizer)
            engine.backward(engine(tokens))
            engine.step()
            before = runtime.utils.safe_get_full_tensors(model.parameters())
            engine.save_checkpoint(folder, async_save=True)
            engine.backward(engine(tokens))
            engine.step()
            engine.load_checkpoint(folder)
            after = runtime.utils.safe_get_full_tensors(model.parameters())
            engine.backward(engine(tokens))
            engine.step()
        assert_close(after, before, rtol=0, atol=0)


def test_the_scripts_default_device_does_not_matter(ranks, tmp_path):
    ranks(2).run(with_a_default_device, tmp_path)


def local_rank_in_args():
    args = argparse.Namespace(local_rank=-1)
    start(Stack(), settings(1), args=args)
    return args.local_rank


def test_initialize_fills_in_the_local_rank_that_torchrun_does_not_pass(ranks):
    assert ranks(1).run(local_rank_in_args) == [0]


def test_the_version_passes_a_scripts_test_for_deepspeeds():
    assert Version(runtime.__version__) >= Version("0.20")
    assert runtime.__version__.endswith(ckptsvc.__version__)


def gathers_as_deepspeed_scripts_do(folder):
    model = seeded(Stack)
    expected = model.layers[0].weight.detach().clone()
    start(model, settings(3))
    absent = runtime.zero.ZeroParamStatus.NOT_AVAILABLE
    with runtime.zero.GatheredParameters(
        [p for p in model.parameters() if hasattr(p, "ds_id") and p.ds_status == absent]
    ):
        torch.save(model.state_dict(), folder / str(dist.get_rank()))
    assert torch.equal(torch.load(folder / str(dist.get_rank()))["layers.0.weight"], expected)


def test_the_usual_test_for_a_partitioned_parameter(ranks, tmp_path):
    ranks(2).run(gathers_as_deepspeed_scripts_do, tmp_path)


def late_layer():
    engine = start(seeded(Stack), settings(2))
    engine.module.layers[2] = nn.Linear(16, 16)
    with Logged() as log:
        train(engine, 2)
    return log.text


def test_a_layer_that_comes_after_initialize_is_named_once(ranks):
    assert ranks(1).run(late_layer)[0].count("do not train: layers.2.weight, layers.2.bias") == 1


def adapters_that_read_the_base():
    from peft import LoraConfig, get_peft_model

    def build():
        return get_peft_model(
            seeded(Stack), LoraConfig(r=2, target_modules=["0"], modules_to_save=["2"], use_dora=True)
        )

    plain = build()
    with runtime.zero.Init():
        sharded = build()
    engine = start(sharded, settings(3))
    assert_close(engine(tokens_for(0)), plain(tokens_for(0)))
    train(engine, 1)


def test_peft_inside_init(ranks):
    ranks(2).run(adapters_that_read_the_base)
