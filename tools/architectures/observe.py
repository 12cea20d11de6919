"""What transformers does with a tiny model: the names that it has in memory, and what `save_pretrained` writes."""

import contextlib
import copy
import inspect
import re
import sys
import tempfile
from dataclasses import dataclass, field
from functools import cache
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers import PreTrainedConfig, PreTrainedModel

from ckptsvc.transforms.architectures.names import template_of

from . import tiny
from .layouts import explain

_MANY_LAYERS = 13
_SIZES = re.compile(r"vocab_size|hidden_size|d_model|n_embd")
_COUNTS = re.compile(r"(layers?|blocks|depth|experts)$")
_ON_OR_OFF = re.compile(r"shared|rank|dense|_per_layer|nextn|mtp|type_vocab|register|conv_kernel|latent|adapter")
_PERIODS = re.compile(r"step$|interval|freq$|period|every")
_IRRELEVANT = re.compile(r"^_|^(use_cache|return_dict|output_\w+|dtype|model_type)$|token_id|dropout")


@dataclass
class Observation:
    """One class, built from one config."""

    changed: tuple | None  # the setting that differs from the tiny default config: its path, old value and new value
    settings: dict  # the config's plain values, by dotted path
    shapes: dict  # of the state dict, in its order
    buffers: set
    non_persistent: set
    ties: list  # lists of names that are one tensor
    fp32: dict  # by name, the 16-bit dtypes under which the tensor stays fp32
    ignored: list  # patterns of names that from_pretrained skips
    base_prefix: str
    sub_models: list  # the config path, name and model type of each
    # The rest is known only if the model was saved.
    saved: bool = False
    renames: dict = field(default_factory=dict)
    conversions: list = field(default_factory=list)
    dropped: set = field(default_factory=set)
    unexplained: list = field(default_factory=list)


def observe_type(model_type, class_names):
    """By class, the observations of the default config, then those of each variant of it that changes a tensor."""
    observed, tried, useful = {}, set(), set()
    for class_name in class_names:
        config = tiny.tiny_config(model_type, class_name)
        if config is None:
            continue
        with _recorded_reads() as read:
            model = tiny.on_meta(class_name, config)
        settings = _settings(model.config)
        used = {f"{path}{key}" for path, sub in _configs(config) for kind, key in read if kind is type(sub)}
        aliases = {f"{p}{old}": f"{p}{new}" for p, sub in _configs(config) for old, new in sub.attribute_map.items()}
        used |= {aliases[path] for path in used if path in aliases} | ({"id2label"} if "num_labels" in used else set())
        first = _observe(class_name, config, model, None, set())
        found = observed[class_name] = [first]
        for path in (path for path in settings if path in used):
            for value in _other_values(path.rpartition(".")[2], settings[path], type(model)):
                if (variant := (path, repr(value))) in tried - useful:
                    continue
                tried.add(variant)
                with contextlib.suppress(Exception):  # most models cannot be built from every variant
                    changed = _with(config, path, value)
                    known = {template_of(name) for other in found for name in other.shapes}
                    model = tiny.on_meta(class_name, changed)
                    other = _observe(class_name, changed, model, (path, settings[path], value), known, first)
                    if other is not None:
                        useful.add(variant)
                        found.append(other)
    add_deeper_models(model_type, observed)
    return observed


def add_deeper_models(model_type, observed):
    """Some kinds of layer occur only in a model with more layers."""
    for class_name, found in observed.items():
        config = tiny.tiny_config(model_type, class_name, layers=_MANY_LAYERS)
        if config is None:
            return
        known = {template_of(name) for other in found for name in other.shapes}
        deep = _observe(class_name, config, tiny.on_meta(class_name, config), ("layers", None, None), known, found[0])
        if deep is None or _kinds_of_layer(deep) <= _kinds_of_layer(found[0]):
            return
        found.append(deep)


def _kinds_of_layer(observation):
    layers = {}
    for name in observation.shapes:
        if match := re.search(r"(^|\.)[0-9]+\.", name):
            layers.setdefault(name[: match.end()], set()).add(template_of(name))
    return set(map(frozenset, layers.values()))


def _observe(class_name, config, model, changed, known_templates, first=None):
    """None if the variant has the same tensors as `first`."""
    state = model.state_dict(keep_vars=True)
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    by_tensor = {}
    for name, tensor in state.items():
        by_tensor.setdefault(id(tensor), []).append(name)
    ties = [names for names in by_tensor.values() if len(names) > 1]
    if first is not None and (shapes, ties) == (first.shapes, first.ties):
        return None
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    fp32 = {}
    for dtype, name in ((torch.float16, "fp16"), (torch.bfloat16, "bf16")):
        if patterns := [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]:
            for kept in filter(re.compile("|".join(patterns)).search, state):
                fp32.setdefault(kept, []).append(name)
    observation = Observation(
        changed,
        _settings(model.config),
        shapes,
        buffers & shapes.keys(),
        buffers - shapes.keys(),
        ties,
        fp32,
        sorted(model._keys_to_ignore_on_load_unexpected or ()),
        model.base_model_prefix,
        list(_sub_models(model)),
    )
    if first is None or any(template_of(name) not in known_templates for name in shapes) or len(ties) > len(first.ties):
        _save(observation, tiny.numbered(class_name, config))
    return observation


def _save(observation, model):
    live = model.state_dict()
    if getattr(model, "generation_config", None) is not None:
        model.generation_config = type(model.generation_config)()  # the tiny settings may not pass its checks
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(PreTrainedConfig, "save_pretrained"):
        try:
            model.save_pretrained(folder)
        except Exception as error:
            if observation.changed:
                raise
            observation.unexplained.append(f"save_pretrained fails with {type(error).__name__}")
            return
        saved = load_file(f"{folder}/model.safetensors")
    observation.saved = True
    explain(observation, live, saved, lambda name: _config_path_of(model, name))


def _config_path_of(model, name):
    """The path of the config from which the module that holds this tensor was built."""
    paths = {id(sub): path for path, sub in _configs(model.config)}
    parts = name.split(".")
    owners = (getattr(model.get_submodule(".".join(parts[:end])), "config", None) for end in range(len(parts))[::-1])
    return next(paths[id(owner)] for owner in owners if id(owner) in paths)


def _sub_models(model):
    """The outermost modules that were built from a sub-config of their own."""
    paths = {id(sub): path for path, sub in _configs(model.config) if path}
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and (path := paths.pop(id(module.config), None)):
            yield path.rstrip("."), name, module.config.model_type


def _configs(config, path=""):
    yield path, config
    for key, sub in tiny.sub_configs(config).items():
        yield from _configs(sub, f"{path}{key}.")


def _settings(config):
    return {
        f"{path}{key}": saved.get(key, value) if type(value) is int else value  # a config may save another count
        for path, sub in _configs(config)
        for saved in [sub.to_dict()]
        for key, value in vars(sub).items()
        if not isinstance(value, PreTrainedConfig) and not _IRRELEVANT.search(key)
    }


def _with(config, path, value):
    changed = copy.deepcopy(config)
    owner, _, key = path.rpartition(".")
    vars(dict(_configs(changed))[f"{owner}." if owner else ""])[key] = value
    return changed


def _other_values(key, value, model_class):
    """Values of a setting that may add, remove or resize tensors."""
    if isinstance(value, bool):
        return [not value]
    if key == "moe_layers" and value:  # Llama 4 Maverick has dense layers between them
        return [value[1::2]]
    if (key, value) == ("norm_rel_ebd", "none"):  # DeBERTa-v3
        return ["layer_norm"]
    if key == "id2label":
        return [dict(enumerate("abcdefg"))]
    if isinstance(value, int | float):
        if _SIZES.fullmatch(key):
            return [value * 2]
        if _ON_OR_OFF.search(key) or not value or "scale" in key:
            return [0, None] if value else [type(value)(2)]
        if isinstance(value, int) and (value == 1 or _PERIODS.search(key)):
            return [2] if value == 1 else [1]
        return [value - 1] if _COUNTS.search(key) and isinstance(value, int) else []
    if value is None or value == []:
        return [[0]] if value == [] or re.search("(layers|ids|indices|indexes)$", key) else [16]
    if isinstance(value, list | tuple) and value and all(value[0] == item and item in (0, 1) for item in value):
        return [[*value[:-1], type(value[0])(not value[0])]]
    source = source_of(model_class.__module__)
    if isinstance(value, str):
        compared = re.findall(rf"{key} (?:[=!]=|(?:not )?in) ([^:\n]+)", source)
        return sorted(set(re.findall(r'"([\w-]+)"', " ".join(compared))) - {value})
    if isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value) and "type" in key:
        kinds = set(re.findall(r'(?:type\w*|\]) [=!]= "(\w+)"', source)) - {"default", "mps", "cuda", "cpu", *value}
        return [[*value[:-1], kind] for kind in sorted(kinds)]
    return []


@cache
def source_of(module_name):
    return inspect.getsource(sys.modules[module_name])


@contextlib.contextmanager
def _recorded_reads():
    """Collects the class of the config and the name of each setting that a module's constructor reads."""
    read, original = set(), PreTrainedConfig.__getattribute__

    def recording(config, key):
        if not sys._getframe(1).f_code.co_filename.endswith(("configuration_utils.py", "copy.py", "dataclasses.py")):
            read.add((type(config), key))
        return original(config, key)

    with mock.patch.object(PreTrainedConfig, "__getattribute__", recording):
        yield read
