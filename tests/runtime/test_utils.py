"""The getters and setters of `runtime.utils`, compared with plain PyTorch in every stage and offload mode."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.testing import assert_close

import runtime
from runtime import utils
from tests.runtime.meters import counting_traffic
from tests.runtime.reference import (
    DTYPES,
    STAGES,
    EdgeCases,
    Reference,
    offload,
    seeded,
    settings,
    start,
    tokens_for,
    train,
)

MODES = [(stage, device) for stage in STAGES for device in ("none", "cpu", "nvme") if stage or device == "none"]


def engine_for(stage, device="none", folder=None, precision="fp32", **options):
    zero = offload(device, folder, params=stage == 3) | {"stage3_param_persistence_threshold": 7}
    return start(seeded(EdgeCases), settings(stage, precision, zero=zero, **options))


def row_of(full, stage):
    size, rank = (dist.get_world_size(), dist.get_rank()) if stage else (1, 0)
    width = -(-full.numel() // size)
    return F.pad(full.reshape(-1), (0, width * size - full.numel()))[rank * width : (rank + 1) * width]


def pattern(param, shift):
    return (torch.arange(param.numel()).reshape(param.shape) % 7 + shift) / 64  # exact in fp16


def round_trips(stage, device, folder):
    engine = engine_for(stage, device, folder, "fp16")
    train(engine, 1)
    engine.backward(engine(tokens_for(1)))
    used = [p for name, p in engine.module.named_parameters() if not name.startswith(("frozen", "unused"))]
    for kind, key in (("fp32_param", ()), ("grad", ()), ("optimizer_state", ("exp_avg_sq",))):
        get_full, set_full, get_local, set_local = (
            getattr(utils, f"safe_{verb}_{scope}_{kind}") for scope in ("full", "local") for verb in ("get", "set")
        )
        assert get_full(engine.module.frozen.weight, *key) is None
        assert get_local(engine.module.frozen.weight, *key) is None
        for param in used:
            set_full(param, pattern(param, 1), *key)
            get_local(param, *key).zero_()  # a copy
            assert_close(get_local(param, *key), row_of(pattern(param, 1), stage), rtol=0, atol=0)
            set_local(param, row_of(pattern(param, 2), stage), *key)
            assert_close(get_full(param, *key), pattern(param, 2), rtol=0, atol=0)


@pytest.mark.parametrize(("stage", "device"), MODES)
def test_what_is_set_can_be_read_back(ranks, tmp_path, stage, device):
    ranks(3).run(round_trips, stage, device, tmp_path)


def next_forward(stage, device, folder, precision):
    engine = engine_for(stage, device, folder, precision)
    train(engine, 1)
    for seed, local in ((1, False), (2, True)):
        torch.manual_seed(seed)
        other = Reference(EdgeCases(), DTYPES[precision]).model
        for param, value in zip(engine.module.parameters(), other.parameters(), strict=True):
            if local:
                utils.safe_set_local_fp32_param(param, row_of(value.detach().float(), stage))
            else:
                utils.safe_set_full_fp32_param(param, value.float())
        assert_close(engine(tokens_for(5)), other(tokens_for(5)))


@pytest.mark.parametrize(("stage", "device"), MODES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_set_weight_is_used_by_the_next_forward(ranks, tmp_path, stage, device, precision):
    ranks(2).run(next_forward, stage, device, tmp_path, precision)


def one_rank_sets():
    engine, plain = engine_for(3), seeded(EdgeCases)
    if dist.get_rank() == 1:
        utils.safe_set_local_fp32_param(engine.module.norm.weight, torch.full((4,), 9.0))
    plain.norm.weight.data[4:] = 9
    assert_close(engine(tokens_for(0)), plain(tokens_for(0)))


def test_in_stage_3_one_rank_may_set_its_shard_alone(ranks):
    ranks(2).run(one_rank_sets)


def set_gradients(stage):
    sgd = {"type": "SGD", "params": {"lr": 1.0}}
    engine = engine_for(stage, precision="fp16", optimizer=sgd, gradient_clipping=0)
    params = [param for param in engine.module.parameters() if param.requires_grad]
    before = utils.safe_get_full_tensors(params)
    engine.backward(engine(tokens_for(0)))
    assert utils.safe_get_full_grad(engine.module.unused.weight) is None
    utils.safe_set_full_grad(engine.module.unused.weight, torch.ones(3, 5))
    utils.safe_set_full_grad(engine.module.unused.bias, torch.ones(3))
    utils.safe_update_full_grad_vectorized(engine.module.parameters(), lambda grad, param: pattern(grad, 1))
    engine.step()
    assert_close(utils.safe_get_full_tensors(params), [old - pattern(old, 1) for old in before])


@pytest.mark.parametrize("stage", STAGES)
def test_a_set_gradient_drives_the_step(ranks, stage):
    ranks(2).run(set_gradients, stage)


def so_far(stage):
    engine, reference = engine_for(stage, accumulation=3), Reference(seeded(EdgeCases))
    for micro in range(3):
        for rank in range(2):
            reference.backward(reference.model(tokens_for(0, micro, rank)), 1 / 6)
        engine.backward(engine(tokens_for(0, micro)))
        if stage < 2 and micro < 2:
            with pytest.raises(runtime.PhaseError, match="last micro-batch"):
                utils.safe_get_local_grad(engine.module.twice.weight)
        assert_close(utils.safe_get_full_grad(engine.module.twice.weight), reference.masters["twice.weight"].grad)
        engine.step()


@pytest.mark.parametrize("stage", STAGES)
def test_the_full_gradient_is_the_mean_so_far(ranks, stage):
    ranks(2).run(so_far, stage)


def wrong_calls(stage):
    engine = engine_for(stage)
    tiny, messages = engine.module.tiny.weight, []  # one element, so two of three ranks own nothing

    def fails(kind, function, *args):
        with pytest.raises(kind) as error:
            function(*args)
        messages.append(str(error.value))

    fails(runtime.PhaseError, utils.safe_get_full_optimizer_state, tiny, "exp_avg")
    fails(runtime.PhaseError, utils.safe_set_full_optimizer_state, tiny, torch.ones(1, 1), "exp_avg")
    for _ in ("before backward", "after step"):
        fails(runtime.PhaseError, utils.safe_get_full_grad, tiny)
        fails(runtime.PhaseError, utils.safe_get_local_grad, tiny)
        fails(runtime.PhaseError, utils.safe_set_full_grad, tiny, torch.ones(1, 1))
        train(engine, 1)
    loss = engine(tokens_for(0))
    loss.register_hook(lambda _: fails(runtime.PhaseError, utils.safe_get_full_grad, tiny))
    engine.backward(loss)
    fails(runtime.PhaseError, utils.safe_get_full_fp32_param, torch.nn.Parameter(torch.ones(1)))
    fails(ValueError, utils.safe_set_full_fp32_param, engine.module.embed.weight, torch.ones(7, 11))
    fails(ValueError, utils.safe_set_local_fp32_param, tiny, torch.ones(2))
    fails(KeyError, utils.safe_get_full_optimizer_state, tiny, "exp_avgsq")
    assert utils.safe_get_full_optimizer_state(tiny, "step") == 2
    return messages


@pytest.mark.parametrize("stage", STAGES)
def test_wrong_calls_fail_alike_on_every_rank(ranks, stage):
    first, *others = ranks(3).run(wrong_calls, stage)
    assert others == [first, first]
    assert len(first) == 13
    assert "Did you mean exp_avg_sq" in first[-1]


def batched():
    engine = engine_for(2)
    with counting_traffic() as count:
        full_tensors = utils.safe_get_full_tensors(engine.module.parameters())
    assert_close(full_tensors, [p if p.requires_grad else None for p in seeded(EdgeCases).parameters()])
    return count.calls


def test_many_parameters_share_one_exchange(ranks):
    assert ranks(2).run(batched) == [2, 2]  # one send and one receive
