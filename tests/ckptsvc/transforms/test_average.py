"""`ckptsvc average`, against sums in torch's float64."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import ckptsvc
from tests.support.cases import Case, assert_same_tensors, load_export
from tests.support.synthetic import write_run

SHAPES = [{"w": (7, 5), "b": (3,)}]


def write_steps(folder, steps, shapes=SHAPES):
    """Each on another world size and stage. Returns their weights."""
    truths = []
    for step in steps:
        buffers = {"count": torch.tensor(step), "mask": torch.tensor([-torch.inf, step])}
        truth = write_run(folder, shapes, 1 + step % 4, 1 + step % 3, step=step, seed=step, buffers=buffers)
        truths.append({name: value for name, value in truth.items() if "::" not in name})
    return truths


def mean(truths, weights):
    terms = [(weight, truth) for weight, truth in zip(weights, truths, strict=True) if weight]
    return {
        name: (sum(weight * truth[name].double() for weight, truth in terms) / sum(weights)).float()
        if newest.is_floating_point()
        else newest
        for name, newest in truths[-1].items()
    }


@pytest.mark.parametrize(
    ("weights", "numbers"), [("uniform", [1, 1, 1]), ("linear", [1, 2, 3]), ("0.5, 2,0", [1, 4, 0])]
)
def test_the_last_steps_of_a_run(weights, numbers, cli, tmp_path, out):
    truths = write_steps(tmp_path / "run", [8, 9, 10, 100])
    cli("average", tmp_path / "run", out, "--last", "3", "--weights", weights)
    assert_same_tensors(load_export(out), mean(truths[1:], numbers))
    with safe_open(out / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["ckptsvc.average"]) == [
            {"source": f"{tmp_path}/run/global_step{step}", "step": step, "weight": number / sum(numbers)}
            for step, number in zip((9, 10, 100), numbers, strict=True)
        ]
    ckptsvc.average(tmp_path / "run", out, last=3, step=10, weights=numbers, dtype="bf16", overwrite=True)
    assert torch.equal(load_export(out)["w"], mean(truths[:3], numbers)["w"].bfloat16())


def test_sources_of_several_formats_go_by_their_steps(cli, tmp_path, out):
    truths = write_steps(tmp_path / "run", [9, 10])
    ckptsvc.convert(tmp_path / "run", tmp_path / "ten.safetensors")
    sources = tmp_path / "ten.safetensors", tmp_path / "run" / "global_step9"
    assert "global_step9, with the weight 0.3333" in cli("average", *sources, out, "--weights", "linear").stdout
    assert_same_tensors(load_export(out), mean(truths, [1, 2]))
    with pytest.raises(ckptsvc.UsageError, match="order of the steps"):
        ckptsvc.average(sources, tmp_path / "other", weights=[1, 2])


def test_small_terms_are_not_lost_beside_large_ones(tmp_path, out):
    for index, value in enumerate([1e8, 1.0, -1e8, 3.0]):
        save_file({"w": torch.tensor([value])}, tmp_path / f"{index}.safetensors")
    ckptsvc.average(sorted(tmp_path.glob("*.safetensors")), out)
    assert load_export(out)["w"].item() == 1


def test_a_tied_name_may_be_left_out_of_a_source(tmp_path, out):
    case = Case.named("z2-bf16-everything")
    ckptsvc.convert(case.run, tmp_path / "once", tied="once")
    stored = load_export(tmp_path / "once")
    assert len(stored) < len(case.weights)
    save_file(stored, tmp_path / "saved.safetensors")
    ckptsvc.average([tmp_path / "saved.safetensors", case.run], out)
    assert_same_tensors(load_export(out), case.weights)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"w": (7, 5)}, "has b, which"),
        ({"w": (5, 7), "b": (3,)}, r"w is float32 \[7, 5\]"),
        (SHAPES[0] | {"c": (1,)}, "has c"),
    ],
)
def test_refuses_other_names_and_shapes(other, message, tmp_path, out):
    write_steps(tmp_path / "run", [1])
    write_steps(tmp_path / "run", [2], [other])
    with pytest.raises(ckptsvc.ExportRefused, match=message):
        ckptsvc.average(tmp_path / "run", out, last=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "or one run with --last"),
        (("--last", "3"), "has 1 step before it"),
        (("--last", "0"), "from 1 to 999"),
        (("--last", "2", "--weights", "1,2,3"), "3 numbers for 2 sources"),
        (("--last", "2", "--weights", "1,nan"), "numbers such as"),
        (("--last", "2", "--weights", "0,0"), "above 0"),
        (("--last", "2", "--optimizer"), "no optimizer state"),
    ],
)
def test_refuses_what_it_cannot_average(words, message, cli, tmp_path, out):
    write_steps(tmp_path / "run", [1, 2])
    assert message in cli("average", tmp_path / "run", out, *words).stderr
    assert not out.exists()


def test_corruption_in_an_earlier_step_is_found(tmp_path, out):
    truths = write_steps(tmp_path / "run", [4, 5])
    (path,) = (tmp_path / "run" / "global_step4").glob("*optim_states.pt")
    path.write_bytes(path.read_bytes().replace(truths[0]["b"].numpy().tobytes(), bytes(12)))
    with pytest.raises(ckptsvc.DamagedCheckpoint, match=r"global_step4.*checksum"):
        ckptsvc.average(tmp_path / "run", out, last=2)


def test_the_config_may_lie_beside_an_older_source_only(tmp_path, out):
    import transformers

    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=11, n_positions=8)
    models = [transformers.GPT2LMHeadModel(config) for _ in range(2)]
    for name, model in zip("ab", models, strict=True):
        model.save_pretrained(tmp_path / name)
    (tmp_path / "b" / "config.json").unlink()
    ckptsvc.average([tmp_path / "a", tmp_path / "b"], out, to="hf")
    expected = mean([model.state_dict() for model in models], [1, 1])
    assert_same_tensors(transformers.GPT2LMHeadModel.from_pretrained(out).state_dict(), expected)
