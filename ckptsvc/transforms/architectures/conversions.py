"""Tensors whose saved layout differs from the live one. Each step is a view, and has an inverse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...catalog import Tensor, views
from ..base import Config, setting

Step = Sequence[Any]  # its name, then its arguments


class Conversion(NamedTuple):
    """The tensors of the `live` templates give those of the `saved` templates.

    A saved template with one `#` more than the live ones is a list, such as one tensor for each expert. Functions take
    and return the saved tensors index by index: expert 0 of each template, then expert 1. They raise ValueError if the
    shapes or the config do not fit.
    """

    live: tuple[str, ...]
    saved: tuple[str, ...]
    steps: tuple[Step, ...]

    @property
    def is_saved_as_lists(self) -> bool:
        return self.saved[0].count("#") > self.live[0].count("#")

    def to_saved(self, tensors: list[Tensor], config: Config) -> list[Tensor]:
        for step in self.steps:
            tensors = _forward(step, tensors, len(self.saved), config)
        return tensors

    def to_live(self, tensors: list[Tensor], config: Config) -> list[Tensor]:
        for step in reversed(self.steps):
            tensors = _backward(step, tensors, len(self.live), len(self.saved), config)
        return tensors

    def moved(self, live: Callable[[str], str], saved: Callable[[str], str], path: Callable[[str], str]) -> Conversion:
        """For a sub-model: with other templates, and other paths to its settings."""

        def moved_paths(argument: Any) -> Any:
            if isinstance(argument, list):
                return list(map(moved_paths, argument))
            return path(argument) if isinstance(argument, str) else argument

        steps = ([name, *moved_paths(arguments)] for name, *arguments in self.steps)
        return Conversion(tuple(map(live, self.live)), tuple(map(saved, self.saved)), tuple(steps))


def regrouped(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Views one dimension as `sizes`, swaps the last two of them, and flattens it again."""
    shape = tensor.shape
    last = dim + len(sizes) - 1
    unflattened = views.reshape(tensor, (*shape[:dim], *sizes, *shape[dim + 1 :]))
    return views.reshape(views.transpose(unflattened, last - 1, last), shape)


def chunk(tensor: Tensor, count: int, dim: int = 0) -> list[Tensor]:
    """As torch.chunk: the last piece may be smaller."""
    length = _length(tensor, dim)
    size = -(-length // count)
    return [views.slice_dim(tensor, dim, start, min(length, start + size)) for start in range(0, length, size or 1)]


def _forward(step: Step, tensors: list[Tensor], parts: int, config: Config) -> list[Tensor]:
    match step:
        case ["experts", 1] if all(len(fused.shape) > 1 and fused.shape[1] % parts == 0 for fused in tensors):
            as_lists = (views.reshape(fused, (-1, fused.shape[1] // parts, *fused.shape[2:])) for fused in tensors)
            return [piece for fused in as_lists for piece in views.unbind(fused)]
        case ["experts", dim]:
            pieces = (piece for fused in tensors for one in views.unbind(fused) for piece in chunk(one, parts, dim - 1))
            return list(pieces)
        case ["shards", count]:
            return chunk(tensors[0], _count(count, config))
        case ["chunk", dim]:
            return chunk(tensors[0], parts, dim)
        case ["join", dim, _]:
            return [views.concatenate(tensors, dim)]
        case ["transpose", first, second]:
            return [views.transpose(tensors[0], first, second)]
        case ["interleave", dim]:
            return [regrouped(tensors[0], dim, (2, -1))]
        case ["rotary", heads, count]:
            return [regrouped(t, 0, (_count(heads, config), 2, -1)) for t in tensors[:count]] + tensors[count:]
        case ["pick", columns]:
            picked = (views.stack([views.select(tensors[0], 1, at) for at in indices], 1) for indices in columns)
            return [views.reshape(tensor, (-1, *tensor.shape[2:])) for tensor in picked]
    raise AssertionError(step)


def _backward(step: Step, tensors: list[Tensor], live_count: int, parts: int, config: Config) -> list[Tensor]:
    match step:
        case ["experts", dim]:
            experts = [views.concatenate(tensors[at : at + parts], dim - 1) for at in range(0, len(tensors), parts)]
            size = -(-len(experts) // live_count)
            return [views.stack(experts[at : at + size]) for at in range(0, len(experts), size)]
        case ["shards", _]:
            return [views.concatenate(tensors)]
        case ["chunk", dim]:
            return [views.concatenate(tensors, dim)]
        case ["join", dim, ratios]:
            if ratios is None:
                raise ValueError("The sizes of its parts are not known.")
            shares = [_count(ratio, config) for ratio in ratios]
            return views.split(tensors[0], [_length(tensors[0], dim) * s // sum(shares) for s in shares], dim)
        case ["transpose", first, second]:
            return [views.transpose(tensors[0], first, second)]
        case ["interleave", dim]:
            return [regrouped(tensors[0], dim, (-1, 2))]
        case ["rotary", heads, count]:
            return [regrouped(t, 0, (_count(heads, config), -1, 2)) for t in tensors[:count]] + tensors[count:]
        case ["pick", columns]:
            found: dict[int, Tensor] = {}
            for tensor, indices in zip(tensors, columns, strict=True):
                unflattened = views.reshape(tensor, (-1, len(indices), *tensor.shape[1:]))
                found.update(zip(indices, views.unbind(unflattened, 1), strict=True))
            return [views.stack([found[at] for at in sorted(found)], 1)]
    raise AssertionError(step)


def _length(tensor: Tensor, dim: int) -> int:
    if dim >= len(tensor.shape):
        raise ValueError(f"Shape {list(tensor.shape)} has too few dimensions.")
    return tensor.shape[dim]


def _count(number_or_path: int | str, config: Config) -> int:
    value = number_or_path if isinstance(number_or_path, int) else setting(config, number_or_path)
    if type(value) is not int or value < 1:
        raise ValueError(f"config.json must give {number_or_path}.")
    return value
