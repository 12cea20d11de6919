"""The files of an export, as a pure value. The same catalog and options always give the same bytes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from ..catalog import WEIGHT, Catalog, DType, Json, Parameter
from ..documents import render
from ..errors import ExportRefused, UsageError
from ..formats.safetensors import conventions, optimizer_json
from ..formats.safetensors.conventions import ADAPTER, INDEX_SUFFIX, MODEL, OPTIMIZER, OPTIMIZER_JSON, SUFFIX
from ..options import ExportOptions
from .assets import Assets
from .files import ExportedTensor, Output, PlannedFile
from .selection import Selection, select


@dataclass(frozen=True)
class Plan:
    files: tuple[PlannedFile, ...]  # the one by which a loader finds the model comes last
    selection: Selection

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def plan_folder(catalog: Catalog, options: ExportOptions, assets: Assets) -> Plan:
    if options.adapter:
        if assets.adapter_config is None:
            select(catalog, options)  # that there is no adapter at all would be the better thing to say
        assets = assets.for_adapter()
    selection = select(catalog, options, assets.config)
    files = assets.plan(options.float_type)
    if options.optimizer:
        states = _states(catalog, selection)
        files.append(PlannedFile(OPTIMIZER_JSON, render(_description(catalog, selection))))
        files += _shards(OPTIMIZER, states, options.shard_bytes, lambda _: _common_metadata(catalog))
    metadata = partial(_model_metadata, catalog, selection, sorted(assets.files))
    weights = _weights(selection, options)
    if options.adapter:  # PEFT reads no shards
        files.append(PlannedFile.safetensors(ADAPTER + SUFFIX, weights, metadata(weights)))
    else:
        files += _shards(MODEL, weights, options.shard_bytes, metadata)
    return Plan(tuple(files), selection)


def plan_one_file(catalog: Catalog, options: ExportOptions, name: str) -> Plan:
    selection = select(catalog, options)
    outputs = _weights(selection, options)
    metadata = _model_metadata(catalog, selection, [], outputs)
    if options.optimizer:
        outputs += _states(catalog, selection)
        metadata[conventions.OPTIMIZER_KEY] = json.dumps(_description(catalog, selection))
    return Plan((PlannedFile.safetensors(name, outputs, metadata),), selection)


def plan_state(
    catalog: Catalog, name: str, file_name: str, states: Sequence[str], rows: slice | None, dtype: DType | None
) -> Plan:
    """One parameter's weight and optimizer states, each under the state's own name. `dtype` is the weight's alone."""
    parameter = catalog.parameter(name)
    if not states:
        catalog.require_optimizer_names()
    outputs = []
    for state in dict.fromkeys(states or parameter.tensors):
        tensor = catalog.tensor(name, state)
        cast = dtype if dtype and state == WEIGHT and tensor.dtype.is_float else tensor.dtype.widened
        outputs.append(cut_rows(Output.whole(state, tensor, cast), rows, name))
    metadata = _common_metadata(catalog) | {
        "name": name,
        "hyperparameters": json.dumps(catalog.hyperparameters(parameter)),
        "scalars": json.dumps(dict(parameter.scalars)),
    }
    if (step := catalog.step_of(parameter)) is not None:
        metadata["step"] = str(step)
    return Plan((PlannedFile.safetensors(file_name, outputs, metadata),), Selection({name: parameter}, order=[name]))


def cut_rows(output: Output, rows: slice | None, name: str) -> Output:
    """Bounds count from the end when negative. One past the end is refused, where Python would give fewer rows."""
    if rows is None:
        return output
    shape = output.entry.shape
    if not shape:
        raise UsageError(f"{name} is a scalar and has no rows. Ask for it whole.", "invalid_rows")
    start, stop, step = rows.indices(shape[0])
    if (
        step != 1
        or start > stop
        or any(bound is not None and abs(bound) > shape[0] for bound in (rows.start, rows.stop))
    ):
        raise UsageError(
            f"{name} has {shape[0]:,} rows. Ask for a range within 0:{shape[0]}, without a step.", "invalid_rows"
        )
    row_length = output.source.numel // shape[0] if shape[0] else 0
    return Output(output.entry._replace(shape=(stop - start, *shape[1:])), output.source, start * row_length)


def _weights(selection: Selection, options: ExportOptions) -> list[ExportedTensor]:
    dtype = options.float_type

    def output(name: str, parameter: Parameter) -> ExportedTensor:
        weight = parameter.weight
        cast = DType.F32 if parameter.name in selection.keep_fp32 else dtype
        return ExportedTensor(name, None, weight, cast if weight.dtype.is_float else weight.dtype)

    names = selection.parameters if options.tied == "once" else selection.order
    return [output(name, selection.parameters[selection.aliases.get(name, name)]) for name in names]


def _states(catalog: Catalog, selection: Selection) -> list[ExportedTensor]:
    catalog.require_optimizer_names()
    if not catalog.groups:
        raise ExportRefused(f"{catalog.path} holds no optimizer state. Leave out --optimizer.", "optimizer_unavailable")
    outputs = [
        ExportedTensor(name, state, tensor, tensor.dtype.widened)
        for name, parameter in _trained(selection).items()
        for state, tensor in parameter.states.items()
    ]
    dotted = any("." in str(output.state) for output in outputs)  # or else a key tells where its two parts meet
    if dotted and len({output.entry.name for output in outputs}) < len(outputs):
        raise ExportRefused("Two optimizer states would have one name. Use --rename.", "name_collision")
    return outputs


def _description(catalog: Catalog, selection: Selection) -> Json:
    return optimizer_json.describe(_trained(selection), catalog.groups, catalog.training.step)


def _trained(selection: Selection) -> dict[str, Parameter]:
    return {name: parameter for name, parameter in selection.parameters.items() if parameter.group is not None}


def _common_metadata(catalog: Catalog) -> dict[str, str]:
    metadata = {"format": "pt", conventions.VERSION_KEY: str(conventions.EXPORT_VERSION)}
    if catalog.training.step is not None:
        metadata[conventions.STEP_KEY] = str(catalog.training.step)
    return metadata


def _model_metadata(
    catalog: Catalog, selection: Selection, assets: list[str], outputs: Iterable[ExportedTensor]
) -> dict[str, str]:
    metadata = _common_metadata(catalog)
    held = {output.parameter for output in outputs}
    if ties := {alias: name for alias, name in selection.aliases.items() if name in held}:
        metadata[conventions.TIED_KEY] = json.dumps(ties)
    if assets:
        metadata[conventions.ASSETS_KEY] = json.dumps(assets)
    return metadata


def _shards(
    stem: str,
    outputs: list[ExportedTensor],
    most_bytes: int,
    metadata: Callable[[list[ExportedTensor]], dict[str, str]],
) -> list[PlannedFile]:
    """Filled in order, without ever splitting a tensor, as Hugging Face does."""
    shards: list[list[ExportedTensor]] = [[]]
    filled = 0
    for output in outputs:
        size = output.entry.size
        if filled and size and filled + size > most_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(output)
        filled += size
    files = [
        PlannedFile.safetensors(conventions.shard_name(stem, number, len(shards)), shard, metadata(shard))
        for number, shard in enumerate(shards, 1)
    ]
    return files if len(files) == 1 else [*files, _index(stem, files)]


def _index(stem: str, files: list[PlannedFile]) -> PlannedFile:
    metadata = {
        "total_size": sum(file.size - len(file.head) for file in files),
        conventions.VERSION_KEY: conventions.EXPORT_VERSION,
    }
    weight_map = {output.entry.name: file.name for file in files for output in file.outputs}
    return PlannedFile(stem + INDEX_SUFFIX, render({"metadata": metadata, "weight_map": weight_map}))
