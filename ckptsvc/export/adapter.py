"""A PEFT run's adapter: which entries of the state dict are its own, and the names that PEFT saves them under."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..catalog import Catalog
from ..catalog.wrappers import unwrapped, without_adapter_name
from ..errors import ExportRefused
from ..wording import some

# The methods whose saved weights are their live ones. Others compute, compress or share what they save.
_METHODS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "LN_TUNING", "PROMPT_TUNING", "PREFIX_TUNING")
_HOLDER = r"\.((lora|hada|lokr|oft)_\w+|ia3_l|ln_tuning_layers|trainable_tokens_delta|modules_to_save)"
_OWNED = re.compile(rf"({_HOLDER}|(^|\.)prompt_encoder)\.(?!(weight|bias)$)(?P<adapter>[^.]+)(\.|$)")
_SAVED = re.compile(rf"{_HOLDER}(\.weight)?$|^prompt_embeddings$")
_PROMPTS = re.compile(r"(?P<around>(.+\.)?)prompt_encoder\.[^.]+\.embedding\.weight")
_HALVES = ((".lora_A.", ".lora_B."), (".lora_B.", ".lora_A."))
_ROOT = "base_model.model."


def adapter_names(catalog: Catalog, names: Sequence[str], config: dict[str, Any] | None) -> dict[str, str]:
    """The saved name of each of `names` that belongs in the adapter's file."""
    _require_method(config)
    owners = {name: match["adapter"] for name in names if (match := _OWNED.search(name))}
    if owners:
        adapter = _choose_adapter(catalog, owners)
        chosen = [n for n in names if (owners[n] == adapter if n in owners else _trained_too(catalog, n, config))]
        prompts = next(filter(None, map(_PROMPTS.fullmatch, map(unwrapped, chosen))), None)
        saved = {name: _saved_name(name, adapter, prompts) for name in chosen}
    elif any(map(_SAVED.search, names)):  # PEFT has saved it once already
        saved = {name: name for name in names}
    else:
        raise ExportRefused(
            f"{catalog.path} holds no PEFT adapter that ckptsvc knows ({some(_METHODS, 12)}); its names are like "
            f"{some(names, 3)}. Leave out --adapter.",
            "no_adapter",
        )
    _require_whole(catalog, saved)
    return saved


def _require_method(config: dict[str, Any] | None) -> None:
    if config is None:
        return
    method = str(config.get("peft_type"))
    if method == "ADALORA" and config.get("rank_pattern"):
        method = "ADALORA with a rank_pattern"
    if method == "PREFIX_TUNING" and config.get("prefix_projection"):
        method = "PREFIX_TUNING with prefix_projection"
    if method not in _METHODS:
        raise ExportRefused(
            f"The adapter's method is {method}, and --adapter knows {some(_METHODS, 12)}. Export it with "
            "--trainable-only, load that into the PEFT model with strict=False, and call save_pretrained.",
            "adapter_unsupported",
        )


def _choose_adapter(catalog: Catalog, owners: dict[str, str]) -> str:
    trained = {adapter for name, adapter in owners.items() if catalog.parameters[name].kind == "trainable"}
    first, *others = sorted(trained or set(owners.values()))
    if others:
        raise ExportRefused(
            f"{catalog.path} holds several adapters: {some([first, *others])}. Leave out all but one, as with "
            f"--exclude '*.{others[0]}*'.",
            "ambiguous_adapter",
        )
    return first


def _trained_too(catalog: Catalog, name: str, config: dict[str, Any] | None) -> bool:
    """PEFT loads any name of the model, so nothing that the run trained has to stay behind."""
    parameter = catalog.parameters[name]
    if parameter.kind != "unknown" or catalog.groups:
        return parameter.kind == "trainable" and name == parameter.name
    ending = {"all": "bias", "lora_only": ".base_layer.bias"}.get(str((config or {}).get("bias")))
    return ending is not None and name.endswith(ending)


def _saved_name(name: str, adapter: str, prompts: re.Match[str] | None) -> str:
    name = unwrapped(name)
    if _PROMPTS.fullmatch(name):
        return "prompt_embeddings"
    if _OWNED.search(name):
        name = without_adapter_name(name, adapter).replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
    if prompts:  # no tuner lies between the PeftModel and the base, so there is no root
        return name.removeprefix(prompts["around"])
    # A script's own module may lie around the PeftModel, and transformers' add_adapter makes none.
    return _ROOT + name.split(_ROOT, 1)[-1]


def _require_whole(catalog: Catalog, saved: dict[str, str]) -> None:
    hollow = [name for name in saved if catalog.parameters[name].weight.shape == (0,)]
    halves = [name.replace(*pair) for pair in _HALVES for name in saved if pair[0] in name and name.endswith("weight")]
    lacking = [name for name in halves if name not in catalog.parameters]
    lacking += [name for name in catalog.missing if _OWNED.search(name) and ".base_layer." not in name]
    if hollow or lacking:
        raise ExportRefused(
            f"{catalog.path} does not hold the values of {some(hollow + lacking, 3)}. If the run used stage 3, give "
            "the step folder with its shards; if the trainer left frozen weights out, they cannot be recovered.",
            "weights_missing",
        )
    if len(set(saved.values())) < len(saved) or any("prompt_encoder." in name for name in saved.values()):
        raise ExportRefused(
            f"{catalog.path} holds more than one adapter's weights, or a prompt encoder whose output PEFT would save. "
            "Choose one model with --include, or export with --trainable-only.",
            "adapter_unsupported",
        )
