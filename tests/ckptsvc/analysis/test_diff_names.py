"""`diff` across the names that one model has in different files, and `exclude` and `top`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import ckptsvc
from tests.support.cases import FIXTURES, Case


def trainer(name):
    return Case(FIXTURES / "trainers" / name)


@pytest.fixture
def files(tmp_path):
    def save(a, b):
        for name, tensors in (("a", a), ("b", b)):
            save_file({key: value.clone() for key, value in tensors.items()}, tmp_path / f"{name}.safetensors")
        return tmp_path / "a.safetensors", tmp_path / "b.safetensors"

    return save


def test_a_gemma_3_run_against_its_base(tmp_path):
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = small | {"num_key_value_heads": 1, "head_dim": 8, "vocab_size": 16}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=small | {"image_size": 16}, mm_tokens_per_image=1
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(tmp_path / "base")
    model.model.language_model.norm.weight.data += 1
    torch.save(model.state_dict(), tmp_path / "run.pt")
    result = ckptsvc.diff(tmp_path / "run.pt", tmp_path / "base")
    assert (result.only_in_a, result.only_in_b, result.compared_count) == ([], [], len(model.state_dict()))
    assert [row.name for row in result.tensors if not row.equal] == ["model.language_model.norm.weight"]


def test_fused_experts_equal_the_saved_ones(tmp_path):
    case = trainer("hf-trainer-plain-moe")
    torch.save(case.weights, tmp_path / "live.pt")
    for sides in ((tmp_path / "live.pt", case.run), (case.run, tmp_path / "live.pt")):
        result = ckptsvc.diff(*sides)
        assert (result.equal, result.compared_count) == (True, len(case.weights))


@pytest.mark.parametrize("name", ["nanogpt", "torchtitan0.4-fsdp2"])
def test_a_trainers_layout_equals_hugging_faces(name, tmp_path):
    case = trainer(name)
    model = shutil.copytree(case.folder / "hf", tmp_path / "hf")
    truth = load_file(case.folder / "hf-truth.safetensors")
    save_file({key: value for key, value in truth.items() if "::" not in key}, model / "model.safetensors")
    assert ckptsvc.diff(case.run, model).equal


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module._orig_mod.", "model.", "actor.pretrained_model."])
def test_wrappers_and_a_tie_that_one_side_stores_once(prefix, tmp_path):
    case = trainer("hf-trainer-plain")
    weights = case.weights
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    torch.save({prefix + name: value for name, value in weights.items()}, tmp_path / "wrapped.pt")
    result = ckptsvc.diff(tmp_path / "wrapped.pt", case.run)
    assert (result.equal, {row.name for row in result.tensors}) == (True, {prefix + name for name in weights})


def test_a_lora_run_against_its_adapter_and_its_base(tmp_path):
    case = trainer("verl-fsdp2-lora")
    ckptsvc.convert(case.run, tmp_path / "adapter", adapter=True)
    base = {n.removeprefix("base_model.model.").replace(".base_layer", ""): w for n, w in case.weights.items()}
    save_file({name: weight for name, weight in base.items() if "lora_" not in name}, tmp_path / "base.safetensors")
    assert ckptsvc.diff(case.run, tmp_path / "adapter", include="*lora_*").equal
    assert ckptsvc.diff(case.run, tmp_path / "base.safetensors", exclude="*lora_*").equal
    only_in_a = ckptsvc.diff(case.run, tmp_path / "base.safetensors").only_in_a
    assert {only.name for only in only_in_a} == {name for name in case.weights if "lora_" in name}


def test_a_submodule_is_not_taken_for_another(files):
    ones = torch.ones(2)
    result = ckptsvc.diff(*files({"encoder.w": ones, "encoder.b": ones}, {"decoder.w": ones, "decoder.b": ones}))
    assert (result.equal, result.compared_count, result.relative) == (False, 0, None)
    assert "no name in common" in result.warnings[0]


def test_top_puts_a_layer_that_began_at_zero_first(files, cli):
    a = {"same": torch.ones(2), "little": torch.ones(2), "much": torch.ones(2), "zero": torch.zeros(2)}
    paths = files(a, a | {"little": a["little"] * 1.5, "much": a["much"] * 3, "zero": a["zero"] + 1e-3})
    result = json.loads(cli("diff", *paths, "--top", 2, "--json").stdout)
    assert [(row["name"], row["from_zero"]) for row in result["tensors"]] == [("zero", True), ("much", False)]
    assert (result["compared_count"], result["differing_count"], result["changed_most"]["name"]) == (4, 3, "zero")
    assert result["relative"] == pytest.approx(((0.5**2 + 2**2 + 1e-6) / 3) ** 0.5)
    shown = cli("diff", *paths, "--top", 1, "--exclude", "z*").stdout
    assert ("much" in shown, "little" in shown, shown.splitlines()[-1]) == (True, False, "Different: 2 of 3 tensors")
    assert [cli("diff", *paths, *words).status for words in (["--top", 0], ["--exclude", "*"])] == [2, 2]
