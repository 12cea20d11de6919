"""Megatron's checkpoints: real ones against their live optimizers' values, and written ones for other meshes."""

import io
import os
import pickle
import shutil

import pytest
import torch
import yaml

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_export_is, assert_same_tensors, load_export
from tests.support.megatron_writer import Run
from tests.support.synthetic import rewrite

REAL = sorted(path.name for path in (FIXTURES / "trainers").glob("megatron*"))
OWN_LAYOUT = "The names and layouts are Megatron's own. For from_pretrained, convert with to='hf'."
TIED = {"untie_embeddings_and_output_weights": False}
MESHES = {
    "tp4": {"tp": 4, "qk_layernorm": True},
    "pp2-vpp2-tied": {"tp": 2, "pp": 2, "vpp": 2, "bucket_size": 150, **TIED},
    "pp4-local": {"pp": 4, "transformer_impl": "local", "bucket_size": 100, "qk_layernorm": True},
    "moe": {"tp": 2, "num_experts": 2},
    "ep3-pp2": {"tp": 2, "pp": 2, "ep": 3, "num_experts": 12, "num_layers": 2, **TIED},
    "ep2-grouped-12-layers": {"pp": 2, "vpp": 3, "ep": 2, "num_experts": 4, "num_layers": 12, "moe_grouped_gemm": True},
}


@pytest.fixture
def real(tmp_path):
    return lambda name: Case(shutil.copytree(FIXTURES / "trainers" / name, tmp_path / name))


def assert_converts(source, truth, out):
    report = ckptsvc.convert(source, out, optimizer=True, fsync=False)
    assert (report.step, report.warnings, report.unchecked_bytes) == (3, [OWN_LAYOUT], 0)
    assert_export_is(out, truth)


@pytest.mark.parametrize("name", REAL)
def test_real_checkpoints_give_their_masters_and_moments(name, out):
    case = Case(FIXTURES / "trainers" / name)
    assert_converts(case.run, case.truth, out)
    checkpoint = ckptsvc.open(case.run)
    for parameter, decay in (("embedding.word_embeddings.weight", 0.1), ("decoder.final_layernorm.weight", 0.0)):
        state = checkpoint.state(parameter)
        assert (state["step"], state["hyperparameters"]["weight_decay"]) == (3, decay)
    assert ckptsvc.verify(checkpoint).verdict == "intact"


@pytest.mark.parametrize("layout", ["dp_reshardable", "dp_zero_gather_scatter", "fully_reshardable"])
@pytest.mark.parametrize("mesh", MESHES)
def test_torch_dist_on_other_meshes(mesh, layout, tmp_path, out):
    run = Run(**MESHES[mesh])
    run.write_torch_dist(tmp_path / "run", layout)
    assert_converts(tmp_path / "run", run.truth, out)


@pytest.mark.parametrize("distributed", [True, False])
@pytest.mark.parametrize("mesh", MESHES)
def test_the_legacy_format_on_other_meshes(mesh, distributed, tmp_path, out):
    run = Run(**MESHES[mesh], use_distributed_optimizer=distributed)
    run.write_legacy(tmp_path / "run")
    assert_converts(tmp_path / "run", run.truth, out)


@pytest.mark.parametrize("layout", ["dp_reshardable", "fully_reshardable"])
def test_singleton_local_shards(layout, tmp_path, out):
    run = Run(tp=2, ep=2, num_experts=4)
    run.write_torch_dist(tmp_path / "run", layout, singleton=True)
    assert_converts(tmp_path / "run", run.truth, out)


def yaml_config(run):
    names = ("tensor_model_parallel_size", "num_layers", "hidden_size", "num_attention_heads", "bf16")
    silu = {"_target_": "torch.nn.functional.silu", "_call_": False}
    return {name: getattr(run.args, name) for name in names} | {"gated_linear_unit": True, "activation_func": silu}


def test_megatron_bridge_has_a_yaml_file_in_place_of_args(tmp_path, out):
    run = Run(tp=2)
    step = run.write_torch_dist(tmp_path / "run", with_args=False)
    (step / "run_config.yaml").write_text(yaml.safe_dump({"model": yaml_config(run)}))
    assert_converts(tmp_path / "run", run.truth, out)


def test_nemo_2(tmp_path, out):
    run, step = Run(tp=2), tmp_path / "nemo" / "model--val_loss=1.00-step=3-last"
    (step / "context").mkdir(parents=True)
    run.write_torch_dist(tmp_path / "run", "fully_reshardable", "module.", with_args=False).rename(step / "weights")
    (step / "context" / "model.yaml").write_text(yaml.safe_dump({"config": yaml_config(run)}))
    assert_converts(tmp_path / "nemo", run.truth, out)


def test_nothing_in_a_yaml_file_is_run(tmp_path, refusal):
    step = Run().write_torch_dist(tmp_path / "run", with_args=False)
    (step / "run_config.yaml").write_text(f"model: !!python/object/apply:os.mkdir ['{tmp_path}/sprung']")
    assert "is not plain YAML" in refusal(tmp_path / "run")
    assert not (tmp_path / "sprung").exists()


def stored_weights(run):
    return {name: value.bfloat16().float() for name, value in run.truth.items() if "::" not in name}


@pytest.mark.parametrize("wrong", [{"transformer_impl": "local"}, {"swiglu": False}, {"tensor_model_parallel_size": 1}])
def test_buckets_that_cannot_be_proved_give_the_stored_weights(wrong, tmp_path, refusal, out):
    run = Run(tp=2)
    step = run.write_torch_dist(tmp_path / "run")
    rewrite(step / "common.pt", lambda tree: vars(tree["args"]).update(wrong))
    assert "cannot be given by parameter name" in refusal(step, "--optimizer")
    assert "not the fp32 masters" in ckptsvc.convert(step, out).warnings[0]
    assert torch.equal(*(w["output_layer.weight"] for w in (load_export(out), stored_weights(run))))


def test_a_step_without_optimizer_state(tmp_path, refusal, out):
    run = Run(tp=2, pp=2)
    run.write_torch_dist(tmp_path / "run", None).rename(tmp_path / "run" / "release")
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("release\n")
    assert "holds no optimizer state" in refusal(tmp_path / "run", "--optimizer")
    assert ckptsvc.convert(tmp_path / "run", out).warnings == [OWN_LAYOUT]
    assert_same_tensors(load_export(out), stored_weights(run))


def test_the_iteration_file_names_the_step(tmp_path, refusal):
    step = Run().write_torch_dist(tmp_path / "run")
    shutil.copytree(step, step.with_name("iter_0000009"))
    assert ckptsvc.open(tmp_path / "run").path == ckptsvc.open(step / ".metadata").path == str(step)
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("4")
    assert "iter_0000009, iter_0000003" in refusal(tmp_path / "run")


@pytest.mark.parametrize("name", ["megatron-legacy-distopt-pp2", "megatron-tp2-pp2", "megatron0.19-dp-reshardable"])
def test_each_lost_or_cut_file_is_named(name, real, tmp_path, refusal):
    case = real(name)
    for path in [path for path in case.run.glob("iter*/**/*") if path.is_file()]:
        saved = path.read_bytes()
        if path.name != "metadata.json":
            os.truncate(path, len(saved) // 2)
            assert path.name in refusal(case.run)
        path.unlink()
        if path.name != "metadata.json" or "0.19" in name:
            assert path.name in refusal(case.run)
        path.write_bytes(saved)


@pytest.mark.parametrize("file", ["mp_rank_01_001/model_optim_rng.pt", "mp_rank_01_000/distrib_optim.pt"])
def test_a_legacy_file_of_another_run_is_named(file, tmp_path, refusal):
    step, other = (Run(tp=2, pp=2, seed=seed).write_legacy(tmp_path / str(seed)) for seed in (0, 1))
    shutil.copy(other / file, step / file)
    assert refusal(step).startswith(f"error: {step / file} (rank")


def test_swapped_legacy_folders_are_named(tmp_path, refusal):
    step = Run(tp=2).write_legacy(tmp_path / "run")
    for old, new in (("00", "02"), ("01", "00"), ("02", "01")):
        (step / f"mp_rank_{old}").rename(step / f"mp_rank_{new}")
    assert "was written by rank 1" in refusal(step)


def scale_tensors(step, file_name):
    """As if the file were another run's, with the same layout."""
    metadata = pickle.loads((step / ".metadata").read_bytes())
    with (step / file_name).open("r+b") as file:
        for index, place in metadata.storage_data.items():
            if place.relative_path == file_name and index.offset is not None:
                file.seek(place.offset)
                tensor = torch.load(io.BytesIO(file.read(place.length)), weights_only=False)
                torch.save(tensor.detach().mul_(2), data := io.BytesIO())
                file.seek(place.offset)
                assert file.write(data.getvalue()) == place.length


@pytest.mark.parametrize("name", ["megatron-llama3-hf-tokenizer", "megatron-moe-ep2"])
def test_a_distcp_file_of_another_run_is_named(name, real, refusal):
    case = real(name)
    step = case.run / "iter_0000003"
    scale_tensors(step, "__1_0.distcp")
    assert "__1_0.distcp" in refusal(case.run)
