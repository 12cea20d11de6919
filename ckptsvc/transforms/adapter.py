"""Keep only a PEFT run's adapter, under the names that PEFT saves."""

from __future__ import annotations

import re
from dataclasses import replace

from ..catalog import Catalog
from ..catalog.wrappers import FROZEN_WEIGHTS_EXCLUDED, unwrapped, without_adapter_name
from ..errors import ExportRefused
from ..wording import option, some
from .base import Config, Configs, Context, with_names
from .embeddings import EMBEDDING, INPUT_EMBEDDING, embedding_shapes, other_vocabulary

# The methods that save their weights as they are in memory. Others compute, compress or share what they save.
_METHODS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "LN_TUNING", "PROMPT_TUNING", "PREFIX_TUNING")
_PEFT_MODULE = r"\.((lora|hada|lokr|oft)_\w+|ia3_l|ln_tuning_layers|trainable_tokens_delta|modules_to_save)"
# In memory a name includes its adapter's name (`lora_A.default.weight`). A saved name does not (`lora_A.weight`).
_LIVE_NAME = re.compile(rf"({_PEFT_MODULE}|(^|\.)prompt_encoder)\.(?!(weight|bias)$)(?P<adapter>[^.]+)(\.|$)")
_SAVED_NAME = re.compile(rf"{_PEFT_MODULE}(\.weight)?$|^prompt_embeddings$")
_PROMPTS = re.compile(r"(?P<prefix>(.+\.)?)prompt_encoder\.[^.]+\.embedding\.weight")
_LORA_PAIRS = ((".lora_A.", ".lora_B."), (".lora_B.", ".lora_A."))
_ROOT = "base_model.model."


def adapter(catalog: Catalog, context: Context) -> Catalog:
    config = context.configs.adapter
    _require_known_method(config)
    warnings = [warning for warning in catalog.warnings if warning != FROZEN_WEIGHTS_EXCLUDED]  # of the base model
    plain = {name: unwrapped(name) for name in catalog.parameters}
    if all(unwrapped(name).startswith("module.") for name in context.source.parameters):  # DistributedDataParallel
        plain = {name: rest.removeprefix("module.") for name, rest in plain.items()}
    owners = {name: match["adapter"] for name in plain if (match := _LIVE_NAME.search(plain[name]))}
    if owners:
        chosen = choose_adapter(catalog, owners)
        embeddings = _resized_embeddings(catalog, context.configs, warnings)
        names = [
            name
            for name in catalog.parameters
            if (owners[name] == chosen if name in owners else name in embeddings or _is_trained(catalog, name, config))
        ]
        prompts = next(filter(None, (_PROMPTS.fullmatch(plain[name]) for name in names)), None)
        saved = {name: _saved_name(plain[name], chosen, prompts) for name in names}
    elif any(map(_SAVED_NAME.search, plain.values())):
        saved = {name: _from_root(rest) for name, rest in plain.items()}
    else:
        raise ExportRefused(
            f"{catalog.path} holds no PEFT adapter that ckptsvc knows ({some(_METHODS, 12)}). Its names are like "
            f"{some(catalog.parameters, 3)}. Leave out {option('adapter')}.",
            "no_adapter",
            option="adapter",
        )
    _require_complete(context.source, saved)
    return replace(with_names(catalog, saved), warnings=tuple(warnings))


def _require_known_method(config: Config | None) -> None:
    if config is None:
        return
    method = str(config.get("peft_type"))
    if method == "ADALORA" and config.get("rank_pattern"):
        method = "ADALORA with a rank_pattern"
    if method == "PREFIX_TUNING" and config.get("prefix_projection"):
        method = "PREFIX_TUNING with prefix_projection"
    if method not in _METHODS:
        raise ExportRefused(
            f"The adapter's method is {method}, and ckptsvc knows only {some(_METHODS, 12)}. Export it with "
            f"{option('trainable_only', True)}, load that into the PEFT model with strict=False, and call "
            "save_pretrained.",
            "adapter_unsupported",
            option="adapter",
        )


def choose_adapter(catalog: Catalog, owners: dict[str, str]) -> str:
    trained = {adapter for name, adapter in owners.items() if catalog.parameters[name].kind == "trainable"}
    first, *others = sorted(trained or set(owners.values()))
    if others:
        raise ExportRefused(
            f"{catalog.path} holds several adapters: {some([first, *others])}. Leave out all but one, as with "
            f"{option('exclude', f'*.{others[0]}*')}.",
            "ambiguous_adapter",
            option="exclude",
        )
    return first


def _is_trained(catalog: Catalog, name: str, config: Config | None) -> bool:
    """For a tensor of the base model. PEFT loads any name from an adapter file, so all that was trained can go in."""
    parameter = catalog.parameters[name]
    if parameter.kind != "unknown" or catalog.groups:
        return parameter.kind == "trainable" and name == parameter.name
    ending = {"all": "bias", "lora_only": ".base_layer.bias"}.get(str((config or {}).get("bias")))
    return ending is not None and name.endswith(ending)


def _resized_embeddings(catalog: Catalog, configs: Configs, warnings: list[str]) -> set[str]:
    """The frozen input and output embeddings, if the run resized them: the base model lacks their new rows.

    The evidence is a config with another vocabulary size, or embeddings in the adapter file that the trainer saved.
    """
    shapes = embedding_shapes(catalog)
    frozen = [name for name in shapes if catalog.parameters[name].kind != "trainable"]
    saved = [name for name in configs.saved_adapter or () if INPUT_EMBEDDING.search(name)]
    if not frozen:
        return set()
    rows = shapes[frozen[0]][0]
    config = configs.base_model or configs.model or {}
    # PEFT also saves the base_layer of an adapted embedding that was not resized, so that proves nothing.
    if other_vocabulary(catalog, config) or any(".base_layer." not in name for name in saved):
        warnings.append(
            f"The run resized the embeddings to {rows} rows, so the adapter includes them. Call "
            f"resize_token_embeddings({rows}) on the base model before PeftModel.from_pretrained."
        )
        return {n for n, p in catalog.parameters.items() if EMBEDDING.search(n) and p.weight.shape[:1] == (rows,)}
    if configs.base_model_name and configs.base_model is None and (saved or configs.saved_adapter is None):
        warnings.append(
            f"The embeddings ({rows} rows) are left out. If the run resized them, the adapter needs them: give a "
            f"folder with the config.json of {configs.base_model_name} as {option('assets_from')}."
        )
    return set()


def _saved_name(name: str, adapter: str, prompts: re.Match[str] | None) -> str:
    if _PROMPTS.fullmatch(name):
        return "prompt_embeddings"
    if _LIVE_NAME.search(name):
        name = without_adapter_name(name, adapter)
    if prompts:  # with prompt tuning, PEFT's names do not start with base_model.model
        return name.removeprefix(prompts["prefix"])
    return _from_root(name) if _ROOT in name else _ROOT + name  # transformers' add_adapter makes no PeftModel


def _from_root(name: str) -> str:
    """Without the names of any modules that the script put around the PeftModel."""
    return name[max(0, name.find(_ROOT)) :]


def _require_complete(source: Catalog, saved: dict[str, str]) -> None:
    placeholders = [name for name in saved if source.parameters[name].weight.shape == (0,)]
    partners = [name.replace(*pair) for pair in _LORA_PAIRS for name in saved if pair[0] in name]
    absent = [name for name in partners if name.endswith("weight") and name not in source.parameters]
    absent += [name for name in source.missing if _LIVE_NAME.search(name) and ".base_layer." not in name]
    if placeholders or absent:
        raise ExportRefused(
            f"{source.path} does not hold the values of {some(placeholders + absent, 3)}. If the run used stage 3, "
            "give the step folder with its shards. If the trainer left frozen weights out, they cannot be recovered.",
            "weights_missing",
        )
    if len(set(saved.values())) < len(saved) or any("prompt_encoder." in name for name in saved.values()):
        raise ExportRefused(
            f"{source.path} holds the weights of more than one adapter, or a prompt encoder whose output PEFT would "
            f"compute and save. Choose one model with {option('include')}, or export with "
            f"{option('trainable_only', True)}.",
            "adapter_unsupported",
        )
