"""The state dict of any torch optimizer: its groups, and each parameter's state tensors and scalars."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ... import limits
from ...catalog import WEIGHT, Group, Json
from . import StoredTensor, TorchFile, fields
from .values import is_count, is_unreadable_tensor


@dataclass
class ParamState:
    """The state of one tensor that the optimizer was given: a parameter, or under ZeRO a flat partition."""

    group: int
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    scalars: dict[str, Json] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)  # states that are neither one tensor nor one value


def read_state_dict(source: TorchFile, state_dict: Any, what: str) -> tuple[list[Group], list[ParamState]]:
    """The states are returned in the order in which the groups list their parameters."""
    file = source.file
    states = fields.expect(fields.lookup(state_dict, "state"), dict, file, what)
    groups: list[Group] = []
    members: list[tuple[int, Any, Any]] = []
    for number, group in enumerate(fields.list_of(fields.lookup(state_dict, "param_groups"), dict, file, what)):
        groups.append(read_group(source, group))
        indices = fields.list_of(group.get("params"), int, file, what)
        members += [(number, states.get(index, {}), group.get("step")) for index in indices]
    return groups, read_param_states(source, members)


def read_group(source: TorchFile, group: dict[Any, Any]) -> Group:
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names", "step")}
    return Group(source.plain(settings))


def read_param_states(source: TorchFile, members: list[tuple[int, Any, Any]]) -> list[ParamState]:
    """Each member is a group's index, a parameter's state, and the group's `step` if it has one."""
    states = [fields.expect(state, dict, source.file, "an optimizer state") for _, state, _ in members]
    if max(map(len, states), default=0) > limits.STATES:
        raise limits.exceeded(source.file, "states of a parameter", limits.STATES)
    # The moments of a scalar parameter have no dimensions either, so all instances of a state decide together.
    shaped = {key for state in states for key, value in state.items() if type(value) is StoredTensor and value.shape}
    shaped = (shaped or {key for state in states for key, value in state.items() if type(value) is StoredTensor}) - {
        "step"
    }
    param_states = []
    for (group, _, group_step), state in zip(members, states, strict=True):
        param_state = ParamState(group)
        for key, value in state.items():
            name = str(source.plain(key))
            if name == WEIGHT or _holds_tensors(value):
                param_state.unreadable.append(name)
            elif type(value) is StoredTensor and key in shaped:
                param_state.tensors[name] = value
            elif value is not None:
                param_state.scalars[name] = source.plain(value)
        if state and "step" not in state and group_step is not None:
            param_state.scalars["step"] = source.plain(group_step)
        if type(step := param_state.scalars.get("step")) is float and is_count(int(step)) and step == int(step):
            param_state.scalars["step"] = int(step)
        param_states.append(param_state)
    return param_states


def _holds_tensors(value: Any, depth: int = 3) -> bool:
    """True of a tensor that we cannot read, and of a container with tensors inside."""
    if type(value) not in (dict, list, tuple):
        return is_unreadable_tensor(value)
    items = list(value.values() if type(value) is dict else value)[:64]
    return depth == 0 or any(type(item) is StoredTensor or _holds_tensors(item, depth - 1) for item in items)
