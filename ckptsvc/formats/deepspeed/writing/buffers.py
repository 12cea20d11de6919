"""The flat buffers of the resuming run, and each rank's partition of them. No file is read."""

from __future__ import annotations

import json
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import compress, groupby, pairwise

from ....catalog import WEIGHT, Catalog, DType, Json, Parameter, partition_numel
from ....errors import ExportRefused
from ....wording import some
from ...param_groups import trained_by_group
from ...torchfile.new_tensors import NewStorage, Runs
from ..zero.partitions import (
    MOMENTUM,
    BufferPlan,
    plan_concatenated,
    plan_even_split,
    round_robin_order,
)
from .target import Target


class Share:
    """What one rank holds of a buffer: elements `starts[i]` to `stops[i]` of `parameters[i]`, at `positions[i]`."""

    def __init__(self) -> None:
        self.parameters: list[Parameter] = []
        self.positions, self.starts, self.stops = array("q"), array("q"), array("q")

    def add(self, parameter: Parameter, position: int, start: int, stop: int) -> None:
        if start < stop:
            self.parameters.append(parameter)
            self.positions.append(position)
            self.starts.append(start)
            self.stops.append(stop)


@dataclass(frozen=True)
class Buffer:
    """A group in stages 1 and 2, and a sub-group in stage 3."""

    parameters: list[Parameter]  # in storage order
    plan: BufferPlan
    gaps: list[int]  # the alignment padding after each parameter
    states: list[str]
    scalars: dict[str, Json]
    full_momentum: bool  # Muon keeps the entire momentum of each parameter that a rank has a part of
    dtype: DType  # the dtype of the forward pass

    def share(self, rank: int) -> Share:
        plan, share = self.plan, Share()
        near = range(len(self.parameters))
        if plan.piece_lengths is None:
            begin, end = rank * plan.length, (rank + 1) * plan.length
            near = near[bisect_right(plan.positions, begin) - 1 : bisect_left(plan.positions, end)]
        for index in near:
            parameter, position = self.parameters[index], plan.positions[index]
            if plan.piece_lengths is None:
                first, length = rank * plan.length - position, plan.length
                position = max(0, -first)
            else:
                first, length = rank * plan.piece_lengths[index], plan.piece_lengths[index]
            share.add(parameter, position, max(0, first), min(parameter.weight.numel, first + length))
        return share

    def partition(self, state: str, share: Share) -> NewStorage:
        length = self.plan.length
        if state == MOMENTUM and self.full_momentum:
            touched, share, length = share.parameters, Share(), 0
            for parameter in touched:
                share.add(parameter, length, 0, parameter.weight.numel)
                length += parameter.weight.numel
        found = [p.weight if state == WEIGHT else p.states.get(state) for p in share.parameters]
        columns = (share.positions, share.starts, share.stops)
        positions, starts, stops = (array("q", compress(column, found)) for column in columns)
        return NewStorage(self._stored_dtypes[state], length, Runs(positions, [*filter(None, found)], starts, stops))

    @cached_property
    def _stored_dtypes(self) -> dict[str, DType]:
        found = {s: {p.states[s].dtype.widened for p in self.parameters if s in p.states} for s in self.states}
        found[WEIGHT] = {parameter.weight.dtype.widened for parameter in self.parameters}
        return {state: dtypes.pop() if len(dtypes) == 1 else DType.F32 for state, dtypes in found.items()}


@dataclass(frozen=True)
class PlannedGroup:
    hyperparameters: dict[str, Json]
    buffers: list[Buffer]


def plan_groups(catalog: Catalog, target: Target, warnings: list[str]) -> list[PlannedGroup]:
    trained = [[p for p in members if p.weight.numel] for members in trained_by_group(catalog)]  # as DeepSpeed does
    # DeepSpeed drops the groups that are empty, though stage 3 keeps one whose parameters are all frozen.
    keeps_empty = target.stage == catalog.training.stage == 3 and catalog.format == "deepspeed"
    planned = []
    for group, parameters in zip(catalog.groups, trained, strict=True):
        if parameters or keeps_empty:
            parts = _split_by_dtype(catalog, parameters, target, warnings)
            uses_muon = bool(group.hyperparameters.get("use_muon"))
            planned.append(PlannedGroup(dict(group.hyperparameters), _plan_buffers(parts, uses_muon, target, warnings)))
    return planned


def _split_by_dtype(
    catalog: Catalog, parameters: list[Parameter], target: Target, warnings: list[str]
) -> dict[DType, list[Parameter]]:
    """Stage 3 puts a group's fp32 parameters after its 16-bit ones, so the order that the script gave is lost."""
    runs = [(in_fp32, list(run)) for in_fp32, run in groupby(parameters, lambda parameter: parameter.trained_in_fp32)]
    was_split = [in_fp32 for in_fp32, _ in runs] == [False, True]
    kept = {parameter.name for parameter in runs[-1][1]} if was_split else set()
    patterns, wanted = target.fp32_patterns, kept
    if not target.splits_by_dtype:
        wanted = set()
    elif patterns is not None:
        wanted = {p.name for p in parameters if any(fnmatchcase(p.name, pattern) for pattern in patterns)}
    if was_split and wanted != kept:
        parameters = _in_model_order(catalog, [run for _, run in runs], warnings)
    parts: dict[DType, list[Parameter]] = {target.dtype: [], DType.F32: []}
    for parameter in parameters:
        parts[DType.F32 if parameter.name in wanted else target.dtype].append(parameter)
    return parts


def _in_model_order(catalog: Catalog, runs: Sequence[list[Parameter]], warnings: list[str]) -> list[Parameter]:
    places = {name: place for place, name in enumerate(catalog.parameters)}
    problem = (
        f"Stage 3 kept {some([p.name for p in runs[-1]], 3)} in fp32 and did not record where in the group they were"
    )
    if any(places[one.name] > places[other.name] for run in runs for one, other in pairwise(run)):
        raise ExportRefused(
            f"{problem}, which does not follow the model's order. Resume in stage 3, with the same precision settings.",
            "optimizer_unavailable",
        )
    warnings.append(f"{problem}. The output is right only if the script lists the group in the model's order.")
    return sorted((parameter for run in runs for parameter in run), key=lambda parameter: places[parameter.name])


def _plan_buffers(
    parts: dict[DType, list[Parameter]], uses_muon: bool, target: Target, warnings: list[str]
) -> list[Buffer]:
    states, scalars = _common_state([parameter for part in parts.values() for parameter in part], warnings)
    full_momentum = uses_muon and target.stage < 3 and not (target.offloads or target.uses_bf16_optimizer)
    buffers = []
    for dtype, parameters in parts.items():
        for members in _sub_groups(parameters, target):
            counts = [parameter.weight.numel for parameter in members]
            gaps = [-count % target.alignment for count in counts[:-1]] + [0]
            if target.stage == 3:
                plan = plan_even_split(counts, target.world_size)
            else:
                plan = plan_concatenated(counts, gaps, target.world_size)
            buffers.append(Buffer(members, plan, gaps, states, scalars, full_momentum, dtype))
    return buffers


def _sub_groups(parameters: list[Parameter], target: Target) -> Iterator[list[Parameter]]:
    """Each in storage order. Stages 1 and 2 have one for the whole group."""
    if target.round_robin:
        parameters = [parameters[index] for index in round_robin_order(len(parameters), target.world_size)]
    members, filled = [], 0
    for parameter in parameters:
        members.append(parameter)
        filled += partition_numel(parameter.weight.numel, target.world_size)
        if (target.stage == 3 and filled >= target.sub_group_size) or parameter is parameters[-1]:
            yield members
            members, filled = [], 0


def _common_state(parameters: list[Parameter], warnings: list[str]) -> tuple[list[str], dict[str, Json]]:
    """ZeRO gives its optimizer one flat tensor for many parameters, so they share their states' names and counters."""
    states = list(dict.fromkeys(state for parameter in parameters for state in parameter.states))
    odd = [f"{p.name}.{state}" for p in parameters for state, t in p.states.items() if t.shape != p.weight.shape]
    if odd or WEIGHT in states:
        raise ExportRefused(
            f"ZeRO cannot partition {some(odd, 3)}, which do not have their parameters' shapes. Resume without ZeRO.",
            "optimizer_unavailable",
        )
    if fresh := [parameter.name for parameter in parameters if len(parameter.states) < len(states)]:
        warnings.append(f"The checkpoint has no optimizer state for {some(fresh, 4)}, which starts from zero.")
    counted = [parameter for parameter in parameters if parameter.scalars]
    scalars = dict(max(counted, key=lambda parameter: parameter.step or 0).scalars) if counted else {}
    highest = json.dumps(scalars, sort_keys=True)  # compared as JSON, so that NaN equals NaN
    unequal = (parameter for parameter in counted if parameter.scalars != scalars)
    if behind := [p.name for p in unequal if json.dumps(dict(p.scalars), sort_keys=True) != highest]:
        warnings.append(f"DeepSpeed keeps one step count for a group, so {some(behind, 4)} take their group's highest.")
    return states, scalars
