"""Laying out a catalog as safetensors files."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from ...catalog import Catalog, DType, Json, Parameter, Tensor
from ...documents import render
from ...errors import ExportRefused, UsageError
from ...options import ExportOptions
from ...planned import Entry, Output, PlannedFile, PlannedTensor
from ...wording import option
from . import conventions, optimizer_json
from .conventions import ADAPTER, INDEX_SUFFIX, MODEL, OPTIMIZER, OPTIMIZER_JSON, SUFFIX, state_key
from .header import in_file_order, lay_out


@dataclass(slots=True)
class ExportedTensor:
    """A complete weight or optimizer state. There can be 150,000, so it is four times smaller than `Output`."""

    parameter: str
    state: str | None
    source: Tensor
    dtype: DType
    start: ClassVar[int] = 0

    @property
    def entry(self) -> Entry:
        name = self.parameter if self.state is None else state_key(self.parameter, self.state)
        return Entry(name, self.dtype, self.source.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.source.shape)


def safetensors_file(name: str, outputs: Sequence[PlannedTensor], metadata: Mapping[str, str]) -> PlannedFile:
    ordered = in_file_order(outputs)
    head, offsets = lay_out((output.entry for output in ordered), metadata)
    return PlannedFile(name, head, ordered, offsets)


def plan_folder(catalog: Catalog, options: ExportOptions, assets: Sequence[PlannedFile]) -> list[PlannedFile]:
    """The assets, then the optimizer's files, then the model's."""
    files = list(assets)
    if options.optimizer:
        states = _states(catalog)
        files.append(PlannedFile(OPTIMIZER_JSON, optimizer_json.render(_describe_optimizer(catalog))))
        files += _shards(OPTIMIZER, states, options.shard_bytes, lambda _: _common_metadata(catalog))
    metadata = partial(_model_metadata, catalog, _ties(catalog), [asset.name for asset in assets])
    weights = _weights(catalog, options)
    if options.adapter:  # PEFT cannot load shards
        return [*files, safetensors_file(ADAPTER + SUFFIX, weights, metadata(weights))]
    stem = conventions.DIFFUSERS_MODEL if "_diffusers_version" in (catalog.config or ()) else MODEL
    return files + _shards(stem, weights, options.shard_bytes, metadata)


def plan_one_file(catalog: Catalog, options: ExportOptions, name: str) -> PlannedFile:
    outputs = _weights(catalog, options)
    metadata = _model_metadata(catalog, _ties(catalog), [], outputs)
    if options.optimizer:
        outputs += _states(catalog)
        metadata[conventions.OPTIMIZER_KEY] = json.dumps(_describe_optimizer(catalog))
    return safetensors_file(name, outputs, metadata)


def plan_states(
    catalog: Catalog, name: str, file_name: str, dtypes: Mapping[str, DType], rows: slice | None
) -> PlannedFile:
    """The states in `dtypes` of one parameter, each under the state's own name."""
    parameter = catalog.parameter(name)
    outputs = [
        cut_rows(Output.whole(state, parameter.tensors[state], dtype), rows, name) for state, dtype in dtypes.items()
    ]
    metadata = _common_metadata(catalog) | {
        "name": name,
        "hyperparameters": json.dumps(catalog.hyperparameters(parameter)),
        "scalars": json.dumps(dict(parameter.scalars)),
    }
    if (step := catalog.step_of(parameter)) is not None:
        metadata["step"] = str(step)
    return safetensors_file(file_name, outputs, metadata)


def cut_rows(output: Output, rows: slice | None, name: str) -> Output:
    """Negative bounds count from the end. A bound past the end is refused, where Python would return fewer rows."""
    if rows is None:
        return output
    shape = output.entry.shape
    if not shape:
        raise UsageError(f"{name} is a scalar and has no rows. Ask for all of it.", "invalid_rows", option="rows")
    start, stop, step = rows.indices(shape[0])
    if (
        step != 1
        or start > stop
        or any(bound is not None and abs(bound) > shape[0] for bound in (rows.start, rows.stop))
    ):
        raise UsageError(
            f"{name} has {shape[0]:,} rows. Ask for a range within 0:{shape[0]}, without a step.",
            "invalid_rows",
            option="rows",
        )
    row_length = output.source.numel // shape[0] if shape[0] else 0
    return Output(output.entry._replace(shape=(stop - start, *shape[1:])), output.source, start * row_length)


def _weights(catalog: Catalog, options: ExportOptions) -> list[ExportedTensor]:
    return [
        ExportedTensor(name, None, parameter.weight, catalog.output_dtype(parameter))
        for name, parameter in catalog.parameters.items()
        if options.tied == "copy" or name == parameter.name
    ]


def _ties(catalog: Catalog) -> dict[str, str]:
    return {name: parameter.name for name, parameter in catalog.parameters.items() if name != parameter.name}


def _states(catalog: Catalog) -> list[ExportedTensor]:
    outputs = [
        ExportedTensor(name, state, tensor, tensor.dtype.widened)
        for name, parameter in _trained(catalog).items()
        for state, tensor in parameter.states.items()
    ]
    may_collide = "." in str({output.state for output in outputs})  # as "a" + "b.c" and "a.b" + "c" do
    if may_collide and len({output.entry.name for output in outputs}) < len(outputs):
        raise ExportRefused(
            f"Two optimizer states would have the same name. Use {option('rename')}.", "name_collision", option="rename"
        )
    return outputs


def _describe_optimizer(catalog: Catalog) -> Json:
    return optimizer_json.describe(_trained(catalog), catalog.groups, catalog.training.step)


def _trained(catalog: Catalog) -> dict[str, Parameter]:
    return {parameter.name: parameter for parameter in catalog.stored if parameter.group is not None}


def _common_metadata(catalog: Catalog) -> dict[str, str]:
    metadata = {"format": "pt", conventions.VERSION_KEY: str(conventions.EXPORT_VERSION), **catalog.metadata}
    if catalog.training.step is not None:
        metadata[conventions.STEP_KEY] = str(catalog.training.step)
    return metadata


def _model_metadata(
    catalog: Catalog, ties: dict[str, str], assets: list[str], outputs: Iterable[ExportedTensor]
) -> dict[str, str]:
    metadata = _common_metadata(catalog)
    held = {output.parameter for output in outputs}
    if ties := {alias: name for alias, name in ties.items() if name in held}:
        metadata[conventions.TIED_KEY] = json.dumps(ties)
    if assets:
        metadata[conventions.ASSETS_KEY] = json.dumps(assets)
    return metadata


def _shards(
    stem: str,
    outputs: list[ExportedTensor],
    max_bytes: int,
    metadata: Callable[[list[ExportedTensor]], dict[str, str]],
) -> list[PlannedFile]:
    """Fill the shards in order and never split a tensor, as Hugging Face does."""
    shards: list[list[ExportedTensor]] = [[]]
    filled = 0
    for output in outputs:
        size = output.numel * output.dtype.size
        if filled and size and filled + size > max_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(output)
        filled += size
    files = [
        safetensors_file(conventions.shard_name(stem, number, len(shards)), shard, metadata(shard))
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
