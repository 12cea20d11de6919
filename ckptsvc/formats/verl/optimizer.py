"""The ranks' `optimizer.state_dict()`, which has positions and no names.

With FSDP2 a position is a parameter, and its states are DTensors. With FSDP1 the states are flat shards: of one
parameter with `use_orig_params`, and otherwise of all the parameters of a wrapped module.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ... import limits
from ...catalog import WEIGHT, Group, Json, Parameter, Tensor, views
from ...catalog.boxes import Shape
from ...storage import File
from ..torchfile import StoredTensor, TorchFile, TorchFiles, fields
from ..torchfile.distributed import LocalShards, local_shards
from ..torchfile.optimizer_state import read_group
from ..torchfile.positions import UnknownOrder, may_be_trained, name_positions
from ..torchfile.values import is_unreadable_tensor
from .joining import Joiner, require_agreement

_LAYER = re.compile(r".*?\.[0-9]+(?=\.)")
_ELEMENTWISE = ("exp_avg", "momentum_buffer")


class Model(NamedTuple):
    parameters: dict[str, Parameter]
    equal_to: dict[str, str]  # matrices with the checksums of an earlier one. FSDP1 saves a tied weight as a copy
    shard_of_rank: list[tuple[int, ...]]  # equal for ranks that replicate each other. Empty without a mesh


@dataclass
class _State:
    """What the optimizer holds at one position."""

    shards: dict[str, dict[int, LocalShards]] = field(default_factory=dict)  # by state name and rank
    scalars: dict[str, Json] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def shape(self) -> Shape | None:
        shapes = {tensor.shape for tensor in self.tensors.values()}
        known = next((self.tensors[name].shape for name in _ELEMENTWISE if name in self.tensors), None)
        return shapes.pop() if len(shapes) == 1 else known


class OptimizerStates:
    def __init__(self, opener: TorchFiles, files: Sequence[File], joiner: Joiner) -> None:
        self._files, self._joiner = files, joiner
        self._states: dict[int, _State] = {}
        self._groups: list[tuple[Group, list[int]]] = []
        self._unreadable: str | None = None
        settings, steps = zip(*(self._read(opener.open(file), rank) for rank, file in enumerate(files)), strict=True)
        counted = [(file, step) for file, step in zip(files, steps, strict=True) if step is not None]
        if counted:
            require_agreement([file for file, _ in counted], [step for _, step in counted], "the optimizer's step")
        require_agreement(files, settings, "the optimizer's parameter groups")

    def _read(self, source: TorchFile, rank: int) -> tuple[str, str | None]:
        """Returns what all ranks must agree on: the groups, and the step if the rank's states have one."""
        file, what = source.file, "the optimizer's state dict"
        groups = [
            (read_group(source, group), fields.list_of(group.get("params"), int, file, what), group.get("step"))
            for group in fields.list_of(fields.lookup(source.root, "param_groups"), dict, file, what)
        ]
        self._groups = [(group, positions) for group, positions, _ in groups]
        saved = fields.expect(fields.lookup(source.root, "state"), dict, file, what)
        steps = []
        for _, positions, group_step in groups:
            for position in positions:
                if values := fields.expect(saved.get(position, {}), dict, file, what):
                    values = values if group_step is None else {"step": group_step, **values}
                    self._add(source, rank, self._states.setdefault(position, _State()), values)
                    steps += [values["step"]] if "step" in values else []
        source.record_checksums()
        # Parameters that got no gradient count fewer steps, and with use_orig_params each rank has other parameters.
        step = max((n for n in map(source.plain, steps) if type(n) in (int, float)), default=None)
        return json.dumps([(g.hyperparameters, p) for g, p in self._groups]), None if step is None else str(step)

    def _add(self, source: TorchFile, rank: int, state: _State, values: dict[Any, Any]) -> None:
        if len(values) > limits.STATES:
            raise limits.exceeded(source.file, "states of a parameter", limits.STATES)
        for key, value in values.items():
            name = str(source.plain(key))
            is_number = name == "step" or (type(value) is StoredTensor and not value.shape and name not in _ELEMENTWISE)
            if name != WEIGHT and not is_number and (shards := local_shards(source, value, name)):
                state.shards.setdefault(name, {})[rank] = shards
            elif name == WEIGHT or is_unreadable_tensor(value) or type(value) in (dict, list):
                self._unreadable = name
            elif name not in state.scalars and value is not None:
                number = source.plain(value)
                is_whole = name == "step" and type(number) is float and number.is_integer()
                state.scalars[name] = int(number) if is_whole else number

    def attach(self, model: Model) -> tuple[dict[str, Parameter], list[Group]]:
        if self._unreadable:
            raise UnknownOrder(f"{self._unreadable} cannot be read as one tensor for each parameter")
        is_flat = not any(
            shards.is_distributed or len(shards.shape) > 1
            for state in self._states.values()
            for ranks in state.shards.values()
            for shards in ranks.values()
        )
        for position, state in self._states.items():
            for name, ranks in state.shards.items():
                what = f"the {name} at position {position}"
                state.tensors[name] = self._join_flat(what, ranks, model) if is_flat else self._join(what, ranks)
        try:
            parameters, groups = self._named(model.parameters, is_flat)
        except UnknownOrder:
            if not model.equal_to:
                raise
            tied = {name: model.parameters[model.equal_to.get(p.name, name)] for name, p in model.parameters.items()}
            return self._named(tied, is_flat)
        for name, original in model.equal_to.items():
            if parameters[name].group is None and parameters[original].states:
                parameters[name] = parameters[original]
        return parameters, groups

    def _join(self, what: str, ranks: dict[int, LocalShards]) -> Tensor:
        require_agreement(self._files, [rank in ranks for rank in range(len(self._files))], what)
        return self._joiner.join(what, self._files, list(ranks.values()))

    def _join_flat(self, what: str, ranks: dict[int, LocalShards], model: Model) -> Tensor:
        replicas: dict[object, list[int]] = {}
        for rank in ranks:
            replicas.setdefault(model.shard_of_rank[rank] if model.shard_of_rank else rank, []).append(rank)
        for alike in replicas.values():
            self._joiner.require_equal(what, [self._files[r] for r in alike], [ranks[r].pieces[0] for r in alike])
        pieces = [views.reshape(ranks[alike[0]].pieces[0].tensor, (-1,)) for alike in replicas.values()]
        require_agreement([self._files[alike[0]] for alike in replicas.values()], [p.dtype for p in pieces], what)
        return views.concatenate(pieces)

    def _named(self, parameters: dict[str, Parameter], is_flat: bool) -> tuple[dict[str, Parameter], list[Group]]:
        weights = {n: p.weight for n, p in parameters.items() if n == p.name and p.kind != "buffer"}
        weights = {name: weight for name, weight in weights.items() if may_be_trained(name, weight.dtype)}
        positions = [position for _, listed in self._groups for position in listed]
        if is_flat and (units := self._units(weights, positions)):
            members = dict(zip(positions, units, strict=True))
        else:
            shapes = [[self._states.get(p, _State()).shape for p in listed] for _, listed in self._groups]
            known = {name: (weight.numel,) if is_flat else weight.shape for name, weight in weights.items()}
            names = (name for group in name_positions(shapes, known) for name in group)
            members = {position: [name] if name else [] for position, name in zip(positions, names, strict=True)}
        trained, groups = {}, []
        for number, (group, listed) in enumerate(self._groups):
            order = []
            for position in listed:
                if (state := self._states.get(position)) is None and self._states:
                    continue  # frozen, though the optimizer was given it
                state, start = state or _State(), 0
                for name in members[position]:
                    weight, tensors = weights[name], state.tensors
                    if is_flat:
                        tensors = {key: _cut(flat, start, weight, key) for key, flat in tensors.items()}
                        start += weight.numel
                    trained[name] = replace(
                        parameters[name], kind="trainable", states=tensors, scalars=state.scalars, group=number
                    )
                    order.append(name)
            groups.append(replace(group, order=tuple(order)))
        return {name: trained.get(p.name, p) for name, p in parameters.items()}, groups

    def _units(self, weights: dict[str, Tensor], positions: Sequence[int]) -> list[list[str]] | None:
        """The parameters of each wrapped module, if one of verl's ways to wrap gives the stored lengths."""
        stored = [self._states.get(position, _State()).shape for position in positions]

        def fits(unit: list[str], shape: Shape | None) -> bool:
            """A unit is padded at its end, to a multiple of the number of shards."""
            return shape is None or 0 <= math.prod(shape) - sum(weights[name].numel for name in unit) < len(self._files)

        wrappings = list(_wrappings(list(weights)))
        if len(self._files) == 1:  # one rank saves parameters and buffers alike, and pads nothing
            wrappings += _wrappings([name for name in weights if name.endswith((".weight", ".bias"))])
        alike = (units for units in wrappings if len(units) == len(stored))
        return next((units for units in alike if all(map(fits, units, stored))), None)


def _wrappings(names: list[str]) -> Iterator[list[list[str]]]:
    """Each decoder layer is a unit, as is each LoRA matrix, and the root has the rest. Parents come first."""
    for has_layers in (True, False):
        units: dict[str, list[str]] = {"": []}
        for name in names:
            layer = match[0] if has_layers and (match := _LAYER.match(name)) else ""
            units.setdefault(layer, [])
            units.setdefault(name if ".lora_" in name else layer, []).append(name)
        yield [unit for unit in units.values() if unit]


def _cut(flat: Tensor, start: int, weight: Tensor, state: str) -> Tensor:
    if start + weight.numel > flat.numel:
        raise UnknownOrder(f"its {state} does not have one value for each element of the weights")
    return views.reshape(views.slice_dim(flat, 0, start, start + weight.numel), weight.shape)
