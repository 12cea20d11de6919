"""Following tensors across a run."""

import json
import math
import shutil

import pytest

import ckptsvc
from tests.support.planting import change_masters, write_intact_run

SHAPES = [{"a": (40, 50), "b": (40, 50)}]
STEPS = [5, 10, 20, 30, 40]


@pytest.fixture
def truths(tmp_path):
    return {step: write_intact_run(tmp_path, SHAPES, 2, 3, step=step, seed=step) for step in STEPS}


def set_master(run, step, rank, index, value):
    """A rank's buffer holds its half of `a`, then its half of `b`."""
    change_masters(run, step, rank, lambda flat: flat[index].fill_(value))


def test_norms_over_a_range_of_steps(tmp_path, truths):
    series = ckptsvc.stats_over_steps(tmp_path, steps="10:30", include="b", states="exp_avg")
    (track,) = series.tracks
    assert {point.step: point.norm for point in track.points} == {
        step: pytest.approx(truths[step]["b::exp_avg"].double().norm().item()) for step in (10, 20, 30)
    }
    assert ckptsvc.stats_over_steps(tmp_path).jumps == []


def test_a_finite_spike_is_flagged_once_with_its_rank(tmp_path, truths, cli):
    set_master(tmp_path, 20, rank=1, index=1500, value=40.0)  # too little to move the norm much
    set_master(tmp_path, 40, rank=0, index=0, value=math.inf)
    jumps = ckptsvc.stats_over_steps(tmp_path).jumps
    assert [(j.name, j.state, j.figure, j.from_step, j.step, j.after, j.peak_rank) for j in jumps] == [
        ("b", "weight", "peak", 10, 20, 40.0, 1),
        ("a", "weight", "non_finite", 30, 40, 1, None),
    ]
    assert jumps[0].factor == pytest.approx(40 / truths[10]["b"].abs().max().item())
    assert "10 -> 20  b" in cli("stats", tmp_path, "--steps", ":").stdout
    assert json.loads(cli("stats", tmp_path, "--steps", ":30", "--jump", 20, "--json").stdout)["jumps"] == []


def test_an_unmatched_pattern_is_reported_once(tmp_path, truths, cli):
    outcome = cli("stats", tmp_path, "--steps", ":", "--include", "a", "--include", "typo")
    assert outcome.stderr.count("--include typo matches no name") == 1


def test_a_weight_that_collapses_is_flagged(tmp_path, truths):
    for rank in (0, 1):
        set_master(tmp_path, 30, rank, slice(0, 1000), 0.0)
    assert [(j.name, j.step, j.factor) for j in ckptsvc.stats_over_steps(tmp_path).jumps] == [("a", 30, 0.0)]


def test_a_step_deleted_meanwhile_is_skipped_and_not_called_corrupt(tmp_path, truths):
    next((tmp_path / "global_step40").glob("*rank_1*optim*")).unlink()

    def prune(*_):
        shutil.rmtree(tmp_path / "global_step10", ignore_errors=True)
        for half_way in (tmp_path / "global_step20").glob("*rank_1*"):
            half_way.unlink()

    series = ckptsvc.stats_over_steps(tmp_path, progress=prune)
    assert (series.steps, series.corrupt) == ([5, 30], [])
    skipped = [(step.step, step.code) for step in series.skipped]
    assert skipped == [(10, "checkpoint_changed"), (20, "checkpoint_changed"), (40, "shard_missing")]
