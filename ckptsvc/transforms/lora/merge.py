"""Putting a model together from a checkpoint, its base and its adapter."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from ...catalog import Catalog, Parameter
from ...catalog.wrappers import FROZEN_WEIGHTS_EXCLUDED
from ...errors import ExportRefused, NotFound
from ...patterns import matching
from ...wording import option, some
from ..adapter import choose_adapter
from ..base import Config, Context, with_names, with_output_scaling_stated
from ..cast import scaled_or_packed
from ..dequantize import dequantized, is_block_scaled, without_quantization
from ..embeddings import EMBEDDING, INPUT_EMBEDDING, numbers
from ..select import unmatched_excludes
from . import names
from .base_model import as_frozen, base_weights, require_all_adapted
from .heads import HEAD, SCORE, TIED, TiedHead, classifier_config, with_resized_logits_bias
from .names import ROOT, WRAPPED, Adapter, Parts
from .updates import Settings, unsupported, updates


def filled(context: Context) -> Context:
    """The checkpoint with the weights that only its base has, under names like its own."""
    catalog, parts = context.source, names.split(context.source)
    own = {plain: catalog.parameters[stored] for stored, plain in parts.weights.items()}
    layers = {layer for adapter in parts.adapters.values() for layer in adapter.layers}
    copies = {name for adapter in parts.adapters.values() for name in adapter.copies}
    lacking = _plain_missing(catalog)
    wanted = {*map(names.module_of, layers), *(name.rpartition(".")[0] for name in lacking.values())}
    base, warnings = base_weights(context, own, wanted, parts.outer)
    example = next(iter(catalog.parameters))
    is_peft = any(ROOT in name for name in catalog.parameters)
    wrappers = example.removesuffix(names.without_wrappers(catalog.parameters)[example])
    recorded = {plain: stored for stored, plain in lacking.items()}

    def stored_name(plain: str) -> str:
        module, dot, last = plain.rpartition(".")
        depth = sum(module + WRAPPED * count in layers for count in range(8))
        inner = module + (".original_module" if plain in copies else WRAPPED * depth) + dot + last
        inner = parts.outer + ROOT + inner.removeprefix(parts.outer) if is_peft else inner
        return recorded.get(plain) or (wrappers if wrappers != example else "") + inner

    parameters, added = dict(catalog.parameters), dict(own)
    for plain in sorted(() if _is_complete(catalog) else base.keys() - own.keys(), key=_stored_first(base)):
        origin = added.get(base[plain].name) or as_frozen(base[plain], stored_name(plain))  # a tie stays a tie
        parameters[stored_name(plain)] = added[plain] = origin
    missing = _still_missing(catalog, lacking, added, context.configs.model)
    result = replace(catalog, parameters=parameters, missing=missing, warnings=_warnings(context, warnings))
    return _with_fitting_config(replace(context, source=result), added)


def merged(context: Context) -> Context:
    catalog = context.source
    parts = names.split(catalog, matching(context.options.exclude, catalog.parameters))
    adapter = _choose(catalog, parts)
    settings = _settings(context, parts)
    context = _unquantized(replace(context, source=with_names(catalog, parts.weights)))
    weights, copies = dict(context.source.parameters), dict(adapter.copies)
    originals = {plain for stored, plain in parts.weights.items() if ".original_module." in stored}
    for name in [name for name in weights if "" in parts.adapters and _is_saved_copy(name, settings)]:
        if name not in originals:
            copies.setdefault(name, weights.pop(name))

    modules = set(map(names.module_of, adapter.layers))
    warnings: list[str] = []
    unstored = modules - {name.rpartition(".")[0] for name in weights}
    if (base_model := context.base) is not None:
        own, score = weights | copies, copies.get(parts.outer + SCORE)
        if config := classifier_config(context.configs.model, settings, score):
            context, own = context.with_config(config), {name: p for name, p in own.items() if p is not score}
        base, warnings = base_weights(context, own, modules, parts.outer)
        if score and settings.config.get("task_type") == "SEQ_CLS":
            base.pop(parts.outer + HEAD, None)
        if unstored or not _is_complete(catalog):
            require_all_adapted(base_model, base.keys() - copies.keys(), modules, settings.targets_everywhere)
            weights = _with_base(weights, base)
    elif unstored - {parts.outer + HEAD.removesuffix(".weight")} or _is_adapter_file(parts, weights):
        raise _needs_base(catalog, settings)
    if unstored and settings.changes_the_base:
        method = settings.config["init_lora_weights"]
        raise unsupported(f"The adapter's init_lora_weights, {method!r}, changed the base model's weights")

    head = TiedHead(weights, modules, copies, context.configs.model or {}, parts.outer)
    changed: dict[str, Parameter] = {}  # by stored name, since tied names change together
    for update in updates(adapter.layers, weights, settings):
        old = weights[update.name]
        weight = update.applied_to(changed.get(old.name, old).weight)
        changed[old.name] = Parameter(old.name, "trainable", weight, fixed_dtype=old.fixed_dtype)
    warnings += head.warnings(changed)
    weights = head.with_copies({name: changed.get(p.name, p) for name, p in weights.items()}, copies, settings)
    weights = with_resized_logits_bias(weights, parts.outer)

    missing = _still_missing(catalog, _plain_missing(catalog), weights, context.configs.model)
    of_adapters = catalog.parameters.keys() - parts.weights.keys()
    warnings += unmatched_excludes(context.options, weights, missing, of_adapters)
    result = replace(catalog, parameters=weights, groups=(), missing=missing, warnings=_warnings(context, warnings))
    context = _with_fitting_config(replace(context, source=result), weights)
    return context.with_config(_untied(context.configs.model)) if head.is_untied else context


def _untied(config: Config | None) -> Config | None:
    return config and _set(with_output_scaling_stated(config), TIED, False, add=True)


def _choose(catalog: Catalog, parts: Parts) -> Adapter:
    if parts.unknown:
        raise unsupported(f"{catalog.path} has tensors that are not plain LoRA's, such as {parts.unknown[0]}")
    owners = {name: owner for a in parts.adapters.values() if a.layers for name, owner in a.stored_names.items()}
    if not owners:
        raise ExportRefused(
            f"{catalog.path} holds no LoRA adapter. Its names are like {some(catalog.parameters, 3)}. Leave out "
            f"{option('merge_lora', True)}.",
            "no_adapter",
            option="merge_lora",
        )
    adapter = parts.adapters[choose_adapter(catalog, owners)]
    if empty := [n for n in (*adapter.stored_names, *parts.weights) if catalog.parameters[n].weight.shape == (0,)]:
        raise ExportRefused(
            f"{catalog.path} does not hold the values of {some(empty, 3)}. If the run used stage 3, give the step "
            "folder with its shards.",
            "weights_missing",
        )
    return adapter


def _settings(context: Context, parts: Parts) -> Settings:
    if context.configs.adapter is None:
        raise NotFound(
            "No adapter_config.json lies beside the checkpoint, and the weights do not tell its settings, such as "
            f"lora_alpha. Give the folder that has it as {option('assets_from')}. `peft_config.save_pretrained(DIR)` "
            "writes one.",
            "assets_not_found",
            option="assets_from",
        )
    return Settings(context.configs.adapter, parts.outer)


def _unquantized(context: Context) -> Context:
    """A QLoRA run may hold its base in 4 or 8 bits. The unquantized `base` then takes the place of all of that."""
    catalog = context.source
    codes = scaled_or_packed(catalog, context.configs.model)
    if context.base is not None and codes and not any(is_block_scaled(catalog, p) for p in codes):
        modules = tuple({p.name.rpartition(".")[0] + "." for p in codes})
        kept = (name for name, p in catalog.parameters.items() if p.kind == "trainable" or not name.startswith(modules))
        context = replace(context, source=with_names(catalog, {name: name for name in kept}))
    context = dequantized(context, f"Give the model's unquantized weights as {option('base')}.", "base")
    return context.with_config(without_quantization(context.configs.model))


def _is_adapter_file(parts: Parts, weights: Mapping[str, Parameter]) -> bool:
    """PEFT saves biases and adapted embeddings with the adapter, so these are no sign of a whole model."""
    is_saved = "" in parts.adapters
    return not weights or (is_saved and all(name.endswith("bias") or EMBEDDING.search(name) for name in weights))


def _is_saved_copy(name: str, settings: Settings) -> bool:
    """In an adapter file, a module of `modules_to_save` has its plain name."""
    parts = name.split(".")
    return any(settings.lists("modules_to_save", ".".join(parts[:end])) for end in range(1, len(parts)))


def _needs_base(catalog: Catalog, settings: Settings) -> ExportRefused:
    named = settings.config.get("base_model_name_or_path")
    return ExportRefused(
        f"{catalog.path} holds an adapter, but not the model that it changes. Give the model that the run started "
        f"from as {option('base')}." + (f" adapter_config.json names it {named!r}." if named else ""),
        "weights_missing",
        option="base",
    )


def _is_complete(catalog: Catalog) -> bool:
    """A trainer that stored some frozen weights stored them all. The base's others were then not in the model."""
    has_frozen = any(parameter.kind == "frozen" for parameter in catalog.stored)
    return has_frozen and not catalog.missing and FROZEN_WEIGHTS_EXCLUDED not in catalog.warnings


def _with_base(own: Mapping[str, Parameter], base: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """In the base's order. A name that is tied in the base follows the checkpoint's tensor, if it has one."""
    frozen = {p.name: as_frozen(p, p.name) for p in base.values()}
    return {name: own.get(p.name) or frozen[p.name] for name, p in base.items()} | dict(own)


def _stored_first(parameters: Mapping[str, Parameter]) -> Callable[[str], tuple[bool, int]]:
    order = {name: index for index, name in enumerate(parameters)}
    return lambda name: (parameters[name].name != name, order[name])


def _plain_missing(catalog: Catalog) -> dict[str, str]:
    plain = names.without_wrappers([*catalog.parameters, *catalog.missing])
    return {name: names.plain_name(plain[name]) for name in catalog.missing}


def _still_missing(
    catalog: Catalog, plain: Mapping[str, str], weights: Mapping[str, Parameter], config: Config | None
) -> dict[str, str]:
    """A reader may also have guessed `weight` for an adapted module that has other tensors, or `*` for a model."""
    modules = {name.rpartition(".")[0] for name in weights}

    def is_there(name: str) -> bool:
        is_guess = name.endswith(f"{WRAPPED}.weight") and plain[name].removesuffix(".weight") in modules
        is_tied_head = plain[name].endswith(HEAD) and (config or {}).get(TIED) is not False
        return plain[name] in weights or is_guess or is_tied_head or name.endswith("*")

    return {name: reason for name, reason in catalog.missing.items() if not is_there(name)}


def _warnings(context: Context, added: list[str]) -> tuple[str, ...]:
    if context.base is None:
        return (*context.source.warnings, *added)
    own = (warning for warning in context.source.warnings if warning != FROZEN_WEIGHTS_EXCLUDED)
    return (*own, *context.base.source.warnings, *added)


def _with_fitting_config(context: Context, weights: Mapping[str, Parameter]) -> Context:
    """A config that came from the base knows neither that this was dequantized, nor that the run added tokens."""
    config = context.configs.model
    if context.base is None or config is None:
        return context
    if not scaled_or_packed(context.source, None):
        config = without_quantization(config) or {}
    before, after = (
        {p.weight.shape[0] for name, p in parameters.items() if INPUT_EMBEDDING.search(name) and p.weight.shape[1:]}
        for parameters in (context.base.source.parameters, weights)
    )
    if len(before) == len(after) == 1 and before != after and set(numbers(config, "^vocab_size$")) == before:
        config = _set(config, "vocab_size", after.pop())
    return context.with_config(config)


def _set(config: Config | None, key: str, value: object, add: bool = False) -> Config | None:
    """Wherever the config or its `text_config` has the key. With `add`, the top level gets it in any case."""
    if config is None:
        return None
    result = dict(config) | ({key: value} if add or key in config else {})
    if isinstance(config.get("text_config"), dict):
        result["text_config"] = _set(config["text_config"], key, value)
    return result
