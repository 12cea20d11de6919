"""What reshard writes, prints and refuses. test_resuming.py has DeepSpeed load it."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ckptsvc
from ckptsvc import reshard
from ckptsvc.formats.torchfile import writing
from tests.support.cases import FIXTURES, Case, assert_export_is, assert_same_tensors, load_export, tree, write_json
from tests.support.processes import run_command
from tests.support.synthetic import rewrite, write_run

SOURCES = [
    *("z0-bf16", "z1-frozen", "z1-bf16-optimizer", "z2-aligned", "z2-round-robin", "z2-legacy-container", "z2-sgd"),
    *("z3-bf16-everything", "z3-amsgrad", "z3-lora", "ds0.8-z2", "lightning-z2", "muon-z2", "universal-z3"),
]


@pytest.fixture
def config(tmp_path):
    return lambda content: write_json(tmp_path / "ds.json", content)


def loaded(run, pattern):
    return torch.load(sorted(run.glob(f"*/{pattern}"))[0], weights_only=False, mmap=True)


@pytest.mark.parametrize(("world_size", "stage"), [(1, 1), (7, 2), (5, 3)])
@pytest.mark.parametrize("name", SOURCES)
def test_every_value_is_kept(name, world_size, stage, tmp_path, out):
    case = Case.named(name)
    reshard(case.run, tmp_path / "run", world_size=world_size, stage=stage, fsync=False)
    assert all(zipfile.ZipFile(path).testzip() is None for path in (tmp_path / "run").glob("*/*.pt"))
    assert ckptsvc.convert(tmp_path / "run", out, optimizer=True, fsync=False).unchecked_bytes == 0
    assert_export_is(out, case.truth)
    before, after = (ckptsvc.open(run).summary() for run in (case.run, tmp_path / "run"))
    assert (after.world_size, after.stage, after.step) == (world_size, stage, before.step)
    assert [group.hyperparameters for group in after.groups] == [group.hyperparameters for group in before.groups]


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_own_converter_reads_it(stage, out):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    case = Case.named("z3-bf16-everything")
    reshard(case.run, out, world_size=4, stage=stage)
    found = get_fp32_state_dict_from_zero_checkpoint(out)
    assert_same_tensors({name: found[name].to(value.dtype) for name, value in case.weights.items()}, case.weights)


def test_blocks_on_several_threads_and_wide_zip_fields(tmp_path, out, monkeypatch):
    truth = write_run(tmp_path / "source", [{"large": (1001, 999), "small": (3,)}], 3, 3)
    monkeypatch.setattr(writing, "_ZIP64_FROM", 1 << 20)
    reshard(tmp_path / "source", out, world_size=2, stage=2)
    for path in out.glob("*/*.pt"):
        assert zipfile.ZipFile(path).testzip() is None
    (master,) = loaded(out, "*rank_0_*optim_states.pt")["optimizer_state_dict"]["single_partition_of_fp32_groups"]
    assert torch.equal(master, truth["large"].flatten()[: len(master)])
    ckptsvc.convert(out, tmp_path / "export", optimizer=True)
    assert_export_is(tmp_path / "export", truth)


def test_the_runtimes_scheduler_scale_and_client_state(out, tmp_path):
    from ckptsvc.formats import read_extras

    source = FIXTURES / "formats" / "native-1"
    report = reshard(source / "run", out, world_size=3, stage=2)
    assert "unused.weight, which starts from zero" in report.warnings[1]
    ckptsvc.convert(out, tmp_path / "export", optimizer=True)
    truth = load_file(source / "truth.safetensors")
    for name in ("unused.weight", "unused.bias"):
        truth |= {f"{name}::{state}": torch.zeros_like(truth[name]) for state in ("exp_avg", "exp_avg_sq")}
    assert_export_is(tmp_path / "export", {key: value for key, value in truth.items() if not key.startswith("empty::")})
    checkpoint = ckptsvc.open(source / "run")
    extras = read_extras(checkpoint._store, checkpoint._catalog)
    model = loaded(out, "mp_rank_00_model_states.pt")
    assert model["lr_scheduler"] == extras.scheduler
    assert extras.client_state
    assert extras.client_state.keys() <= model.keys()
    scaler = loaded(out, "*optim_states.pt")["optimizer_state_dict"]["loss_scaler"]
    assert (scaler.cur_scale, scaler.scale_window) == (extras.loss_scaler["scale"], 2)
    assert scaler.cur_iter - scaler.last_overflow_iter - 1 == extras.loss_scaler["clean_steps"]


def test_plain_values_are_pickled_as_they_are():
    import pickle

    from ckptsvc.formats.torchfile.pickling import dumps

    looped = [1.5, -(2**31), 2**31, -(2**3000), "é\ud800", b"\xff", (), {(1, None): True}, np.float32(2)]
    looped.append(looped)
    found = pickle.loads(dumps(looped, lambda _: None))
    assert found[:-1] == looped[:-1]
    assert found[-1] is found
    ring, later = ([],), ["later"]
    ring[0].append(ring)
    found = pickle.loads(dumps([ring, later, later, ring], lambda _: None))
    assert (found[1], found[2], found[3][0]) == (later, later, found[0][0])


@pytest.mark.parametrize(("world_size", "batch", "warns"), [(1, (2, 3, 6), 0), (2, (1, 3, 6), 0), (4, (2, 1, 8), 1)])
def test_the_settings_keep_the_global_batch(world_size, batch, warns, cli, out):
    outcome = cli("reshard", Case.named("hf-trainer-z3").run, out, "--world-size", world_size, "--json")
    settings = json.loads(outcome.stdout)["settings"]
    keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")
    assert tuple(settings[key] for key in keys) == batch
    assert outcome.stderr.count("global batch size") == warns
    assert json.loads((out / "trainer_state.json").read_text())["train_batch_size"] == batch[0]
    random_states = ["rng_state.pth"] if world_size == 1 else [f"rng_state_{rank}.pth" for rank in range(world_size)]
    assert sorted(path.name for path in out.glob("rng_*")) == random_states
    assert (out / "scheduler.pt").read_bytes() == (Case.named("hf-trainer-z3").run / "scheduler.pt").read_bytes()


def test_ranks_that_share_a_sequence_count_once_for_the_batch(out):
    run = Case.named("ds0.18-ulysses-z3").run  # four ranks in pairs, with two samples for each pair
    with pytest.raises(ckptsvc.UsageError, match="sequence_parallel_size of 2"):
        reshard(run, out, world_size=3)
    settings = reshard(run, out, world_size=2).settings
    assert (settings["gradient_accumulation_steps"], settings["train_batch_size"]) == (2, 4)


def test_only_the_trainers_copy_of_the_weights_stays_behind(copy_of, out):
    case = copy_of("hf-trainer-z3")
    for name in ("ema.safetensors", "model-00001-of-00002.safetensors", "pytorch_model.bin"):
        (case.run / name).write_bytes(b"weights")
    (case.run / "reference").mkdir()
    report = reshard(case.step, out, world_size=2)
    assert [name for name in report.files if name.endswith((".safetensors", "model.bin"))] == ["ema.safetensors"]
    assert any("not copied: reference" in note for note in report.notes)


def test_more_ranks_than_open_files(tmp_path, out):
    case = Case.named("z3-bf16-everything")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"
    for source, target, ranks in [(case.run, tmp_path / "wide", 70), (tmp_path / "wide", tmp_path / "narrow", 2)]:
        assert run_command("reshard", source, target, "--world-size", ranks, "--no-fsync", before=limit).returncode == 0
    ckptsvc.convert(tmp_path / "narrow", out, optimizer=True)
    assert_export_is(out, case.truth)


@pytest.mark.parametrize(("order", "complaint"), [("bac", None), ("bca", "does not follow the model's order")])
def test_the_order_that_stage_3_lost_by_keeping_a_parameter_in_fp32(order, complaint, tmp_path, out):
    def keep_b(tree):
        tree["module"] = {
            name: torch.empty(0, dtype=torch.float32 if name == "b" else torch.bfloat16) for name in order
        }

    write_run(tmp_path / "run", [dict.fromkeys("acb", (3,))], 1, 3)
    rewrite(tmp_path / "run/global_step3/zero_pp_rank_0_mp_rank_00_model_states.pt", keep_b)
    if complaint:
        with pytest.raises(ckptsvc.ExportRefused, match=complaint):
            reshard(tmp_path / "run", out, world_size=2, stage=2)
    else:
        assert any("kept b in fp32" in text for text in reshard(tmp_path / "run", out, world_size=2, stage=2).warnings)
        assert list(loaded(out, "*model_states.pt")["param_shapes"][0]) == list(order)


def test_the_sources_own_settings_are_printed(cli, out):
    lines = cli("reshard", Case.named("z2-round-robin").run, out, "--world-size", 2).stdout.splitlines()
    assert ["zero_optimization.round_robin_gradients", "true"] in [line.split() for line in lines]
    assert not any("parameter_alignment" in line for line in lines)  # which older releases would reject


def test_a_trainers_config_with_auto_values(config, out):
    case = Case.named("hf-trainer-lora-z3")
    given = case.about["ds_config"] | {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    report = reshard(case.run, out, world_size=4, ds_config=config(given))
    assert (report.stage, report.settings["bf16.enabled"], report.settings["train_batch_size"]) == (3, True, 4)
    assert "load_module_strict=False" in report.warnings[-1]
    assert {"adapter_config.json", "training_args.bin"} <= report.files.keys()
    assert "adapter_model.safetensors" not in report.files


def test_frozen_weights_that_only_the_checkpoint_has_are_not_dropped_for_stage_3(tmp_path, out):
    write_run(tmp_path / "run", [{"w": (4,)}], 1, 2, frozen={"base": (3,)})
    path = tmp_path / "run/global_step3/mp_rank_00_model_states.pt"
    rewrite(path, lambda tree: tree["module"].update(mask=torch.eye(2).to_sparse()))
    with pytest.raises(ckptsvc.ExportRefused, match=r"holds others \(base\)"):
        reshard(tmp_path / "run", out, world_size=2, stage=3)


def test_missing_hyperparameters_come_from_the_config(config, out):
    run = Case.named("z2-elastic").run
    with pytest.raises(ckptsvc.ExportRefused, match="ds_config"):
        reshard(run, out, world_size=2)
    params = {"lr": 0.5, "betas": [0.8, 0.9], "eps": 1e-6, "weight_decay": 0}
    given = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW", "params": params}}
    reshard(run, out, world_size=2, ds_config=config(given))
    assert ckptsvc.open(out).summary().groups[0].hyperparameters == params | {"bias_correction": True}


@pytest.mark.parametrize(
    ("given", "options", "complaint"),
    [
        ({"zero_optimization": {"stage": 2}}, ["--stage", 3], "agree"),
        ({"zero_optimization": {"stage": 0}}, [], "not stage 0"),
        ({}, [], "no zero_optimization.stage"),
        ({"zero_optimization": {"stage": 3, "sub_group_size": "big"}}, [], "whole number"),
        ({"zero_optimization": {"stage": 2, "round_robin_gradients": "no"}}, [], "true or false"),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}, [], "NVMe"),
        ('{"stage" 2}', [], "line 1"),
        ({"zero_optimization": {"stage": 2}}, ["--world-size", 0], "from 1"),
    ],
)
def test_wrong_usage(given, options, complaint, config, cli, out):
    outcome = cli("reshard", Case.named("z1-fp32").run, out, "--world-size", 2, "--ds-config", config(given), *options)
    assert (outcome.status, out.exists()) == (2, False)
    assert complaint in outcome.stderr


@pytest.mark.parametrize("options", [{"to": "dcp"}, {"to": "dcp", "world_size": 4}, {"world_size": 2, "stage": 2}])
def test_a_state_dict_that_renames_its_parameters(options, tmp_path, out):
    case = Case(FIXTURES / "faults" / "value-head-z3")
    reshard(case.run, tmp_path / "run", **options)
    ckptsvc.convert(tmp_path / "run", out, optimizer=True)
    ckptsvc.convert(case.run, tmp_path / "direct", optimizer=True)
    assert_same_tensors(load_export(out), case.weights)
    assert_same_tensors(load_export(out, "optimizer"), load_export(tmp_path / "direct", "optimizer"))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("world_size", [None, 3])
@pytest.mark.parametrize("name", ["z3-bf16-everything", "z2-sgd", "z3-amsgrad", "z3-lora", "ds0.8-z2", "pipe-z1"])
def test_torch_reads_every_value_of_a_dcp_output(name, world_size, tmp_path, out, monkeypatch):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    monkeypatch.setattr("ckptsvc.formats.dcp.writing.files._CHUNK_BYTES", 500)
    monkeypatch.setattr("ckptsvc.formats.dcp.writing.files._FILE_BYTES", 50_000)
    case = Case.named(name)
    reshard(case.run, out, to="dcp", world_size=world_size, fsync=False)
    dcp_to_torch_save(out, tmp_path / "joined.pt")
    joined = torch.load(tmp_path / "joined.pt")
    states = joined["optimizer"]["state"]
    found = joined["model"] | {f"{key}::{state}": value for key in states for state, value in states[key].items()}
    found = {key: value.to(case.truth[key].dtype) for key, value in found.items() if not key.endswith("::step")}
    assert found.keys() > case.weights.keys()
    assert_same_tensors(found, {key: case.truth[key] for key in found})
    assert ckptsvc.verify(out).verdict == "intact"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_order_that_is_not_the_models_is_kept_and_named(tmp_path, out):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    state = get_state_dict(model, torch.optim.AdamW(list(model.parameters())[::-1]))
    dcp.save(dict(zip(("model", "optimizer"), state, strict=True)), checkpoint_id=tmp_path / "run")
    assert any(
        "saved order: group 0 has 1.bias" in w for w in reshard(tmp_path / "run", out, world_size=2, stage=3).warnings
    )
    written = loaded(out, "*model_states.pt")
    assert list(written["param_shapes"][0]) == ["1.bias", "1.weight", "0.bias", "0.weight"]
    assert torch.equal(written["module"]["1.running_var"], torch.ones(2))
    ckptsvc.convert(tmp_path / "run", tmp_path / "export", optimizer=True)
    reshard(tmp_path / "export", tmp_path / "again", world_size=2, stage=2)
    assert list(loaded(tmp_path / "again", "*model_states.pt")["param_shapes"][0]) == list(
        dict(model.named_parameters())
    )


def test_one_group_is_refused_where_the_models_order_is_not_known(config, tmp_path, out):
    run = shutil.copytree(FIXTURES / "trainers/hf-trainer-fsdp2-full/checkpoint", tmp_path / "run")
    next(run.rglob("config.json")).unlink()
    with pytest.raises(ckptsvc.ExportRefused, match="Remove `optimizer`"):
        reshard(run, out, world_size=2, ds_config=config({"zero_optimization": {"stage": 2}, "optimizer": {}}))


def test_an_export_whose_tied_copy_was_changed_is_refused(tmp_path, out):
    ckptsvc.convert(Case.named("hf-trainer-z3").run, export := tmp_path / "export", optimizer=True)
    data, head = (export / "model.safetensors").read_bytes(), load_export(export)["lm_head.weight"].numpy().tobytes()
    (export / "model.safetensors").write_bytes(data.replace(head, bytes(len(head)), 1))
    with pytest.raises(ckptsvc.ExportRefused, match="values differ"):
        reshard(export, out, to="dcp")


def test_a_job_replaces_what_its_own_killed_attempt_published(out):
    from ckptsvc.export.destination import EmptyFolder
    from ckptsvc.export.write import WriteOptions
    from ckptsvc.reshard_options import ReshardOptions
    from ckptsvc.resharding import write_resharded

    source = ckptsvc.open(reshard(Case.named("z1-fp32").run, out, world_size=2).source)
    before, to = tree(out), EmptyFolder(str(out), is_jobs_own=True)
    write_resharded(source._store, source._source, ReshardOptions(world_size=2), to, WriteOptions(may_be_retry=True))
    assert tree(out) == before


def test_expert_layers_go_to_dcp_alone(out, tmp_path):
    case = Case.named("z2-moe")
    with pytest.raises(ckptsvc.ExportRefused, match=r"expert layers.*dcp"):
        reshard(case.run, out, world_size=2)
    reshard(case.run, out, to="dcp")
    ckptsvc.convert(out, tmp_path / "export", optimizer=True)
    assert_export_is(tmp_path / "export", case.truth)


def test_nothing_is_ever_replaced(copy_of, out):
    case = copy_of("z1-fp32")
    reshard(case.run, out, world_size=2)
    before = tree(case.folder.parent)
    for target in (out, out / "latest", case.run, case.step / "inside"):
        with pytest.raises(ckptsvc.OutputError):
            reshard(case.run, target, world_size=3)
    assert tree(case.folder.parent) == before


@pytest.mark.parametrize("victim", ["state", "client"])
def test_a_corrupt_source_leaves_nothing(victim, tmp_path, out):
    client = torch.arange(99.0)
    truth = write_run(tmp_path / "source", [{"w": (50,)}], 1, 2, client_state={"mine": client})
    wanted = (client if victim == "client" else truth["w::exp_avg"]).numpy().tobytes()
    for path in (tmp_path / "source").glob("*/*.pt"):
        path.write_bytes(path.read_bytes().replace(wanted, wanted[:-1] + b"\x01"))
    with pytest.raises(ckptsvc.DamagedCheckpoint, match="checksum"):
        reshard(tmp_path / "source", out, world_size=2)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
