"""Give the model as transformers' `save_pretrained` would write it, or refuse one that would not load completely."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from ...catalog import Catalog, DType, FixedDType, Parameter
from ...catalog.wrappers import unwrapped, without_ddp
from ...errors import ExportRefused, NotFound
from ...wording import option, some
from ..base import Config, Context, is_diffusers, setting, with_output_scaling_stated, with_setting, with_warnings
from . import is_saved_model
from .checks import absent_tensors, is_from_pretraining, unknown_tensors, unobserved_module, wrong_sizes
from .matching import Match, best_match
from .naming import in_live_names, in_saved_names, spellings, with_tied_names
from .rearranging import rearranged
from .tables import FP32_UNDER, NOT_SAVED, TIED, Architecture, Tie, architectures_of
from .translation import from_trainer_layout

KEPT_BY_THE_ARCHITECTURE = "transformers keeps them in fp32 for this architecture"
_GENERATION_SETTING = re.compile(
    r"(forced_)?(bos|eos|pad|decoder_start)_token_id|use_cache|(max|min)_length|num_beams|do_sample|temperature|top_[kp]"
    r"|(length|repetition)_penalty|early_stopping|no_repeat_ngram_size|(begin_)?suppress_tokens"
)


def as_saved(catalog: Catalog, context: Context) -> Catalog:
    catalog = _without_wrappers(catalog, context.configs.model)
    catalog = from_trainer_layout(catalog, context.configs) or catalog
    config = _require_config(catalog, context)
    catalog = replace(catalog, config=config)
    if is_diffusers(config):
        return catalog
    match = None if _has_own_code(config) else best_match(catalog.parameters, config, is_saved_model(catalog))
    if match is None:
        return with_warnings(catalog, [_unknown_type_warning(config)])

    architecture = match.architecture
    inside = rearranged(catalog, {name: name.removeprefix(match.prefix) for name in catalog.parameters})
    is_quantized = bool(config.get("quantization_config"))
    if is_quantized and match.saved_names:  # the tables do not have the names of codes and scales
        return inside
    live = inside if match.saved_names is None else in_live_names(inside, match.saved_names, config)
    live = with_tied_names(live, architecture, config)
    warnings = [] if is_quantized else list(_check(live, match, config, context))
    live = _with_ties_as_saved(_with_fp32_tensors(live, architecture), architecture, config)
    saved = in_saved_names(live, architecture, config)
    # A model that was loaded from a checkpoint with older names is saved under those names again.
    saved = _with_spellings_of(saved, inside.parameters if match.saved_names else context.configs.saved_names)
    named = config.get("architectures")
    if match.alternatives:
        classes = some((architecture.name, *match.alternatives))
        warnings.append(
            f"config.json names {named or 'no class'}, and the tensors fit {classes} equally. "
            f"The export names {architecture.name}. Load it with the class that was trained."
        )
    saved = replace(saved, config={**(live.config or config), "architectures": [architecture.name]})
    return with_warnings(saved, warnings)


def generation_config(config: Config) -> Config | None:
    """What transformers derives from config.json for a model that generates and has no generation_config.json."""
    named = config.get("architectures")
    if not any([found.name] == named and found.generates for found in architectures_of(config.get("model_type"))):
        return None
    text = config.get("text_config")
    settings = (*(text.items() if isinstance(text, dict) else ()), *config.items())
    given = {key: value for key, value in settings if value is not None and _GENERATION_SETTING.fullmatch(key)}
    return {"_from_model_config": True, **given}


def _without_wrappers(catalog: Catalog, config: Config | None) -> Catalog:
    """Some models have a submodule called `module`. For the others, that name is DistributedDataParallel's."""
    classes = architectures_of((config or {}).get("model_type"))
    if classes and not any(architecture.tensors.has_part("module") for architecture in classes):
        return rearranged(catalog, {name: without_ddp(name) for name in catalog.parameters})
    names = {name: unwrapped(name) for name in catalog.parameters}
    while all(name.startswith("module.") for name in names.values()):
        names = {old: new.removeprefix("module.") for old, new in names.items()}
    return rearranged(catalog, names)


def _require_config(catalog: Catalog, context: Context) -> Config:
    if example := next((name for name in catalog.parameters if ".base_layer." in name or ".lora_" in name), None):
        raise ExportRefused(
            f"Names such as {example} are those of a PEFT model, which from_pretrained would leave random. Merge the "
            f"adapter with {option('merge_lora', True)}, or export it alone with {option('adapter', True)}.",
            "adapter_not_merged",
            option="merge_lora",
        )
    if (config := catalog.config or context.configs.model) is None:
        raise NotFound(
            f"No config.json lies beside {catalog.path}, and {option('to', 'hf')} needs it to know the architecture. "
            f"Give the folder of the model that the run started from as {option('assets_from')}.",
            "assets_not_found",
            option="assets_from",
        )
    return config


def _has_own_code(config: Config) -> bool:
    classes = config.get("auto_map")
    return isinstance(classes, dict) and any(name.startswith("AutoModel") for name in classes)


def _unknown_type_warning(config: Config) -> str:
    model_type = config.get("model_type")
    if not _has_own_code(config):
        return f"The model type {model_type!r} is not known, so its names are kept and are not checked."
    advice = " If it was trained with transformers' own class, remove auto_map from config.json."
    return (
        f"config.json has an auto_map: this {model_type} model has its own code, so its names are kept and are not "
        f"checked.{advice if architectures_of(model_type) else ''}"
    )


def _check(live: Catalog, match: Match, config: Config, context: Context) -> Iterator[str]:
    """Raises for what from_pretrained would not load, or with `allow_missing` yields it as warnings."""
    architecture = match.architecture
    if architecture.unexplained:
        raise ExportRefused(
            f"ckptsvc does not know how transformers saves {some(architecture.unexplained)} of "
            f"{config['model_type']} models. Leave out {option('to')} to keep the checkpoint's names.",
            "unmapped_tensors",
            option="to",
        )
    modules = {n: unobserved_module(n, architecture) for n in unknown_tensors(live.parameters, architecture, config)}
    unknown = [name for name, module in modules.items() if module is None]
    if buffers := [name for name in unknown if live.parameters[name].kind == "buffer"]:  # a script may register its own
        yield f"{architecture.name} does not have the buffers {some(buffers, 3)}. from_pretrained skips them."
        unknown = [name for name in unknown if live.parameters[name].kind != "buffer"]
    if is_saved_model(live) and (unused := list(filter(is_from_pretraining, unknown))):
        yield f"{architecture.name} does not use {some(unused, 3)}. They are written too."
        unknown = [name for name in unknown if name not in unused]
    if rare := {name: module for name, module in modules.items() if module is not None}:
        yield f"{some(rare, 3)} belong to a variant of this architecture that ckptsvc cannot check for completeness."
    unchecked = tuple(f"{module}." for module in set(rare.values()))  # other modules there may be replaced by these
    needed = absent_tensors(live.parameters, architecture, config)
    absent = dict.fromkeys((*(n for n in needed if not n.startswith(unchecked)), *_left_out(live, match, context)))
    problems = list(wrong_sizes(live, architecture, config))
    if absent:
        problems.append(f"It needs {some(absent)}, which the export lacks and from_pretrained would leave random")
    if unknown:
        problems.append(f"It has no place for {some(unknown)}, which from_pretrained would skip")
    if not problems:
        return
    message = f"The tensors are not those of the {architecture.name} that config.json describes. {'. '.join(problems)}."
    if not context.options.allow_missing:
        extra = f" Leave out what is not part of the model with {option('exclude')}." if unknown else ""
        raise ExportRefused(
            f"{message} Give a folder with the run's own config.json as {option('assets_from')}.{extra} To write "
            f"the export as it is, give {option('allow_missing', True)}.",
            "weights_missing" if absent else "config_mismatch",
            option="allow_missing",
        )
    yield message


def _left_out(live: Catalog, match: Match, context: Context) -> Iterator[str]:
    """Tensors that only some configs have, which this model had until `include` or `exclude` dropped them."""
    options = context.options
    if (options.include or options.exclude or options.trainable_only) and not (options.rename or options.strip_prefix):
        for name in (without_ddp(name).removeprefix(match.prefix) for name in context.source.parameters):
            node = match.architecture.tensors.find(name)
            if node and name not in live.parameters and {NOT_SAVED, TIED}.isdisjoint(node.flags or ""):
                yield name


def _flags(name: str, architecture: Architecture) -> str:
    node = architecture.tensors.find(name)
    return (node.flags or "") if node else ""


def _with_fp32_tensors(live: Catalog, architecture: Architecture) -> Catalog:
    flag = {DType.F16: FP32_UNDER["fp16"], DType.BF16: FP32_UNDER["bf16"]}.get(live.float_dtype or DType.F32)
    kept = {
        parameter.name: replace(parameter, fixed_dtype=FixedDType(DType.F32, KEPT_BY_THE_ARCHITECTURE))
        for name, parameter in live.parameters.items()
        if flag and flag in _flags(name, architecture) and parameter.weight.dtype.is_float and not parameter.fixed_dtype
    }
    return replace(live, parameters={name: kept.get(p.name, p) for name, p in live.parameters.items()})


def _with_ties_as_saved(live: Catalog, architecture: Architecture, config: Config) -> Catalog:
    """Drops the names that from_pretrained restores. Any other tied name becomes a copy without optimizer state."""
    parameters, warnings = dict(live.parameters), []
    for tie in architecture.ties:
        if tie.setting and tie.holds_for(config) and _differ(tie, parameters):
            config = with_setting(with_output_scaling_stated(config), tie.setting, False)
            if setting(config, f"text_config.{tie.setting}"):
                config = with_setting(config, f"text_config.{tie.setting}", False)
            warnings.append(
                f"config.json ties {tie.alias} to {tie.kept}, but the checkpoint has different values for them. Both "
                f"are written, and {tie.setting} is set to false."
            )
        elif tie.setting and not tie.default and setting(config, tie.setting) is None and tie.holds_for(config):
            # Only `text_config` states this tie, and most classes of transformers 5 read only the top level.
            config = with_setting(config, tie.setting, True)
    untied = {tie.alias for tie in architecture.ties if not tie.holds_for(config) or _differ(tie, parameters)}
    names_of: dict[str, list[str]] = {}  # by stored name
    for name, parameter in live.parameters.items():
        if NOT_SAVED not in _flags(name, architecture):
            names_of.setdefault(parameter.name, []).append(name)
    renames = {}
    copies: dict[str, Parameter] = {}
    for names in names_of.values():
        first, *rest = [name for name in names if name in untied or TIED not in _flags(name, architecture)] or names[:1]
        renames[first] = first
        copies |= {name: replace(parameters[name], name=name, states={}, scalars={}, group=None) for name in rest}
    catalog = rearranged(live, renames)
    return with_warnings(replace(catalog, parameters={**catalog.parameters, **copies}, config=config), warnings)


def _differ(tie: Tie, parameters: Mapping[str, Parameter]) -> bool:
    return len({parameters[name].name for name in (tie.alias, tie.kept) if name in parameters}) == 2


def _with_spellings_of(saved: Catalog, names: Collection[str]) -> Catalog:
    unmatched = (name for name in names if name not in saved.parameters)
    older = {spelling: name for name in unmatched for spelling in spellings(name) if spelling not in names}
    return rearranged(saved, {name: older.get(name, name) for name in saved.parameters}) if older else saved
