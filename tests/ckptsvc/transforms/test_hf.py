"""`to="hf"` on what runs really hold: wrappers, ties, optimizer state, a base model's config."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import ckptsvc
from tests.support.cases import FIXTURES, Case, assert_same_tensors, load_export, write_json
from tools.architectures import tiny

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def build(class_name="LlamaForCausalLM", **settings):
    model_class = getattr(transformers, class_name)
    config = tiny.tiny_config(model_class.config_class.model_type, class_name)
    config.update(settings)
    torch.manual_seed(0)
    return model_class(config)


def saved_by_transformers(model, folder, **options):
    model.save_pretrained(folder, **options)
    return load_file(folder / "model.safetensors")


@pytest.fixture
def run_of(tmp_path):
    """A DCP checkpoint, which stores a tied weight twice, with a config.json beside it."""

    def write(model, state=None, optimizer=None, **config):
        folder = tmp_path / "run" / "step-1"
        saved = {"model": model.state_dict() if state is None else state}
        dcp.save(saved | ({"optimizer": optimizer} if optimizer else {}), checkpoint_id=folder)
        settings = model.config.to_dict() | {"architectures": [type(model).__name__]} | config
        return write_json(folder / "config.json", settings).parent

    return write


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def test_a_trainers_stage_3_step_gives_the_model_that_loads(out):
    case = Case.named("hf-trainer-z3")
    assert ckptsvc.convert(case.run, out, to="hf").warnings == []
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(loading.values())
    assert_same_tensors(model.state_dict(), case.weights)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod.", "model.", "_forward_module.net.llm."])
def test_wrappers_are_removed(prefix, run_of, out, tmp_path):
    model = build("MixtralForCausalLM")
    state = {
        prefix + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): t for name, t in model.state_dict().items()
    }
    ckptsvc.convert(run_of(model, state), out, to="hf")
    assert_same_tensors(load_export(out), saved_by_transformers(model, tmp_path / "saved"))


def test_optimizer_states_follow_their_weights(run_of, out, tmp_path):
    model = build("MixtralForCausalLM", tie_word_embeddings=True)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.arange(32)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    ckptsvc.convert(run_of(model, *get_state_dict(model, optimizer)), out, to="hf", optimizer=True)

    expected = {}
    for state in ("exp_avg", "exp_avg_sq"):
        for parameter in model.parameters():
            parameter.data = optimizer.state[parameter][state]
        expected |= {f"{name}.{state}": t for name, t in saved_by_transformers(model, tmp_path / state).items()}
    assert_same_tensors(load_export(out, "optimizer"), expected)


def test_a_tied_weight_is_written_once(run_of, out, tmp_path):
    model = build(tie_word_embeddings=True)
    assert ckptsvc.convert(run_of(model), out, to="hf").warnings == []
    assert_same_tensors(load_export(out), saved_by_transformers(model, tmp_path / "saved"))


def test_weights_that_the_config_ties_but_that_differ_in_one_element_are_both_kept(run_of, out):
    model = build(tie_word_embeddings=True, vocab_size=512)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state["lm_head.weight"][100, 5] += 1
    (warning,) = ckptsvc.convert(run_of(model, state), out, to="hf").warnings
    assert "different values" in warning
    assert_same_tensors(transformers.AutoModelForCausalLM.from_pretrained(out).state_dict(), state)


@pytest.mark.parametrize(
    ("class_name", "dtype"), [("DeepseekV3ForCausalLM", "bf16"), ("T5ForConditionalGeneration", "fp16")]
)
def test_what_the_architecture_keeps_in_fp32_is_left_so(class_name, dtype, run_of, out, tmp_path):
    model = build(class_name)
    ckptsvc.convert(run_of(model), out, to="hf", dtype=dtype)
    model.save_pretrained(tmp_path / "fp32")
    narrow = type(model).from_pretrained(
        tmp_path / "fp32", dtype={"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    )
    expected = saved_by_transformers(narrow, tmp_path / "narrow")
    assert len({tensor.dtype for tensor in expected.values()}) == 2
    assert_same_tensors(load_export(out), expected)
    assert config_in(out)["dtype"] == config_in(tmp_path / "narrow")["dtype"]


def test_the_class_comes_from_the_tensors_when_the_config_is_the_base_models(run_of, out):
    ckptsvc.convert(run_of(build("LlamaModel"), architectures=["LlamaForCausalLM"]), out, to="hf")
    assert config_in(out)["architectures"] == ["LlamaModel"]
    assert not (out / "generation_config.json").exists()


def test_a_generation_config_is_derived(run_of, out):
    ckptsvc.convert(run_of(build(eos_token_id=[2, 7])), out, to="hf")
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [2, 7]


@pytest.mark.parametrize(
    ("removed", "added", "config", "named"),
    [
        ("lm_head.", None, {}, "needs lm_head.weight"),
        ("layers.1.mlp.up_proj", None, {}, "needs model.layers.1.mlp.up_proj.weight"),
        ("layers.1.", None, {}, "needs model.layers.1.self_attn.q_proj.weight"),
        (None, "v_head.summary.weight", {}, "no place for v_head.summary.weight"),
        (None, None, {"num_hidden_layers": 2}, "no place for model.layers.2."),
        (None, None, {"vocab_size": 60}, "vocab_size gives 60"),
        (None, None, {"model_type": "qwen3"}, "q_norm.weight"),
        (None, "model.layers.0.mlp.up_proj.lora_A.default.weight", {}, "--merge-lora"),
    ],
)
def test_a_model_that_would_not_load_completely_is_refused(removed, added, config, named, run_of, refusal):
    model = build()
    state = {name: tensor for name, tensor in model.state_dict().items() if not (removed and removed in name)}
    run = run_of(model, state | ({added: torch.ones(2, 2)} if added else {}), **config)
    assert named in refusal(run, "--to", "hf")


def test_the_advice_of_a_refusal_works(run_of, cli, refusal, out, tmp_path):
    model = build(attention_bias=True)
    run = run_of(model, model.state_dict() | {"v_head.weight": torch.ones(2, 2)})
    assert "q_proj.bias" in refusal(run, "--to", "hf", "--exclude", "v_head.*", "--exclude", "*.bias")
    assert "v_head.weight" in cli("convert", run, tmp_path / "all", "--to", "hf", "--allow-missing").stderr
    assert cli("convert", run, out, "--to", "hf", "--exclude", "v_head.*").status == 0
    assert_same_tensors(load_export(out), model.state_dict())


@pytest.mark.parametrize("config", [{"model_type": "my_model"}, {"auto_map": {"AutoModelForCausalLM": "modeling.My"}}])
def test_an_unknown_model_keeps_its_names(config, run_of, out):
    model = build("MixtralForCausalLM")
    run = run_of(model, {f"module.{name}": tensor for name, tensor in model.state_dict().items()}, **config)
    (warning,) = ckptsvc.convert(run, out, to="hf").warnings
    assert "names are kept" in warning
    assert_same_tensors(load_export(out), model.state_dict())


def test_buffers_that_a_script_added_are_written_with_a_warning(out):
    (warning,) = ckptsvc.convert(FIXTURES / "trainers" / "verl-fsdp2" / "checkpoint", out, to="hf").warnings
    assert "model.replicated" in warning
    assert "model.replicated" in load_export(out)


def test_without_a_config_it_is_refused(refusal):
    assert "--assets-from" in refusal(Case.named("z1-fp32").run, "--to", "hf")


@pytest.mark.parametrize("class_name", ["MixtralForCausalLM", "Gemma3ForConditionalGeneration"])
def test_a_saved_model_stays_as_it_is_and_only_live_names_get_a_warning(class_name, run_of, out, tmp_path):
    model = build(class_name)
    expected = saved_by_transformers(model, tmp_path / "saved")
    assert ckptsvc.convert(tmp_path / "saved", out, to="hf").warnings == []
    assert_same_tensors(load_export(out), expected)
    assert ckptsvc.convert(tmp_path / "saved", tmp_path / "plain").warnings == []
    assert "to='hf'" in ckptsvc.convert(run_of(model), tmp_path / "live").warnings[0]


def test_the_older_names_of_the_base_model_are_restored_as_transformers_does(run_of, out, tmp_path):
    base = tmp_path / "base"
    tensors = saved_by_transformers(build("Gemma3ForConditionalGeneration"), base)
    older = {name.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for name, t in tensors.items()}
    save_file(older, base / "model.safetensors", {"format": "pt"})
    model = transformers.Gemma3ForConditionalGeneration.from_pretrained(base)
    ckptsvc.convert(run_of(model), out, to="hf", assets_from=base)
    assert_same_tensors(load_export(out), saved_by_transformers(model, tmp_path / "saved"))
    assert load_export(out).keys() == older.keys()


def test_a_diffusers_model_loads(out, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=2, layers_per_block=1, **blocks)
    dcp.save({"model": {f"_orig_mod.{n}": t for n, t in model.state_dict().items()}}, checkpoint_id=tmp_path / "run")
    model.save_config(tmp_path / "run")
    for _ in range(2):
        assert ckptsvc.convert(tmp_path / "run", out, to="hf", max_shard_size="20kB", overwrite=True).warnings == []
    assert_same_tensors(diffusers.UNet2DModel.from_pretrained(out).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Llama4ForCausalLM", {"moe_layers": [1]}),
        ("DebertaV2ForSequenceClassification", {"norm_rel_ebd": "layer_norm", "relative_attention": True}),
        ("DebertaV2ForMaskedLM", {"legacy": False}),
        ("MarianMTModel", {"share_encoder_decoder_embeddings": False}),
    ],
)
def test_published_variants_of_a_default_config(name, settings, out, tmp_path):
    model = build(name, **settings)
    expected = saved_by_transformers(model, saved := tmp_path / "saved")
    torch.save(model.state_dict(), saved / "live.pt")
    for source in (saved / "model.safetensors", saved / "live.pt"):
        assert ckptsvc.convert(source, out, to="hf", overwrite=True).warnings == []
        assert_same_tensors(load_export(out), expected)


@pytest.mark.parametrize("is_v1_1", [False, True])
def test_t5_with_a_head_of_its_own_and_a_config_from_transformers_4(is_v1_1, out, tmp_path):
    model = build("T5ForConditionalGeneration", scale_decoder_outputs=not is_v1_1).eval()
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    expected = saved_by_transformers(model, saved := tmp_path / "saved")
    config = config_in(saved) | {"tie_word_embeddings": not is_v1_1}
    del config["scale_decoder_outputs"]
    write_json(saved / "config.json", config)
    ckptsvc.convert(saved, out, to="hf")
    assert_same_tensors(load_export(out), expected)
    inputs = dict.fromkeys(("input_ids", "decoder_input_ids"), torch.arange(4)[None])
    torch.testing.assert_close(type(model).from_pretrained(out)(**inputs).logits, model(**inputs).logits)


def test_a_published_tagger_with_an_unused_pooler_keeps_its_class(out, tmp_path):
    tensors = saved_by_transformers(build("BertForTokenClassification"), saved := tmp_path / "saved")
    tensors |= {f"bert.{name}": t for name, t in build("BertModel").state_dict().items() if "pooler" in name}
    save_file(tensors, saved / "model.safetensors")
    (warning,) = ckptsvc.convert(saved, out, to="hf").warnings
    assert "does not use bert.pooler" in warning
    assert config_in(out)["architectures"] == ["BertForTokenClassification"]
    assert_same_tensors(load_export(out), tensors)


@pytest.mark.parametrize("is_tied", [True, False])
def test_qwen_vl_is_tied_by_its_text_config(is_tied, run_of, out, tmp_path):
    model = build("Qwen2_5_VLForConditionalGeneration", tie_word_embeddings=is_tied)
    text = model.config.text_config.to_dict() | {"tie_word_embeddings": True}
    ckptsvc.convert(run_of(model, tie_word_embeddings=False, text_config=text), out, to="hf")
    assert_same_tensors(load_export(out), saved_by_transformers(model, tmp_path / "saved"))
    assert transformers.AutoConfig.from_pretrained(out).tie_word_embeddings == is_tied


@pytest.mark.parametrize(("name", "in_text_config"), [("LlavaNext", True), ("Llava", True), ("Gemma3", False)])
def test_a_tied_model_whose_config_has_the_switch_only_in_its_text_config(name, in_text_config, out, tmp_path):
    model = build(f"{name}ForConditionalGeneration", tie_word_embeddings=True)
    saved_by_transformers(model, saved := tmp_path / "saved")
    config = config_in(saved)
    del config["tie_word_embeddings"]
    config["text_config"]["tie_word_embeddings"] = in_text_config
    write_json(saved / "config.json", config)
    ckptsvc.convert(saved, out, to="hf")
    assert_same_tensors(type(model).from_pretrained(out).state_dict(), model.state_dict())


def test_an_encoder_with_a_pooler_and_the_config_of_its_masked_language_model(out, tmp_path):
    saved_by_transformers(build("BertModel"), saved := tmp_path / "saved")
    write_json(saved / "config.json", config_in(saved) | {"architectures": ["BertForMaskedLM"]})
    assert ckptsvc.convert(saved, out, to="hf").warnings == []
    assert config_in(out)["architectures"] == ["BertModel"]


def test_t5_embeddings_that_are_tied_to_each_other_but_not_to_shared(out, tmp_path):
    model = build("T5ForConditionalGeneration")
    model.shared.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight))
    model.config.save_pretrained(tmp_path / "run")
    torch.save(model.state_dict(), source := tmp_path / "run" / "live.pt")
    ckptsvc.convert(source, out, to="hf")
    assert_same_tensors(type(model).from_pretrained(out).state_dict(), model.state_dict())
