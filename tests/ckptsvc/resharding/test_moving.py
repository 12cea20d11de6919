"""A run moves between real trainers, and its losses stay those of a run that never stopped."""

import json

import pytest
from safetensors.torch import load_file

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_same_tensors, load_export, write_json
from tests.support.deepspeed_writer import forking_ranks

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def ranks_of_trainers():
    with forking_ranks("moving_runs") as run:
        yield run


@pytest.fixture
def train(ranks_of_trainers, tmp_path):
    """Runs the cases on new ranks, and returns each one's losses by step."""

    def run(world_size, **cases):
        ranks_of_trainers("train_all", tmp_path, json.loads(json.dumps(cases, default=str)), world_size, 280)
        return [json.loads((tmp_path / name / "losses.json").read_text()) for name in cases]

    return run


def assert_follows(losses, uninterrupted):
    assert losses
    assert losses == pytest.approx({step: uninterrupted[step] for step in losses}, abs=1e-5, rel=0)


def test_deepspeed_to_fsdp2_to_the_runtime_and_back(train, tmp_path):
    deepspeed = {"trainer": "deepspeed", "stage": 3}
    whole, _ = train(2, whole=deepspeed | {"steps": [0, 9]}, first=deepspeed | {"steps": [0, 2]})
    first = tmp_path / "first/checkpoint"
    ckptsvc.reshard(first, tmp_path / "dcp", to="dcp")
    ckptsvc.reshard(first, tmp_path / "dcp-of-5", to="dcp", world_size=5)
    ckptsvc.convert(first, tmp_path / "export", optimizer=True)
    fsdp2 = {"trainer": "fsdp2", "steps": [2, 4]}
    for losses in train(
        3,
        second=fsdp2 | {"load": tmp_path / "dcp"},
        other_cuts=fsdp2 | {"load": tmp_path / "dcp-of-5"},
        direct=fsdp2 | {"load": first, "by": "load_into"},
        exported=fsdp2 | {"load": tmp_path / "export", "by": "load_optimizer"},
    ):
        assert_follows(losses, whole)

    second = tmp_path / "second/checkpoint"
    ckptsvc.reshard(second, tmp_path / "from-dcp", world_size=1, stage=3)
    ckptsvc.reshard(tmp_path / "export", tmp_path / "from-export", world_size=1, stage=2)
    for losses in train(
        1,
        third={"trainer": "runtime", "stage": 2, "steps": [4, 6], "load": second},
        runtime_from_export={"trainer": "runtime", "stage": 1, "steps": [2, 5], "load": tmp_path / "export"},
        from_dcp=deepspeed | {"steps": [4, 7], "load": tmp_path / "from-dcp"},
        from_export=deepspeed | {"stage": 2, "steps": [2, 5], "load": tmp_path / "from-export"},
    ):
        assert_follows(losses, whole)

    ckptsvc.reshard(tmp_path / "third/checkpoint", tmp_path / "back", world_size=2, stage=1)
    assert_follows(*train(2, fourth=deepspeed | {"stage": 1, "steps": [6, 9], "load": tmp_path / "back"}), whole)


@pytest.mark.parametrize("lora", [False, True])
def test_the_trainer_goes_from_deepspeed_to_fsdp_and_back(lora, train, tmp_path):
    trainer = {"trainer": "trainer", "lora": lora}
    (whole,) = train(1, whole=trainer | {"stage": 2})
    ckptsvc.reshard(tmp_path / "whole/checkpoint-2", tmp_path / "dcp", to="dcp", world_size=2)
    assert_follows(*train(2, fsdp=trainer | {"load": tmp_path / "dcp"}), whole)
    ckptsvc.reshard(tmp_path / "fsdp/checkpoint-3", tmp_path / "back", world_size=3, stage=2)
    assert_follows(*train(3, deepspeed=trainer | {"stage": 2, "load": tmp_path / "back"}), whole)


def test_the_trainer_with_an_optimizer_and_a_scheduler_in_deepspeeds_config(train, tmp_path):
    schedule = {"total_num_steps": 6, "warmup_num_steps": "auto", "warmup_max_lr": 1e-2}
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "eps": 1e-6, "weight_decay": 0.1, "torch_adam": True}}
    }
    config["scheduler"] = {"type": "WarmupDecayLR", "params": schedule}
    (whole,) = train(1, whole={"trainer": "trainer", "stage": 2, "ds_config": config})
    report = ckptsvc.reshard(tmp_path / "whole/checkpoint-3", tmp_path / "dcp", to="dcp", world_size=2)
    assert any("scheduler of DeepSpeed's" in warning for warning in report.warnings)
    (losses,) = train(2, fsdp={"trainer": "trainer", "load": tmp_path / "dcp"})
    assert_follows({"4": losses["4"]}, whole)
    assert ckptsvc.open(tmp_path / "fsdp/checkpoint-4").describe("model.norm.weight").step == 4

    given = write_json(tmp_path / "ds.json", config | {"zero_optimization": {"stage": 2}})
    ckptsvc.reshard(tmp_path / "dcp", tmp_path / "back", world_size=3, ds_config=given)
    back = {"trainer": "trainer", "stage": 2, "ds_config": config, "load": tmp_path / "back"}
    assert_follows(*train(3, deepspeed=back), whole)


def test_deepspeed_resumes_model_parallel_runs_as_data_parallel_ones(train, tmp_path):
    tensor, pipeline = Case.named("autotp-z2"), Case.named("pipe-z1")
    settings = ckptsvc.reshard(tensor.run, tmp_path / "a", world_size=3, stage=3).settings
    assert settings["tensor_parallel.autotp_size"] == 0
    report = ckptsvc.reshard(pipeline.run, tmp_path / "b", world_size=3, stage=2, rename={"tied_modules.embed": "0"})
    assert "in the model's order" in report.warnings[1]
    resumed = {"trainer": "deepspeed", "dtype": "bf16"}
    train(
        3,
        tensor=resumed | {"stage": 3, "steps": [3, 4], "config": tensor.run, "one_group": True, "load": tmp_path / "a"},
        pipeline=resumed | {"stage": 2, "steps": [3, 3], "like_pipeline": pipeline.folder, "load": tmp_path / "b"},
    )
    assert_same_tensors(load_file(tmp_path / "tensor/loaded.safetensors"), tensor.truth)
    renamed = {name.replace("tied_modules.embed", "0"): value for name, value in pipeline.truth.items()}
    assert_same_tensors(load_file(tmp_path / "pipeline/loaded.safetensors"), renamed)


def in_saved_names(run, config, folder):
    """What a run holds, as the fixtures' truth names it: by `save_pretrained`'s names, with `::` before a state's."""
    ckptsvc.convert(run, folder, to="hf" if config else "safetensors", optimizer=True, assets_from=config)
    states = {"::".join(name.rsplit(".", 1)): value for name, value in load_export(folder, "optimizer").items()}
    return load_export(folder) | states


def test_other_trainers_runs_arrive_in_deepspeed_fsdp2_and_the_runtime(train, tmp_path):
    """Each resumes a transformers model and saves at once. What it saved must be what the first trainer held."""
    cases, expected = {}, {}
    for name, one_group in [
        ("megatron-tp2-pp2", False),
        ("megatron-moe-ep2", False),
        ("torchtitan0.4-fsdp2", True),
        ("verl-fsdp1", True),
        ("hf-trainer-plain", False),
    ]:
        case = Case(FIXTURES / "trainers" / name)
        has_own_layout = (case.folder / "hf-truth.safetensors").exists()
        config = next(case.folder.rglob("hf/config.json" if has_own_layout else "config.json")).parent
        truth = load_file(case.folder / "hf-truth.safetensors") if has_own_layout else case.truth
        given = {"assets_from": config} if "torchtitan" in name else {}
        report = ckptsvc.reshard(case.run, tmp_path / name / "deepspeed", world_size=2, stage=2, **given)
        ckptsvc.reshard(case.run, tmp_path / name / "dcp", to="dcp", **given)
        if "megatron" in name:  # the config that reshard derived
            config = tmp_path / name / "deepspeed"
        common = {"config": config, "one_group": one_group, "like_verl": "verl" in name, "steps": [3, 3]}
        for way, more in {
            "deepspeed": {"trainer": "deepspeed", "stage": 2, "load": report.output},
            "dcp": {"trainer": "fsdp2", "load": tmp_path / name / "dcp"},
            "load_into": {"trainer": "fsdp2", "load": report.source, "by": "load_into"},
            "runtime": {"trainer": "runtime", "stage": 3, "load": case.run if "megatron" in name else report.source},
        }.items():
            if (name, way) != (
                "hf-trainer-plain",
                "dcp",
            ):  # that is the Trainer's layout, which another test resumes
                cases[f"{name}-{way}"], expected[f"{name}-{way}"] = (
                    common | more,
                    (config if has_own_layout else None, truth),
                )
    train(2, **cases)
    for name, (config, truth) in expected.items():
        found = in_saved_names(tmp_path / name / "checkpoint", config, tmp_path / name / "hf")
        assert {key for key in truth.keys() - found.keys() if not key.startswith("lm_head.")} == set(), name
        assert_same_tensors(found, {key: truth[key] for key in found})
