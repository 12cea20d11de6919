"""Writing the manifest with its checksum, and refusing one that is corrupt or too new."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from zlib_ng.zlib_ng import crc32

from ... import limits
from ...documents import has_too_many_values, parse_object
from ...errors import OutputError
from ...storage import File, Reader, damaged
from ..errors import too_new

FORMAT = "ckptsvc-zero"
VERSION = 1
_CHECKSUM_KEY = "crc32"
_PARAMETER_KEYS = {"kind", "group", "scalars", "tensors"}


class _Packed:
    """A parameter's entry as JSON text, which takes a fifth of the memory of its dicts."""

    __slots__ = ("text",)

    def __init__(self, entry: dict[str, Any]) -> None:
        self.text = json.dumps(entry, separators=(",", ":"), default=unpacked)


def _packed(value: dict[str, Any]) -> Any:
    is_entry = value.keys() == _PARAMETER_KEYS and type(value["tensors"]) is dict and "weight" in value["tensors"]
    return _Packed(value) if is_entry else value


def unpacked(entry: Any) -> Any:
    """An entry of a part's `parameters`."""
    return json.loads(entry.text) if type(entry) is _Packed else entry


_sorted_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=unpacked).encode


def render_manifest(contents: dict[str, Any]) -> bytes:
    manifest = {"format": FORMAT, "version": VERSION, **contents}
    text = json.dumps({**manifest, _CHECKSUM_KEY: _checksum(manifest)}, separators=(",", ":"), allow_nan=False) + "\n"
    names = max(len(part["parameters"]) for part in manifest["parts"])
    if len(text) > limits.JSON_BYTES or names > limits.TENSORS or has_too_many_values(text):
        raise OutputError(
            f"The checkpoint could not be loaded again: its manifest, with {names:,} tensors in {len(text):,} bytes, "
            "is past the limits of the format. Save fewer tensors, or a scheduler with a smaller state.",
            "limit_exceeded",
        )
    return text.encode()


def read_manifest(file: File, reader: Reader) -> dict[str, Any]:
    manifest = parse_object(reader.read_document(file), file, pack=_packed)
    version = manifest.get("version")
    if manifest.get("format") != FORMAT or type(version) is not int or version < 1:
        raise damaged(file, "is not a manifest of ckptsvc's runtime")
    if version > VERSION:
        raise too_new(file, version, VERSION)
    try:
        is_intact = manifest.pop(_CHECKSUM_KEY, None) == _checksum(manifest)
    except RecursionError:
        raise limits.exceeded(file, "levels of nesting", limits.NESTING) from None
    if not is_intact:
        raise damaged(file, "is corrupt or was edited: it fails its checksum", "checksum_mismatch")
    return manifest


def _checksum(manifest: dict[str, Any]) -> int:
    """It covers the values and not the text, so the JSON may be reformatted."""
    crc = 0
    for piece in _pieces(manifest, ("parts", "parameters")):
        crc = crc32(piece.encode(), crc)
    return crc


def _pieces(value: Any, path: tuple[str, ...]) -> Iterator[str]:
    """The sorted JSON of `value` in pieces, one for each entry under `path`, so that it is never all in memory."""
    if type(value) is list and value and path:
        for at, item in enumerate(value):
            yield "," if at else "["
            yield from _pieces(item, path) if type(item) is dict else [_sorted_json(item)]
        yield "]"
    elif type(value) is dict and value:
        for at, key in enumerate(sorted(value)):
            yield f"{',' if at else '{'}{_sorted_json(key)}:"
            yield from _pieces(value[key], path[1:]) if path[:1] == (key,) else [_sorted_json(value[key])]
        yield "}"
    else:
        yield _sorted_json(value)
