"""ZeRO's formulas, from live tensors and counted collectives."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import runtime
from tests.runtime.meters import LiveBytes, counting_host_syncs, counting_traffic
from tests.runtime.reference import (
    EdgeCases,
    Stack,
    nccl_code_path,
    offload,
    seeded,
    settings,
    start,
    tokens_for,
    train,
)
from tests.runtime.zero.test_parity import Recomputed

WIDTH, DEPTH = 192, 32
LAYER = WIDTH * WIDTH + WIDTH
PSI = DEPTH * LAYER
BUCKETS = {"reduce_bucket_size": LAYER, "stage3_prefetch_bucket_size": LAYER, "sub_group_size": LAYER}
WORKING = 16 * 2 * LAYER  # buckets, prefetch and the update's fp32 chunk; half of what unfreed gradients would take


class Deep(Stack):
    def __init__(self, recompute=False):
        super().__init__(WIDTH, DEPTH)
        self.recompute = recompute
        self.never_called = torch.nn.Linear(3, 3)  # last, so its gradient is the first one waited for

    def forward(self, tokens):
        x = self.features(tokens[:1, :2])
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recompute else layer(x)
        return x.float().square().mean()


def measure(stage, accumulation, zero=None, recompute=False, **top):
    """Bytes held in the middle of the second step, and the peak of both steps."""
    with LiveBytes() as live:
        engine = start(Deep(recompute), settings(stage, "bf16", accumulation, BUCKETS | (zero or {}), **top))
        live.peak = 0
        train(engine, 1)
        engine.backward(engine(tokens_for(1)))
        held = live.now()
        engine.step()
        for _ in range(accumulation - 1):
            engine.backward(engine(tokens_for(1)))
            engine.step()
    return held, live.peak


def formula(stage, size):
    return PSI * {1: 4 + 12 / size, 2: 2 + 14 / size, 3: 16 / size}[stage]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_bytes_held_follow_the_formula(ranks, size, stage):
    for held, peak in ranks(size).run(measure, stage, 2):
        assert held == pytest.approx(formula(stage, size), rel=0.01)
        assert peak <= formula(stage, size) + WORKING


def test_recomputation_frees_weights_too(ranks):
    for _, peak in ranks(2).run(measure, 3, 1, recompute=True):
        assert peak <= formula(3, 2) + WORKING


@pytest.mark.parametrize(("stage", "extra"), [(1, 2 * PSI), (2, 2 * PSI / 2), (3, 2 * PSI / 2)])
def test_the_extra_for_fp32_accumulation(ranks, stage, extra):
    for held, _ in ranks(2).run(measure, stage, 2, data_types={"grad_accum_dtype": "fp32"}):
        assert held == pytest.approx(formula(stage, 2) + extra, rel=0.01)


@pytest.mark.parametrize(("stage", "resident"), [(2, 2 * PSI), (3, 0)])
def test_nvme_offload_leaves_only_buffers_in_memory(ranks, tmp_path, stage, resident):
    for held, peak in ranks(2).run(measure, stage, 2, offload("nvme", tmp_path, params=stage == 3)):
        assert held <= resident + LAYER
        assert peak <= resident + WORKING


def construction_peak():
    with LiveBytes() as live, runtime.zero.Init():
        model = Deep()
        for layer in model.layers:
            torch.nn.init.orthogonal_(layer.bias.view(1, -1))
            layer.weight.data.normal_()
    return live.peak


def test_init_never_holds_the_full_model(ranks):
    assert max(ranks(3).run(construction_peak)) <= 4 * PSI / 3 + 3 * 4 * LAYER


def traffic(stage, accumulation, build):
    model = seeded(build)
    elements = sum(param.numel() for param in model.parameters())
    engine = start(model, settings(stage, accumulation=accumulation, zero=BUCKETS))
    train(engine, 1)
    with counting_traffic() as count:
        train(engine, 1)
    size = dist.get_world_size()
    return count.sent * size / (size - 1) / elements  # a rank never sends its own shard


class Reused(EdgeCases):
    def __init__(self):
        super().__init__()
        self.big = torch.nn.Linear(300, 300)

    def forward(self, tokens):
        return super().forward(tokens) + self.big(self.big(self.big(self.scalar.expand(300)))).mean()


@pytest.mark.parametrize(("size", "build"), [(2, Deep), (3, Deep), (2, Reused)])
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_elements_moved_in_a_step(ranks, size, build, k, stage):
    bound = {0: 2, 1: 2, 2: k + 1, 3: 3 * k}[stage]
    for moved in ranks(size).run(traffic, stage, k, build):
        assert 0.95 * bound <= moved <= 1.01 * bound


def overlap():
    model = Deep()
    engine = start(model, settings(3, zero=BUCKETS))
    train(engine, 1)
    sent = {}
    with counting_traffic() as count:
        model.layers[0].register_forward_hook(lambda *_: sent.update(after_first_layer=count.sent))
        train(engine, 1)
    return sent["after_first_layer"]


def test_stage_3_prefetches_the_next_layer(ranks):
    assert all(LAYER / 2 < sent <= 3 * LAYER / 2 for sent in ranks(2).run(overlap))


def host_syncs(build, zero):
    with nccl_code_path():
        engine = start(seeded(build), settings(3, "bf16", 2, {"stage3_param_persistence_threshold": 10} | zero))
    train(engine, 1)
    counts = []
    for micro in range(4):
        with counting_host_syncs() as in_micro_batch:
            engine.backward(engine(tokens_for(1, micro)))
        with counting_host_syncs() as in_step:
            engine.step()
        counts.append((len(in_micro_batch), len(in_step)))
    return counts


@pytest.mark.parametrize(
    ("size", "build", "zero"), [(2, EdgeCases, {}), (2, Recomputed, {}), (4, EdgeCases, {"zero_hpz_partition_size": 2})]
)
def test_after_its_first_step_stage_3_makes_the_host_wait_once_in_a_step(ranks, size, build, zero):
    assert ranks(size).run(host_syncs, build, zero) == [[(0, 0), (0, 1), (0, 0), (0, 1)]] * size
