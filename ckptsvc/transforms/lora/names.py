"""The parts of a PEFT model, under the names that the model has without PEFT. Takes live and saved names alike."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...catalog import Catalog, Parameter
from ...catalog.wrappers import unwrapped

ROOT = "base_model.model."
WRAPPED = ".base_layer"
_LORA = re.compile(
    r"(?P<layer>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(\.(?!(weight|bias)$)(?P<adapter>[^.]+))?(\.weight|(?P<bias>\.bias))?"
)
# With resized embeddings, an adapter file also has `lm_head.modules_to_save.weight`, without an adapter's name.
_COPY = re.compile(r"(?P<module>.+)\.modules_to_save(\.(?P<adapter>[^.]+))?(?P<rest>\..+)")
_INSIDE_WRAPPER = re.compile(r"\.(base_layer|original_module)(?=\.)")
_OTHER_METHOD = re.compile(r"\.((lora|hada|lokr|oft)_\w+|ia3_l|trainable_tokens_\w+)(\.|$)|(^|\.)prompt_e(nc|mb)")


@dataclass
class Adapter:
    # By layer, its tensors under A, B, B.bias, embedding_A, embedding_B and magnitude_vector. A module with several
    # `target_parameters` is wrapped once for each, and the names of the inner layers end in `.base_layer`.
    layers: dict[str, dict[str, Parameter]] = field(default_factory=dict)
    copies: dict[str, Parameter] = field(default_factory=dict)  # of `modules_to_save`
    stored_names: dict[str, str] = field(default_factory=dict)  # each name in the checkpoint, with this adapter's name


@dataclass
class Parts:
    weights: dict[str, str]  # for each other tensor, from its name in the checkpoint to its plain name
    adapters: dict[str, Adapter]  # the name of a saved adapter is ""
    unknown: list[str]  # tensors of other PEFT methods
    outer: str  # the modules that the script put around the model, as a prefix


def split(catalog: Catalog, ignored: Iterable[str] = ()) -> Parts:
    skipped, plain = set(ignored), without_wrappers(catalog.parameters)
    outer = next((name.partition(ROOT)[0] for name in plain.values() if ROOT in name), "")
    parts = Parts({}, {}, [], outer)
    originals = {plain_name(name) for name in plain.values() if ".original_module." in name}
    for stored, parameter in catalog.parameters.items():
        name = plain[stored].replace(ROOT, "", 1)
        if match := _LORA.fullmatch(name) or _COPY.fullmatch(name):
            if stored in skipped:
                continue
            adapter = parts.adapters.setdefault(owner := match["adapter"] or "", Adapter())
            adapter.stored_names[stored] = owner
            if match.re is _LORA:
                adapter.layers.setdefault(match["layer"], {})[match["part"] + (match["bias"] or "")] = parameter
            else:
                adapter.copies[plain_name(match["module"] + match["rest"])] = parameter
        elif _OTHER_METHOD.search(name):
            parts.unknown.append(stored)
        elif name not in originals:  # an adapter file repeats a trained copy under the module's plain name
            parts.weights[stored] = plain_name(name)
    return parts


def without_wrappers(names: Iterable[str]) -> dict[str, str]:
    """Each name without the parts that torch.compile, FSDP or DistributedDataParallel added."""
    plain = {name: unwrapped(name) for name in names}
    if all(name.startswith("module.") for name in plain.values()):
        return {name: rest.removeprefix("module.") for name, rest in plain.items()}
    return plain


def plain_name(name: str) -> str:
    return _INSIDE_WRAPPER.sub("", name.replace(ROOT, "", 1))


def module_of(layer: str) -> str:
    return layer.replace(WRAPPED, "")
