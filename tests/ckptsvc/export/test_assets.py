"""An export loads with transformers as it is."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import ckptsvc
from tests.support.cases import Case, tree, write_json


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "?": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    templates = {"default": "{{ messages[0].content }}", "tool_use": "b"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=templates).save_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float),
        ({"dtype": "fp16", "tied": "once"}, torch.half),
        ({"max_shard_size": 2000, "optimizer": True}, torch.float),
    ],
)
@pytest.mark.parametrize("name", ["hf-trainer-z3", "z3-llama"])
def test_from_pretrained_gets_every_weight(name, options, dtype, out):
    case = Case.named(name)
    ckptsvc.convert(case.step, out, **options)
    model, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    assert model.dtype == dtype
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(torch.equal(value, case.weights[key].to(dtype)) for key, value in model.state_dict().items())


def test_a_tokenizer_in_the_trainers_output_folder_comes_along(copy_of, out):
    case = copy_of("hf-trainer-z3")
    case.run.rename(case.folder / "checkpoint-3")
    save_tokenizer(case.folder)
    ckptsvc.convert(case.folder, out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer("b a c").input_ids == [1, 0, 2]
    assert set(tokenizer.chat_template) == {"default", "tool_use"}
    assert (out / "generation_config.json").exists()
    assert not {"trainer_state.json", "training_args.bin", "case.json"} & {path.name for path in out.iterdir()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_assets_from_wins_and_every_dtype_in_it_is_corrected(encoding, tmp_path, out):
    config = {"torch_dtype": "float16", "text_config": {"dtype": "float16"}, "quantization_config": {"dtype": "int4"}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding)
    ckptsvc.convert(Case.named("hf-trainer-z3").run, out, assets_from=tmp_path, dtype="bf16")
    expected = config | {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    assert json.loads((out / "config.json").read_text()) == expected
    assert (out / "generation_config.json").exists()


@pytest.fixture
def sentence_transformer(copy_of):
    """A run folder with the files that SentenceTransformer.save adds to a transformers model."""
    run = copy_of("z3-llama").run
    write_json(run / "modules.json", [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")])
    for name in ("1_Pooling/config", "2_Dense/config", "sentence_bert_config", "config_sentence_transformers"):
        (run / name).parent.mkdir(exist_ok=True)
        write_json(run / f"{name}.json", {"of": name})
    save_file({"linear.weight": torch.ones(2, 2)}, run / "2_Dense" / "model.safetensors")
    return run


def test_sentence_transformers_modules_are_copied(sentence_transformer, tmp_path, out, cli):
    model = tmp_path / "models" / "final"
    (warning,) = ckptsvc.convert(sentence_transformer, model).warnings
    assert "lacks 2_Dense/model.safetensors" in warning  # beside a run, it may be from any step
    shutil.copy(sentence_transformer / "2_Dense" / "model.safetensors", model / "2_Dense")

    for _ in range(2):
        assert ckptsvc.convert(model, out, overwrite=True).warnings == []
    copied = {name: content for name, content in tree(out).items() if name not in ("model.safetensors", "config.json")}
    assert copied.items() <= tree(sentence_transformer).items()
    assert {"modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"} <= copied.keys()
    assert {"sentence_bert_config.json", "config_sentence_transformers.json"} <= copied.keys()
    assert cli("batch", model.parent, tmp_path / "all").stdout.endswith("\n1 converted\n")


def test_a_module_folder_that_is_not_copied_is_named(sentence_transformer, out):
    write_json(sentence_transformer / "modules.json", [{"path": ""}, {"path": "../pooling"}])
    (warning,) = ckptsvc.convert(sentence_transformer, out).warnings
    assert "lacks ../pooling/" in warning


def test_bad_assets_are_named(copy_of, tmp_path, refusal):
    case = copy_of("z3-llama")
    assert "--assets-from" in refusal(case.run, "--assets-from", tmp_path / "absent")
    (case.run / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "tokenizer.json is a Git LFS pointer" in refusal(case.run)
    (case.run / "config.json").write_text("{")
    assert "config.json is not valid JSON" in refusal(case.run)


def test_deepspeeds_own_config_is_not_taken_for_the_models(copy_of, out):
    case = copy_of("z1-fp32")
    (case.run / "config.json").write_text('{"zero_optimization": {"stage": 1}}')
    assert list(ckptsvc.convert(case.run, out).files) == ["model.safetensors"]


def test_a_config_may_hold_nan(copy_of, out):
    case = copy_of("hf-trainer-z3")
    (case.run / "config.json").write_text('{"limit": NaN}')
    ckptsvc.convert(case.run, out)
    assert "NaN" in (out / "config.json").read_text()
