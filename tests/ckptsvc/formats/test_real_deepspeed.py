"""Cases beyond the fixtures, which DeepSpeed from PyPI writes while the tests run."""

import json
import shutil

import pytest

import ckptsvc
from tests.support.cases import Case, assert_export_is, assert_same_tensors, load_export
from tests.support.deepspeed_writer import launch

EXACT = {
    "z0-fp32-groups": {"stage": 0, "groups": 1, "has": ["tied"]},
    "z0-fp16-frozen": {"stage": 0, "dtype": "fp16", "groups": 1, "has": ["frozen", "tied"]},
    "z0-reversed": {"stage": 0, "dtype": "bf16", "reversed": 1},
    "z0-norms-still-alike": {"stage": 0, "dtype": "bf16", "groups": 1, "lr": 1e-6},
    "z0-flat": {"stage": 0, "dtype": "fp16", "groups": 1, "optimizer": "fused", "has": ["frozen", "tied"]},
    "z1-empty": {"stage": 1, "dtype": "bf16", "has": ["empty", "frozen_embedding", "tied"]},
    "z2-empty": {"stage": 2, "has": ["empty", "repeated_module"], "optimizer": "NAdam"},
    "z2-aligned-round-robin": {
        "stage": 2,
        "dtype": "bf16",
        "groups": 1,
        "zero": {"parameter_alignment": True, "round_robin_gradients": True},
    },
    "z3-fp32-parameter": {"stage": 3, "dtype": "bf16", "has": ["fp32_temperature"]},
    "z2-16-bit-masters": {
        "stage": 2,
        "dtype": "bf16",
        "bf16": {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True},
    },
    "z2-wrapper": {"stage": 2, "dtype": "bf16", "has": ["wrapper"], "optimizer": "RMSprop"},
    "z2-no-step": {"stage": 2, "dtype": "bf16", "steps": 0},
    "z3-repeated-module": {"stage": 3, "dtype": "bf16", "has": ["repeated_module", "frozen_embedding", "tied"]},
    "z3-fp32-groups": {"stage": 3, "groups": 1, "has": ["wrapper", "frozen"], "zero": {"sub_group_size": 50}},
}
OTHERS = {
    "z0-doubt": {"stage": 0, "has": ["frozen"]},
    "z0-doubt-bf16": {"stage": 0, "dtype": "bf16", "has": ["frozen"], "lr": 1e-6, "reversed": 1},
    "sgd": {"stage": 2, "optimizer": "SGD", "lr": 5.0, "also_save": [1]},
    "adam": {"stage": 2, "dtype": "bf16", "also_save": [1]},
    "adam-other-seed": {"stage": 2, "dtype": "bf16", "seed": 1},
    "tied-block": {"layout": "pipeline", "stage": 1, "stages": 3, "dtype": "bf16", "tied_block": 1, "lr": 1e-5},
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    launch(folder, EXACT | OTHERS, world_size=3, timeout=280)
    return lambda name: Case(folder / name)


@pytest.mark.parametrize("name", EXACT)
def test_converts_bit_for_bit(name, written, out):
    report = ckptsvc.convert(written(name).run, out, optimizer=True, fsync=False)
    assert_export_is(out, written(name).truth)
    assert report.warnings == []


def test_a_frozen_layer_is_not_taken_for_the_tied_module_that_it_resembles(written, out):
    (warning,) = ckptsvc.convert(written("tied-block").run, out, optimizer=True).warnings
    assert_export_is(out, written("tied-block").truth)
    assert "copies of tied_modules.block.1.bias differ" in warning


def test_single_values_of_the_state_are_kept(written, out):
    ckptsvc.convert(written("z2-empty").run, out, optimizer=True)
    scalars = json.loads((out / "optimizer.json").read_text())["parameters"]["temperature"]["scalars"]
    assert scalars["step"] == 2
    assert scalars["mu_product"] == pytest.approx(0.45**2, rel=1e-2)


def test_a_parameter_that_stage_3_kept_in_fp32_is_not_narrowed(written, out):
    case = written("z3-fp32-parameter")
    ckptsvc.convert(case.run, out, dtype="bf16")
    kept = ("temperature", "turned", "positions")
    assert_same_tensors(load_export(out), {n: w if n in kept else w.bfloat16() for n, w in case.weights.items()})


def test_16_bit_masters_are_reported(written, out):
    assert "embed.weight" in ckptsvc.convert(written("z2-16-bit-masters").run, out).from_16_bit


def test_stage_0_in_doubt_refuses_the_optimizer_but_gives_the_weights(written, refusal, out):
    case = written("z0-doubt")
    assert "no names" in refusal(case.run, "--optimizer")
    ckptsvc.convert(case.run, out)
    assert_same_tensors(load_export(out), case.weights)


def test_stage_0_masters_in_doubt_give_way_to_the_models_weights(written, refusal, out):
    case = written("z0-doubt-bf16")
    assert "no names" in refusal(case.run, "--optimizer")
    report = ckptsvc.convert(case.run, out)
    assert "could not be told apart" in report.warnings[0]
    assert "blocks.0.0.weight" in report.from_16_bit
    rounded = {name: case.weights[name].bfloat16().float() for name in report.from_16_bit}
    assert_same_tensors(load_export(out), case.weights | rounded)


@pytest.mark.parametrize(
    ("target", "source", "tag"),
    [("adam", "adam", "global_step1"), ("sgd", "sgd", "global_step1"), ("adam", "adam-other-seed", "global_step2")],
    ids=["another step", "another step with no counter", "another run at the same step"],
)
def test_a_foreign_shard_is_named(target, source, tag, written, tmp_path, refusal):
    case = Case(shutil.copytree(written(target).folder, tmp_path / "case"))
    shutil.copy(written(source).run / tag / case.shard(1).name, case.shard(1))
    assert refusal(case.run).startswith(f"error: {case.shard(1)} (rank 1) is from another step or run")


def test_a_model_file_from_another_step_is_refused(written, tmp_path, refusal):
    case = Case(shutil.copytree(written("adam").folder, tmp_path / "case"))
    shutil.copy(case.run / "global_step1" / "mp_rank_00_model_states.pt", case.step)
    assert "mp_rank_00_model_states.pt" in refusal(case.run)
