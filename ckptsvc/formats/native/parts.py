"""Joining the parts of the model that the ranks of an `mpu` saved. Only the user's rules say how they were split."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...catalog import Catalog, Group, Parameter
from ...reading import TensorReader
from ...storage import Store
from ..base import ReadOptions
from ..deepspeed.parallel.join_rules import UserRules
from ..deepspeed.parallel.tensor_parallel import TensorParallelJoiner
from ..deepspeed.state_dict import StateDict
from ..errors import DEFAULT_KEY, unknown_key


def join_parts(store: Store, parts: Sequence[Catalog], options: ReadOptions) -> Catalog:
    """The key `mp_rank_N` gives one rank's part as it is."""
    first = parts[0]
    by_key = {f"mp_rank_{number}": part for number, part in enumerate(parts)}
    if options.key in by_key:
        return replace(by_key[options.key], key=options.key, keys=tuple(by_key))
    if options.key not in (None, DEFAULT_KEY):
        raise unknown_key(first.path, str(options.key), [DEFAULT_KEY, *by_key])
    rules = UserRules(store, options.tp_rules, first.path)
    holders: dict[str, list[int]] = {}
    for number, part in enumerate(parts):
        for name in part.parameters:
            holders.setdefault(name, []).append(number)
    with store.reader() as reader:
        joiner = TensorParallelJoiner([part.files[0] for part in parts], None, rules, TensorReader(reader), first.path)
        joined = joiner.join_by_name(holders, [StateDict(dict(part.parameters), {}, []) for part in parts])
    parameters, groups = _regrouped(joined.parameters, parts, holders)
    kind = "tensor" if any(len(numbers) == len(parts) for numbers in holders.values()) else "pipeline"
    return replace(
        first,
        files=(*(file for part in parts for file in part.files[:-1]), first.files[-1]),
        parameters=parameters,
        groups=groups,
        training=replace(first.training, model_parallel={kind: len(parts)}),
        checksums={file: checksums for part in parts for file, checksums in part.checksums.items()},
        missing={name: reason for part in parts for name, reason in part.missing.items()},
        optimizer_problem=joiner.optimizer_problem,
        warnings=(*first.warnings, *joined.warnings),
        consulted=(store.file(rules.path),) if rules.path else (),
    )


def _regrouped(
    parameters: dict[str, Parameter], parts: Sequence[Catalog], holders: dict[str, list[int]]
) -> tuple[dict[str, Parameter], tuple[Group, ...]]:
    """Groups of different parts are one group if they have the same number and the same hyperparameters."""
    orders: dict[tuple[int, str], tuple[Group, list[str]]] = {}
    for number, part in enumerate(parts):
        for index, group in enumerate(part.groups):
            _, order = orders.setdefault((index, repr(group.hyperparameters)), (group, []))
            order += [name for name in group.order if holders[name][0] == number]
    numbers = {name: number for number, (_, order) in enumerate(orders.values()) for name in order}
    stored = {name: replace(p, group=numbers.get(name)) for name, p in parameters.items() if name == p.name}
    groups = tuple(replace(group, order=tuple(order)) for group, order in orders.values())
    return {name: stored[parameter.name] for name, parameter in parameters.items()}, groups
