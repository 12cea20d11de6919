"""A catalog as lines of JSON, with its shared parts still shared. Decoding builds only the classes listed here.

Each line is a list of nodes, and each node a kind followed by values. A value is a JSON scalar, or `[n]` for the n-th
node, which comes earlier. The last node is the catalog. Only the code that wrote the lines can read them.
"""

from __future__ import annotations

import base64
import json
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import chain
from typing import Any

from ..catalog import Catalog, DType, boxes, checksums, layouts, model, tiles, view_layouts
from ..formats.dcp.located import LocatedChunks
from ..storage.files import Decompressed, File

_SCALARS = frozenset((type(None), bool, int, float, str))
_NODES_IN_A_LINE = 1000
_RECORDS = (boxes.Box, tiles.Tile, File)
_CLASSES = (
    *(Catalog, model.Group, model.Parameter, model.Training, checksums.Checksums, checksums.BlockChecksums),
    *(layouts.Tensor, layouts.SingleFile, layouts.Partitions, layouts.Concatenated, layouts.EvenSplit),
    *(view_layouts.Subrange, view_layouts.Strided, view_layouts.PermutedRows, view_layouts.Joined),
    *(tiles.Grid, tiles.Tiled, LocatedChunks),
)
_Codec = tuple[Callable[[Any], Iterable[Any]], Callable[[list[Any]], Any]]  # to a node's values, and back


def _attributes_codec(kind: Any) -> _Codec:
    """The checks of the constructors passed when the catalog was built, so they are not run again."""
    names: Sequence[str] = [field.name for field in fields(kind)] if is_dataclass(kind) else kind.__slots__
    if kind is checksums.BlockChecksums:
        names = [*names, "_crcs"]

    def build(values: list[Any]) -> Any:
        built = object.__new__(kind)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(built, name, value)
        return built

    return (lambda value: [getattr(value, name) for name in names]), build


_CODECS: dict[type, _Codec] = {
    list: (iter, list),
    tuple: (iter, tuple),
    dict: (lambda items: chain(*items.items()), lambda values: dict(zip(values[::2], values[1::2], strict=True))),
    array: (
        lambda numbers: (numbers.typecode, base64.b64encode(numbers).decode()),
        lambda values: array(values[0], base64.b64decode(values[1])),
    ),
    DType: (lambda dtype: (dtype.name,), lambda values: DType[values[0]]),
    Decompressed: (
        lambda file: (file.container, file.start, file.length, file.member_start, file.size - file.member_start),
        lambda values: Decompressed.of(*values),
    ),
    **{kind: (iter, partial(tuple.__new__, kind)) for kind in _RECORDS},
    **{kind: _attributes_codec(kind) for kind in _CLASSES},
}
_BUILDERS = {kind.__name__: build for kind, (_, build) in _CODECS.items()}


def encode(catalog: Catalog, write: Callable[[bytes], object]) -> None:
    """Raises KeyError for a value of another class."""
    numbers: dict[int, int] = {}  # by id; the catalog keeps each of these values alive
    nodes: list[list[Any]] = []

    def flush() -> None:
        write(json.dumps(nodes, separators=(",", ":")).encode() + b"\n")
        nodes.clear()

    def reference(value: Any) -> tuple[int]:
        if id(value) not in numbers:
            parts = [part if type(part) in _SCALARS else reference(part) for part in _CODECS[type(value)][0](value)]
            nodes.append([type(value).__name__, *parts])
            numbers[id(value)] = len(numbers)
            if len(nodes) == _NODES_IN_A_LINE:
                flush()
        return (numbers[id(value)],)

    reference(catalog)
    flush()


def decode(lines: Iterable[bytes]) -> Catalog:
    built: list[Any] = []
    for kind, *values in chain.from_iterable(map(json.loads, lines)):
        built.append(_BUILDERS[kind]([built[value[0]] if type(value) is list else value for value in values]))
    if type(catalog := built[-1]) is not Catalog:
        raise TypeError("it holds no catalog")
    return catalog
