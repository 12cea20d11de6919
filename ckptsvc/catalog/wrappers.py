"""Parameter names as wrapper modules and PEFT change them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping

from . import Parameter

# A warning that an adapter export leaves out, because an adapter does not need those weights.
FROZEN_WEIGHTS_EXCLUDED = (
    "This step was saved with exclude_frozen_parameters. Any frozen weights of the model are not in it, and it does "
    "not record all their names."
)
# torch.compile, activation checkpointing, FSDP1 and Lightning. DDP's `module.` is also a common name of a submodule.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)\.")
_DDP = re.compile(r"(?<![^.])module\.")
_ADAPTER_NAME = re.compile(r"\.((lora|hada|lokr|oft)_\w+|ia3_l|modules_to_save)\.(?!(weight|bias)$)(?P<name>[^.]+)")
_ADAPTED_LAYER = re.compile(r"(?P<layer>.+)\.(lora_(embedding_)?A|ia3_l)(\.|$)")
_PEFT = re.compile(r"(^|\.)(base_model\.model|prompt_encoder)\.")


def unwrapped(name: str) -> str:
    """The name without the parts that wrapper modules add, at any depth."""
    return _WRAPPERS.sub("", name) if "_mod" in name else name  # the test is much faster than the pattern


def without_adapter_name(name: str, adapter: str = "default") -> str:
    """As PEFT saves it: `lora_A.default.weight` is `lora_A.weight`, and a trained copy has its module's name."""
    parts = name.split(".")
    if adapter not in parts:
        return name
    at = len(parts) - 1 - parts[::-1].index(adapter)
    name = ".".join(parts[: at - (at > 0 and parts[at - 1] == "modules_to_save")] + parts[at + 1 :])
    return name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def is_peft_name(name: str) -> bool:
    return ("base_model." in name or "prompt_encoder." in name) and _PEFT.search(name) is not None


def with_adapter_names(parameters: Mapping[str, Parameter]) -> dict[str, str]:
    """The live name for each name that PEFT saved without its adapter's name, which is taken to be "default"."""
    names = {name: name for name in parameters}
    trained = {name for name, parameter in parameters.items() if parameter.group is not None and is_peft_name(name)}
    if any(map(_ADAPTER_NAME.search, trained)) or not any(".lora_" in name for name in trained):
        return names
    for name in trained:
        module, _, leaf = name.rpartition(".")
        if leaf.startswith("lora_"):
            names[name] = f"{name}.default" + ".weight" * (leaf == "lora_magnitude_vector")
        elif module.rpartition(".")[2].startswith("lora_"):
            names[name] = f"{module}.default.{leaf}"
        elif f"{module}.weight" in trained and not module.endswith(".base_layer"):
            names[name] = f"{module}.modules_to_save.default.{leaf}"
    return names


def without_ddp(name: str) -> str:
    return _DDP.sub("", unwrapped(name))


class NameIndex:
    """Finds a state dict's name for a parameter that an optimizer or a live model names with other wrappers."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._tables: dict[Callable[[str], str], dict[str, str | None]] = {}

    def find(self, name: str) -> str | None:
        """None if no name matches, or if several match equally well."""
        if name in self._names:
            return name
        adapter = _ADAPTER_NAME.search(name)
        for candidate in (name, without_adapter_name(name, adapter["name"] if adapter else "default")):
            for simplify in (unwrapped, without_ddp):
                if found := self._table(simplify).get(simplify(candidate)):
                    return found
        return None

    def _table(self, simplify: Callable[[str], str]) -> dict[str, str | None]:
        if simplify not in self._tables:
            table = self._tables[simplify] = {}
            for name in self._names:
                simple = simplify(name)
                table[simple] = None if simple in table else name
        return self._tables[simplify]


def absent_bases(parameters: Mapping[str, Parameter]) -> Iterator[str]:
    """The base weights that an adapter's names imply, but that are not among `parameters`."""
    layers = dict.fromkeys(match["layer"] for name in parameters if (match := _ADAPTED_LAYER.match(name)))
    if layers:
        holders = {name.rpartition(".")[0] for name in parameters}
        yield from (f"{layer}.base_layer.weight" for layer in layers if not holders & {layer, f"{layer}.base_layer"})
    elif any(map(_PEFT.search, parameters)) and all(p.kind not in ("frozen", "unknown") for p in parameters.values()):
        yield "base_model.*"
