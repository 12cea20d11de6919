"""A wrapper's `state_dict` may rename its parameters, while DeepSpeed lists them under their live names."""

import pytest
import torch

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_export_is, load_export
from tests.support.synthetic import rewrite, write_run

LIVE = [{"base.a.weight": (4, 3), "base.b.weight": (4, 3), "base.a.norm": (3,), "base.b.norm": (3,), "head.w": (2,)}]
ONES = {"base.a.norm": torch.ones(3), "base.b.norm": torch.ones(3)}


def renamed_run(folder, stage, rename, change=lambda module: None):
    buffers = {"base.seen": torch.tensor([7])}
    truth = write_run(folder, LIVE, 2, stage, frozen={"base.embed": (5, 3)}, buffers=buffers, values=ONES)

    def edit(tree):
        tree["module"] = {rename(name): value for name, value in tree["module"].items()}
        change(tree["module"])

    for path in folder.glob("*/*model_states.pt"):
        rewrite(path, edit)
    return {rename(name): value for name, value in truth.items()}


def test_a_value_head_in_stage_3(out):
    case = Case(FIXTURES / "faults" / "value-head-z3")
    assert ckptsvc.convert(case.run, out, optimizer=True).warnings == []
    assert_export_is(out, case.truth)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("prefix", ["", "model.", "outer.base."])
def test_a_prefix_that_is_dropped_replaced_or_added(prefix, stage, tmp_path, out):
    truth = renamed_run(tmp_path / "run", stage, lambda name: name.replace("base.", prefix))
    assert ckptsvc.convert(tmp_path / "run", out, optimizer=True).warnings == []
    assert_export_is(out, truth)
    assert ckptsvc.open(tmp_path / "run").describe(f"{prefix}seen").kind == "buffer"


def test_any_other_renaming_is_proved_by_the_values(tmp_path, out):
    truth = renamed_run(tmp_path / "run", 2, lambda name: name.replace("weight", "kernel"))
    ckptsvc.convert(tmp_path / "run", out, optimizer=True)
    assert_export_is(out, truth)


def test_stage_3_has_no_values_to_prove_it_by(tmp_path, refusal):
    renamed_run(tmp_path / "run", 3, lambda name: name.replace("weight", "kernel"))
    assert "may have renamed" in refusal(tmp_path / "run")


def test_stage_3_does_not_choose_between_two_copies(tmp_path, refusal):
    def add_ema(module):
        module.update({f"ema.{name}": value.clone() for name, value in module.items()})

    renamed_run(tmp_path / "run", 3, lambda name: name.removeprefix("base."), add_ema)
    assert "may have renamed" in refusal(tmp_path / "run")


def test_a_state_dict_with_other_values_is_not_taken_for_a_renaming(tmp_path, out):
    def average(module):
        module["a.weight"] = module["a.weight"] * 0.99

    truth = renamed_run(tmp_path / "run", 2, lambda name: name.removeprefix("base."), average)
    assert "base.a.weight" in ckptsvc.convert(tmp_path / "run", out).warnings[0]
    assert torch.equal(load_export(out)["base.a.weight"], truth["a.weight"])
    assert not torch.equal(load_export(out)["a.weight"], truth["a.weight"])
