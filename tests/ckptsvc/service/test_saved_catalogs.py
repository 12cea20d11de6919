"""A restarted server takes a catalog from its data folder, unless the checkpoint or the saved file has changed."""

import hashlib
import json
import os
import threading

import pytest
from fastapi.testclient import TestClient

from ckptsvc.jobs import versions
from ckptsvc.service import saved_catalogs
from ckptsvc.service.app import create_app
from ckptsvc.service.registry import Registry
from ckptsvc.service.settings import Settings
from tests.support.cases import FIXTURES
from tests.support.synthetic import write_run


@pytest.fixture
def opened(monkeypatch):
    """The paths that were opened from their files."""
    paths, open_exactly = [], versions.open_exactly
    monkeypatch.setattr(saved_catalogs, "_WORTH_SAVING_SECONDS", 0)
    monkeypatch.setattr(versions, "open_exactly", lambda *given: paths.append(given[1]) or open_exactly(*given))
    return paths


def wait_for_saves():
    for thread in threading.enumerate():
        if thread.name == "save catalog":
            thread.join()


def after_a_start(root, folder):
    registry = Registry([str(root)])
    registry.save_catalogs_in(str(folder))
    source = registry.source(next(entry.id for entry in registry.entries() if entry.step.format.sharded))
    wait_for_saves()
    return source


def described(source):
    catalog = source.catalog
    tensors = [
        (name, state, tensor.shape, tensor.dtype, list(tensor.fragments()))
        for name, parameter in catalog.parameters.items()
        for state, tensor in parameter.tensors.items()
    ]
    checksums = {file: [sums[n] for n in range(len(sums))] for file, sums in catalog.checksums.items()}
    return source.chosen, source.asset_dirs, catalog.version, catalog.training, catalog.groups, tensors, checksums


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoints/z3-*/checkpoint",
        "checkpoints/auto*/checkpoint",
        "checkpoints/dcp-*/checkpoint",
        "trainers/dcp-*zstd*/checkpoint",
        "trainers/megatron*/checkpoint",
        "trainers/verl*/checkpoint",
        "formats/native-1/run",
    ],
)
def test_each_format_comes_back_the_same(pattern, tmp_path, opened):
    root = min(FIXTURES.glob(pattern))
    assert described(after_a_start(root, tmp_path)) == described(after_a_start(root, tmp_path))
    assert len(opened) == 1


def test_a_download_after_a_restart_is_the_same(tmp_path, opened):
    write_run(tmp_path / "run", [{"w": (5, 3)}], 3, 2)
    answers = []
    for _ in range(2):
        settings = Settings(roots=[str(tmp_path / "run")], data_dir=str(tmp_path / "data"))
        with TestClient(create_app(settings), base_url="http://127.0.0.1") as client:
            (listed,) = client.get("/v1/checkpoints").json()["items"]
            answer = client.get(f"/v1/checkpoints/{listed['id']}/files/model.safetensors").raise_for_status()
            answers.append((answer.headers["etag"], answer.content))
            wait_for_saves()
    assert (answers[0], len(opened)) == (answers[1], 1)


def test_what_has_changed_is_opened_again(tmp_path, opened, monkeypatch):
    run, folder = tmp_path / "run", tmp_path / "catalogs"
    write_run(run, [{"w": (5, 3)}], 3, 2)
    after_a_start(run, folder)
    (saved,) = folder.iterdir()
    planted = json.dumps([["mkdir", str(tmp_path / "planted")]]).encode()
    changes = [
        lambda: os.utime(next(run.glob("*/*optim_states.pt")), ns=(1, 1)),
        lambda: saved.write_bytes(saved.read_bytes().replace(b"trainable", b"trainablE")),
        lambda: saved.write_bytes(saved.read_bytes()[:32] + hashlib.sha256(planted).digest() + planted),
        lambda: monkeypatch.setattr(saved_catalogs, "_code_version", lambda: b"another"),
    ]
    for count, change in enumerate(changes, 2):
        change()
        assert described(after_a_start(run, folder)) == described(after_a_start(run, folder))
        assert len(opened) == count
    assert not (tmp_path / "planted").exists()

    saved.unlink()
    monkeypatch.setattr(saved_catalogs, "_MOST_BYTES", 100)
    after_a_start(run, folder)
    assert not list(folder.iterdir())
