"""PyTorch's distributed checkpoints. test_fixtures.py converts those of real FSDP2 runs bit for bit."""

import json
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_export_is, assert_same_tensors, load_export

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def trained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.fixture
def saved(tmp_path):
    def save(value, **options):
        dcp.save(value, checkpoint_id=tmp_path / "saved", **options)
        return tmp_path / "saved"

    return save


def test_groups_steps_and_ties(out):
    report = ckptsvc.convert(Case.named("dcp-fsdp2").run, out, optimizer=True, tied="once")
    described = json.loads((out / "optimizer.json").read_text())
    assert [(group["hyperparameters"]["weight_decay"], group["step"]) for group in described["groups"]] == [
        (0.1, 3),
        (0.0, 3),
    ]
    assert report.step == 3
    assert "head.weight" not in load_export(out)


@pytest.mark.parametrize(
    "inside", ["", "checkpoint-3", "checkpoint-3/optimizer_0", "checkpoint-3/pytorch_model_fsdp_0"]
)
def test_accelerates_two_folders_are_one_step(inside, out):
    case = Case.named("dcp-tp-accelerate")
    ckptsvc.convert(case.run / inside, out, optimizer=True)
    assert_export_is(out, case.truth)


@pytest.mark.parametrize(
    ("lost", "complaint"), [(".metadata", "hidden files"), ("__1_0.distcp", "__1_0.distcp (rank 1) is missing")]
)
def test_a_lost_file_is_named(lost, complaint, copy_of, refusal):
    case = copy_of("dcp-fsdp2")
    (case.run / lost).unlink()
    assert complaint in refusal(case.run)


@pytest.mark.parametrize("name", [".metadata", "__2_0.distcp"])
def test_a_cut_file_is_named(name, copy_of, refusal):
    case = copy_of("dcp-fsdp2")
    os.truncate(case.run / name, (case.run / name).stat().st_size - 100)
    assert refusal(case.run).startswith(f"error: {case.run / name}")


def test_a_flipped_bit_fails_its_checksum(copy_of, refusal):
    case = copy_of("dcp-fsdp2")
    path = case.run / "__1_0.distcp"
    data = bytearray(path.read_bytes())
    data[data.index(case.truth["blocks.2.1.weight"][12].numpy().tobytes())] ^= 1
    path.write_bytes(data)
    assert "checksum" in refusal(case.run)


def test_nodes_folders_are_put_together(copy_of, tmp_path, out):
    case = copy_of("dcp-fsdp2")
    (tmp_path / "node").mkdir()
    (case.run / "__2_0.distcp").rename(tmp_path / "node" / "__2_0.distcp")
    ckptsvc.convert(case.run, out, optimizer=True, shard_dirs=[tmp_path / "node"])
    assert_export_is(out, case.truth)


def test_metadata_is_never_run_and_never_leads_elsewhere(copy_of, refusal, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    case = copy_of("dcp-fsdp2")
    metadata = pickle.loads((case.run / ".metadata").read_bytes())
    metadata.storage_meta = Trap()
    (case.run / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "gain" in ckptsvc.open(case.run)
    assert not (tmp_path / "sprung").exists()
    next(iter(metadata.storage_data.values())).relative_path = "../checkpoint/__0_0.distcp"
    (case.run / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "not laid out as PyTorch writes it" in refusal(case.run)


def test_a_bare_state_dict(trained, saved, out):
    weights = trained[0].state_dict() | {"empty": torch.zeros(0, 3), "count": torch.tensor([1, 2])}
    ckptsvc.convert(saved(weights), out)
    assert_same_tensors(load_export(out), weights)


def test_other_tensors_are_named_when_they_are_left_out(trained, saved, out):
    model, optimizer = trained
    average = {name: value * 2 for name, value in model.state_dict().items()}
    folder = saved({"ema": average, "model": model.state_dict(), "opt": optimizer.state_dict(), "step": 40})
    report = ckptsvc.convert(folder, out, optimizer=True)
    assert_same_tensors(load_export(out), model.state_dict())
    assert torch.equal(load_export(out, "optimizer")["1.bias.exp_avg"], optimizer.state[model[1].bias]["exp_avg"])
    assert report.step == 40
    assert "ema.0.weight" in report.warnings[0]


def test_two_models_keep_their_full_names(trained, saved, out):
    ckptsvc.convert(saved({"generator": trained[0].state_dict(), "critic": trained[0].state_dict()}), out)
    assert {"generator.0.weight", "critic.0.weight"} <= load_export(out).keys()


def test_an_optimizer_without_names_is_not_guessed(trained, saved, refusal):
    model, optimizer = trained
    state = optimizer.state_dict()
    del state["param_groups"][0]["param_names"]
    assert "by position" in refusal(saved({"model": model.state_dict(), "optimizer": state}), "--optimizer")


def test_a_trained_weight_that_was_not_saved_is_named(trained, saved, refusal):
    model, optimizer = trained
    weights = {name: value for name, value in model.state_dict().items() if name != "1.bias"}
    assert "1.bias" in refusal(saved({"model": weights, "optimizer": optimizer.state_dict()}))


def test_groups_saved_as_one_entry_as_before_torch_2_4(trained, saved, out):
    model, optimizer = trained
    state = optimizer.state_dict()
    state["param_groups"] = tuple(state["param_groups"])  # which is not traversed
    ckptsvc.convert(saved({"model": model.state_dict(), "optimizer": state}), out, optimizer=True)
    assert torch.equal(load_export(out, "optimizer")["0.weight.exp_avg"], optimizer.state[model[0].weight]["exp_avg"])


def test_names_keep_the_order_of_the_state_dict():
    assert list(ckptsvc.open(Case.named("dcp-fsdp2").run))[:6] == [
        "gain",
        "scale",
        "seen",
        "mask",
        "strided",
        "embed.weight",
    ]


def test_each_rank_with_its_own_metadata(copy_of, refusal):
    run = copy_of("dcp-hsdp-uncoordinated").run
    assert ckptsvc.open(run).summary().world_size == 4
    (run / "__1.metadata").unlink()
    assert "__1.metadata is missing" in refusal(run)


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


@pytest.mark.parametrize("options", [{"single_file_per_rank": False}, {"thread_count": 3}])
def test_several_files_of_one_rank(options, trained, tmp_path, out):
    model, optimizer = trained
    dcp.save(state_of(*trained), storage_writer=dcp.FileSystemWriter(tmp_path / "saved", **options))
    assert ckptsvc.convert(tmp_path / "saved", out, optimizer=True).unchecked_bytes == 0
    assert_same_tensors(load_export(out), model.state_dict())
    assert torch.equal(load_export(out, "optimizer")["0.bias.exp_avg"], optimizer.state[model[0].bias]["exp_avg"])


def test_views_and_rare_dtypes(saved, out):
    weights = {
        "plain": torch.rand(2, 3, 4, 5),
        "channels_last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "expanded": torch.rand(1, 4).expand(3, 4),
        "slice": torch.rand(6, 6)[1:4, ::2],
        "parameter": nn.Parameter(torch.rand(3)),
        "fp8": torch.rand(4).to(torch.float8_e4m3fn),
        "u16": torch.arange(4).to(torch.uint16),
    }
    ckptsvc.convert(saved(weights), out)
    assert_same_tensors(load_export(out), {k: v.detach().float() if k != "u16" else v for k, v in weights.items()})


def test_a_tensor_subclass_is_named_and_the_rest_converts(trained, saved, refusal, out):
    """As torchao's quantized weights and 8-bit optimizer states are saved."""
    state = state_of(*trained)
    state["model"]["0.bias"] = TwoTensor(torch.ones(4), torch.ones(4))
    state["optimizer"]["state"][2]["exp_avg"] = TwoTensor(torch.ones(2, 4), torch.ones(2, 4))
    folder = saved(state)
    assert "0.bias" in refusal(folder)
    assert "exp_avg cannot be read" in refusal(folder, "--optimizer", "--allow-missing")
    assert ckptsvc.convert(folder, out, allow_missing=True).missing == ["0.bias"]
    assert sorted(load_export(out)) == ["0.weight", "1.bias", "1.weight"]


def test_a_state_that_is_a_tuple_of_tensors_is_not_dropped(trained, saved, refusal):
    state = state_of(*trained)
    state["optimizer"]["state"][0]["factors"] = (torch.ones(4), torch.ones(3))
    assert "factors cannot be read" in refusal(saved(state), "--optimizer")


def test_a_dict_that_was_not_flattened_is_not_dropped(trained, saved, refusal):
    state = {"model": trained[0].state_dict(), "seen": torch.tensor([3])}
    folder = saved(state, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
    assert "flatten_state_dict=False" in refusal(folder)


def test_positions_are_not_taken_for_the_names_of_a_parameter_list(saved, refusal):
    model = nn.ParameterList([torch.ones(2), torch.ones(2)])
    optimizer = torch.optim.Adam([model[1], model[0]])
    (model[0] + 2 * model[1]).sum().backward()
    optimizer.step()
    assert "by position" in refusal(saved(state_of(model, optimizer)), "--optimizer")


def test_an_optimizer_of_scalar_parameters_alone(trained, saved, out):
    model, optimizer = trained
    model.temperature = nn.Parameter(torch.tensor(2.0))
    second = torch.optim.Adam([("temperature", model.temperature)])
    model.temperature.square().backward()
    second.step()
    ckptsvc.convert(saved(state_of(model, optimizer) | {"second": second.state_dict()}), out, optimizer=True)
    assert torch.equal(load_export(out, "optimizer")["temperature.exp_avg"], second.state[model.temperature]["exp_avg"])


def test_a_group_of_very_many_names_is_read_to_its_end(trained, saved):
    state = state_of(*trained)
    group = state["optimizer"]["param_groups"][0]
    group["params"] = [*range(4, 50_000), *group["params"]]
    group["param_names"] = [*(f"model.layers.{n}.mlp.frozen.weight" for n in range(4, 50_000)), *group["param_names"]]
    assert ckptsvc.open(saved(state)).state("1.bias")["exp_avg"].shape == (2,)


def test_a_chunk_that_was_moved_onto_another_is_refused(saved, refusal):
    folder = saved({"a": torch.zeros(3), "b": torch.ones(3)})
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.offset = 0
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert "two chunks at byte 0" in refusal(folder)


def test_torchaos_float8_training_wrapper_holds_the_fp32_weight(out):
    case = Case(FIXTURES / "faults" / "dcp-float8-training")
    assert ckptsvc.convert(case.run, out).unchecked_bytes == 0
    assert_same_tensors(load_export(out), case.weights)
