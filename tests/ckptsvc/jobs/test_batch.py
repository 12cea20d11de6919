import json
import shutil
import signal
import subprocess

import pytest

import ckptsvc
from ckptsvc.jobs.batch import Batch
from ckptsvc.jobs.model import Item, Result
from ckptsvc.jobs.watch import Watch
from ckptsvc.options import ExportOptions
from tests.support.brake import Brake
from tests.support.cases import Case, assert_export_is, assert_same_tensors, load_export, tree
from tests.support.processes import COMMAND, ROOT
from tests.support.synthetic import write_run

SHAPES = [{"w": (9,)}]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def batch(cli, run, out):
    def call(*options, source=run, output=out):
        outcome = cli("batch", source, output, "--json", *options)
        rows = json.loads(outcome.stdout)["items"]
        assert outcome.status == any(row["state"] == "failed" for row in rows)
        return {row["source"].rpartition("step")[2]: (row["error"] or {}).get("code", row["state"]) for row in rows}

    return call


def test_only_what_is_new_or_changed_is_converted(batch, run, out):
    truths = {step: write_run(run, SHAPES, 2, 2, step=step, seed=step) for step in (1, 2, 3, 4)}
    assert set(batch("--optimizer", "--dry-run").values()) == {"due"}
    assert not out.exists()
    assert set(batch("--optimizer", "--workers", 2).values()) == {"converted"}
    shutil.rmtree(run / "global_step2")
    truths |= {step: write_run(run, SHAPES, 2, 2, step=step, seed=99) for step in (2, 5)}
    (out / "global_step3" / "optimizer.json").unlink()
    (out / "global_step4" / "README.md").write_text("mine")
    assert batch("--optimizer") == {
        "1": "skipped",
        "2": "converted",
        "3": "converted",
        "4": "skipped",
        "5": "converted",
    }
    for step, truth in truths.items():
        assert_export_is(out / f"global_step{step}", truth)


def test_other_options_or_a_new_config_convert_again(batch, run, out):
    truth = write_run(run, SHAPES, 2, 2)
    write_run(run, SHAPES, 2, 2, step=4)
    assert batch("--step", 3) == batch("--tag", "global_step3", "--dtype", "bf16") == {"3": "converted"}
    assert_same_tensors(load_export(out / "global_step3"), {"w": truth["w"].bfloat16()})
    (run / "config.json").write_text("{}")
    assert batch("--step", 3, "--dtype", "bf16") == {"3": "converted"}
    assert (out / "global_step3" / "config.json").exists()


def test_a_bad_step_does_not_stop_others_and_an_output_inside_the_root_is_ignored(batch, run):
    for step in (1, 2):
        write_run(run, SHAPES, 2, 2, step=step)
    next((run / "global_step1").glob("*rank_1*")).unlink()
    assert batch(output=run / "models") == {"1": "shard_missing", "2": "converted"}
    assert batch(output=run / "models") == {"1": "shard_missing", "2": "skipped"}


def test_an_export_of_another_source_needs_overwrite(batch, run, out):
    write_run(run, SHAPES, 2, 2)
    assert batch(source=Case.named("z2-fp16").run) == {"3": "converted"}
    before = tree(out / "global_step3")
    assert (batch(), tree(out / "global_step3")) == ({"3": "output_exists"}, before)
    assert batch("--overwrite") == {"3": "converted"}
    assert list(ckptsvc.open(out / "global_step3")) == ["w"]


def test_an_export_that_replaced_batchs_own_needs_overwrite(batch, run, out):
    write_run(run, SHAPES, 2, 2)
    assert batch() == {"3": "converted"}
    ckptsvc.convert(Case.named("z2-fp16").run, out / "global_step3", overwrite=True)
    before = tree(out / "global_step3")
    assert (batch(), tree(out / "global_step3")) == ({"3": "output_exists"}, before)


def test_a_watch_sees_a_step_again_when_the_optimizer_is_saved_after_the_model(run, out, tmp_path):
    shutil.copytree(Case.named("dcp-tp-accelerate").run, run)
    (optimizer,) = run.rglob("optimizer_0")
    optimizer.rename(tmp_path / "later")
    watch = Watch(Batch(str(run), str(out), ExportOptions(optimizer=True)))
    assert [len(watch.poll()) for _ in "123"] == [0, 1, 0]
    (tmp_path / "later").rename(optimizer)
    assert [len(watch.poll()) for _ in "123"] == [0, 1, 0]


def test_wrong_usage(cli, run, out):
    write_run(run, SHAPES, 2, 2)
    for words in ([run, run], [run, out, "--dtype", "int8"], [run, out, "--workers", 0], [run / "latest", out]):
        assert cli("batch", *words).status == 2
    assert (cli("batch", run, out, "--step", 9).status, out.exists()) == (1, False)


def test_a_killed_batch_is_finished_by_the_next(batch, run, out, tmp_path, monkeypatch):
    write_run(run, SHAPES, 2, 2, step=1)
    write_run(run, [{"w": (400_000,)}], 2, 2, step=2)
    brake = Brake(tmp_path / "brake")
    brake.apply()
    monkeypatch.setenv("PYTHONPATH", brake.env["PYTHONPATH"])
    with subprocess.Popen([*COMMAND, "batch", run, out], cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        brake.held()
        process.kill()
    monkeypatch.undo()
    assert batch() == {"1": "skipped", "2": "converted"}


def test_watch_converts_each_step_once_it_is_complete(run, out, tmp_path):
    command = [*COMMAND, "batch", run, out, "--watch", "--interval", "0.05", "--json", "--optimizer"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            for step in (1, 2):
                truth = write_run(tmp_path / "trainer", SHAPES, 2, 2, step=step, seed=step)
                saved = tmp_path / "trainer" / f"global_step{step}"
                shard = next(saved.glob("*rank_1*"))
                data = shard.read_bytes()
                shard.write_bytes(data[:500])
                run.mkdir(exist_ok=True)
                saved.rename(run / saved.name)
                assert json.loads(process.stdout.readline())["state"] == "waiting"
                assert not (out / saved.name).exists()
                (tmp_path / "trainer" / "whole").write_bytes(data)
                (tmp_path / "trainer" / "whole").rename(run / saved.name / shard.name)
                assert json.loads(process.stdout.readline())["state"] == "converted"
                assert_export_is(out / saved.name, truth)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize(("code", "again"), [("no_space", True), ("weights_missing", False)])
def test_a_watch_retries_a_step_after_a_temporary_error(code, again, run, out, monkeypatch):
    monkeypatch.setattr("ckptsvc.jobs.watch._RETRY_SECONDS", 0)
    write_run(run, SHAPES, 2, 2)
    watch = Watch(Batch(str(run), str(out), ExportOptions()))
    before, (step,), after = watch.poll(), watch.poll(), watch.poll()
    watch.retry_if_temporary(Item("", "", step.path, "", result=Result(code=code)))
    assert (before, after, watch.poll()) == ([], [], [step] * again)
