"""Looking at files one by one, where a catalog has nothing to say: shards of a step that does not open, and the
model files that trainers leave beside shards."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from .. import limits
from ..errors import CkptsvcError, DamagedCheckpoint
from ..storage import File, Reader, Store, damaged
from .deepspeed.names import rank_in
from .locate import Source
from .safetensors.conventions import SUFFIX
from .safetensors.header import read_header
from .steps import Step
from .torchfile import StoredTensor, TorchFiles

_MODEL_FILE = re.compile(r"(model|pytorch_model|adapter_model)(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)")


def broken_shards(store: Store, step: Step) -> Iterator[DamagedCheckpoint]:
    """The fault of each file that is empty, cut or malformed in itself."""
    with store.reader() as reader:
        for name in _files_of(store, step):
            if name.endswith((".pt", SUFFIX) if step.format else SUFFIX) and (
                step.format is None or step.format.is_shard_name(name)
            ):
                try:
                    _shapes(store.file(os.path.join(step.path, name), rank_in(name)), reader)
                except DamagedCheckpoint as fault:
                    yield fault
                except CkptsvcError:
                    continue


def gaps_in_ranks(store: Store, step: Step) -> Iterator[DamagedCheckpoint]:
    """A fault for each file that a higher rank has and a lower one lacks."""
    families: dict[tuple[str, str], set[int]] = {}
    for name in _files_of(store, step):
        if (rank := rank_in(name)) is not None:
            before, _, after = name.partition(f"pp_rank_{rank}_")
            families.setdefault((before, after), set()).add(rank)
    for (before, after), ranks in families.items():
        for rank in sorted(set(range(min(max(ranks), limits.RANKS))) - ranks):
            path = os.path.join(step.path, f"{before}pp_rank_{rank}_{after}")
            yield damaged(File(path, 0, 0, 0, rank), "is missing", "shard_missing")


def hollow_files(store: Store, source: Source) -> Iterator[tuple[File, list[str]]]:
    """The model and adapter files beside a stage 3 step that hold placeholders or nothing, with the placeholders."""
    catalog = source.catalog
    if catalog.training.stage != 3:
        return
    truly_empty = {name for name, parameter in catalog.parameters.items() if not parameter.weight.numel}
    with store.reader() as reader:
        for folder in source.surroundings:
            try:
                listing = store.listing(folder)
            except CkptsvcError:
                continue
            for name in filter(_MODEL_FILE.fullmatch, listing.files):
                try:
                    shapes = _shapes(file := store.file(listing.child(name)), reader)
                except CkptsvcError:
                    continue  # no part of this checkpoint, so its faults are not the checkpoint's
                hollow = [name for name, shape in shapes.items() if 0 in shape and name not in truly_empty]
                if file not in catalog.files and (hollow or not shapes):
                    yield file, hollow


def _files_of(store: Store, step: Step) -> tuple[str, ...]:
    try:
        return store.listing(step.path).files if store.is_folder(step.path) else ()
    except CkptsvcError:
        return ()


def _shapes(file: File, reader: Reader) -> dict[str, tuple[int, ...]]:
    if file.name.endswith(SUFFIX):
        return {name: tensor.shape for name, tensor in read_header(file, reader).tensors.items()}
    root = TorchFiles(reader).open(file).root
    entries = root.items() if type(root) is dict else ()
    return {str(name): value.shape for name, value in entries if type(value) is StoredTensor}
