"""A catalog in plain values: what `inspect --json` prints, the HTTP API returns and the library hands out."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal

from .catalog import Catalog, Kind, Tensor
from .formats import Source, format_of
from .offload import offload_device
from .storage import relative_to_step


@dataclass(frozen=True)
class GroupSummary:
    hyperparameters: dict[str, Any]
    parameter_count: int


@dataclass(frozen=True)
class Summary:
    path: str
    chosen: str
    format: str
    writer: str | None
    step: int | None
    skipped_steps: int | None
    stage: int | None
    world_size: int | None
    model_parallel: dict[str, int]
    precision: str | None
    offload_optimizer: str | None  # the device in effect: none, cpu or nvme. None where no config is recorded
    offload_param: str | None
    samples: int | None
    file_count: int
    size: int
    tensor_count: int
    element_count: int
    trainable_element_count: int
    states: list[str]
    groups: list[GroupSummary]
    optimizer_problem: str | None
    missing: list[str]
    warnings: list[str]
    key: str | None = None  # the state dict or model that was read
    keys: list[str] = field(default_factory=list)  # the choices, if the checkpoint holds several
    # With DeepSpeed and the runtime, `world_size` counts only the data-parallel ranks. These count all.
    rank_count: int | None = None
    mesh: dict[str, int] = field(default_factory=dict)  # the size of each axis, if the checkpoint records them
    not_checked: str | None = None  # what opening a very large checkpoint left for `verify`


@dataclass(frozen=True)
class ParameterRow:
    name: str
    shape: list[int]
    dtype: str
    kind: Kind
    tied_to: str | None
    group: int | None
    states: list[str]


@dataclass(frozen=True)
class FragmentRow:
    """Elements `start` to `stop`, in row-major order, lie from byte `offset` in `file`, a path from the step.

    With a `corner` and a `shape`, the range and the strides count within that block of the tensor.
    """

    start: int
    stop: int
    rank: int | None
    file: str
    offset: int
    dtype: str
    strides: list[int] | None
    corner: list[int] | None
    shape: list[int] | None
    place: dict[str, int] = field(default_factory=dict)  # the index in the mesh of the rank that wrote the file


@dataclass(frozen=True)
class ParameterDetail(ParameterRow):
    step: int | None
    hyperparameters: dict[str, Any]
    fragments: dict[str, list[FragmentRow]]


def summarize(source: Source) -> Summary:
    catalog, training = source.catalog, source.catalog.training
    group_sizes = [0] * len(catalog.groups)
    for parameter in catalog.stored:
        if parameter.group is not None:
            group_sizes[parameter.group] += 1
    return Summary(
        path=catalog.path,
        chosen=source.chosen,
        format=catalog.format,
        writer=training.writer,
        step=training.step,
        skipped_steps=training.skipped_steps,
        stage=training.stage,
        world_size=training.world_size,
        model_parallel=dict(training.model_parallel),
        precision=training.precision,
        offload_optimizer=_offload_device(catalog, "optimizer"),
        offload_param=_offload_device(catalog, "param"),
        samples=training.samples,
        file_count=len(catalog.files),
        size=sum(file.size for file in catalog.files),
        tensor_count=len(catalog.parameters),
        element_count=sum(parameter.weight.numel for parameter in catalog.stored),
        trainable_element_count=sum(p.weight.numel for p in catalog.stored if p.kind == "trainable"),
        states=list(dict.fromkeys(state for parameter in catalog.stored for state in parameter.states)),
        groups=[
            GroupSummary(dict(g.hyperparameters), size) for g, size in zip(catalog.groups, group_sizes, strict=True)
        ],
        optimizer_problem=catalog.optimizer_problem,
        missing=list(catalog.missing),
        warnings=list(catalog.warnings),
        key=catalog.key,
        keys=list(catalog.keys),
        rank_count=rank_count(catalog),
        mesh=format_of(catalog).mesh(catalog),
        not_checked=catalog.not_checked,
    )


def rank_count(catalog: Catalog) -> int | None:
    mesh = format_of(catalog).mesh(catalog)
    return math.prod(mesh.values()) if mesh and catalog.training.world_size else catalog.training.world_size


def _offload_device(catalog: Catalog, what: Literal["optimizer", "param"]) -> str | None:
    training = catalog.training
    if not training.config or training.stage is None:
        return None
    device = offload_device(training.config, what, training.stage)
    # Below stage 3, DeepSpeed accepts "nvme" but keeps the state in host memory. The runtime does use NVMe.
    return "cpu" if device == "nvme" and training.stage < 3 and catalog.format != "native" else device


def parameter_row(catalog: Catalog, name: str) -> ParameterRow:
    parameter = catalog.parameter(name)
    return ParameterRow(
        name=name,
        shape=list(parameter.weight.shape),
        dtype=parameter.weight.dtype.full_name,
        kind=parameter.kind,
        tied_to=None if parameter.name == name else parameter.name,
        group=parameter.group,
        states=list(parameter.tensors),
    )


def parameter_detail(catalog: Catalog, name: str) -> ParameterDetail:
    parameter = catalog.parameter(name)
    return ParameterDetail(
        **vars(parameter_row(catalog, name)),
        step=catalog.step_of(parameter),
        hyperparameters=catalog.hyperparameters(parameter),
        fragments={state: _fragment_rows(catalog, tensor) for state, tensor in parameter.tensors.items()},
    )


def _fragment_rows(catalog: Catalog, tensor: Tensor) -> list[FragmentRow]:
    place_of = cache(partial(format_of(catalog).place_in_mesh, catalog))
    return [
        FragmentRow(
            start=start,
            stop=stop,
            rank=file.rank,
            file=relative_to_step(file.path, catalog.path),
            offset=offset,
            dtype=tensor.dtype.full_name,
            strides=list(strides) if strides else None,
            corner=list(box.corner) if box else None,
            shape=list(box.shape) if box else None,
            place=place_of(file),
        )
        for start, stop, file, offset, strides, box in tensor.fragments()
    ]
