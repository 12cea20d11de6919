"""Megatron's distributed optimizer, which saves flat buckets without names and groups without members."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...catalog import DType, Group, Json, Parameter, Tensor, views
from ...reading import TensorReader
from ..torchfile import StoredTensor, TorchFile, fields
from .foreign_files import Comparison, compare
from .samples import can_round, read_sample, rounds_to
from .settings import Settings
from .structure import EMBEDDING, OUTPUT_LAYER, is_expert

MASTER_KEYS = ("param", "fp32_param")
States = dict[str, Tensor]  # by state name, with the fp32 master under one of MASTER_KEYS

_ALIGNMENT = 64
_HEAD = 32  # elements by which a parameter is looked up


class Unproved(Exception):
    """Why the optimizer's tensors cannot be given names. Completes the sentence "The optimizer's state ..."."""


class BucketReader:
    """Names the slices of one rank's buckets. A slice is a parameter if its master rounds to that one's weight.

    Buckets hold the parameters in the reverse order of their registration. The order is needed only between equal
    weights, such as norms that are still all ones. Any other parameter is found by its values alone.
    """

    def __init__(self, weights: Mapping[str, Tensor], order_is_known: bool, reader: TensorReader) -> None:
        """`weights` are the shards that this rank may hold, in the order of their registration."""
        self._weights = {name: weight for name, weight in reversed(list(weights.items())) if weight.numel}
        names = list(self._weights)
        self._following = dict(zip([None, *names], names, strict=False)) if order_is_known else {}
        self._reader = reader
        self._by_head: dict[tuple[int, DType], dict[bytes, list[str]]] = {}
        self._previous: str | None = None
        self.found: dict[str, States] = {}

    def read(self, buckets: Sequence[States], are_joined: bool = False) -> None:
        """The buckets of one buffer, in order. With `are_joined`, each may be several without the padding between."""
        self._previous = None
        for bucket in buckets:
            master = next((bucket[key] for key in MASTER_KEYS if key in bucket), None)
            if master is None or any(state.shape != (master.numel,) for state in bucket.values()):
                raise Unproved("has buckets without master weights, or of different lengths")
            bucket_start = end = 0
            while end < master.numel:
                start = end + (bucket_start - end) % _ALIGNMENT
                name = self._name_at(master, start)
                if name is None and are_joined and start != end and (name := self._name_at(master, end)):
                    bucket_start = start = end
                if name is None:
                    if start >= master.numel:
                        break
                    after = f"after {self._previous}" if self._previous else "at its start"
                    raise Unproved(f"has a bucket whose master weights {after} round to no single stored weight")
                weight = self._weights[name]
                self.found[name] = {key: _slice(state, start, weight) for key, state in bucket.items()}
                self._previous, end = name, start + weight.numel

    def compare_by_position(self, buckets: Sequence[States]) -> list[Comparison]:
        """Go by order and sizes alone. Of the places where the buffer could start, take the one that agrees best."""
        masters = [bucket["param"] for bucket in buckets if "param" in bucket and len(bucket["param"].shape) == 1]
        weights = list(self._weights.values())
        # How a rank's shard of a gated layer is put together is inferred, so a mismatch there proves nothing.
        inferred = {id(weight) for name, weight in self._weights.items() if "linear_fc1." in name}
        attempts = []
        for first in range(len(weights)):
            if pairs := _tile(masters, itertools.islice(weights, first, None)):
                pairs = [pair for pair in pairs if id(pair[1]) not in inferred]
                attempts.append([comparison for pair in pairs for comparison in compare(*pair, self._reader)])
        return max(attempts, key=lambda found: sum(comparison.agrees for comparison in found), default=[])

    def _name_at(self, master: Tensor, start: int) -> str | None:
        expected = self._following.get(self._previous)
        if expected == OUTPUT_LAYER and not self._is_at(expected, master, start):
            expected = self._following.get(expected)  # a tied model has one only on the last of several stages
        if expected and self._is_at(expected, master, start):
            return expected
        names = [name for name in self._candidates(master, start) if self._is_at(name, master, start)]
        if set(names) == {EMBEDDING, OUTPUT_LAYER}:
            return EMBEDDING
        return names[0] if len(names) == 1 else None

    def _is_at(self, name: str, master: Tensor, start: int) -> bool:
        weight = self._weights[name]
        fits = name not in self.found and start + weight.numel <= master.numel
        return fits and rounds_to(_slice(master, start, weight), weight, self._reader)

    def _candidates(self, master: Tensor, start: int) -> list[str]:
        if not self._by_head:
            for name, weight in self._weights.items():
                count = min(_HEAD, weight.numel)
                head = read_sample(weight, 0, count, weight.dtype, self._reader)
                self._by_head.setdefault((count, weight.dtype), {}).setdefault(head, []).append(name)
        names = []
        for (count, dtype), by_head in self._by_head.items():
            if start + count <= master.numel and can_round(master.dtype, dtype):
                names += by_head.get(read_sample(master, start, count, dtype, self._reader), [])
        return names


def _tile(masters: Sequence[Tensor], weights: Iterator[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each weight with its slice of the buckets. Empty unless the next weights fill the buckets exactly."""
    places = []
    for master in masters:
        start = 0
        while start < master.numel:
            weight = next(weights, None)
            if weight is None or start + weight.numel > master.numel:
                return []
            places.append((master, start, weight))
            start += weight.numel + -weight.numel % _ALIGNMENT
    return [(_slice(master, start, weight), weight) for master, start, weight in places]


def _slice(flat: Tensor, start: int, like: Tensor) -> Tensor:
    return views.reshape(views.slice_dim(flat, 0, start, start + like.numel), like.shape)


def gathered_buffers(source: TorchFile, tree: Any) -> list[list[States]]:
    """The buffers of distrib_optim.pt, which has them by index and by dtype, each with its buckets."""
    buffers = []
    for index, by_dtype in fields.expect(tree, dict, source.file, "the optimizer's buffers").items():
        for held in by_dtype.values() if type(index) is int and type(by_dtype) is dict else ():
            states = fields.expect(held, dict, source.file, "an optimizer buffer")
            flat = {str(key): source.tensor(value) for key, value in states.items() if type(value) is StoredTensor}
            buffers.append([flat])
    return buffers


class Groups:
    """The groups of all of a run's optimizers. Which parameter is in which follows from Megatron's rules."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings.values
        self.hyperparameters: list[dict[str, Json]] = []
        self._steps: list[int | None] = []

    def add(self, saved: Json, step: Json = None) -> int:
        """Equal groups of different ranks are one. Returns its index."""
        if type(saved) is not dict:
            raise Unproved("has a malformed parameter group")
        group = {key: value for key, value in saved.items() if key not in ("params", "step")}
        if group not in self.hyperparameters:
            step = saved.get("step", step)
            self.hyperparameters.append(group)
            self._steps.append(int(step) if type(step) in (int, float) and 0 <= step < 2**48 else None)
        return self.hyperparameters.index(group)

    @property
    def has_expert_groups(self) -> bool:
        return any(group.get("is_expert_parallel") for group in self.hyperparameters)

    def parameter(self, name: str, weight: Tensor, states: States, group: int | None = None) -> Parameter:
        """`weight` is the stored one. Without a `group`, the rules decide, and may leave it None."""
        master = next((states[key] for key in MASTER_KEYS if key in states), None)
        group = self._group_of(name, weight) if group is None else group
        step = None if group is None else self._steps[group]
        return Parameter(
            name,
            "trainable",
            master or weight,
            {key: state for key, state in states.items() if key not in MASTER_KEYS},
            {} if step is None else {"step": step},
            group,
            working_copy=weight if master else None,
        )

    def finish(self, parameters: Mapping[str, Parameter]) -> tuple[Group, ...]:
        members: list[list[str]] = [[] for _ in self.hyperparameters]
        for name, parameter in parameters.items():
            if parameter.group is not None and name == parameter.name:
                members[parameter.group].append(name)
        return tuple(Group(group, tuple(names)) for group, names in zip(self.hyperparameters, members, strict=True))

    def _group_of(self, name: str, weight: Tensor) -> int | None:
        if len(self.hyperparameters) == 1:
            return 0
        values, rule = self._settings, self._settings.get("no_weight_decay_cond_type")
        is_embedding = name in (EMBEDDING, OUTPUT_LAYER)
        if rule not in (None, "apply_wd_to_qk_layernorm") or (is_embedding and values.get("embedding_init_method_std")):
            return None
        decays_as_asked = (
            (rule or values.get("apply_wd_to_qk_layernorm")) and "_layernorm." in name and "attention." in name
        )
        decays = bool(decays_as_asked) or (len(weight.shape) > 1 and not name.endswith(".bias"))
        own_lr = values.get("decoupled_lr")
        fitting = [
            index
            for index, group in enumerate(self.hyperparameters)
            if bool(group.get("wd_mult")) == decays
            and bool(group.get("is_expert_parallel")) == (is_expert(name) and self.has_expert_groups)
            and bool(group.get("is_decoupled_lr") or (own_lr and group.get("max_lr") == own_lr != values.get("lr")))
            == bool(is_embedding and own_lr and (own_lr != values.get("lr") or self._flags_decoupled))
        ]
        return fitting[0] if len(fitting) == 1 else None

    @property
    def _flags_decoupled(self) -> bool:
        return any(group.get("is_decoupled_lr") for group in self.hyperparameters)


def stored_parameter(name: str, weight: Tensor, has_optimizer: bool) -> Parameter:
    """One that no optimizer holds."""
    if name.endswith(".expert_bias") or not weight.dtype.is_float:
        return Parameter(name, "buffer", weight)
    return Parameter(name, "frozen" if has_optimizer else "unknown", weight)


def optimizer_problem(parameters: Mapping[str, Parameter]) -> str | None:
    lacking = next((p.name for p in parameters.values() if p.kind == "trainable" and p.group is None), None)
    return lacking and f"Megatron does not record which parameter group {lacking} is in, and its settings leave it open"


def unproved_warning(cause: Unproved) -> str:
    return f"The weights are the model's stored ones, and not the fp32 masters. The optimizer's state {cause}."
