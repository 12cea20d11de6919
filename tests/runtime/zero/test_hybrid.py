"""Hybrid sharding on a 2 x 2 mesh: ranks 0 and 1 hold one copy of the state, and ranks 2 and 3 another."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import ckptsvc
import runtime
from tests.runtime.meters import counting_traffic
from tests.runtime.persistence.common import Stateful, assert_identical, state_of
from tests.runtime.ranks import Logged
from tests.runtime.reference import (
    EdgeCases,
    Reference,
    nccl_code_path,
    offload,
    seeded,
    settings,
    start,
    train,
    train_and_compare,
)
from tests.runtime.zero.test_memory_and_traffic import BUCKETS, PSI, Deep
from tests.runtime.zero.test_parity import Recomputed
from tests.support.cases import load_export

HYBRID = {"zero_hpz_partition_size": 2}


def parity(build, variant, folder):
    reference = Reference(seeded(build))
    more = offload("nvme", folder) if variant == "offload" else {"stage3_param_persistence_threshold": 10}
    config = settings(3, accumulation=2, zero=HYBRID | more)
    with nccl_code_path() if variant == "packed" else contextlib.nullcontext():
        with runtime.zero.Init(config_dict_or_path=config, enabled=variant == "init"):
            model = seeded(build)
        engine = start(model, config)
    train_and_compare(engine, reference, tolerance=2e-5)


@pytest.mark.parametrize(
    ("build", "variant"), [(EdgeCases, "init"), (EdgeCases, "packed"), (EdgeCases, "offload"), (Recomputed, "plain")]
)
def test_it_trains_as_pytorch_does(ranks, tmp_path, build, variant):
    ranks(4).run(parity, build, variant, tmp_path)


def traffic():
    engine = start(seeded(Deep), settings(3, accumulation=3, zero=BUCKETS | HYBRID))
    train(engine, 1)
    with counting_traffic() as count:
        train(engine, 1)
    return {ranks: sent / PSI for ranks, sent in count.by_group.items()}


def test_gathers_stay_in_the_group_and_gradients_cross_once_in_a_step(ranks):
    for rank, sent in enumerate(ranks(4).run(traffic)):
        own_group, across = (rank // 2 * 2, rank // 2 * 2 + 1), (rank % 2, rank % 2 + 2)
        assert sent.pop(own_group) == pytest.approx(3 * 3 / 2, rel=0.02)
        assert sent.pop(across) == pytest.approx(1 / 2, rel=0.01)
        assert sum(sent.values()) < 0.001


def engine_of(group_size, seed):
    torch.manual_seed(seed)
    return start(Stateful(), settings(3, "bf16", zero={"zero_hpz_partition_size": group_size}))


def saved_and_resumed(folder, saving, loading):
    engine = engine_of(saving, 0)
    torch.manual_seed(dist.get_rank())
    train(engine, 2)
    saved = state_of(engine)
    engine.save_checkpoint(folder, client_state={"rank": dist.get_rank()}, async_save=True)
    train(engine, 2, first=2)
    engine.wait()
    resumed = engine_of(loading, 1)
    assert resumed.load_checkpoint(folder)[1] == {"rank": dist.get_rank()}
    assert_identical(state_of(resumed), saved)
    train(resumed, 2, first=2)
    if saving == loading:
        assert_identical(state_of(resumed), state_of(engine))
    return {name: tensor.tolist() for name, tensor in saved.items()}


def resumed_elsewhere(folder):
    engine = engine_of(1, 1)
    engine.load_checkpoint(folder)
    return {name: tensor.tolist() for name, tensor in state_of(engine).items()}


@pytest.mark.parametrize(("saving", "loading"), [(2, 2), (2, 4), (4, 2)])
def test_resuming_at_any_shape_and_converting(ranks, tmp_path, out, saving, loading):
    saved = ranks(4).run(saved_and_resumed, tmp_path / "run", saving, loading)[0]
    assert ranks(3).run(resumed_elsewhere, tmp_path / "run")[0] == saved
    ckptsvc.convert(tmp_path / "run", out)
    assert load_export(out)["twice.weight"].tolist() == saved["twice.weight"]


def not_a_divisor():
    with Logged() as log:
        train(start(seeded(EdgeCases), settings(3, zero=HYBRID)), 1)
    return log.text


def test_a_size_that_does_not_divide_the_ranks_is_ignored_with_a_warning(ranks):
    assert "zero_hpz_partition_size is ignored" in ranks(3).run(not_a_divisor)[0]
