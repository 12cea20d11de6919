"""Which run a step belongs to, and which models a step has."""

import shutil

import pytest
import torch

import ckptsvc
from ckptsvc.service.registry import Registry, checkpoint_id
from ckptsvc.service.runs import Runs
from tests.support.cases import FIXTURES
from tests.support.synthetic import write_run


@pytest.mark.parametrize("naming", ["checkpoint-{}", "iter_{:07}", "global_step_{}/actor", "epoch={0}-step={0}"])
def test_a_pruned_step_is_traced_to_its_own_run_by_a_server_that_never_saw_it(tmp_path, naming):
    for run in ("seed1/checkpoints", "seed2/checkpoints"):
        for step in (9, 10, 11):
            shutil.copytree(FIXTURES / "checkpoints/dcp-tp4/checkpoint", tmp_path / run / naming.format(step))
    pruned = tmp_path / "seed2/checkpoints" / naming.format(9)
    shutil.rmtree(pruned)
    runs = Runs(Registry([str(tmp_path)]))
    found = runs.of_step(checkpoint_id(str(pruned)))
    assert [entry.step.path for entry in found.entries] == [
        str(tmp_path / "seed2/checkpoints" / naming.format(step)) for step in (10, 11)
    ]
    assert runs.of_step(checkpoint_id(str(pruned).replace("seed2", "seed3"))) is None


def test_a_step_its_run_and_its_models(client, root):
    write_run(root / "with-ema", [{"w": (4, 4)}], 2, 2, client_state={"ema": {"w": torch.ones(4, 4)}})
    id = checkpoint_id(str(root / "with-ema/global_step3"))
    try:
        (run,) = client.get("/v1/runs", params={"checkpoint": id}).json()["items"]
        (step,) = client.get("/v1/checkpoints", params={"run": run["id"]}).json()["items"]
        with ckptsvc.Client(str(client.base_url)) as api:
            assert [(model["checkpoint"], model["key"]) for model in api.models(id)] == [(id, "model"), (id, "ema")]
            assert api.summary(id)["version"] == step["version"]
            next((root / "with-ema/global_step3").iterdir()).touch()
            assert api.summary(id)["version"] != step["version"]
    finally:
        shutil.rmtree(root / "with-ema")
