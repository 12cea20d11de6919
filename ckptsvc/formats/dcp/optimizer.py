"""Optimizers in a saved dict: finding their entries, and giving each parameter its state and its group."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ...catalog import WEIGHT, Group, Json, Parameter, Tensor
from ...wording import some
from .chunks import Value
from .metadata import Entry, Path, dotted

_STATE, _GROUPS = "state", "param_groups"
_SHAPED_LIKE_THE_WEIGHT = ("exp_avg", "momentum_buffer")
_Members = dict[str, str | None]  # for each key of the state, its parameter's name, or None if it was saved by position


@dataclass(eq=False)
class SavedOptimizer:
    root: Path
    read_value: Callable[[Entry], Value]
    states: dict[str, dict[str, Entry]] = field(default_factory=dict)  # by parameter and state
    group_entries: dict[str | int, dict[str, Entry]] = field(default_factory=dict)  # by number or by parameter
    all_groups: Entry | None = None  # before torch 2.4, the list of groups is one entry

    def take(self, entry: Entry) -> bool:
        """With `flatten_optimizer_state_dict`, as torchtitan saves, a key is `state.<parameter>.<state>`."""
        section, *keys = entry.path[len(self.root) :]
        if section == _GROUPS and not keys:
            self.all_groups = entry
            return True
        if section not in (_STATE, _GROUPS):
            section, _, flattened = str(section).partition(".")
            keys = [*flattened.rsplit(".", 1), *keys]
        if section not in (_STATE, _GROUPS) or len(keys) < 2:
            return False
        is_state = section == _STATE
        held = self.states.setdefault(str(keys[0]), {}) if is_state else self.group_entries.setdefault(keys[0], {})
        held[dotted(tuple(keys[1:]))] = entry
        return True

    @cached_property
    def groups(self) -> list[tuple[dict[str, Json], _Members]]:
        """A flattened optimizer repeats the hyperparameters for each parameter. Equal ones make one group."""
        read = self.read_value
        saved: dict[str | int, dict[str, Json]] = {
            owner: {key: read(entry).plain for key, entry in held.items() if key != "param_names" or "params" in held}
            for owner, held in self.group_entries.items()
        }
        if self.all_groups and isinstance(listed := read(self.all_groups).plain, list):
            saved = {number: dict(group) for number, group in enumerate(listed) if isinstance(group, dict)}
        groups: dict[object, tuple[dict[str, Json], _Members]] = {}
        for owner, settings in saved.items():
            keys, names = settings.pop("params", None), settings.pop("param_names", None)
            if isinstance(keys, list):
                groups[len(groups)] = (settings, _members(keys, names))
            else:
                groups.setdefault(json.dumps(settings, sort_keys=True), (settings, {}))[1][str(owner)] = str(owner)
        return list(groups.values())

    @cached_property
    def names(self) -> dict[str, tuple[int, ...] | None]:
        """The parameters that it trains, each with its shape if a state shows that."""
        shapes = {}
        for _, members in self.groups:
            for key, name in members.items():
                if name is not None and (key in self.states or not self.states):
                    states = self.states.get(key, {})
                    shapes[name] = next((states[s].shape for s in _SHAPED_LIKE_THE_WEIGHT if s in states), None)
        return shapes


def _members(keys: list[Json], names: Json) -> _Members:
    """`get_state_dict` lists names. `optimizer.state_dict()` lists positions, with names if it was given any."""
    if not (isinstance(names, list) and len(names) == len(keys) and all(type(key) is int for key in keys)):
        names = keys
    return {str(key): name if type(name) is str else None for key, name in zip(keys, names, strict=True)}


def split_off_optimizers(
    entries: Iterable[Entry], read_value: Callable[[Entry], Value]
) -> tuple[list[SavedOptimizer], list[Entry]]:
    """Each dict that has `param_groups` is an optimizer. Returns those, and all the other entries."""
    entries = list(entries)
    roots = dict.fromkeys(root for entry in entries if (root := _optimizer_root(entry.path)) is not None)
    optimizers = {root: SavedOptimizer(root, read_value) for root in roots}

    def is_taken(entry: Entry) -> bool:
        prefixes = (entry.path[:at] for at in range(len(entry.path)))
        return any(optimizers[root].take(entry) for root in prefixes if root in optimizers)

    return list(optimizers.values()), [entry for entry in entries if not is_taken(entry)]


def _optimizer_root(path: Path) -> Path | None:
    for at, key in enumerate(path):
        if (key == _GROUPS and len(path) != at + 2) or str(key).startswith(f"{_GROUPS}."):
            return path[:at]
    return None


@dataclass
class OptimizerStates:
    """Adds optimizer state to `parameters`, in place."""

    parameters: dict[str, Parameter]
    model: Mapping[str, Entry]
    read_tensor: Callable[[Entry], Tensor | None]
    groups: list[Group] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)  # parameters that were trained, but that no saved dict has
    problem: str | None = None

    def attach(self, optimizer: SavedOptimizer, find: Callable[[str], Entry | None]) -> None:
        """`find` gives the saved weight for one of the optimizer's names. It may be another model's."""
        names = {id(entry): name for name, entry in self.model.items()}
        entries = [(key, entry) for states in optimizer.states.values() for key, entry in states.items()]
        # The moments of a scalar parameter have no dimensions either, so all instances of a state decide together.
        shaped = {key for key, e in entries if e.shape} or {key for key, e in entries if e.shape is not None}
        grouped = set()
        for hyperparameters, members in optimizer.groups:
            order = []
            for key, own_name in members.items():
                if own_name is None:
                    self.problem = "it was saved by position, where get_state_dict would have given it names"
                elif optimizer.states and key not in optimizer.states:
                    continue  # frozen, though the optimizer was given it
                elif (weight := find(own_name)) is None:
                    self.absent.append(own_name)
                elif (name := names.get(id(weight))) is None or name not in self.parameters:
                    pass  # another model's weight, or one that is reported as unreadable
                elif key in grouped or self.parameters[name].group is not None:
                    self.problem = f"two groups or optimizers hold {name}"
                else:
                    self._add(name, optimizer, key, shaped)
                    order.append(name)
                grouped.add(key)
            self.groups.append(Group(hyperparameters, tuple(order)))
        if ungrouped := optimizer.states.keys() - grouped:
            self.problem = f"no group lists {some(sorted(ungrouped), 3)}"

    def _add(self, name: str, optimizer: SavedOptimizer, key: str, shaped: set[str]) -> None:
        tensors, scalars = {}, {}
        for state, entry in optimizer.states.get(key, {}).items():
            is_tensor = entry.shape is not None and state in shaped and state != "step"
            if is_tensor and state != WEIGHT and (tensor := self.read_tensor(entry)):
                tensors[state] = tensor
                if state in _SHAPED_LIKE_THE_WEIGHT and tensor.shape != self.parameters[name].weight.shape:
                    self.problem = f"the {state} of {name} has another shape than the weight"
            elif is_tensor or state == WEIGHT or (value := optimizer.read_value(entry)).holds_tensors:
                self.problem = f"{state} cannot be read as one tensor for each parameter"
            elif state == "step" and type(value.plain) is float and value.plain.is_integer():
                scalars[state] = int(value.plain)
            elif value.plain is not None:
                scalars[state] = value.plain
        self.parameters[name] = replace(
            self.parameters[name], kind="trainable", states=tensors, scalars=scalars, group=len(self.groups)
        )
