"""Whether from_pretrained would load a set of tensors completely. All names here are live ones."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ... import limits
from ...catalog import Catalog
from ..base import Config, setting
from .names import joined, template_of
from .tables import NOT_SAVED, TIED, Architecture, Node

_ALWAYS_IGNORED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")  # buffers that older releases saved

Tree = dict[str, Any]  # names, nested at their dots


def is_ignored(name: str, architecture: Architecture) -> bool:
    return any(re.search(pattern, name) for pattern in (*architecture.ignored, *_ALWAYS_IGNORED))


def is_from_pretraining(name: str) -> bool:
    """Published encoders such as BERT hold these, whatever their class. So they are no sign of another class."""
    return bool(re.search(r"(^|\.)(pooler\.dense|cls\.seq_relationship)\.(weight|bias)$", name))


def unknown_tensors(names: Iterable[str], architecture: Architecture, config: Config) -> Iterator[str]:
    """Names that the model does not have, also those of layers beyond the number that the config gives."""
    lengths = {template: _length(template, architecture, config) for template in architecture.lengths}
    for name in names:
        parts, template = name.split("."), template_of(name)
        is_beyond = any(
            length is not None and template.startswith(f"{start}.#.") and int(parts[start.count(".") + 1]) >= length
            for start, length in lengths.items()
        )
        if (is_beyond or not architecture.tensors.find(name)) and not is_ignored(name, architecture):
            yield name


def unobserved_module(name: str, architecture: Architecture) -> str | None:
    """For an unknown tensor that the model's code has for a rare config: the known module that it lies in."""
    parts, node = name.split("."), architecture.tensors
    for at, part in enumerate(parts):
        if template_of(part) not in node.children:
            return ".".join(parts[:at]) if set(parts[at:]) & set(architecture.unobserved) else None
        node = node.children[template_of(part)]
    return None


def absent_tensors(names: Collection[str], architecture: Architecture, config: Config) -> Iterator[str]:
    """Names that the model needs and `names` lacks. Where one of several modules would do, the first is given."""
    aliases = {tie.alias for tie in architecture.ties if not tie.holds_for(config)}
    tree: Tree = {}
    for name in names:
        branch = tree
        for part in name.split("."):
            branch = branch.setdefault(part, {})

    def absent(node: Node, found: Tree | None, name: str) -> Iterator[str]:
        if node.flags is not None:
            is_optional = NOT_SAVED in node.flags or (TIED in node.flags and name not in aliases)
            yield from () if found is not None or is_optional else (name,)
            return
        present = found or {}
        held = {template_of(part) for part in present}
        groups = {child.group for part, child in node.children.items() if part in held}

        def absent_of(group: int) -> Iterator[str]:
            for part, child in node.children.items():
                for key in _instances(part, present, name, architecture, config) if child.group == group else ():
                    yield from absent(child, present.get(key), joined(name, key))

        for group in dict.fromkeys(child.group for child in node.children.values()):
            lacks_both = group > 0 and -group not in groups and any(absent_of(-group))
            if group == 0 or group in groups or lacks_both:
                yield from absent_of(group)

    return absent(architecture.tensors, tree, "")


def wrong_sizes(catalog: Catalog, architecture: Architecture, config: Config) -> Iterator[str]:
    templates = {size.tensor for size in architecture.sizes}
    shapes: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, parameter in catalog.parameters.items():
        if (template := template_of(name)) in templates:
            shapes.setdefault(template, {})[name] = parameter.weight.shape
    for path, template, dim in architecture.sizes:
        value = setting(config, path)
        size = len(value) if isinstance(value, Mapping) else value  # id2label has one entry for each label
        found = shapes.get(template, {})
        if type(size) is int and found and all(shape[dim : dim + 1] != (size,) for shape in found.values()):
            name, shape = next(iter(found.items()))
            yield f"{name} has shape {list(shape)}, but {path} gives {size} for dimension {dim}"


def _instances(part: str, present: Tree, name: str, architecture: Architecture, config: Config) -> list[str]:
    """The children that the module `name` must have for one part of a template."""
    if "#" not in part:
        return [part]
    held = [key for key in present if template_of(key) == part]
    if part != "#" or template_of(name) not in architecture.lengths:
        return held or [part.replace("#", "0")]
    length = _length(template_of(name), architecture, config)
    return list(map(str, range(max(1, len(held)) if length is None else min(length, limits.TENSORS))))


def _length(template: str, architecture: Architecture, config: Config) -> int | None:
    length = setting(config, architecture.lengths[template])
    return length if type(length) is int else None
