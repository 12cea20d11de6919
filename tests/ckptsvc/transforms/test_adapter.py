"""`convert --adapter`, judged by PEFT itself."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification

import ckptsvc
from ckptsvc.storage import Reader
from tests.support.cases import Case, assert_same_tensors, load_export
from tests.support.synthetic import rewrite, write_model

TOKENS = torch.arange(8).view(2, 4)
LAYERS = {"target_modules": ["q_proj", "down_proj"]}
METHODS = {
    "lora": lambda: peft.LoraConfig(**LAYERS, r=2, modules_to_save=["lm_head"], bias="lora_only"),
    "dora": lambda: peft.LoraConfig(**LAYERS, r=2, use_dora=True, trainable_token_indices=[1, 2]),
    "adalora": lambda: peft.AdaLoraConfig(**LAYERS, init_r=2, target_r=1, total_step=9),
    "ia3": lambda: peft.IA3Config(**LAYERS, feedforward_modules=["down_proj"]),
    "loha": lambda: peft.LoHaConfig(**LAYERS, r=2),
    "lokr": lambda: peft.LoKrConfig(**LAYERS, r=2),
    "oft": lambda: peft.OFTConfig(**LAYERS, oft_block_size=4),
    "norms": lambda: peft.LNTuningConfig(target_modules=["norm"]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def base(**sizes):
    torch.manual_seed(0)
    sizes = sizes or {"hidden_size": 8, "intermediate_size": 12, "vocab_size": 11, "attention_bias": True}
    return LlamaForCausalLM(LlamaConfig(**{"num_hidden_layers": 2, "num_attention_heads": 2} | sizes))


def tuned(config, name="default"):
    model = peft.get_peft_model(base(), config, adapter_name=name).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", METHODS)
def test_holds_what_peft_saves_and_loads_to_the_same_model(method, tmp_path, out):
    name = "mine" if method == "ia3" else "default"
    model = tuned(METHODS[method](), name)
    write_model(tmp_path / "run", model)
    model.peft_config[name].save_pretrained(tmp_path / "run")
    ckptsvc.convert(tmp_path / "run", out, adapter=True)
    expected = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    assert_same_tensors(load_export(out, "adapter_model"), {key: value.detach() for key, value in expected.items()})
    assert torch.equal(peft.PeftModel.from_pretrained(base(), out)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("already_saved", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.", "_orig_mod.base_model."),
        ("base_model.", "module._orig_mod.base_model."),
        ("base_model.", "_forward_module.net.base_model."),
        ("base_model.", "base_model._orig_mod."),
        (".self_attn.", "._fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod.self_attn."),
        (".weight", "._fsdp_wrapped_module.weight"),
    ],
)
def test_wrapper_names_are_dropped(old, new, already_saved, tmp_path, out):
    model = tuned(peft.LoraConfig(**LAYERS, r=2))
    state = peft.get_peft_model_state_dict(model) if already_saved else model.state_dict()
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    save_file({name.replace(old, new): value for name, value in state.items()}, tmp_path / "run/model.safetensors")
    assert ckptsvc.convert(tmp_path / "run", out, adapter=True).warnings == []
    assert torch.equal(peft.PeftModel.from_pretrained(base(), out)(TOKENS).logits, model(TOKENS).logits)


def test_an_adapter_that_transformers_added_under_ddp(tmp_path, out):
    model, holder = base().eval(), torch.nn.Module()
    model.add_adapter(peft.LoraConfig(**LAYERS, r=2, init_lora_weights=False))
    holder.module = model
    write_model(tmp_path / "run", holder)
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    ckptsvc.convert(tmp_path / "run", out, adapter=True)
    assert torch.equal(peft.PeftModel.from_pretrained(base(), out)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "embed_tokens", "lm_head"]])
@pytest.mark.parametrize("evidence", ["base folder", "trainer's file", "assets_from"])
def test_resized_embeddings_are_included(evidence, targets, tmp_path, out):
    def resized(seed):
        model = base()
        torch.manual_seed(seed)
        model.resize_token_embeddings(14, mean_resizing=False)
        return model

    run, options = tmp_path / "run", {}
    base().save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(resized(1), peft.LoraConfig(target_modules=targets, init_lora_weights=False)).eval()
    write_model(run, model)
    if evidence == "trainer's file":
        model.save_pretrained(run, save_embedding_layers=True)
    model.peft_config["default"].base_model_name_or_path = "base" if evidence == "base folder" else "org/model"
    model.peft_config["default"].save_pretrained(run)
    if evidence == "assets_from" or (evidence == "trainer's file" and "lm_head" in targets):
        (warning,) = ckptsvc.convert(run, out, adapter=True, dry_run=True).warnings
        assert "config.json of org/model as `assets_from`" in warning
        options = {"assets_from": tmp_path / "base"}

    (warning,) = ckptsvc.convert(run, out, adapter=True, **options).warnings
    assert "resize_token_embeddings(14)" in warning
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=True)
    assert load_export(out, "adapter_model").keys() == expected.keys()
    assert torch.equal(peft.PeftModel.from_pretrained(resized(2), out)(TOKENS).logits, model(TOKENS).logits)


def test_a_prompt_with_a_trained_classifier(tmp_path, out):
    def classifier():
        torch.manual_seed(0)
        return LlamaForSequenceClassification(LlamaConfig(**base().config.to_dict() | {"pad_token_id": 0}))

    model = peft.get_peft_model(classifier(), peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)).eval()
    model.base_model.score.modules_to_save["default"].weight.data += 1
    write_model(tmp_path / "run", model)
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    ckptsvc.convert(tmp_path / "run", out, adapter=True)
    assert torch.equal(peft.PeftModel.from_pretrained(classifier(), out)(TOKENS).logits, model(TOKENS).logits)


def test_a_trainers_adapter_file_of_placeholders_is_ignored(copy_of, out, refusal):
    case = copy_of("hf-trainer-lora-z3")
    path = case.run / "adapter_model.safetensors"
    save_file({name: torch.empty(0) for name in load_file(path)}, path)
    assert "stage 3" in refusal(case.run / "adapter_model.safetensors", "--adapter")
    assert "--adapter" in refusal(case.run)
    assert ckptsvc.convert(case.run, out, adapter=True).warnings == []
    loaded = peft.PeftModel.from_pretrained(base(**case.about["llama"]), out)
    assert_same_tensors({n: p.detach() for n, p in loaded.named_parameters() if "lora_" in n}, case.weights)


def test_no_byte_of_the_frozen_base_is_read(tmp_path, out, monkeypatch, refusal):
    case = Case.named("z3-lora")
    assert "--assets-from" in refusal(case.run, "--adapter")
    METHODS["lora"]().save_pretrained(tmp_path / "config")
    checkpoint = ckptsvc.open(case.run)
    frozen = [row.name for row in checkpoint.parameters() if row.kind == "frozen"]
    pieces = [piece for name in frozen for piece in checkpoint.describe(name).fragments["weight"]]
    reads, read_into = [], Reader.read_into

    def spy(self, file, offset, buffer):
        reads.append((file.name, offset, offset + len(buffer)))
        read_into(self, file, offset, buffer)

    monkeypatch.setattr(Reader, "read_into", spy)
    ckptsvc.convert(case.run, out, adapter=True, assets_from=tmp_path / "config")
    assert len(pieces) > 20
    for piece in pieces:
        end = piece.offset + 2 * (piece.stop - piece.start)
        assert not any(name == piece.file and start < end and piece.offset < stop for name, start, stop in reads)


def test_an_adapter_export_is_replaced_and_opens_again(out):
    case = Case.named("hf-trainer-lora-z3")
    ckptsvc.convert(case.run, out, adapter=True, dtype="bf16")
    ckptsvc.convert(case.run, out, adapter=True, optimizer=True, overwrite=True)
    assert "exp_avg" in ckptsvc.open(out).state("base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight")


def test_the_base_models_config_stays_behind(copy_of, out):
    case = copy_of("hf-trainer-lora-z3")
    shutil.copy(Case.named("hf-trainer-z3").run / "config.json", case.run)
    assert sorted(ckptsvc.convert(case.run, out, adapter=True).files) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]


def test_two_trained_adapters_need_a_choice(tmp_path, refusal, out):
    model = tuned(peft.LoraConfig(**LAYERS))
    model.add_adapter("other", peft.LoraConfig(**LAYERS))
    model.base_model.set_adapter(["default", "other"])
    write_model(tmp_path / "run", model)
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    assert "--exclude '*.other*'" in refusal(tmp_path / "run", "--adapter")
    assert ckptsvc.convert(tmp_path / "run", out, adapter=True, exclude="*.other*").tensor_count == 8


def test_what_is_no_known_adapter_is_refused(copy_of, refusal):
    assert "holds no PEFT adapter" in refusal(Case.named("z3-llama").run, "--adapter")
    case = copy_of("hf-trainer-lora-z3")
    (case.run / "adapter_config.json").write_text(json.dumps({"peft_type": "VBLORA"}))
    assert "VBLORA" in refusal(case.run, "--adapter")


@pytest.mark.parametrize("half", ["lora_A", "lora_B"])
def test_a_frozen_half_that_the_trainer_left_out_is_named(half, tmp_path, refusal):
    model = tuned(peft.LoraConfig(**LAYERS))
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= half not in name
    write_model(tmp_path / "run", model)
    model.peft_config["default"].save_pretrained(tmp_path / "run")
    rewrite(
        tmp_path / "run/global_step3/mp_rank_00_model_states.pt",
        lambda tree: tree.update(module={name: value for name, value in tree["module"].items() if half not in name}),
    )
    assert f"q_proj.{half}.default.weight" in refusal(tmp_path / "run", "--adapter")
