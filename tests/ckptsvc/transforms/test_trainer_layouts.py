"""Megatron, torchtitan and nanoGPT as Hugging Face models: the known tensors, and the trainer's own logits."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ckptsvc
from ckptsvc.formats import open_source
from ckptsvc.storage import Store
from ckptsvc.transforms.architectures.translation import to_live
from tests.support.cases import FIXTURES, assert_same_tensors, load_export, write_json

TRAINERS = FIXTURES / "trainers"
CASES = sorted(path.parent.name for path in TRAINERS.glob("*/logits.safetensors"))


def assets_of(case, tmp_path):
    """Megatron gets no config, and so must derive it."""
    if case.startswith("torchtitan"):
        (folder := tmp_path / "assets").mkdir()
        return shutil.copy(TRAINERS / case / "hf" / "config.json", folder) and folder
    return TRAINERS / case / "tokenizer" if (TRAINERS / case / "tokenizer").exists() else None


def logits_of(folder, input_ids):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    return model(input_ids).logits


@pytest.mark.parametrize("case", CASES)
def test_gives_the_known_tensors_and_logits(case, out, tmp_path):
    folder = TRAINERS / case
    report = ckptsvc.convert(folder / "checkpoint", out, to="hf", optimizer=True, assets_from=assets_of(case, tmp_path))

    assert report.warnings == []
    truth = {name.replace("::", "."): value for name, value in load_file(folder / "hf-truth.safetensors").items()}
    if json.loads((folder / "hf" / "config.json").read_text())["tie_word_embeddings"]:
        truth = {name: value for name, value in truth.items() if not name.startswith("lm_head.")}
    assert_same_tensors(load_export(out) | load_export(out, "optimizer"), truth)
    known = load_file(folder / "logits.safetensors")
    logits = logits_of(out, known["input_ids"])
    torch.testing.assert_close(logits, known["logits"][..., : logits.shape[-1]], atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["megatron-tp2-pp2", "torchtitan0.4-fsdp2", "nanogpt"])
def test_a_default_export_points_to_the_option(case, out):
    (warning,) = ckptsvc.convert(TRAINERS / case / "checkpoint", out).warnings
    assert "to='hf'" in warning


def test_without_the_vocabulary_size_the_padding_is_kept(out):
    report = ckptsvc.convert(TRAINERS / "megatron-llama3-hf-tokenizer" / "checkpoint", out, to="hf")
    assert "padding included" in report.warnings[0]
    assert logits_of(out, torch.tensor([[1, 2]])).shape[-1] == 96


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("megatron-tp2-pp2", "rotary_interleaved", True),
        ("megatron-tp2-pp2", "rotary_percent", 0.5),
        ("megatron-tp2-pp2", "layernorm_zero_centered_gamma", True),
        ("megatron-tp2-pp2", "window_size", [8, 0]),
        ("megatron-tp2-pp2", "normalization", "LayerNorm"),
        ("megatron-tp2-pp2", "swiglu", False),
        ("megatron-moe-ep2", "moe_router_score_function", "sigmoid"),
        ("megatron-moe-ep2", "moe_router_pre_softmax", True),
        ("megatron-qwen3-moe-mixed", "moe_router_topk_scaling_factor", 2.5),
        ("megatron-qwen3-moe-mixed", "add_qkv_bias", True),
    ],
)
def test_a_setting_that_is_not_mapped_is_refused_by_name(case, name, value):
    catalog = open_source(Store(), str(TRAINERS / case / "checkpoint")).catalog
    training = replace(catalog.training, model_settings={**catalog.training.model_settings, name: value})
    with pytest.raises(ckptsvc.ExportRefused, match=f"run's {name}="):
        to_live(replace(catalog, training=training), None)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (None, "no config.json was found"),
        ({"model_type": "qwen3"}, "only for Llama"),
        ({"num_key_value_heads": 4}, "cannot be brought into the other layout"),
        ({"num_hidden_layers": 3}, "model.layers.2.self_attn.q_proj.weight"),
    ],
)
def test_torchtitan_needs_a_config_that_fits(changes, cause, refusal, tmp_path_factory):
    folder, options = TRAINERS / "torchtitan0.4-fsdp2", []
    if changes:
        config = json.loads((folder / "hf" / "config.json").read_text()) | changes
        options = ["--assets-from", write_json(tmp_path_factory.mktemp("assets") / "config.json", config).parent]
    assert cause in refusal(folder / "checkpoint", "--to", "hf", *options)


def test_nanogpt_without_biases_gets_zeros(out, tmp_path):
    saved = torch.load(TRAINERS / "nanogpt" / "checkpoint" / "ckpt.pt")
    model = {name: tensor for name, tensor in saved["model"].items() if not name.endswith(".bias")}
    torch.save({"model": model, "model_args": saved["model_args"] | {"bias": False}}, tmp_path / "ckpt.pt")
    ckptsvc.convert(tmp_path / "ckpt.pt", out, to="hf")
    truth = load_file(TRAINERS / "nanogpt" / "hf-truth.safetensors")
    weights = {name: tensor for name, tensor in truth.items() if name.startswith("transformer.") and "::" not in name}
    expected = {name: torch.zeros_like(t) if name.endswith(".bias") else t for name, t in weights.items()}
    assert_same_tensors(load_export(out), expected)
