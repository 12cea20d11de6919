"""`to="hf"` against `save_pretrained`, for every model type of transformers that can be built tiny.

The tables were observed on 3 layers and 4 experts. These models have 11 of each, which sort differently as text.
"""

import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ckptsvc
from ckptsvc.formats import open_source
from ckptsvc.storage import Store
from ckptsvc.transforms.architectures.order import parameter_order
from ckptsvc.transforms.architectures.tables import architectures_of
from ckptsvc.transforms.architectures.translation import to_live
from tests.support.cases import load_export
from tools.architectures import tiny

CLASSES = tiny.classes_by_model_type()
# They save tensors joined in proportions that the tables do not have, so their saved form cannot be split again.
NOT_REVERSIBLE = ("lara_mini", "nemo_speechlm")


def check(class_name, config, folder):
    model = tiny.numbered(class_name, config, torch.float32)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config = type(model.generation_config)()
    (run := folder / "run").mkdir()
    torch.save(model.state_dict(), run / "live.pt")
    with mock.patch.object(transformers.PreTrainedConfig, "save_pretrained"):  # it rejects some tiny settings
        model.save_pretrained(folder / "saved")
    (run / "config.json").write_text(model.config.to_json_string(use_diff=False))
    expected = load_file(folder / "saved" / "model.safetensors")

    report = ckptsvc.convert(run / "live.pt", folder / "out", to="hf", fsync=False)

    assert [warning for warning in report.warnings if "placeholders" not in warning] == []  # a tiny size may be 0
    found = load_export(folder / "out")
    assert sorted(found) == sorted(expected)
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []
    assert json.loads((folder / "out" / "config.json").read_text())["architectures"] == [class_name]
    return model


@pytest.mark.parametrize("model_type", [name for name in CLASSES if architectures_of(name)])
def test_equals_save_pretrained(model_type, tmp_path):
    class_name = architectures_of(model_type)[0].name
    config = tiny.tiny_config(model_type, class_name, 11, 11) or tiny.tiny_config(model_type, class_name)
    model = check(class_name, config, tmp_path)

    # And back again, as for a base model or an optimizer that is stored by position.
    settings = json.loads((tmp_path / "run" / "config.json").read_text())
    saved = open_source(Store(), str(tmp_path / "saved")).catalog
    if model_type in NOT_REVERSIBLE:
        with pytest.raises(ckptsvc.ExportRefused, match="sizes of its parts"):
            to_live(saved, settings)
        return
    live = to_live(saved, settings)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert {name: parameter.weight.shape for name, parameter in live.parameters.items()}.items() <= shapes.items()
    parameters = [name for name, _ in model.named_parameters() if name in live.parameters]
    assert parameter_order(live, settings) in (parameters, None)


def test_few_model_types_are_left_out():
    assert sum(1 for name in CLASSES if architectures_of(name)) > 0.95 * len(CLASSES)


@pytest.mark.parametrize(
    ("model_type", "sub_models"),
    [
        ("llava", {"text_config": "mixtral", "vision_config": "siglip_vision_model"}),
        ("llava", {"text_config": "qwen3_moe", "vision_config": "dinov2"}),
        ("llava_onevision", {"text_config": "gemma2"}),
        ("internvl", {"text_config": "qwen3_moe"}),
        ("idefics3", {"text_config": "gpt_neox"}),
        ("mistral3", {"text_config": "ministral3"}),
    ],
)
def test_sub_models_of_other_types_than_the_default(model_type, sub_models, tmp_path):
    class_name = CLASSES[model_type][0]
    config = tiny.tiny_config(model_type, class_name)
    for key, sub_type in sub_models.items():
        setattr(config, key, tiny.tiny_config(sub_type, CLASSES[sub_type][0], 11, 11))
    config.text_config.tie_word_embeddings = config.tie_word_embeddings  # as the constructor would leave them
    check(class_name, config, tmp_path)
