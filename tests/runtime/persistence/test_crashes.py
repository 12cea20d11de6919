"""A save that is killed or runs out of space leaves the earlier checkpoint complete. The kills are real."""

import os
import resource
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from fastapi.testclient import TestClient

import ckptsvc
import runtime
from ckptsvc.service.app import create_app
from ckptsvc.service.settings import Settings
from tests.runtime.persistence.common import state_of
from tests.runtime.persistence.failures import save_with_failure, trained
from tests.runtime.ranks import LOCAL_ONLY, ROOT, Ranks
from tests.support.cases import assert_export_is, tree


def save_steps(folder):
    """Step 1 under the tag 'old', and the truth of steps 1 and 2."""
    trained(1).save_checkpoint(folder, "old")
    return {step: {name: value.numpy() for name, value in state_of(trained(step)).items()} for step in (1, 2)}


@pytest.fixture(scope="module")
def earlier(ranks, tmp_path_factory):
    run = tmp_path_factory.mktemp("earlier")
    truths = ranks(2).run(save_steps, run)[0]
    return run, {
        step: {name: torch.from_numpy(value) for name, value in truth.items()} for step, truth in truths.items()
    }


def changes_in_a_save(group, source, folder, tag, victim):
    return group.run(save_with_failure, shutil.copytree(source, folder / "count"), tag, victim, None, 999)[victim][0]


def assert_sound(run, truths, out):
    """`latest` leads to a complete step, and the service calls no step usable that is not."""
    app = create_app(Settings(roots=[str(run)], data_dir=str(out.parent / "data")))
    with TestClient(app, base_url="http://127.0.0.1") as client:
        items = client.get("/v1/checkpoints").json()["items"]
    assert {item["health"] for item in items} <= {"ok", "incomplete"}
    for source in (run, *(item["path"] for item in items if item["health"] == "ok")):
        step = ckptsvc.convert(source, out, optimizer=True, overwrite=True, fsync=False).step
        assert_export_is(out, truths[step])
    return ckptsvc.open(run).step, {item["name"].split("/")[-1]: item["health"] for item in items}


@pytest.mark.parametrize("tag", ["new", "old"])
@pytest.mark.parametrize("victim", [0, 1])
def test_sigkill_at_every_change_of_the_disk(victim, tag, earlier, ranks, tmp_path, out):
    source, truths = earlier
    changes = changes_in_a_save(ranks(2), source, tmp_path, tag, victim)
    outcomes = []
    for at in range(len(changes)):
        run = shutil.copytree(source, tmp_path / f"run{at}")
        (tmp_path / f"group{at}").mkdir()
        survivor = Ranks(2, tmp_path / f"group{at}").run_until_killed(
            victim, save_with_failure, run, tag, victim, "kill", at, at % 2 == 1
        )
        assert "another rank has died" in survivor[1]
        outcomes.append(assert_sound(run, truths, out))
        ranks(2).run(save_with_failure, run, tag, victim, None, 999)  # and the next save clears up
        assert len(list((run / tag).iterdir())) == 3
        assert {path.name for path in run.iterdir() if any(path.glob("*"))} == {tag}
    steps = [step for step, _ in outcomes]
    assert steps == sorted(steps)
    assert set(steps) == ({1, 2} if victim == 0 else {1})
    if (victim, tag) == (0, "new"):  # where rank 0 lives, it removes the incomplete step
        assert (1, {"new": "incomplete", "old": "ok"}) in outcomes


@pytest.mark.parametrize("tag", ["new", "old"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_full_disk_at_every_change_raises_on_all_ranks(victim, tag, earlier, ranks, tmp_path, out):
    source, truths = earlier
    changes = changes_in_a_save(ranks(2), source, tmp_path, tag, victim)
    commit = changes.index("replace") if victim == 0 else len(changes)
    for at in range(changes[0] == "mkdir" and tag == "old", len(changes)):
        run = shutil.copytree(source, tmp_path / f"run{at}")
        (_, first), (_, second) = ranks(2).run(save_with_failure, run, tag, victim, "full", at, at % 2 == 1)
        assert first == second
        assert_sound(run, truths, out)
        if at < commit:
            assert f"on rank {victim}" in first
            assert "No space left" in first
            assert {name: data for name, data in tree(run).items() if data} == {
                n: d for n, d in tree(source).items() if d
            }


def past_the_file_size_limit(folder):
    engine = trained(2)
    engine.load_checkpoint(folder)  # the ranks meet through a file, which the limit must not hit
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        engine.save_checkpoint(folder, "failed", async_save=True)
        with pytest.raises(runtime.CheckpointError, match="Saving failed failed on rank 1"):
            engine.save_checkpoint(folder, "next")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    engine.save_checkpoint(folder, "next")


def test_a_background_error_surfaces_once_at_the_next_save(ranks, tmp_path):
    ranks(2).run(past_the_file_size_limit, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["latest", "next"]


SCRIPT = """
import sys, time, torch, runtime
from ckptsvc.formats.native.shards import ShardPlan
write = ShardPlan.write
ShardPlan.write = lambda *arguments: time.sleep(0.5) or write(*arguments)
torch.distributed.init_process_group("gloo", "file://" + sys.argv[1] + "/store", world_size=2, rank=int(sys.argv[2]))
for folder in ("run", "file/below"):
    engine = runtime.initialize(model=torch.nn.Linear(3, 3), config={"train_batch_size": 2})[0]
    engine.save_checkpoint(sys.argv[1] + "/" + folder, async_save=True)
torch.distributed.destroy_process_group()
"""


def test_at_exit_a_background_save_finishes_or_fails_the_process(tmp_path):
    (tmp_path / "file").touch()
    commands = ([sys.executable, "-c", SCRIPT, tmp_path, str(rank)] for rank in range(2))
    options = {
        "stderr": subprocess.PIPE,
        "text": True,
        "cwd": ROOT,
        "env": os.environ | LOCAL_ONLY | {"DS_ACCELERATOR": "cpu"},
    }
    for process in [subprocess.Popen(command, **options) for command in commands]:
        assert "CheckpointError: Saving global_step0 failed" in process.communicate(timeout=200)[1]
        assert process.returncode == 1
    assert list(ckptsvc.open(tmp_path / "run")) == ["weight", "bias"]
