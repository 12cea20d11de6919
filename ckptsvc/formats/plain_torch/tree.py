"""The tree of one torch.save file as entries, which DCP's reader sorts into models and optimizers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ... import limits
from ...catalog import Checksums, Parameter, Tensor
from ...catalog.boxes import Shape
from ...documents import plain
from ...storage import File, damaged
from ..dcp.chunks import Value, decode_value
from ..dcp.metadata import Entry, Path
from ..torchfile import StoredTensor, TorchFile, fields
from ..torchfile.positions import name_positions
from ..torchfile.values import is_unreadable_tensor

LIKE_THE_WEIGHT = ("exp_avg", "momentum_buffer", "exp_avg_sq", "square_avg", "sum")


class SavedTree:
    def __init__(self, source: TorchFile, root: Any) -> None:
        self._source = source
        self.entries: dict[str, Entry] = {}
        self._values: dict[str, Any] = {}
        for path, value in leaves(root, source.file):
            entry = Entry(path, True)
            if type(value) is StoredTensor:
                limits.check_shape(source.file, value.shape)
                entry.shape, entry.dtype = value.shape, value.dtype
            elif is_unreadable_tensor(value):
                entry.shape = ()
            if self.entries.setdefault(entry.name, entry) is not entry:
                raise damaged(source.file, f"has two entries called {entry.name}")
            self._values[entry.name] = value

    @property
    def files(self) -> list[File]:
        return [self._source.file]

    @property
    def checksums(self) -> dict[File, Checksums]:
        return {self._source.file: Checksums(self._source.extents)} if self._source.extents else {}

    def fingerprint(self, entry: Entry) -> object:
        """None, because a tied weight is one storage here. Equal values prove nothing."""
        return None

    def value(self, entry: Entry) -> Value:
        return decode_value(self._source, self._values[entry.name])

    def tensor(self, entry: Entry) -> Tensor | None:
        stored = self._values[entry.name]
        return self._source.tensor(stored) if type(stored) is StoredTensor else None


def leaves(root: Any, file: File) -> Iterator[tuple[Path, Any]]:
    """Dicts are descended into, and so are lists of dicts or tensors. An optimizer's groups stay one value."""
    pending: list[tuple[Path, Any]] = [((), root)]
    count = characters = 0
    while pending:
        path, value = pending.pop()
        if type(value) is dict:
            items = [(key if type(key) is int else str(plain(key)), item) for key, item in value.items()]
        elif type(value) in (list, tuple) and path[-1:] != ("param_groups",) and _has_structure(value):
            items = list(enumerate(value))
        else:
            yield path, value
            continue
        count += len(items)
        characters += len(items) * sum(len(str(key)) for key in path)
        if count > 2 * limits.TENSORS_IN_A_FILE:
            raise limits.exceeded(file, "entries", 2 * limits.TENSORS_IN_A_FILE)
        if characters > limits.JSON_BYTES:
            raise limits.exceeded(file, "characters in all names", limits.JSON_BYTES)
        pending += (((*path, key), item) for key, item in reversed(items))


def _has_structure(items: list[Any] | tuple[Any, ...]) -> bool:
    return any(type(item) in (dict, StoredTensor) for item in items)


def is_optimizer(value: Any) -> bool:
    return type(fields.lookup(value, "state")) is dict and type(fields.lookup(value, "param_groups")) is list


class TorchOptimizer:
    """An `optimizer.state_dict()`. It lists names, positions with names, or positions alone."""

    def __init__(self, state_dict: dict[str, Any], file: File) -> None:
        what = "an optimizer's state dict"
        self._groups = fields.list_of(state_dict["param_groups"], dict, file, what)
        self._keys: list[list[Any]] = [fields.expect(group.get("params"), list, file, what) for group in self._groups]
        if not all(type(key) in (int, str) for keys in self._keys for key in keys):
            raise fields.malformed(file, what)
        self._states = {key: fields.expect(state, dict, file, what) for key, state in state_dict["state"].items()}
        if max(map(len, self._states.values()), default=0) > limits.STATES:
            raise limits.exceeded(file, "states of a parameter", limits.STATES)

    @property
    def own_names(self) -> list[list[str | None]] | None:
        names = [group.get("param_names", keys) for group, keys in zip(self._groups, self._keys, strict=True)]
        for listed, keys in zip(names, self._keys, strict=True):
            if type(listed) is not list or len(listed) != len(keys) or not all(type(name) is str for name in listed):
                return None
        return names

    @property
    def shapes(self) -> list[list[Shape | None]]:
        return [[_weight_shape(self._states.get(key, {})) for key in keys] for keys in self._keys]

    def names_among(self, weights: Mapping[str, Shape]) -> list[list[str | None]]:
        """`weights` are in the order of `named_parameters()`. Raises UnknownOrder."""
        return name_positions(self.shapes, weights)

    def by_name(self, names: list[list[str | None]]) -> dict[str, Any]:
        """The state dict as `get_state_dict` would give it. A state without a name stays ungrouped, and is refused."""
        states: dict[Any, Any] = dict(self._states)
        named, groups = {}, []
        for group, keys, listed in zip(self._groups, self._keys, names, strict=True):
            for key, name in zip(keys, listed, strict=True):
                if name is not None and (state := states.pop(key, None)):
                    named[name] = {"step": group["step"], **state} if "step" in group else state
            settings = {key: value for key, value in group.items() if key not in ("param_names", "step")}
            groups.append(settings | {"params": [name for name in listed if name is not None]})
        return {"state": states | named, "param_groups": groups}


def _weight_shape(state: dict[Any, Any]) -> Shape | None:
    return next((state[name].shape for name in LIKE_THE_WEIGHT if type(state.get(name)) is StoredTensor), None)


def overwritten_state(parameters: Mapping[str, Parameter]) -> str | None:
    """FSDP1 on CPU ranks gathers each state into one buffer, and so saves the last state under every name."""
    for parameter in parameters.values():
        names: dict[Tensor, str] = {}
        for state, tensor in parameter.states.items():
            if math.prod(tensor.shape) and (first := names.setdefault(tensor, state)) != state:
                return f"the {first} and the {state} of {parameter.name} are the same bytes, so the trainer lost one"
    return None
