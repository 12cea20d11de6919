import errno
import gc
import os
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import runtime
from runtime import utils
from runtime.offload import FileBackend, PinnedBackend
from runtime.training.update import host_update_threads
from tests.runtime.meters import resident_bytes
from tests.runtime.reference import EdgeCases, Stack, offload, seeded, settings, start, train


def same_results(stage, precision, folder):
    results = []
    for device in ("none", "cpu", "nvme"):
        zero = offload(device, folder, params=stage == 3) | {"stage3_param_persistence_threshold": 2}
        engine = start(seeded(EdgeCases), settings(stage, precision, 2, zero))
        train(engine, 3)
        assert (engine.zero_cpu_offload(), engine.zero_use_cpu_optimizer()) == (device == "cpu", device != "none")
        states = ("weight", "exp_avg", "exp_avg_sq", "step")
        results.append([utils.safe_get_full_tensors(engine.module.parameters(), state) for state in states])
        results[-1].append(engine.consolidated_state_dict())
    assert_close(results[1], results[0], rtol=0, atol=0)
    assert_close(results[2], results[0], rtol=0, atol=0)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_offload_changes_no_bit(ranks, tmp_path, stage, precision):
    ranks(3).run(same_results, stage, precision, tmp_path)


def growth(device, folder):
    train(start(Stack(), settings(3)), 1)  # so that lazy imports are not counted
    before = resident_bytes()
    config = settings(3, zero=offload(device, folder) | {"sub_group_size": 250_000, "reduce_bucket_size": 250_000})
    with runtime.zero.Init(config_dict_or_path=config):
        model = Stack(500, 64)
    engine = start(model, config)
    train(engine, 2)
    grown, on_disk = resident_bytes() - before, sum(file.stat().st_size for file in folder.iterdir())
    engine.destroy()
    del engine, model
    gc.collect()
    return grown, on_disk


def test_nvme_state_is_in_files_and_not_resident(ranks, tmp_path):
    (tmp_path / "notes.txt").touch()
    ((grown, on_disk),) = ranks(1).run(growth, "nvme", tmp_path)
    state = 16 * 64 * 500 * 500
    assert on_disk >= state
    assert grown < state / 4
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_buffer_that_reuses_file_space_starts_as_zeros(tmp_path):
    backend = FileBackend(tmp_path)
    backend.store(torch.ones(5000))
    kept = backend.store(torch.arange(6.0), torch.bfloat16)
    assert not backend.allocate(5000, torch.float32).read().any()
    assert kept.read(2, 4).tolist() == [2, 3]
    assert next(tmp_path.iterdir()).stat().st_size == 6 * 4096


def test_file_errors_name_the_cause(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(runtime.ConfigError, match="nvme_path"):
        FileBackend(tmp_path / "file" / "folder")
    buffer = FileBackend(tmp_path).store(torch.ones(8))
    os.truncate(next(tmp_path.glob("*.swap")), 4)
    with pytest.raises(OSError, match="truncated"):
        buffer.read()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(OSError, match=r"No space left.*nvme_path"):
        FileBackend(tmp_path).allocate(8, torch.float32)


def test_a_pinned_buffer_pins_its_own_size_until_its_last_view_is_gone(monkeypatch):
    pinned = {}
    cudart = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: pinned.update({address: size}) or 0, cudaHostUnregister=pinned.pop
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cudart)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    view = PinnedBackend().allocate(2**20 + 1, torch.float32).read(0, 5)
    assert pinned == {view.data_ptr(): 4 * (2**20 + 1)}
    assert view.tolist() == [0] * 5
    del view
    assert not pinned
    cudart.cudaHostRegister = lambda *_: 2
    with pytest.raises(MemoryError, match="pin_memory"):
        PinnedBackend().allocate(8, torch.float32)


@pytest.mark.parametrize(("torchrun", "given", "expected"), [(True, 1, 3), (True, 2, 2), (False, 1, 1)])
def test_an_update_on_the_host_gets_its_share_of_the_cores(monkeypatch, torchrun, given, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    if torchrun:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(given)
        with host_update_threads():
            assert torch.get_num_threads() == expected
        assert torch.get_num_threads() == given
    finally:
        torch.set_num_threads(before)
