"""An export that would not load as the trained model gets a warning, and its advice works."""

import re
import shlex

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import ckptsvc
from tests.support.cases import load_export, write_json
from tests.support.synthetic import write_model

SIZES = {
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "pad_token_id": 0,
}
EXPERTS = {"num_local_experts": 3, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4}


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "gpt_oss", "gpt_neox", "llama"])
def test_loads_whole_and_warns_just_where_the_saved_names_differ(model_type, tmp_path, out):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **EXPERTS)).eval()
    write_model(tmp_path / "run", model)
    model.config.save_pretrained(tmp_path / "run")
    report = ckptsvc.convert(tmp_path / "run", out)

    loaded, account = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(account.values())
    tokens = torch.arange(8).view(2, 4)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    model.save_pretrained(tmp_path / "saved")
    names_differ = load_file(tmp_path / "saved" / "model.safetensors").keys() != load_export(out).keys()
    assert any("other loaders" in warning for warning in report.warnings) == names_differ


def llama(**sizes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES | {"num_hidden_layers": 2} | sizes))


def assert_loads_as(folder, model):
    loaded = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert all(torch.equal(loaded[name], value) for name, value in model.state_dict().items())


@pytest.mark.parametrize(
    ("prefix", "inner", "given"),
    [
        ("_orig_mod.", "", []),
        ("module.", "", []),
        ("module._orig_mod.", "", ["--strip-prefix", "module"]),
        ("_forward_module.model.", "", []),
        ("net.", "", []),
        ("", "_orig_mod.", []),
        ("", "module.", []),
        ("_fsdp_wrapped_module.", "_fsdp_wrapped_module._checkpoint_wrapped_module.", []),
    ],
)
def test_the_advice_removes_wrapper_names(prefix, inner, given, cli, tmp_path, out):
    model, run = llama(), tmp_path / "run"
    model.config.save_pretrained(run)
    state = {prefix + re.sub(r"(layers\.\d\.)", rf"\g<1>{inner}", n): v for n, v in model.state_dict().items()}
    save_file(state, run / "model.safetensors")
    advice = re.search(r"Convert with (.*) to remove it", cli("convert", run, out, *given).stderr)[1]
    assert len(load_export(out)) == len(state)
    assert cli("convert", run, out, "--overwrite", *shlex.split(advice.replace(" and ", " "))).stderr == ""
    assert_loads_as(out, model)


@pytest.mark.parametrize(
    ("sizes", "said"),
    [
        ({"vocab_size": 9}, "has 11 rows"),
        ({"hidden_size": 4}, "has 8 columns"),
        ({"num_hidden_layers": 1}, "model.layers.* has 2"),
        ({"num_hidden_layers": 3}, "model.layers.* has 2"),
    ],
)
def test_a_config_of_other_sizes(sizes, said, tmp_path, out):
    write_model(tmp_path / "run", model := llama())
    llama(**sizes).config.save_pretrained(tmp_path / "run")
    (warning,) = ckptsvc.convert(tmp_path / "run", out).warnings
    assert said in warning
    assert "`assets_from`" in warning
    model.config.save_pretrained(tmp_path / "own")
    assert ckptsvc.convert(tmp_path / "run", out, assets_from=tmp_path / "own", overwrite=True).warnings == []
    assert_loads_as(out, model)


def test_a_peft_model_with_its_base_config(tmp_path, out):
    write_model(tmp_path / "run", peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"])))
    llama().config.save_pretrained(tmp_path / "run")
    (warning,) = ckptsvc.convert(tmp_path / "run", out).warnings
    assert "adapter=True" in warning


@pytest.mark.parametrize(("size", "ending"), [(None, ".safetensors"), (20, ".safetensors.index.json")])
def test_a_diffusers_model_needs_another_file_name(size, ending, tmp_path, out):
    write_model(tmp_path / "run", torch.nn.Linear(2, 2))
    write_json(tmp_path / "run" / "config.json", {"_class_name": "UNet2DModel", "_diffusers_version": "0.43.0"})
    (warning,) = ckptsvc.convert(tmp_path / "run", out, max_shard_size=size).warnings
    assert f"Rename model{ending} to diffusion_pytorch_model{ending}" in warning
