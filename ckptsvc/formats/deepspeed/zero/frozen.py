"""Stage 3's frozen parameters, of which each rank's model file holds a piece."""

from __future__ import annotations

import math
from array import array
from functools import cache

from ....catalog import DType, EvenSplit, Parameter, Partitions, Tensor, partition_numel
from ....offload import offload_device
from ....storage import File
from ...torchfile import StoredTensor, fields
from ..contents import ShardContents
from ..files.consistency import mismatch
from ..files.model_file import ModelFile

_SWAPPED = "it was frozen and swapped out to NVMe when the run saved"


class FrozenPieces:
    """Takes the ranks' model files in order and keeps only offsets, so that one file at a time is in memory."""

    def __init__(self, first: ModelFile, world_size: int) -> None:
        self._first = first
        self._lengths = {
            name: partition_numel(math.prod(shape), world_size) for name, shape in first.frozen_shapes.items()
        }
        self._dtypes = {name: self._piece(first, name).dtype for name in self._lengths}
        self._offsets = {name: array("q") for name in self._lengths}
        self._files: list[File] = []
        self._mismatched: dict[str, File] = {}

    def add(self, model: ModelFile) -> None:
        self._files.append(model.file)
        for name, length in self._lengths.items():
            piece = model.frozen_fragments.get(name)
            if piece is not None and (math.prod(piece.shape), piece.dtype) == (length, self._dtypes[name]):
                self._offsets[name].append(model.source.flat_offset(piece))
            else:
                self._mismatched.setdefault(name, model.file)

    def place(self, contents: ShardContents) -> None:
        # A parameter that was frozen after the optimizer was built is listed here too, but has a master and states.
        trained = {parameter.name for parameter in contents.parameters}
        on_nvme = offload_device(self._first.config, "param", stage=3) == "nvme"
        swapped = {name for name in self._lengths if on_nvme and not self._offsets[name]}
        contents.missing |= dict.fromkeys(sorted(swapped - trained), _SWAPPED)
        if mismatched := [(file, name) for name, file in self._mismatched.items() if name not in swapped]:
            file, name = mismatched[0]
            raise mismatch(file, self._first.file, f"its piece of {name} is absent or has another size or dtype")
        sizes = cache(lambda size: array("q", [size]) * len(self._files))
        for name, shape in self._first.frozen_shapes.items():
            if name in swapped or name in trained:
                continue
            dtype, length = self._dtypes[name], self._lengths[name]
            placeholder = self._first.tensors.get(name)
            if dtype is DType.I8 and placeholder is not None and placeholder.dtype.is_float:
                contents.missing[name] = "it was saved as 8-bit codes without their scales"
                continue
            partitions = Partitions(self._files, self._offsets[name], sizes(length * dtype.size))
            weight = Tensor(shape, dtype, EvenSplit(partitions, length, 0))
            contents.parameters.append(Parameter(name, "frozen", weight))

    @staticmethod
    def _piece(model: ModelFile, name: str) -> StoredTensor:
        return fields.expect(model.frozen_fragments.get(name), StoredTensor, model.file, f"the fragment of {name}")
