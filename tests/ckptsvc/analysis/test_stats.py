"""Statistics against PyTorch in float64."""

import gc
import json
import math
import pickle
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckptsvc
from tests.support.cases import Case
from tests.support.planting import READABLE, plant_in_shard, rank_of, write_intact_run
from tests.support.processes import bytes_read
from tests.support.synthetic import write_run

UP = "blocks.0.1.weight"


def assert_describes(row, tensor):
    values = tensor.double().flatten()
    finite = values[values.isfinite()]
    assert (row.element_count, row.nan_count, row.inf_count) == (
        len(values),
        values.isnan().sum(),
        values.isinf().sum(),
    )
    if not len(finite):
        assert (row.min, row.norm, row.histogram) == (None, None, None)
        return
    assert (row.min, row.max, row.peak) == (finite.min(), finite.max(), finite.abs().max())
    assert row.peak_index == values.nan_to_num(0, 0, 0).abs().argmax()
    assert row.zero_share == (values == 0).sum().item() / len(values)
    assert row.mean == pytest.approx(finite.mean().item(), rel=0, abs=1e-13 * row.peak)
    assert row.std == pytest.approx((finite - finite[0]).std(correction=0).item(), rel=1e-9, abs=0)
    assert row.norm == pytest.approx(finite.norm().item(), rel=1e-11, abs=0)
    start, width, counts = row.histogram.start, row.histogram.width, row.histogram.counts
    edges = start + width * np.arange(len(counts) + 1)
    assert np.diff(np.searchsorted(np.sort(finite.numpy()), edges)).tolist() == counts
    assert (sum(counts), len(counts) <= 64, counts[0] > 0, counts[-1] > 0) == (len(finite), True, True, True)


@pytest.mark.parametrize("name", READABLE)
def test_every_tensor_of_every_fixture(name):
    case = Case.named(name)
    truth = case.truth
    rows = {
        row.name + ("" if row.state == "weight" else f"::{row.state}"): row for row in ckptsvc.stats(case.run).tensors
    }
    checkpoint = ckptsvc.open(case.run)
    assert {row.name for row in rows.values()} == {row.name for row in checkpoint.parameters() if not row.tied_to}
    for key in rows.keys() & truth.keys():
        assert_describes(rows[key], truth[key])


def test_values_that_lose_precision_in_a_naive_sum(tmp_path):
    noise = torch.randn(700_001, generator=torch.Generator().manual_seed(0))
    holes = noise.clone()
    holes[:550_000], holes[600_000], holes[600_001] = math.nan, math.inf, -math.inf
    tensors = {
        "far_from_zero": noise * 0.01 + 10_000,
        "growing": noise * torch.logspace(-20, 15, len(noise)),
        "huge": noise * 5e37,
        "subnormal": noise * 1e-42,
        "tiny_beside_huge": torch.tensor([-1e-44, 3e38, 0.0]),
        "constant": torch.full((600_000,), 0.1),
        "zeros_then_values": torch.cat([torch.zeros(600_000), -torch.zeros(5), noise[:10]]),
        "holes": holes,
        "all_nan": torch.full((3,), math.nan),
        "empty": torch.empty(0, 3),
        "bf16": noise.bfloat16(),
        "fp16": noise.half(),
        "fp8": noise[:999].to(torch.float8_e4m3fn),
        "fp64": noise.double() * 1e100,
        "integers": (noise * 1e12).long(),
        "flags": noise > 1,
    }
    save_file(tensors, tmp_path / "model.safetensors")
    rows = ckptsvc.stats(tmp_path).tensors
    assert {row.name for row in rows} == tensors.keys()
    for row in rows:
        assert_describes(row, tensors[row.name])


@pytest.mark.parametrize("power", [-1000, 1000, 1021])
def test_float64_whose_squares_vanish_or_overflow(power, tmp_path, cli):
    values = torch.rand(600_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).sort()[0] * 12 - 7.99
    save_file({"w": values * 2.0**power}, tmp_path / "model.safetensors")
    (row,) = json.loads(cli("stats", tmp_path, "--json").stdout, parse_constant=pytest.fail)["tensors"]
    mean, std, norm = (v.item() * 2.0**power for v in (values.mean(), values.std(correction=0), values.norm()))
    assert (row["mean"], row["std"]) == pytest.approx((mean, std), rel=1e-12, abs=0)
    assert row["norm"] == (None if norm == math.inf else pytest.approx(norm, rel=1e-12, abs=0))


def test_rows_are_packed_and_act_as_a_list(tmp_path):
    values = torch.randn(300, generator=torch.Generator().manual_seed(0))
    save_file({f"layers.{n}.w": values * n for n in range(2000)}, tmp_path / "model.safetensors")
    checkpoint = ckptsvc.open(tmp_path)
    ckptsvc.stats(checkpoint, include="layers.0.w")  # imports take memory too
    before = sys.getallocatedblocks()
    rows = ckptsvc.stats(checkpoint, sort="norm").tensors
    gc.collect()
    assert sys.getallocatedblocks() - before < 2 * len(rows)  # a row would be about twenty as an object
    assert [row.name for row in (rows[0], *rows[1:3], rows[-1])] == [f"layers.{n}.w" for n in (1999, 1998, 1997, 0)]
    assert rows == list(rows) == pickle.loads(pickle.dumps(rows)) != rows[1:]


@pytest.mark.parametrize("name", ["z2-aligned", "z3-amsgrad", "z3-offload"])
def test_the_update_is_the_step_that_torchs_adam_takes_from_these_moments(name):
    case = Case.named(name)
    saved = ckptsvc.open(case.run).state(UP)
    settings = saved["hyperparameters"]
    weight, m, v = (case.truth[key].double() for key in (UP, f"{UP}::exp_avg", f"{UP}::exp_avg_sq"))
    beta1, beta2 = settings["betas"]
    moved = weight.clone().requires_grad_()
    adam = torch.optim.Adam([moved], settings["lr"], (beta1, beta2), settings["eps"], amsgrad=settings["amsgrad"])
    # With no gradient, a step only decays the moments, so start from those that decay to the stored ones.
    moved.grad = torch.zeros_like(moved)
    adam.state[moved] = {"step": torch.tensor(saved["step"] - 1.0), "exp_avg": m / beta1, "exp_avg_sq": v / beta2}
    if settings["amsgrad"]:
        adam.state[moved]["max_exp_avg_sq"] = case.truth[f"{UP}::max_exp_avg_sq"].double()
    adam.step()
    row, *states = ckptsvc.stats(case.run, include=UP, sort="model").tensors
    assert row.update_ratio == pytest.approx(((moved.detach() - weight).norm() / weight.norm()).item(), rel=1e-5)
    assert {state.update_ratio for state in states} == {None}


def test_other_optimizers_have_no_update():
    assert {row.update_ratio for row in ckptsvc.stats(Case.named("z2-sgd").run).tensors} == {None}


def test_what_blew_up_comes_first_with_its_rank(copy_of, cli):
    case = copy_of("z3-fp32")
    spiked = plant_in_shard(case, "blocks.2.3.weight", 370, 50.0)
    plant_in_shard(case, f"{UP}::exp_avg", 1, math.nan)
    first, second, *_ = ckptsvc.stats(case.run).tensors
    assert (first.name, first.state, first.nan_count) == (UP, "exp_avg", 1)
    assert (second.name, second.peak_index, second.peak_rank) == ("blocks.2.3.weight", 370, rank_of(spiked))
    lines = cli("stats", case.run, "--top", 2).stdout.splitlines()
    assert [line.split()[:2] for line in lines[3:]] == [[UP, "exp_avg"], ["blocks.2.3.weight", "weight"]]
    norms = [row["norm"] for row in json.loads(cli("stats", case.run, "--sort", "norm", "--json").stdout)["tensors"]]
    assert norms[1:] == sorted(norms[1:], reverse=True)


def test_filters_apply_before_anything_is_read(tmp_path):
    write_intact_run(tmp_path, [{"wanted[0]": (100, 1000), "wanted0": (9,), "other": (900, 1000)}], 2, 2)
    checkpoint = ckptsvc.open(tmp_path)
    ckptsvc.stats(checkpoint, include="wanted0")  # imports read files too
    before = bytes_read()
    rows = ckptsvc.stats(checkpoint, include="wanted[0]", states="exp_avg").tensors
    assert 400_000 <= bytes_read() - before < 420_000
    assert [(row.name, row.state) for row in rows] == [("wanted[0]", "exp_avg")]


def test_a_tied_weight_answers_to_either_name():
    run = Case.named("z2-bf16-everything").run
    assert [row.name for row in ckptsvc.stats(run, include="head.*", states="weight").tensors] == ["head.weight"]


def test_figures_from_corrupt_bytes_say_so(copy_of, cli):
    case = copy_of("z2-aligned")
    path = plant_in_shard(case, f"{UP}::exp_avg", 3, 1.0, mend_checksum=False)
    outcome = cli("stats", case.run)
    assert outcome.status == 1
    assert f"{path} (rank {rank_of(path)}) is corrupt" in outcome.stderr


@pytest.mark.parametrize(
    ("options", "status", "cure"),
    [
        (["--include", "blocks"], 1, "must match the whole name"),
        (["--state", "momentum"], 1, "Choose from: weight, exp_avg, exp_avg_sq"),
        (["--top", "0"], 2, "from 1 up"),
        (["--jump", "3"], 2, "with --steps"),
        (["--steps", "5"], 2, "FIRST:LAST"),
        (["--steps", "9:"], 1, "The steps there are: 3"),
        (["--steps", ":", "--jump", "1"], 2, "above 1"),
        (["--steps", ":", "--include", "x"], 1, "must match the whole name"),
    ],
)
def test_bad_requests_say_what_to_do(options, status, cure, cli):
    outcome = cli("stats", Case.named("z2-aligned").run, *options)
    assert (outcome.status, outcome.stdout) == (status, "")
    assert cure in outcome.stderr


@pytest.mark.parametrize("command", [["verify"], ["stats"], ["stats", "--steps", ":"], ["diff"]])
def test_names_cannot_steer_the_terminal(command, tmp_path, cli):
    for step in (1, 2):
        write_run(
            tmp_path, [{"a\x1b[2J\n\u202e": (40,)}], 2, 3, step=step, seed=step
        )  # its second moments are negative
    other = [tmp_path / "global_step1"] if command == ["diff"] else []
    assert r"a\x1b[2J\n\u202e" in cli(*command, tmp_path, *other).stdout


@pytest.mark.parametrize("length", [1, 2, 37, 8192])
def test_small_tensors_that_are_measured_together_get_the_figures_of_each_alone(length, tmp_path):
    noise = torch.randn(length, generator=torch.Generator().manual_seed(length))
    kinds = [noise * scale + shift for scale in (1e-44, 1e-20, 0.01, 300, 5e37) for shift in (0, 1, -1e4)]
    kinds += [noise.sign(), noise.relu(), noise * 0, noise.bfloat16(), noise.half(), noise.log(), 1 / noise.relu()]
    kinds.append(torch.where(noise > 0, 3e38, -1e-44))
    tensors = {f"w{n}.{copy}": kind.clone() for n, kind in enumerate(kinds) for copy in range(4)}
    save_file(tensors, tmp_path / "model.safetensors")
    checkpoint = ckptsvc.open(tmp_path)
    for row in ckptsvc.stats(checkpoint).tensors:
        (alone,) = ckptsvc.stats(checkpoint, include=row.name).tensors
        alone.outlier = row.outlier
        assert repr(row) == repr(alone)
