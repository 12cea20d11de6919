"""The trees in the manifest and in a rank's shard."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from ... import limits
from ...catalog import Catalog, DType, Json, SingleFile, Tensor
from ...reading import ChecksumVerifier, TensorReader, UnreadBytes
from ...storage import File, Reader, Store
from ..base import Extras
from ..safetensors.header import Header, read_header
from . import trees
from .manifest import read_manifest
from .reader import checking_structure
from .shards import OWN_KEY

_OWN_PARTS = ("client_state", "random", "position", "module")


def read_extras(store: Store, catalog: Catalog, rank: int) -> Extras:
    *shards, manifest_file = catalog.files
    verifier = ChecksumVerifier(catalog.checksums)
    with store.reader() as reader:
        manifest = read_manifest(manifest_file, reader)
        own_shard, first_shard = _Shard(shards[rank], reader, verifier), _Shard(shards[0], reader, verifier)
        with checking_structure(shards[rank]):
            own = own_shard.decode(json.loads(own_shard.header().metadata[OWN_KEY]))
            client_state, random, position, module = (dict(own[key]) for key in _OWN_PARTS)
            extras = Extras(client_state=client_state, random=random, position=position, module=module)
            extras.live_names = {str(name): str(live) for name, live in own.get("live_names", {}).items()}
        with checking_structure(manifest_file):
            extras.scheduler = first_shard.decode(manifest["scheduler"])
            extras.loss_scaler = _loss_scaler(manifest["loss_scaler"])
        verifier.finish(reader, UnreadBytes.READ)
    extras.checksums = catalog.checksums
    return extras


def _loss_scaler(saved: Json) -> dict[str, float] | None:
    if saved is None:
        return None
    if not all(math.isfinite(saved[key]) for key in ("scale", "overflows_left", "clean_steps")):
        raise ValueError("the loss scaler is not finite")
    return dict(saved)


class _Shard:
    def __init__(self, file: File, reader: Reader, verifier: ChecksumVerifier) -> None:
        self._file = file
        self._reader = reader
        self._verifier = verifier
        self._tensors = TensorReader(reader, verifier)
        self._header: Header | None = None

    def header(self) -> Header:
        if self._header is None:
            self._bytes(8, int.from_bytes(self._bytes(0, 8), "little"))
            self._verifier.finish(self._reader, UnreadBytes.READ)  # verifies the header's checksum before it is parsed
            self._header = read_header(self._file, self._reader)
        return self._header

    def decode(self, tree: Json) -> Any:
        return trees.decode(tree, self._fetch)

    def _fetch(self, kind: str, key: str) -> Any:
        tensor = self.header().tensors[key]
        if kind == "$tensor":
            return tensor
        values = np.frombuffer(self._tensors.read(tensor, 0, tensor.numel, tensor.dtype), tensor.dtype.full_name)
        return values.reshape(tensor.shape) if kind == "$array" else values[0]

    def _bytes(self, offset: int, size: int) -> bytearray:
        size = min(size, limits.JSON_BYTES, self._file.size - offset)  # a corrupt length then fails the checksum
        return self._tensors.read(Tensor((size,), DType.U8, SingleFile(self._file, offset)), 0, size, DType.U8)
