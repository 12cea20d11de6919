"""Parameters outside the optimizer, after real DeepSpeed has loaded a resharded checkpoint."""

import pytest
import torch
from safetensors.torch import load_file

import ckptsvc
from tests.support.cases import assert_same_tensors
from tests.support.deepspeed_writer import forking_ranks

pytestmark = pytest.mark.timeout(900)
SOURCES = {"0": {"stage": 0}, "1": {"stage": 1}, "2": {"stage": 2}, "runtime": {"stage": 1, "runtime": True}}
RENAMED = [
    *(("wrapper", source, stage) for source in SOURCES for stage in (2, 3)),
    *((kind, source, 3) for kind in ("compiled", "outermost", "value_head") for source in ("1", "2", "runtime")),
]
COPIES = [("copy", source, stage) for source in ("1", "2", "runtime", "3") for stage in (2, 3)]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """For a model, a source and a new stage: the saved parameters, the loaded ones, and reshard's warnings."""
    root, warnings, loads = tmp_path_factory.mktemp("frozen"), {}, {}
    sources = SOURCES | {"3": {"stage": 3}}
    saves = {f"{kind}-{source}": sources[source] | {"kind": kind} for kind, source, _ in RENAMED + COPIES}
    with forking_ranks("deepspeed_frozen") as run:
        run("run_all", root / "saved", saves, 1, 280)
        for kind, source, stage in RENAMED + COPIES:
            name = f"{kind}-{source}-{stage}"
            report = ckptsvc.reshard(root / "saved" / f"{kind}-{source}", root / name, world_size=2, stage=stage)
            warnings[name] = report.warnings
            strict = kind != "value_head" and source != "3"
            loads[name] = {"kind": kind, "stage": stage, "load": report.output, "strict": strict}
            if kind == "copy" and stage == 3 and source != "3":
                loads[f"{name}-frozen"] = loads[name] | {"freeze_copy": True}
        run("run_all", root / "loaded", loads, 2, 280)

    def read(kind, source, stage, suffix=""):
        name = f"{kind}-{source}-{stage}"
        paths = (root / "saved" / f"{kind}-{source}.safetensors", root / "loaded" / f"{name}{suffix}.safetensors")
        return *map(load_file, paths), warnings[name]

    read.root = root
    return read


@pytest.mark.parametrize(("kind", "source", "stage"), RENAMED)
def test_a_frozen_weight_is_restored_whatever_wraps_it(kind, source, stage, outcome):
    saved, loaded, warnings = outcome(kind, source, stage)
    assert_same_tensors(loaded, saved)
    assert len(warnings) == (stage == 3 and source in "01")  # these stages do not record what is frozen


@pytest.mark.parametrize(("kind", "source", "stage"), COPIES)
def test_an_untrained_copy_is_restored_or_named_in_a_warning(kind, source, stage, outcome):
    saved, loaded, warnings = outcome(kind, source, stage)
    lost = [name for name in saved if not torch.equal(saved[name], loaded[name])]
    if stage == 2 and source != "3":
        assert (lost, warnings) == ([], [])
    else:
        (warning,) = warnings
        assert lost == ["0.ema.bias", "0.ema.weight"]
        assert all(name in warning for name in lost)


@pytest.mark.parametrize("source", ["1", "2", "runtime"])
def test_freezing_the_copy_restores_it_as_the_warning_says(source, outcome):
    saved, loaded, (warning,) = outcome("copy", source, 3, "-frozen")
    assert "Freeze them" in warning
    assert_same_tensors(loaded, saved)


def test_the_warning_survives_a_second_reshard(outcome, out):
    (warning,) = ckptsvc.reshard(outcome.root / "copy-2-2", out, world_size=1, stage=3).warnings
    assert "2 parameters outside the optimizer had requires_grad=True: 0.ema.weight" in warning
