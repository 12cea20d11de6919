"""optimizer.json: all of an optimizer's state that is not a tensor."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from json.encoder import encode_basestring_ascii
from typing import Any

from ... import documents
from ...catalog import WEIGHT, Group, Json, Parameter, Tensor
from ...storage import File, damaged
from . import conventions


def describe(parameters: Mapping[str, Parameter], groups: Sequence[Group], step: int | None) -> Json:
    """`parameters` are those with a group, by their exported names."""
    members: list[dict[str, Parameter]] = [{} for _ in groups]
    for name, parameter in parameters.items():
        assert parameter.group is not None
        members[parameter.group][name] = parameter
    return {
        conventions.VERSION_KEY: conventions.EXPORT_VERSION,
        "step": step,
        "groups": [
            {"hyperparameters": dict(group.hyperparameters), "step": _common_step(named), "parameters": list(named)}
            for group, named in zip(groups, members, strict=True)
        ],
        "parameters": dict(zip(parameters, _entries(parameters.values()), strict=True)),
    }


def _entries(parameters: Iterable[Parameter]) -> Iterator[Json]:
    """Equal entries share one dict, to save memory and so that `render` formats it once."""
    shared: dict[str, Json] = {}
    previous: Parameter | None = None
    for p in parameters:
        is_alike = previous and p.scalars is previous.scalars and p.group == previous.group
        if not (previous and is_alike and list(p.states) == list(previous.states)):
            entry = {"group": p.group, "states": list(p.states), "scalars": dict(p.scalars)}
            entry, previous = shared.setdefault(repr(entry), entry), p
        yield entry


def render(document: dict[str, Json]) -> bytes:
    """What `documents.render` gives for the result of `describe`. Python's indenting encoder is slow for each value."""
    entries, before = document["parameters"], documents.render(document | {"parameters": {}})
    if not entries:
        return before
    distinct = {id(entry): entry for entry in entries.values()}
    texts = {key: json.dumps(entry, indent=2).replace("\n", "\n    ") for key, entry in distinct.items()}
    text = io.BytesIO()
    text.write(before.removesuffix(b"}\n}\n"))
    text.writelines(f"\n    {encode_basestring_ascii(name)}: {texts[id(e)]},".encode() for name, e in entries.items())
    text.seek(-1, io.SEEK_CUR)  # over the last comma
    text.write(b"\n  }\n}\n")
    return text.getvalue()


def attach(
    document: dict[str, Any], file: File, parameters: dict[str, Parameter], states: dict[str, Tensor]
) -> list[Group]:
    """Give `parameters` what the document describes, taking their tensors out of `states`."""
    match document:
        case {"groups": list(groups), "parameters": dict(entries)} if all(
            isinstance(group, dict) and isinstance(group.get("hyperparameters"), dict) for group in groups
        ):
            pass
        case _:
            raise damaged(file, "does not describe an optimizer as ckptsvc does")
    orders: list[list[str]] = [[] for _ in groups]
    for name, entry in entries.items():
        match entry:
            case {"group": int(group), "states": list(names), "scalars": dict(scalars)} if 0 <= group < len(
                groups
            ) and all(type(state) is str and state != WEIGHT for state in names):
                keys = {state: conventions.state_key(name, state) for state in names}
            case _:
                raise damaged(file, f"has a malformed entry for {name}")
        if name not in parameters or not all(key in states for key in keys.values()):
            raise damaged(file, f"describes {name}, whose weight or state is not in this export", "shard_mismatch")
        tensors = {state: states.pop(key) for state, key in keys.items()}
        parameters[name] = replace(
            parameters[name], kind="trainable", states=tensors, scalars=documents.plain(scalars), group=int(group)
        )
        orders[group].append(name)
    pairs = zip(groups, orders, strict=True)
    return [Group(documents.plain(g["hyperparameters"]), tuple(order), is_model_order=True) for g, order in pairs]


def _common_step(parameters: Mapping[str, Parameter]) -> int | None:
    steps = {parameter.step for parameter in parameters.values()} - {None}
    return steps.pop() if len(steps) == 1 else None
