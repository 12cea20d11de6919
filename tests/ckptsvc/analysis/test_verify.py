"""Damage planted in real checkpoints is found and located, and intact checkpoints give no findings."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file

import ckptsvc
from tests.support.cases import FIXTURES, Case, bits
from tests.support.planting import (
    READABLE,
    change_masters,
    flip_in_storage,
    plant,
    plant_in_shard,
    rank_of,
    write_intact_run,
)
from tests.support.synthetic import rewrite

UP = "blocks.0.1.weight"  # 29 by 13
NAN, INF = math.nan, math.inf


def faults(result):
    found = (finding for finding in result.findings if finding.severity == "fault")
    return [(f.code, f.parameter, f.state, f.count, f.first_index, f.rank, f.file) for f in found]


def write_steps(folder, steps):
    for step in steps:
        write_intact_run(folder, [{"a": (5, 3)}], 2, 3, step=step)


@pytest.mark.parametrize("name", READABLE)
def test_intact_checkpoints_pass(name):
    case = Case.named(name)
    result = ckptsvc.verify(case.run)
    assert (result.verdict, result.step) == ("intact", 3)
    lacking = [name for name in case.about.get("not_in_checkpoint", []) if "::" not in name]
    assert bool(result.findings) == bool(lacking or case.about.get("exclude_frozen"))
    assert result.checked_bytes + result.unchecked_bytes >= sum(t.numel() for t in case.truth.values()) // 2


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        ("z1-bf16-optimizer", UP),
        ("z2-twelve-ranks", UP),
        ("z2-round-robin", UP),
        ("z3-sub-groups", UP),
        ("ds0.8-z3", UP),
        ("pipe-z1", "3.up.weight"),
        ("z2-moe", "moe.deepspeed_moe.experts.deepspeed_experts.3.weight"),
        ("autotp-z2", "model.layers.1.mlp.down_proj.weight"),  # cut by columns
    ],
)
def test_each_planted_value_is_located(name, parameter, copy_of):
    case = copy_of(name)
    last = case.truth[parameter].numel() - 1
    planted = [
        ("nan", "weight", last, NAN),
        ("inf", "exp_avg", 14, -INF),
        ("negative_second_moment", "exp_avg_sq", last // 2, -1e-30),
    ]
    expected = []
    for code, state, index, value in planted:
        path = plant_in_shard(case, parameter if state == "weight" else f"{parameter}::{state}", index, value)
        expected.append((code, parameter, state, 1, index, rank_of(path), path.name))
    assert faults(ckptsvc.verify(case.run)) == expected


def test_counts_are_by_rank_and_add_up_over_blocks(tmp_path):
    write_intact_run(tmp_path, [{"big": (1200, 1000)}], 2, 3)
    for rank, places in enumerate([[7, 300_000, 599_999], [570_000]]):

        def change(saved, places=places):
            saved["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["exp_avg"][places] = NAN

        rewrite(tmp_path / f"global_step3/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", change)
    found = ckptsvc.verify(tmp_path).findings
    assert [(f.rank, f.count, f.first_index, f.first_position) for f in found] == [
        (0, 3, 7, [0, 7]),
        (1, 1, 1_170_000, [1170, 0]),
    ]


@pytest.mark.parametrize(("name", "factor"), [("z2-aligned", 1.01), ("z2-fp16", 1.002), ("z2-sgd", 1.000001)])
def test_a_master_that_differs_from_the_models_copy(name, factor, copy_of):
    case = copy_of(name)
    path = plant_in_shard(case, UP, 200, case.truth[UP].flatten()[200] * factor)
    assert faults(ckptsvc.verify(case.run)) == [("copy_mismatch", UP, "weight", 1, 200, rank_of(path), path.name)]


def test_a_nan_in_the_16_bit_copy_alone(copy_of):
    case = copy_of("z2-aligned")
    path = plant(case.step.glob("*model_states.pt"), case.truth[UP].flatten()[40:48].bfloat16(), NAN)
    assert faults(ckptsvc.verify(case.run)) == [("nan", UP, "working_copy", 1, 40, None, path.name)]


def test_replicas_that_disagree(copy_of):
    case = copy_of("autotp-z2")
    old = case.truth["model.norm.weight::exp_avg"][5]
    path = plant(case.step.glob("*mp_rank_01_optim_states.pt"), old, old * 2)
    expected = ("replica_mismatch", "model.norm.weight", "exp_avg", 1, 5, rank_of(path), path.name)
    assert faults(ckptsvc.verify(case.run)) == [expected]


def test_a_nan_in_a_replica_is_reported_as_nan(copy_of):
    case = copy_of("autotp-z2")
    path = plant(case.step.glob("*mp_rank_01_optim_states.pt"), case.truth["model.norm.weight::exp_avg"][5], NAN)
    assert faults(ckptsvc.verify(case.run)) == [("nan", "model.norm.weight", "exp_avg", 1, 5, rank_of(path), path.name)]


def test_a_finite_master_that_rounds_to_an_infinite_copy(tmp_path):
    write_intact_run(tmp_path, [{"a": (3,)}], 1, 2, values={"a": torch.tensor([1, 3.4e38, 2])})
    assert [fault[:5] for fault in faults(ckptsvc.verify(tmp_path))] == [("inf", "a", "working_copy", 1, 1)]


def test_many_findings_are_summed_by_file(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptsvc.analysis.value_checks._MAX_LISTED", 3)
    write_intact_run(tmp_path, [dict.fromkeys("abcde", (6,))], 2, 3)
    first, second = (change_masters(tmp_path, 3, rank, lambda flat: flat.fill_(NAN)).name for rank in (0, 1))
    result = ckptsvc.verify(tmp_path)
    assert faults(result)[2:] == [
        ("nan", "b", "weight", 3, 0, 0, first),
        ("nan", None, "weight", 12, None, 1, second),
        ("nan", None, "weight", 9, None, 0, first),
    ]
    assert "12 values of 4 more parameters (weight), from b on" in result.findings[3].message


@pytest.mark.parametrize(
    ("name", "file", "storage"),
    [
        ("z2-client-state", "mp_rank_00_model_states.pt", 1),
        ("ds0.8-z3", "zero_pp_rank_1_mp_rank_00_model_states.pt", -1),  # another rank's buffer
    ],
)
def test_a_flipped_bit_that_no_export_would_read(name, file, storage, copy_of):
    case = copy_of(name)
    flip_in_storage(case.step / file, storage)
    assert [(fault[0], fault[-1]) for fault in faults(ckptsvc.verify(case.run))] == [("checksum_mismatch", file)]


def test_a_nan_outside_the_catalog(tmp_path):
    client_state = {"history": [torch.tensor([1, NAN, NAN])], "bounds": torch.full((3,), INF)}
    write_intact_run(tmp_path, [{"a": (4,)}], 2, 2, client_state=client_state)
    path = tmp_path / "global_step3/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    rewrite(path, lambda saved: saved["optimizer_state_dict"].update(spare={"exp_avg_sq": torch.tensor([1.0, 2, -3])}))
    found = sorted(ckptsvc.verify(tmp_path).findings, key=lambda finding: finding.severity)
    assert [(f.severity, f.code, f.count, f.first_index, f.file) for f in found] == [
        ("fault", "negative_second_moment", 1, 2, path.name),
        ("warning", "nan", 2, 1, "mp_rank_00_model_states.pt"),
    ]
    assert "the entry history/0" in found[1].message


def test_a_stage_0_master_that_a_nan_leaves_without_its_name(copy_of):
    case = copy_of("pipe-z0-fp16")
    master = case.truth["3.bias"]
    path = plant(case.step.glob("mp_rank_*"), master, torch.full_like(master, NAN))
    assert [(f[0], f[3], f[-1]) for f in faults(ckptsvc.verify(case.run))] == [("nan", master.numel(), path.name)]


def test_a_cut_file_that_no_export_would_open(copy_of):
    case = copy_of("ds0.16-moe-z2")
    path = case.step / "expp_rank_1_mp_rank_00_optim_states.pt"
    path.write_bytes(path.read_bytes()[:300])
    assert [fault[-1] for fault in faults(ckptsvc.verify(case.run))] == [path.name]


def test_every_bad_checksum_is_reported_with_its_tensors(copy_of):
    case = copy_of("z3-fp32")
    first = plant_in_shard(case, f"{UP}::exp_avg", 0, 0.5, mend_checksum=False)
    second = plant_in_shard(case, UP, 376, 0.5, mend_checksum=False)
    found = ckptsvc.verify(case.run).findings
    assert [(f.code, f.state, f.rank, f.file) for f in found] == [
        ("checksum_mismatch", "exp_avg", rank_of(first), first.name),
        ("checksum_mismatch", "weight", rank_of(second), second.name),
    ]
    assert all(UP in finding.suspects for finding in found)


def test_a_checksum_over_one_tensor_names_it(copy_of):
    case = copy_of("z2-bf16-everything")
    row = case.truth["blocks.1.1.weight"][2].bfloat16()
    plant(case.step.glob("*model_states.pt"), row, row[0] * 2, mend_checksum=False)
    assert [fault[:3] for fault in faults(ckptsvc.verify(case.run))] == [
        ("checksum_mismatch", "blocks.1.1.weight", "weight")
    ]


@pytest.mark.parametrize(
    ("fixture", "run", "shards"),
    [("formats/native-1", "run", "*/rank-*"), ("checkpoints/dcp-fsdp2", "checkpoint", "*.distcp")],
)
def test_a_flipped_bit_in_the_other_formats(fixture, run, shards, tmp_path):
    case = Case(shutil.copytree(FIXTURES / fixture, tmp_path / "case"))
    key, value = max(
        ((k, v) for k, v in case.truth.items() if k.endswith("::exp_avg")), key=lambda kv: kv[1].count_nonzero()
    )
    sought = bits(value.flatten()[value.abs().argmax()])[2]
    (path,) = (path for path in (case.folder / run).glob(shards) if sought in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(sought, bytes([sought[0] ^ 1]) + sought[1:]))
    (finding,) = ckptsvc.verify(case.folder / run).findings
    assert (finding.code, finding.file) == ("checksum_mismatch", path.name)
    assert key.partition("::")[0] in finding.suspects


def test_a_step_that_does_not_open_lists_each_bad_shard(copy_of):
    case = copy_of("z2-twelve-ranks")
    gone, cut, empty = case.shard(3), case.shard(5), case.shard(10)
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:1000])
    empty.write_bytes(b"")
    result = ckptsvc.verify(case.run)
    assert (result.verdict, result.path, result.step) == ("faulty", str(case.step), 3)
    assert sorted((f.rank, f.file) for f in result.findings) == [(3, gone.name), (5, cut.name), (10, empty.name)]


def test_each_missing_shard_is_a_finding(copy_of):
    case = copy_of("z2-twelve-ranks")
    for rank in (1, 7, 8, 9, 10, 11):
        case.shard(rank).unlink()
    found = ckptsvc.verify(case.run).findings
    assert [(f.code, f.rank) for f in found] == [("shard_missing", rank) for rank in (1, 7, 8, 9, 10, 11)]


def test_the_file_of_a_finding_comes_from_the_error_and_not_from_its_text(copy_of):
    case = copy_of("z2-aligned")
    step = case.step.rename(case.run / "step (rank 7) copy")
    shard = step / "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert faults(ckptsvc.verify(step)) == [("lfs_pointer", None, None, None, None, 1, shard.name)]


def test_a_folder_is_never_given_as_the_file(copy_of):
    case = copy_of("z2-aligned")
    (model := case.step / "mp_rank_00_model_states.pt").unlink()
    (finding,) = ckptsvc.verify(case.run).findings
    assert (finding.code, finding.file in (None, model.name)) == ("shard_missing", True)


def test_a_shard_from_another_step_is_blamed(tmp_path):
    for step in (1, 2):
        write_intact_run(tmp_path, [{"a": (5, 3)}], 3, 3, step=step)
    name = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(tmp_path / "global_step1" / name, tmp_path / "global_step2" / name)
    assert faults(ckptsvc.verify(tmp_path)) == [("shard_mismatch", None, None, None, None, 1, name)]


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("tensors", [{}, {"lm_head.weight": torch.empty(0), "model.norm.weight": torch.ones(12)}])
def test_a_placeholder_file_beside_stage_3_is_a_warning(name, tensors, copy_of, cli):
    case = copy_of("hf-trainer-z3")
    (torch.save if name.endswith(".bin") else save_file)(tensors, case.run / name)
    assert [(f.severity, f.code, f.file) for f in ckptsvc.verify(case.run).findings] == [
        ("warning", "hollow_file", name)
    ]
    outcome = cli("verify", case.run)
    assert outcome.status == 0
    assert "real weights are in the shards" in outcome.stdout


def test_an_infinite_mask_is_no_fault_but_a_nan_in_a_buffer_is(tmp_path):
    buffers = {"mask": torch.tensor([0, -INF]), "running_var": torch.tensor([1, 1, NAN]).half()}
    write_intact_run(tmp_path, [{"a": (4,)}], 2, 2, buffers=buffers)
    found = ckptsvc.verify(tmp_path).findings
    assert [(f.severity, f.parameter, f.first_index) for f in found] == [
        ("warning", "mask", 1),
        ("fault", "running_var", 2),
    ]


def test_the_command_prints_the_place_and_exits_1(copy_of, cli):
    case = copy_of("z3-fp32")
    assert cli("verify", case.run).status == 0
    path = plant_in_shard(case, f"{UP}::exp_avg", 376, NAN)
    outcome = cli("verify", case.run)
    assert outcome.status == 1
    expected = ["fault", "nan", UP, "exp_avg", "1", "376", "[28,", "12]", str(rank_of(path)), path.name]
    assert expected in [line.split() for line in outcome.stdout.splitlines()]
    as_json = cli("verify", case.run, "--json")
    assert (as_json.status, json.loads(as_json.stdout)["findings"][0]["first_position"]) == (1, [28, 12])


def test_all_names_the_last_intact_step(tmp_path, cli):
    write_steps(tmp_path, [8, 9, 10, 11])
    shard = change_masters(tmp_path, 10, 1, lambda flat: flat.fill_(NAN)).name
    (tmp_path / "global_step11" / shard).unlink()
    result = ckptsvc.verify_run(tmp_path)
    assert [(step.step, step.verdict) for step in result.steps] == [
        (8, "intact"),
        (9, "intact"),
        (10, "faulty"),
        (11, "faulty"),
    ]
    assert faults(result.steps[2]) == [("nan", "a", "weight", 7, 8, 1, shard)]  # and not the padding
    outcome = cli("verify", tmp_path, "--all")
    assert outcome.status == 1
    assert f"Last intact step: {tmp_path / 'global_step9'} (step 9)" in outcome.stdout


def test_all_skips_what_the_trainer_deletes_meanwhile(tmp_path):
    write_steps(tmp_path, [1, 2, 3, 4])

    def prune(*_):
        shutil.rmtree(tmp_path / "global_step2", ignore_errors=True)
        for half_way in (tmp_path / "global_step3").glob("*rank_1*"):
            half_way.unlink()

    result = ckptsvc.verify_run(tmp_path, progress=prune)
    assert [step.verdict for step in result.steps] == ["intact", "skipped", "skipped", "intact"]
    assert (result.verdict, result.last_intact_step) == ("intact", 4)


def test_all_skips_a_step_whose_subfolders_are_being_deleted(tmp_path):
    (universal,) = Case.named("universal-z1").run.glob("*_universal/")
    for step in (1, 2):
        shutil.copytree(universal, tmp_path / f"global_step{step}")
    doomed = tmp_path / "global_step2/zero" / UP / "exp_avg.pt"
    result = ckptsvc.verify_run(tmp_path, progress=lambda *_: doomed.write_bytes(b""))
    assert [step.verdict for step in result.steps] == ["intact", "skipped"]


def test_all_reports_a_save_that_left_only_its_folder(tmp_path):
    write_steps(tmp_path, [1])
    (tmp_path / "global_step2").mkdir()
    run = ckptsvc.verify_run(tmp_path)
    assert (run.last_intact_step, [(f.severity, f.code) for f in run.findings]) == (1, [("warning", "step_empty")])


def test_verify_and_stats_take_a_step_in_the_same_ways(tmp_path):
    write_steps(tmp_path, [1, 2])
    opened = ckptsvc.open(tmp_path, step=1)
    for analyse in (ckptsvc.verify, ckptsvc.stats):
        assert analyse(opened) == analyse(tmp_path, step=1) == analyse(tmp_path, tag="global_step1")
        with pytest.raises(ckptsvc.UsageError, match="open already"):
            analyse(opened, step=2)


def test_a_latest_that_names_no_step_is_a_fault_of_the_run(tmp_path):
    write_steps(tmp_path, [1])
    (tmp_path / "latest").write_text("global_step2")
    run = ckptsvc.verify_run(tmp_path)
    assert (run.verdict, run.last_intact_step, [f.file for f in run.findings]) == ("faulty", 1, ["latest"])
    assert [f.code for f in ckptsvc.verify(tmp_path).findings] == ["latest_dangling"]


def test_what_cannot_be_read_is_never_called_intact(cli, tmp_path):
    old = Case.named("ds0.4-z2").run
    assert cli("verify", old).status == 1
    assert ckptsvc.verify_run(old).verdict == "unverified"
    assert "holds no checkpoint" in cli("verify", tmp_path, "--all").stderr
    assert cli("verify", old, "--all", "--step", 3).status == 2


def test_packed_codes_whose_bits_spell_a_nan_are_no_fault():
    source = FIXTURES / "faults" / "qlora-bf16-storage" / "checkpoint"
    assert any(tensor.isnan().any() for tensor in ckptsvc.open(source).state_dict().values())
    assert list(ckptsvc.verify(source).findings) == []
