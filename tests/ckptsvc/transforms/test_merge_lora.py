"""`convert --merge-lora` and `--base`, judged by PEFT and transformers."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_same_tensors, load_export, write_json
from tests.support.synthetic import write_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.arange(8).view(2, 4)
SIZES = {"hidden_size": 8, "intermediate_size": 12, "vocab_size": 11, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = SIZES | {"num_key_value_heads": 2, "num_local_experts": 3, "num_experts_per_tok": 2}
MODELS = {
    "llama": lambda **more: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"attention_bias": True} | more)),
    "tied": lambda: MODELS["llama"](tie_word_embeddings=True),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=11, n_positions=8)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**EXPERTS)),
    "square mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**EXPERTS | {"intermediate_size": 4})),
    "gpt_oss": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**EXPERTS | {"intermediate_size": 8, "head_dim": 4})),
}
LINEAR = {"target_modules": ["q_proj", "down_proj"]}
STACKS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "plain": ("llama", LINEAR),
    "rslora": ("llama", LINEAR | {"use_rslora": True}),
    "dora": ("llama", {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True}),
    "patterns": (
        "llama",
        LINEAR | {"rank_pattern": {"1.self_attn.q_proj": 5}, "alpha_pattern": {r"^model.*0.mlp.\w+": 1}},
    ),
    "biases": ("llama", {"target_modules": ["q_proj"], "bias": "all"}),
    "lora_bias": ("llama", {"target_modules": ["q_proj"], "lora_bias": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "copies": ("llama", LINEAR | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied": ("tied", LINEAR),
    "tied and adapted": ("tied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied with an adapted head": ("tied", {"target_modules": ["lm_head"]}),
    "tied with a copy of the head": ("tied", LINEAR | {"modules_to_save": ["lm_head"]}),
    "tied with a copy of the embedding": ("tied", LINEAR | {"modules_to_save": ["embed_tokens"]}),
    "tied copies": ("tied", LINEAR | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
    "conv1d dora": ("gpt2", {"target_modules": ["c_proj"], "use_dora": True}),
    "experts": ("mixtral", STACKS | {"rank_pattern": {"experts.down_proj": 2}}),
    "one stack and the router": ("mixtral", {"target_modules": [], "target_parameters": ["down_proj", "gate.weight"]}),
    "square experts": ("square mixtral", STACKS),
    "transposed experts": ("gpt_oss", STACKS),
}


def seeded(name, **more):
    torch.manual_seed(0)
    model = MODELS[name](**more).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # biases start as zeros
    return model


def tuned(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 7} | settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def assert_close(found, expected):
    assert found.keys() <= expected.keys()
    for name in found:
        torch.testing.assert_close(found[name], expected[name], rtol=1e-6, atol=5e-7, msg=name)


def assert_loads_as(folder, expected):
    model, report = hf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert_close(model.state_dict(), expected.state_dict())
    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits)


@pytest.fixture
def saved(tmp_path):
    """Saves a base and an adapter. Returns the PEFT model."""

    def save(name="llama", **settings):
        (model := seeded(name)).save_pretrained(tmp_path / "base")
        (model := tuned(model, **(settings or LINEAR))).save_pretrained(tmp_path / "adapter")
        return model

    return save


@pytest.mark.parametrize("case", CASES)
def test_equals_merge_and_unload(case, saved, tmp_path):
    name, settings = CASES[case]
    model = saved(name, **settings)
    torch.save(model.state_dict(), tmp_path / "adapter" / "whole.pt")
    expected = model.merge_and_unload()
    expected.save_pretrained(tmp_path / "expected")
    for source, to in (("", "hf"), ("whole.pt", "safetensors"), ("", "safetensors")):
        out = tmp_path / f"{source}-{to}"
        ckptsvc.convert(tmp_path / "adapter" / source, out, merge_lora=True, base=tmp_path / "base", to=to)
        tensors = load_export(tmp_path / "expected") if to == "hf" else expected.state_dict()
        assert load_export(out).keys() == tensors.keys()
        assert_close(load_export(out), tensors)
        assert_loads_as(out, expected)


def test_a_run_that_holds_its_base_needs_no_other(tmp_path, out):
    model = tuned(seeded("llama"), **LINEAR, use_dora=True, modules_to_save=["lm_head"])
    write_model(tmp_path / "run", model)
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    model.config.save_pretrained(tmp_path / "run")
    ckptsvc.convert(tmp_path / "run", out, merge_lora=True)
    assert_loads_as(out, model.merge_and_unload())


def test_convolutions_and_multihead_attention(tmp_path, out):
    model = torch.nn.ModuleDict({"conv": torch.nn.Conv2d(3, 5, (2, 3)), "attention": torch.nn.MultiheadAttention(4, 2)})
    save_file(model.state_dict(), tmp_path / "base.safetensors")
    for name, settings in (("conv", {"use_dora": True}), ("attention", {})):
        (adapted := tuned(copy.deepcopy(model), target_modules=[name], **settings)).save_pretrained(tmp_path / name)
        ckptsvc.convert(tmp_path / name, out, merge_lora=True, base=tmp_path / "base.safetensors", overwrite=True)
        assert_close(adapted.merge_and_unload().state_dict(), load_export(out))


def test_a_bf16_base_is_merged_in_fp32_and_rounded_once(tmp_path, out):
    seeded("llama").bfloat16().save_pretrained(tmp_path / "base")
    model = tuned(seeded("llama").bfloat16().float(), **LINEAR)
    model.save_pretrained(tmp_path / "adapter")
    ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True, base=tmp_path / "base", dtype="bf16")
    assert_same_tensors(load_export(out), model.merge_and_unload().bfloat16().state_dict())


def test_added_tokens_change_the_config_and_keep_the_runs_tokenizer(tmp_path, out):
    (model := seeded("tied")).save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(14, mean_resizing=False)
    (model := tuned(model, **LINEAR)).save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    for name in ("base/special_tokens_map", "base/tokenizer", "adapter/tokenizer", "adapter/tokenizer_config"):
        write_json(tmp_path / f"{name}.json", {"from": name})
    ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True, base=tmp_path / "base")
    assert_loads_as(out, model.merge_and_unload())
    assert [json.loads(path.read_text())["from"][:7] for path in out.glob("*token*")] == ["adapter"] * 2


@pytest.mark.parametrize("name", ["llama", "tied"])
def test_a_reward_model_from_a_language_model_loads_as_a_classifier(name, tmp_path, out):
    seeded(name).save_pretrained(tmp_path / "base")
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=1)
    (model := tuned(model, task_type="SEQ_CLS", **LINEAR)).save_pretrained(tmp_path / "adapter")
    assert ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True, base=tmp_path / "base", to="hf").warnings == []
    merged = hf.AutoModelForSequenceClassification.from_pretrained(out)
    torch.testing.assert_close(merged(TOKENS[:1]).logits, model(TOKENS[:1]).logits)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "pretrained_model."])
def test_a_wrapped_qlora_run_takes_the_unquantized_base(prefix, saved, tmp_path, out):
    model, state = saved(), {}
    for name, value in model.state_dict().items():
        state[prefix + name] = value
        if name.endswith(("proj.weight", "base_layer.weight")):  # as bitsandbytes stores 4 bits
            state[prefix + name] = torch.zeros(value.numel() // 2, 1, dtype=torch.uint8)
            state[f"{prefix}{name}.absmax"] = torch.ones(2)
    torch.save(state, run := tmp_path / "adapter" / "whole.pt")
    with pytest.raises(ckptsvc.ExportRefused, match="unquantized weights as `base`"):
        ckptsvc.convert(run, out, merge_lora=True)
    ckptsvc.convert(run, out, merge_lora=True, base=tmp_path / "base", to="hf")
    assert_loads_as(out, model.merge_and_unload())


def test_an_adapter_from_transformers_4_has_a_layer_for_each_expert(tmp_path, out):
    seeded("mixtral").save_pretrained(tmp_path / "base")
    expected, name = load_export(tmp_path / "base"), "model.layers.1.block_sparse_moe.experts.2.w1"
    factors = {"A": torch.randn(2, 8), "B": torch.randn(12, 2)}
    (tmp_path / "adapter").mkdir()
    tensors = {f"base_model.model.{name}.lora_{part}.weight": value for part, value in factors.items()}
    save_file(tensors, tmp_path / "adapter" / "adapter_model.safetensors")
    write_json(tmp_path / "adapter" / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 1})
    ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True, base=tmp_path / "base", to="hf")
    expected[f"{name}.weight"] += factors["B"] @ factors["A"] / 2
    torch.testing.assert_close(load_export(out), expected)


def test_an_average_of_adapters_is_the_mean_of_their_merged_models(tmp_path, out):
    (base := seeded("mixtral")).save_pretrained(tmp_path / "base")
    states = []
    for name in "ab":
        (model := tuned(copy.deepcopy(base), **STACKS)).save_pretrained(tmp_path / name)
        states.append(model.merge_and_unload().state_dict())
    expected = {name: (value + states[1][name]) / 2 for name, value in states[0].items()}
    ckptsvc.average([tmp_path / "a", tmp_path / "b"], out, merge_lora=True, base=tmp_path / "base")
    assert_close(expected, load_export(out))
    ckptsvc.average([out, tmp_path / "base"], tmp_path / "live and saved")
    expected = {name: (value + expected[name]) / 2 for name, value in base.state_dict().items()}
    assert_close(expected, load_export(tmp_path / "live and saved"))


def test_a_base_that_was_published_without_its_prefix(saved, tmp_path, out):
    model = saved("gpt2", target_modules=["c_attn"])
    path = tmp_path / "base" / "model.safetensors"
    save_file({name.removeprefix("transformer."): value for name, value in load_file(path).items()}, path)
    ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True, base=path)
    assert_loads_as(out, model.merge_and_unload())


def test_the_trainers_stage_3_run_needs_its_base(out):
    case = Case.named("hf-trainer-lora-z3")
    base = case.folder / "tiny-base"
    with pytest.raises(ckptsvc.ExportRefused, match="model that the run started from as `base`"):
        ckptsvc.convert(case.run, out, merge_lora=True)
    assert ckptsvc.convert(case.run, out, merge_lora=True, base=base).warnings == []
    model = hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig.from_pretrained(case.run))
    assert not model.load_state_dict(case.weights, strict=False).unexpected_keys
    assert_loads_as(out, model.merge_and_unload())


def test_base_alone_fills_in_frozen_weights(tmp_path, out):
    case = Case.named("z3-exclude-frozen")
    ckptsvc.convert(case.run, tmp_path / "stored", allow_missing=True)
    stored = load_export(tmp_path / "stored")
    lacking = {"frozen.weight": torch.randn(3)}
    save_file({name: value * 0 for name, value in stored.items()} | lacking, tmp_path / "base.safetensors")
    report = ckptsvc.convert(case.run, out, base=tmp_path / "base.safetensors", optimizer=True)
    assert_same_tensors(load_export(out), stored | lacking)
    assert (report.missing, report.warnings) == ([], [])


def test_base_alone_keeps_the_names_of_a_peft_model(saved, tmp_path, out):
    state = saved(**LINEAR, modules_to_save=["lm_head"]).state_dict()
    save_file({n: v for n, v in state.items() if ".default." in n}, tmp_path / "trained.safetensors")
    ckptsvc.convert(tmp_path / "trained.safetensors", out, base=tmp_path / "base")
    assert_same_tensors(load_export(out), state)


@pytest.mark.parametrize("sizes", [{"intermediate_size": 16}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_refuses_another_base(sizes, saved, tmp_path, out):
    saved()
    seeded("llama", **sizes).save_pretrained(tmp_path / "other")
    with pytest.raises(ckptsvc.ExportRefused, match="the run started from") as raised:
        ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True, base=tmp_path / "other")
    assert (raised.value.code, raised.value.option, out.exists()) == ("base_mismatch", "base", False)


def test_an_adapter_that_holds_its_embeddings_still_needs_the_base(saved, tmp_path, out):
    saved(target_modules=["embed_tokens", "lm_head"])
    with pytest.raises(ckptsvc.ExportRefused, match="not the model that it changes"):
        ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True)


def test_refuses_a_4_bit_base(saved, tmp_path, out):
    saved()
    base = FIXTURES / "faults" / "qlora-bf16-storage" / "checkpoint"
    with pytest.raises(ckptsvc.ExportRefused, match="cannot dequantize"):
        ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True, base=base)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 4}, "rank 4, but its tensors have the rank 3"),
        ({"lora_alpha": "7"}, "not a number"),
        ({"alpha_pattern": {"(": 1}}, "regular expressions"),
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "ADALORA"}, "method is ADALORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
    ],
)
def test_refuses_a_config_that_it_cannot_follow(change, message, saved, tmp_path, out):
    saved()
    path = tmp_path / "adapter" / "adapter_config.json"
    write_json(path, json.loads(path.read_text()) | change)
    with pytest.raises(ckptsvc.ExportRefused, match=message):
        ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True, base=tmp_path / "base")


def test_never_writes_over_its_base(saved, tmp_path):
    saved()
    ckptsvc.convert(tmp_path / "base", tmp_path / "export")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(ckptsvc.OutputError, match="part of the source"):
        ckptsvc.convert(
            tmp_path / "adapter", tmp_path / "export", merge_lora=True, base=tmp_path / "export", overwrite=True
        )


def test_exclude_chooses_an_adapter_and_warns_only_if_it_matches_nothing(saved, tmp_path, out):
    model = saved()
    model.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False, **LINEAR))
    torch.save(model.state_dict(), source := tmp_path / "adapter" / "whole.pt")
    report = ckptsvc.convert(source, out, merge_lora=True, base=tmp_path / "base", exclude=["*.other*", "typo"])
    (warning,) = report.warnings
    assert "'typo' matches no tensor" in warning
    assert_loads_as(out, model.merge_and_unload())


@pytest.mark.parametrize("pattern", [r"((.|..|.?)*)*\3\3[!?]", "((a{999}){999}){999}", "(?x:a{9 999 999 999})"])
def test_refuses_a_pattern_that_takes_too_long(pattern, saved, tmp_path, out, monkeypatch):
    monkeypatch.setattr("ckptsvc.limits.PATTERN_SECONDS", 0.2)
    saved()
    path = tmp_path / "adapter" / "adapter_config.json"
    write_json(path, json.loads(path.read_text()) | {"alpha_pattern": {pattern: 1}})
    with pytest.raises(ckptsvc.ExportRefused, match="alpha_pattern takes too long"):
        ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True, base=tmp_path / "base")


@pytest.mark.parametrize("name", ["llama", "tied"])
def test_resized_embeddings_among_modules_to_save(name, tmp_path, out):
    (model := seeded(name)).save_pretrained(tmp_path / "base")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(14, mean_resizing=False)
    model = tuned(model, **LINEAR, modules_to_save=["embed_tokens", "lm_head"])
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True, base=tmp_path / "base")
    assert_loads_as(out, model.merge_and_unload())


def test_a_bart_run_that_added_tokens_fits_its_base(tmp_path, out):
    sizes = {f"{side}coder_{key}": 2 for side in ("en", "de") for key in ("layers", "attention_heads", "ffn_dim")}
    model = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=11, d_model=8, **sizes))
    model.save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(14, mean_resizing=False)
    (model := tuned(model, target_modules=["q_proj"])).peft_config["default"].save_pretrained(tmp_path / "run")
    torch.save(model.state_dict(), source := tmp_path / "run" / "whole.pt")
    ckptsvc.convert(source, out, merge_lora=True, base=tmp_path / "base", to="hf")
    loaded = hf.BartForConditionalGeneration.from_pretrained(out)
    assert_close(loaded.state_dict(), model.merge_and_unload().state_dict())


@pytest.mark.parametrize("copies", [None, ["shared", "lm_head"]])
@pytest.mark.parametrize(("name", "tokens"), [("bart", 14), ("bart", 9), ("t5", 14)])
def test_the_adapter_of_an_encoder_decoder_with_a_resized_vocabulary(name, tokens, copies, tmp_path, out):
    if name == "bart":
        sizes = {f"{side}coder_{key}": 2 for side in ("en", "de") for key in ("layers", "attention_heads", "ffn_dim")}
        model = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=11, d_model=8, **sizes))
        model.final_logits_bias.normal_()
    else:
        model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=11, d_model=8, d_kv=2, d_ff=4, num_layers=1))
    model.save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(tokens, mean_resizing=False)
    model = tuned(model, target_modules=["q_proj" if name == "bart" else "q"], modules_to_save=copies)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    inputs = dict.fromkeys(("input_ids", "decoder_input_ids"), TOKENS)
    for to in ("safetensors", "hf"):
        ckptsvc.convert(tmp_path / "adapter", out, merge_lora=True, base=tmp_path / "base", to=to, overwrite=True)
        loaded = hf.AutoModelForSeq2SeqLM.from_pretrained(out)
        torch.testing.assert_close(loaded(**inputs).logits, model(**inputs).logits)
