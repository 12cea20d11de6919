"""Planning an export: run the transforms on a catalog, then let the output format lay out the files.

A plan is a plain value. The same catalog, options and assets always give the same bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..catalog import WEIGHT, Catalog, DType
from ..errors import ExportRefused
from ..formats import ExportRequest, Source, format_named
from ..formats.safetensors.conventions import SUFFIX
from ..formats.safetensors.plan import plan_one_file, plan_states
from ..options import ExportOptions
from ..planned import PlannedFile
from ..storage import Store
from ..transforms import Context, transform
from ..transforms.base import with_names
from ..transforms.cast import cast, quantized
from ..wording import option
from .assets import Assets
from .loader_warnings import loader_warnings


class Plan(NamedTuple):
    files: tuple[PlannedFile, ...]  # the weights file or its index comes last, so a loader never sees a partial model
    catalog: Catalog  # what the files hold, under the exported names
    warnings: tuple[str, ...]
    tensor_count: int

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def plan_export(catalog: Catalog, options: ExportOptions, assets: Assets, file_name: str | None = None) -> Plan:
    """A folder, or with a `file_name` a single file without the assets."""
    # An adapter in a single file has no adapter_config.json, so its settings do not apply.
    configs = assets.configs if file_name is None else replace(assets.configs, adapter=None)
    context = Context(catalog, options, configs)
    exported = transform(context)
    request = ExportRequest(options, [] if file_name else assets.plan(options, exported.config), file_name)
    files = tuple(format_named("torch" if options.to == "torch" else "safetensors").plan(exported, request).files.files)
    warnings = (*exported.warnings, *loader_warnings(exported, context, [file.name for file in files]))
    count = sum(len(file.outputs) for file in files if file.name.endswith(SUFFIX))
    if options.to == "torch":  # where tied names share one output
        count = len(exported.parameters if options.tied == "copy" else exported.stored)
    return Plan(files, exported, warnings + (tuple(assets.warnings) if file_name is None else ()), count)


def plan_parameter(
    catalog: Catalog, name: str, file_name: str, states: Sequence[str], rows: slice | None, dtype: str | None
) -> Plan:
    """One parameter's weight and optimizer states. Without a `dtype`, 16-bit floats are widened to fp32."""
    stored = catalog.parameter(name).weight.dtype
    if not states:
        catalog.require_optimizer_names()
    typed, weight_dtype = catalog, stored.widened
    if dtype is not None:
        typed = cast(catalog, Context(catalog, ExportOptions(dtype=dtype)))
        weight_dtype = typed.output_dtype(typed.parameters[name])
    elif weight_dtype is not stored and catalog.parameters[name] in quantized(catalog):
        weight_dtype = stored
    dtypes: dict[str, DType] = {
        state: weight_dtype if state == WEIGHT else catalog.tensor(name, state).dtype.widened
        for state in states or catalog.parameters[name].tensors
    }
    file = plan_states(catalog, name, file_name, dtypes, rows)
    return Plan((file,), with_names(replace(typed, missing={}), {name: name}), catalog.warnings, len(file.outputs))


def plan_tensors(catalog: Catalog, dtype: str | None) -> PlannedFile:
    """All that a checkpoint holds by name, as one file. Without a `dtype`, each weight keeps its stored one."""
    if dtype is not None:
        catalog = cast(catalog, Context(catalog, ExportOptions(dtype=dtype)))
    has_states = bool(catalog.groups) and not catalog.optimizer_problem
    return plan_one_file(catalog, ExportOptions(optimizer=has_states, tied="once"), "tensors.safetensors")


def require_optimizer_state(store: Store, source: Source) -> None:
    catalog = source.catalog
    catalog.require_optimizer_names()
    if not catalog.groups:
        cause = f"{catalog.path} holds no optimizer state"
        if catalog.no_optimizer_reason:
            cause = f"{catalog.path} holds no optimizer state for this model: {catalog.no_optimizer_reason}"
        raise ExportRefused(
            f"{cause}. Leave out {option('optimizer')} to get the weights.",
            "optimizer_unavailable",
            option="optimizer",
        )
