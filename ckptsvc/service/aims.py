"""What a checkpoint can be exported for, with the options to start from, and the weights that it lacks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..catalog import Catalog
from ..catalog.wrappers import FROZEN_WEIGHTS_EXCLUDED
from ..errors import CkptsvcError
from ..export.assets import find_assets
from ..export.inputs import earlier_steps, find_inputs
from ..formats import Source, format_of, steps_at
from ..options import ExportOptions
from ..transforms import Configs, Context
from ..transforms.adapter import adapter
from ..transforms.architectures import trainer_of
from ..transforms.cast import scaled_or_packed
from ..wording import inert
from .base_models import served_under_name
from .registry import Registry
from .schemas import Aim, Aims, MissingWeights

_USUAL_AVERAGE = 5  # steps


def aims_of(registry: Registry, source: Source, key: str | None) -> Aims:
    catalog, store = source.catalog, registry.store
    try:
        assets = find_assets(store, source.asset_dirs, ExportOptions(adapter=True))
        configs = assets.or_adapter_config(catalog.adapter_config).configs
    except CkptsvcError:  # a damaged config file, which the export's plan reports
        configs = Configs()
    bases = served_under_name(registry, configs.base_model_name) if configs.base_model_name else []
    base = bases[0].id if len(bases) == 1 else None
    missing = _missing(registry, source, base)
    earlier = len(earlier_steps(store, source, key))
    is_complete = not missing and configs.model is not None and _has_base_weights(catalog)
    return Aims(
        aims=list(_aims(catalog, configs, None if is_complete else base, earlier)),
        missing=missing,
        warnings=list(map(inert, catalog.warnings)),
        base=base,
        base_name=configs.base_model_name,
        earlier_steps=earlier,
        quantized=bool(scaled_or_packed(catalog, configs.model)),
        source=_path_of_only_this_step(registry, catalog).encode(errors="replace").decode(),
    )


def _aims(catalog: Catalog, configs: Configs, base: str | None, earlier_steps: int) -> Iterator[Aim]:
    has_adapter = _has_adapter(catalog, configs)
    can_merge = has_adapter and any(".lora_" in name for name in catalog.parameters)
    whole_model: dict[str, Any] = {"base": base} if base else {}
    if base or configs.model is not None or trainer_of(catalog) in ("Megatron", "nanoGPT"):  # these record a config
        whole_model["to"] = "hf"
    if not has_adapter:
        yield Aim(name="model", options=whole_model)
    else:
        yield Aim(name="adapter", options={"adapter": True})
    if can_merge:
        whole_model["merge_lora"] = True
        yield Aim(name="merged", options=whole_model)
    if earlier_steps:
        averaged = {"adapter": True} if has_adapter and not can_merge else whole_model
        yield Aim(name="average", options=averaged | {"last": min(earlier_steps + 1, _USUAL_AVERAGE)})
    if catalog.groups and not catalog.optimizer_problem:
        yield Aim(name="state", options={"optimizer": True} | ({"allow_missing": True} if catalog.missing else {}))
        training = catalog.training
        is_zero = bool(training.stage) and "expert" not in training.model_parallel
        yield Aim(name="resume", options={"world_size": training.world_size} if is_zero else {"to": "dcp"})


def _has_adapter(catalog: Catalog, configs: Configs) -> bool:
    """Also if its export needs a further option, such as a choice among several adapters."""
    try:
        adapter(catalog, Context(catalog, ExportOptions(adapter=True), configs))
    except CkptsvcError as error:
        return error.code not in ("no_adapter", "adapter_unsupported")
    return True


def _has_base_weights(catalog: Catalog) -> bool:
    return any(".base_layer.weight" in name for name in catalog.parameters)


def _missing(registry: Registry, source: Source, base: str | None) -> MissingWeights | None:
    """A trainer that leaves out frozen weights drops their names too. Only the base model then tells which they are."""
    catalog = source.catalog
    is_peft = any(name.endswith(("*", ".base_layer.weight")) for name in catalog.missing)
    lacks_names = is_peft or FROZEN_WEIGHTS_EXCLUDED in catalog.warnings
    if lacks_names and base is not None:
        with contextlib.suppress(CkptsvcError):  # such as another model of the same name
            options = registry.with_paths(ExportOptions(base=base))
            inputs = find_inputs(registry.store, [source], options, open_one=registry.open_step)
            filled = inputs.combined().source.catalog
            names = sorted({*filled.parameters, *filled.missing} - catalog.parameters.keys())
            return MissingWeights(names=names, all_named=True) if names else None
    if not catalog.missing and not lacks_names:
        return None
    return MissingWeights(names=[name for name in catalog.missing if "*" not in name], all_named=not lacks_names)


def _path_of_only_this_step(registry: Registry, catalog: Catalog) -> str:
    """A Trainer's final model lies in the run's folder. To the command line, that folder means the newest step."""
    if format_of(catalog).sharded or [step.path for step in steps_at(registry.store, catalog.path)] == [catalog.path]:
        return catalog.path
    return catalog.files[0].path
