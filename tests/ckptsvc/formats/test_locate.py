"""Whatever a user points at leads to the right step, and the choice is stated."""

import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptsvc
from tests.support.cases import Case, assert_export_is, tree
from tests.support.processes import run_command
from tests.support.synthetic import write_run

SHAPES = [{"w": (50, 3)}]


@pytest.fixture
def run(tmp_path):
    """Steps 2, 9 and 10, with no `latest`."""
    for step in (2, 10, 9):
        write_run(tmp_path / "run", SHAPES, 2, 2, step=step, seed=step)
    (tmp_path / "run" / "latest").unlink()
    return tmp_path / "run"


@pytest.fixture
def trainer_output(tmp_path):
    for step in (500, 1000):
        write_run(tmp_path / "output" / f"checkpoint-{step}", SHAPES, 2, 3, step=step)
    shutil.copy(
        Case.named("hf-trainer-lora-z3").run / "adapter_model.safetensors", tmp_path / "output" / "model.safetensors"
    )
    (tmp_path / "output" / "runs" / "logs").mkdir(parents=True)
    return tmp_path / "output"


def test_every_way_to_point_at_one_step():
    case = Case.named("hf-trainer-lora-z3")
    for path in (case.run, f"{case.run}/", case.step, case.shard(1), case.shard(0, "model"), case.run / "latest"):
        assert ckptsvc.open(path).path == str(case.step)


def test_a_relative_path(monkeypatch):
    monkeypatch.chdir(Case.named("z1-fp32").step)
    assert ckptsvc.open(".").path == ckptsvc.open("mp_rank_00_model_states.pt").path == os.getcwd()


def test_without_latest_the_newest_by_number_is_taken_and_named(run, cli, out):
    assert f"{run}/global_step10 (the newest whole step of 3)" in cli("convert", run, out).stdout


def test_a_torn_newest_step_is_passed_over_aloud(run, cli, out):
    next((run / "global_step10").glob("*rank_1*")).unlink()
    outcome = cli("convert", run, out)
    assert "global_step9" in outcome.stdout
    assert "Skipped the newer global_step10" in outcome.stderr


def test_a_torn_step_that_latest_names_is_not_passed_over(run, refusal):
    next((run / "global_step10").glob("*rank_1*")).unlink()
    (run / "latest").write_text("global_step10")
    assert "(rank 1) is missing" in refusal(run)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["global_step9", "global_step9\r\n", " global_step9 \n\n", "global_step9/"])
def test_latest_as_editors_save_it(run, text, encoding):
    (run / "latest").write_bytes(text.encode(encoding))
    assert ckptsvc.open(run).step == 9


@pytest.mark.parametrize("text", ["global_step11", "", "\0\0\0"])
def test_a_dangling_latest_lists_the_steps(run, text, refusal):
    (run / "latest").write_text(text)
    assert "global_step10, global_step9, global_step2" in refusal(run)
    assert ckptsvc.open(run, step=2).step == 2


def test_a_step_that_is_no_integer_is_not_called_absent(run):
    with pytest.raises(ckptsvc.UsageError, match="must be an integer, not '9'"):
        ckptsvc.open(run, step="9")


def test_tag_and_step(run, refusal, cli, out):
    assert ckptsvc.open(run, tag="global_step2").step == 2
    assert ckptsvc.open(run / "global_step9", step=9).step == 9
    assert "global_step10, global_step9, global_step2" in refusal(run, "--step", 1)
    assert "does not hold the tag 'step9'" in refusal(run, "--tag", "step9")
    assert "does not hold step 2" in refusal(run / "global_step9", "--step", 2)
    assert cli("convert", run, out, "--tag", "a", "--step", 2).status == 2


def test_tags_without_numbers_are_ordered_by_their_counters(run):
    (run / "global_step10").rename(run / "best")
    (run / "global_step2").rename(run / "epoch77")
    assert ckptsvc.open(run).path == str(run / "best")
    assert ckptsvc.open(run, step=2).path == str(run / "epoch77")


def test_a_trainers_output_folder(trainer_output):
    assert ckptsvc.open(trainer_output).path == str(trainer_output / "checkpoint-1000" / "global_step1000")
    assert ckptsvc.open(trainer_output, step=500).step == 500
    assert ckptsvc.open(trainer_output, tag="checkpoint-500").step == 500
    assert ckptsvc.open(trainer_output, tag="global_step500").step == 500


def test_a_folder_of_lightning_checkpoints(tmp_path):
    for name in ("epoch=0-step=9.ckpt", "epoch=1-step=18.ckpt"):
        shutil.copytree(Case.named("lightning-z2").run, tmp_path / name)
    assert ckptsvc.open(tmp_path).path == str(tmp_path / "epoch=1-step=18.ckpt" / "checkpoint")


def test_a_folder_of_several_runs_is_not_guessed_at(tmp_path, refusal):
    for name in ("a", "b"):
        write_run(tmp_path / "runs" / name, SHAPES, 1, 2)
    assert "a/global_step3, b/global_step3" in refusal(tmp_path / "runs")


def test_paths_that_hold_no_checkpoint(tmp_path, refusal):
    (tmp_path / "notes.txt").write_text("hello")
    assert "does not exist" in refusal(tmp_path / "absent")
    assert "neither a shard" in refusal(tmp_path / "notes.txt")
    assert "holds no checkpoint" in refusal(tmp_path)


def test_strays_links_and_a_read_only_source(copy_of, tmp_path, out):
    case = copy_of("z3-bf16-everything")
    for shard in list(case.step.iterdir()):
        for name in (f"._{shard.name}", f"{shard.name}.tmp", f"{shard.stem} (1).pt"):
            (case.step / name).write_bytes(b"stray")
        shard.symlink_to(shard.rename(tmp_path / f"blob-{shard.name}"))
    for name in ("._latest", "._config.json", ".DS_Store", "zero_to_fp32.py"):
        (case.run / name).write_bytes(b"stray")
    (case.run / "logs").mkdir()
    for path in (*case.run.rglob("*"), case.run):
        path.chmod(0o555)
    before = tree(case.run)
    assert ckptsvc.convert(case.run, out, optimizer=True).warnings == []
    assert_export_is(out, case.truth)
    assert tree(case.run) == before


@pytest.mark.parametrize("level", ["run", "step"])
@pytest.mark.parametrize("name", ["z2-bf16-everything", "z3-bf16-everything"])
def test_ranks_spread_over_several_folders(name, level, copy_of, tmp_path, refusal, cli, out):
    case = copy_of(name)
    options = []
    for rank in (1, 2):
        node = tmp_path / f"node{rank}" / case.step.name
        node.mkdir(parents=True)
        for path in case.step.glob(f"*zero_pp_rank_{rank}_*"):
            path.rename(node / path.name)
        for path in case.step.glob("mp_rank_00*"):  # each node writes its own
            shutil.copy(path, node)
        options += ["--shard-dir", node if level == "step" else node.parent]
    assert "--shard-dir" in refusal(case.run)
    assert cli("convert", case.run, out, "--optimizer", *options).stderr == ""
    assert_export_is(out, case.truth)


def test_two_different_files_for_one_rank(tmp_path, refusal):
    write_run(tmp_path / "a", SHAPES, 2, 3)
    write_run(tmp_path / "b", SHAPES, 2, 3, seed=1)
    assert "they differ" in refusal(tmp_path / "a", "--shard-dir", tmp_path / "b")


def test_more_ranks_than_open_files(tmp_path, out):
    truth = write_run(tmp_path / "run", [{"w": (1000, 700), "b": (9,)}], 60, 3, frozen={"f": (200,)})
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))"
    finished = run_command("convert", tmp_path / "run", out, "--optimizer", before=limit)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert_export_is(out, truth)


def test_a_newer_save_without_shards_is_passed_over_aloud(trainer_output):
    shutil.rmtree(trainer_output / "checkpoint-1000" / "global_step1000")
    summary = ckptsvc.open(trainer_output).summary()
    assert (summary.step, summary.warnings[-1]) == (500, "Skipped the newer checkpoint-1000: it holds no shards.")


def test_the_latest_of_one_save_is_obeyed(trainer_output):
    write_run(trainer_output / "checkpoint-1000", SHAPES, 2, 3, step=1001)
    for step in (1000, 1001):
        (trainer_output / "checkpoint-1000" / "latest").write_text(f"global_step{step}")
        assert ckptsvc.open(trainer_output).step == step


def test_a_count_that_begins_anew_each_epoch_is_not_believed(run):
    for step, name in {2: "epoch0_step2", 9: "epoch0_step9", 10: "epoch1_step0"}.items():
        (run / f"global_step{step}").rename(run / name)
    assert ckptsvc.open(run).step == 10


def test_links_to_steps(run, trainer_output):
    (run / "best").symlink_to("global_step2")
    assert ckptsvc.open(run).summary().chosen == "the newest whole step of 3"
    assert ckptsvc.open(run, tag="best").step == ckptsvc.open(run, step=2).step == 2
    (run / "latest").symlink_to("global_step9")
    assert ckptsvc.open(run).path == str(run / "global_step9")
    (trainer_output / "latest").symlink_to("checkpoint-500")
    assert ckptsvc.open(trainer_output).step == 500


@pytest.mark.parametrize(
    ("file", "format"),
    [("params/_CHECKPOINT_METADATA", "Orbax"), ("model.gguf", "GGUF"), ("consolidated.00.pth", "Meta's Llama")],
)
def test_formats_that_are_not_read_are_named(file, format, tmp_path, refusal):
    (tmp_path / "run" / file).parent.mkdir(parents=True)
    (tmp_path / "run" / file).touch()
    assert format in refusal(tmp_path / "run")
    assert format in refusal(tmp_path / "run" / file)


def test_steps_without_counters_are_ordered_by_the_numbers_in_their_names(tmp_path):
    for epoch in (9, 10):
        dcp.save({"w": torch.zeros(2)}, checkpoint_id=tmp_path / f"model_{epoch}", no_dist=True)
    assert ckptsvc.open(tmp_path).path == str(tmp_path / "model_10")
