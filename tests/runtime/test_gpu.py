"""The same comparisons on CUDA devices with NCCL."""

import json

import pytest
import torch
from torch.testing import assert_close

from runtime import checkpointing, utils
from tests.runtime.ranks import launch
from tests.runtime.reference import (
    STAGES,
    EdgeCases,
    Reference,
    Stack,
    offload,
    seeded,
    settings,
    start,
    tokens_for,
    train,
    train_and_compare,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def parity(stage, device, folder):
    model = seeded(EdgeCases)
    reference = Reference(model)
    engine = start(model, settings(stage, accumulation=2, zero=offload(device, folder, params=stage == 3)))
    assert engine.device.type == "cuda"
    train_and_compare(engine, reference, tolerance=1e-3)
    master = engine._sharded.shards["embed.weight"].master.read()
    assert (master.is_cuda, master.is_pinned()) == (device == "none", device != "none")


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("stage", "device"), [(s, d) for s in STAGES for d in ("none", "cpu", "nvme") if s or d == "none"]
)
def test_parity(ranks, tmp_path, size, stage, device):
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} devices")
    ranks(size, "cuda").run(parity, stage, device, tmp_path)


def resumed(device, folder):
    config = settings(3, zero=offload(device, folder))
    straight, later = start(seeded(EdgeCases), config), start(EdgeCases(), config)
    train(straight, 1)
    straight.save_checkpoint(folder, async_save=True)
    train(straight, 2, first=1)
    straight.wait()
    later.load_checkpoint(folder)
    train(later, 2, first=1)
    assert_close(*(utils.safe_get_full_tensors(engine.parameters()) for engine in (later, straight)))


@pytest.mark.parametrize("device", ["none", "cpu"])
def test_resuming_from_a_background_save(ranks, tmp_path, device):
    ranks(min(2, torch.cuda.device_count()), "cuda").run(resumed, device, tmp_path)


def inputs_on_the_host():
    checkpointing.configure(checkpoint_in_cpu=True)
    source = torch.randn(1024, 1024, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    loss = checkpointing.checkpoint(lambda x: x.sin().sum(), source * 2)
    assert torch.cuda.memory_allocated() - before < source.nbytes / 10
    loss.backward()
    assert_close(source.grad, 2 * (2 * source).cos())


def test_cpu_checkpointing_frees_device_memory(ranks):
    ranks(1, "cuda").run(inputs_on_the_host)


def micro_batches_that_never_block():
    engine = start(seeded(Stack), settings(3, "bf16", 2))
    train(engine, 1)
    tokens = tokens_for(1).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine.backward(engine(tokens))
        engine.step()
        engine.backward(engine(tokens))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    engine.step()
    return engine.was_step_applied()


def test_stage_3_does_not_synchronize_in_a_micro_batch(ranks):
    assert all(ranks(min(2, torch.cuda.device_count()), "cuda").run(micro_batches_that_never_block))


def test_the_trainers_give_the_losses_that_they_give_on_a_cpu(tmp_path, monkeypatch):
    jobs = {"lightning": {"job": "lightning_job", "stage": 3}, "trainer": {"job": "trainer", "stage": 3}}
    for device in ("cuda", "cpu"):
        monkeypatch.setenv("DS_ACCELERATOR", device)
        if device == "cpu":
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        launch(1, "-m", "tests.runtime.integrations.on_runtime", tmp_path / device, json.dumps(jobs))
    for name in jobs:
        on_gpu, on_cpu = (json.loads((tmp_path / on / name / "result.json").read_text()) for on in ("cuda", "cpu"))
        assert_close(on_gpu, on_cpu, rtol=1e-2, atol=1e-3)
