"""One rank's shard: planning it from shapes alone, and writing it with its block checksums."""

from __future__ import annotations

import base64
import json
import math
import os
import sys
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ...catalog import DType, Json, Kind, partition_numel
from ...planned import Entry
from ...storage.output_files import OutputFile, open_output
from ..safetensors.header import in_file_order, lay_out

OWN_KEY = "ckptsvc.own"
_SMALLEST_BLOCK, _LARGEST_BLOCK = 4 << 10, 1 << 20
_BLOCKS_IN_A_FILE, _BLOCKS_IN_A_CHECKPOINT = 1 << 10, 1 << 20
_WRITE_BYTES = 1 << 20  # still in the processor's cache for the write, after the checksum has read it


class TensorSpec(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    split: bool = True  # partitioned over the ranks; otherwise stored in full by rank 0


@dataclass(frozen=True)
class ParameterSpec:
    kind: Kind
    tensors: Mapping[str, TensorSpec]
    scalars: Mapping[str, Json] = field(default_factory=dict)
    group: int | None = None


def key_of(name: str, state: str, spec: TensorSpec) -> str:
    return f"{state}/{name}" if spec.split else f"whole/{state}/{name}"


class ShardPlan:
    def __init__(
        self, parameters: Mapping[str, ParameterSpec], rank: int, ranks: int, own: Sequence[Entry], tree: Json
    ):
        """`own` are the tensors that `tree`, the rank's own state, refers to."""
        specs = [(key_of(n, state, spec), spec) for n, p in parameters.items() for state, spec in p.tensors.items()]
        entries = [Entry(key, s.dtype, (partition_numel(math.prod(s.shape), ranks),)) for key, s in specs if s.split]
        entries += [Entry(key, spec.dtype, spec.shape) for key, spec in specs if not spec.split and rank == 0]
        self.entries = in_file_order([*entries, *own])
        self.head, offsets = lay_out(self.entries, {"format": "pt", OWN_KEY: json.dumps(tree)})
        self._offsets = {entry.name: offset for entry, offset in zip(self.entries, offsets, strict=True)}
        self.size = len(self.head) + sum(entry.size for entry in self.entries)
        self._parameters = parameters
        self._ranks = ranks
        self._sections: dict[int, int] = {}
        for entry in self.entries:
            self._sections.setdefault(entry.dtype.size, self._offsets[entry.name])

    def describe_parameters(self) -> dict[str, Json]:
        """The manifest's fragment map. Only the first rank's plan can give it."""

        def describe(key: str, spec: TensorSpec) -> Json:
            offset = self._offsets[key] - self._sections[spec.dtype.size]
            return {"dtype": spec.dtype.name, "shape": spec.shape, "split": spec.split, "offset": offset}

        return {
            name: {
                "kind": parameter.kind,
                "group": parameter.group,
                "scalars": dict(parameter.scalars),
                "tensors": {state: describe(key_of(name, state, s), s) for state, s in parameter.tensors.items()},
            }
            for name, parameter in self._parameters.items()
        }

    def describe_file(self, name: str, crcs: array[int]) -> Json:
        if sys.byteorder != "little":
            raise NotImplementedError("Checkpoints cannot be written on a big-endian machine.")
        return {
            "name": name,
            "size": self.size,
            "sections": {str(size): start for size, start in self._sections.items()},
            "block_size": self.block_size,
            "crc32": base64.b64encode(crcs.tobytes()).decode(),
        }

    @property
    def block_size(self) -> int:
        wanted = min(max(self.size // _BLOCKS_IN_A_FILE, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        return 1 << (max(wanted, self.size * self._ranks // _BLOCKS_IN_A_CHECKPOINT) - 1).bit_length()

    def write(self, path: str, data: Iterable[memoryview]) -> Json:
        """Write the head, then `data`, the entries' bytes in any pieces. On disk when it returns its manifest entry."""
        with open_output(path, self.size) as file:
            writer = _BlockWriter(file, self.block_size)
            writer.append(memoryview(self.head))
            for piece in data:
                writer.append(piece)
            if writer.position != self.size:
                raise ValueError(f"{writer.position:,} bytes were given for a shard of {self.size:,}")
        return self.describe_file(os.path.basename(path), writer.crcs)


class _BlockWriter:
    def __init__(self, file: OutputFile, block_size: int) -> None:
        self._file = file
        self._block_size = block_size
        self.position = 0
        self.crcs = array("I")

    def append(self, data: memoryview) -> None:
        while len(data):
            room = _WRITE_BYTES - self.position % _WRITE_BYTES  # aligned writes fill whole pages of the cache
            self._checksum(data[:room])
            self._file.write(self.position, data[:room])
            self.position += len(data[:room])
            data = data[room:]

    def _checksum(self, data: memoryview) -> None:
        done = 0
        while done < len(data):
            within = (self.position + done) % self._block_size
            if within == 0:
                self.crcs.append(0)
            part = data[done : done + self._block_size - within]
            self.crcs[-1] = crc32(part, self.crcs[-1])
            done += len(part)
