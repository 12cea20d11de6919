"""The Trainer's optimizer.pt, which has positions, beside a model file that keeps no order."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_export_is, assert_same_tensors, load_export

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 32, "pad_token_id": 0}


def saved_as_the_trainer_does(folder, model_type, lora=None, **sizes):
    """All of a layer's attention weights have one shape, and layer 10 sorts before layer 2."""
    config = AutoConfig.for_model(model_type, **SIZES | {"num_hidden_layers": 11, "intermediate_size": 16} | sizes)
    model = AutoModelForCausalLM.from_config(config)
    model = get_peft_model(model, LoraConfig(r=2, **lora)) if lora else model
    optimizer = Trainer(model, TrainingArguments(folder, weight_decay=0.1, use_cpu=True)).create_optimizer()
    trained = {name.replace(".default", "").replace(".modules_to_save", ""): p for name, p in model.named_parameters()}
    trained = {name.replace("vector.weight", "vector"): p for name, p in trained.items() if p.requires_grad}
    for parameter in trained.values():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    model.save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return config, {name: optimizer.state[parameter]["exp_avg"] for name, parameter in trained.items()}


def first_moments(folder):
    checkpoint = ckptsvc.open(folder)
    trained = (row.name for row in checkpoint.parameters() if "exp_avg" in row.states)
    return {name: torch.from_numpy(checkpoint.read(name, "exp_avg")) for name in trained}


def test_a_tied_model(out):
    case = Case(FIXTURES / "trainers" / "hf-trainer-plain")
    ckptsvc.convert(case.run, out, optimizer=True)
    assert_export_is(out, {name: value for name, value in case.truth.items() if not name.startswith("lm_head.")})


def test_an_adapter_without_the_base_models_config(out):
    case = Case(FIXTURES / "trainers" / "hf-trainer-plain-lora")
    ckptsvc.convert(case.run, out, optimizer=True)
    assert_export_is(out, {name.replace(".default", ""): value for name, value in case.truth.items() if "lora" in name})


def test_the_states_of_fused_experts_follow_the_saved_weights(out):
    case, truth = Case(FIXTURES / "trainers" / "hf-trainer-plain-moe"), {}
    for key, value in case.truth.items():
        before, fused, rest = key.partition("experts.")
        part, _, state = rest.partition("::")
        for expert, matrix in enumerate(value) if fused else ():
            parts = zip(("gate_proj", "up_proj"), matrix.chunk(2), strict=True) if "up" in part else [(part, matrix)]
            truth |= {f"{before}experts.{expert}.{name}.weight{'::' * bool(state)}{state}": m for name, m in parts}
        truth |= {} if fused else {key: value}
    ckptsvc.convert(case.run, out, optimizer=True)
    assert_export_is(out, truth)


@pytest.mark.parametrize("model_type", ["llama", "opt", "gpt2", "gemma2"])
def test_each_architectures_own_order(model_type, tmp_path):
    sizes = {"opt": {"ffn_dim": 16, "word_embed_proj_dim": 16}, "gemma2": {"head_dim": 8}}.get(model_type, {})
    _, truth = saved_as_the_trainer_does(tmp_path, model_type, **sizes)
    assert_same_tensors(first_moments(tmp_path), truth)


def test_an_adapter_with_dora_and_a_trained_head(tmp_path):
    lora = {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]}
    config, truth = saved_as_the_trainer_does(tmp_path, "llama", lora)
    config.save_pretrained(tmp_path)
    assert_same_tensors(first_moments(tmp_path), truth)


@pytest.mark.parametrize("change", [{"model_type": "my_own"}, None])
def test_an_unknown_order_is_refused_and_leaves_the_weights(change, tmp_path, refusal, out):
    case = Case(shutil.copytree(FIXTURES / "trainers" / "hf-trainer-plain", tmp_path / "case"))
    config = case.run / "checkpoint-3" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change)) if change else config.unlink()
    assert "the order of the parameters is not known" in refusal(case.run, "--optimizer")
    ckptsvc.convert(case.run, out)
    assert load_export(out).keys() == case.weights.keys() - {"lm_head.weight"}


def test_another_models_states_are_refused(tmp_path, refusal):
    case = Case(shutil.copytree(FIXTURES / "trainers" / "hf-trainer-plain", tmp_path / "case"))
    shutil.copy(
        FIXTURES / "trainers/hf-trainer-plain-moe/checkpoint/checkpoint-3/optimizer.pt", case.run / "checkpoint-3"
    )
    assert "the shapes do not tell" in refusal(case.run, "--optimizer")
