"""Shared memory between the CPU ranks of one machine, and the sockets that are used otherwise."""

import os
import signal
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import runtime
from runtime import utils
from runtime.transports import Exchange, SharedMemory
from tests.runtime.reference import Stack, seeded, settings, start, train

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")

WIDTH = 331  # large shards with padding on three ranks, and small ones for the biases


def engine_in_a_new_group(stage, precision="fp32", seconds=40):
    group = dist.new_group(timeout=timedelta(seconds=seconds))
    sizes = dict.fromkeys(["reduce_bucket_size", "stage3_prefetch_bucket_size", "sub_group_size"], 150_000)
    mpu = SimpleNamespace(get_data_parallel_group=lambda: group)
    return start(seeded(Stack, WIDTH, 4), settings(stage, precision, 2, sizes), mpu=mpu)


def shared_bytes():
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return sum(link.stat().st_size for link in links if "memfd:runtime-" in os.readlink(link))


def over_both(stage, precision):
    weights, grown = [], []
    for on_another_machine in (True, False):
        elsewhere = on_another_machine and dist.get_rank() == 1
        with mock.patch("os.getpid", return_value=1 << 30 if elsewhere else os.getpid()):
            engine = engine_in_a_new_group(stage, precision)
        dist.barrier()
        before = shared_bytes()
        train(engine, 6)
        grown.append(shared_bytes() - before)
        weights.append(utils.safe_get_full_tensors(engine.parameters()))
    assert_close(*weights, rtol=0, atol=0)
    return grown


@pytest.mark.parametrize(("stage", "precision"), [(2, "fp32"), (3, "bf16")])
def test_both_give_the_same_bits_and_slots_are_reused(ranks, stage, precision):
    for over_sockets, shared in ranks(3).run(over_both, stage, precision):
        assert over_sockets == 0
        assert 0 < shared < 32 << 20  # it depends on how far a rank runs ahead; without reuse it is over 50 MB


def waited_for_in_another_order():
    memory, rank = SharedMemory.connect(dist.group.WORLD, timedelta(seconds=40)), dist.get_rank()
    calls = [
        (tag, [Exchange(1 - rank, torch.full((5,), n + 10.0 * rank), torch.empty(5))])
        for n, tag in enumerate([7, 8, 7])
    ]
    started = [memory.start(exchanges, tag) for tag, exchanges in calls]
    values = []
    for transfer in reversed(started):
        with transfer as (received,):
            values.append(received[0].item())
    with pytest.raises(RuntimeError, match="elements where"):
        memory.start([Exchange(1 - rank, torch.ones(2 + rank), torch.empty(2 + rank))], 0).__enter__()
    dist.barrier()
    return values


def test_exchanges_match_by_tag_and_order_and_sizes_are_checked(ranks):
    assert ranks(2).run(waited_for_in_another_order) == [[12, 11, 10], [2, 1, 0]]


def getter_without_the_other_rank(killed):
    engine = engine_in_a_new_group(3, seconds=40 if killed else 3)
    if dist.get_rank() == 1:
        return os.kill(os.getpid(), signal.SIGKILL) if killed else None
    with pytest.raises(runtime.PartitionedParameterError, match=r"layers\.0\.weight") as error:
        utils.safe_get_full_fp32_param(engine.module.layers[0].weight)
    return str(error.value)


def test_a_rank_that_does_not_take_part_or_dies_causes_an_error(ranks):
    assert "Timed out after 3 s" in ranks(2).run(getter_without_the_other_rank, False)[0]
    assert "process has ended" in ranks(2).run_until_killed(1, getter_without_the_other_rank, True)
