"""What every transform is given, and helpers to build its result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..catalog import Catalog, Parameter
from ..options import ExportOptions

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Configs:
    """What the files beside a checkpoint say about the model. Each is None if its file was not found."""

    model: Config | None = None  # config.json
    # These two are read only for Hugging Face's layout.
    saved_names: frozenset[str] = frozenset()  # of the model that the run started from, or that its trainer saved
    tokenizer_size: int | None = None  # read only if there is no config.json
    # The rest are read only to export or merge an adapter.
    adapter: Config | None = None  # adapter_config.json
    base_model_name: str | None = None
    base_model: Config | None = None  # the config.json of the model that the run started from
    saved_adapter: frozenset[str] | None = None  # the names in the adapter file that the trainer saved


@dataclass(frozen=True)
class Context:
    source: Catalog  # before any of `TRANSFORMS`
    options: ExportOptions
    configs: Configs = Configs()
    base: Context | None = None  # the model that the option `base` names

    def with_config(self, config: Config | None) -> Context:
        return replace(self, configs=replace(self.configs, model=config))


def is_diffusers(config: Config | None) -> bool:
    return config is not None and "_diffusers_version" in config


def setting(config: Any, path: str) -> Any:
    """The value at a dotted path, such as `text_config.vocab_size`, or None."""
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else None
    return config


def with_setting(config: Config, path: str, value: Any) -> Config:
    key, _, rest = path.partition(".")
    return {**config, key: with_setting(config.get(key) or {}, rest, value) if rest else value}


def with_output_scaling_stated(config: Config) -> Config:
    """Call this before untying. Without its own setting, T5 scales its decoder's output only if the head is tied."""
    if config.get("model_type") not in ("t5", "longt5", "umt5"):
        return config
    return {"scale_decoder_outputs": config.get("tie_word_embeddings") is not False, **config}


def with_names(catalog: Catalog, names: Mapping[str, str]) -> Catalog:
    """Keep only the tensors in `names`, each under the name that it maps to. Tied names stay tied."""
    if len(names) == len(catalog.parameters) and all(old == new for old, new in names.items()):
        return catalog
    kept: dict[str, Parameter] = {}  # by old stored name
    parameters = {}
    for old, new in names.items():
        parameter = catalog.parameters[old]
        if parameter.name not in kept:
            stored_as = names.get(parameter.name, new)  # if its stored name is dropped, the first tied name takes over
            kept[parameter.name] = parameter if stored_as == parameter.name else replace(parameter, name=stored_as)
        parameters[new] = kept[parameter.name]
    groups = (replace(g, order=tuple(kept[name].name for name in g.order if name in kept)) for g in catalog.groups)
    return replace(catalog, parameters=parameters, groups=tuple(groups))


def with_warnings(catalog: Catalog, warnings: Iterable[str]) -> Catalog:
    added = tuple(warnings)
    return replace(catalog, warnings=catalog.warnings + added) if added else catalog
