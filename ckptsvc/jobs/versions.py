"""Opening an item's step, and hashes that show later whether the step or its export has changed."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable

from ..checkpoint import read_options
from ..errors import NotFound
from ..export.inputs import Inputs
from ..formats import Source, Step, open_step
from ..formats.plain_torch import names as torch_names
from ..formats.safetensors.conventions import EXPORT_VERSION, OPTIMIZER, WEIGHT_STEMS, stem_of
from ..options import ExportOptions
from ..storage import Store


def open_exactly(store: Store, path: str, options: ExportOptions) -> Source:
    """The step at `path` itself. For a Trainer's final model, `open_source` might choose a step below it instead."""
    try:
        step = Step.at(store, path)
    except NotFound as error:
        raise NotFound(f"{path} no longer holds a checkpoint. Its trainer may have pruned it.", error.code) from None
    return open_step(store, step, options=read_options(options))


def input_version(store: Store, inputs: Inputs) -> str:
    return _digest((EXPORT_VERSION, *inputs.output_decided_by(store)))


def output_version(store: Store, folder: str, names: Iterable[str]) -> str:
    """One hash for each file, separated by spaces."""
    files = (store.file(os.path.join(folder, name)) for name in sorted(names))
    return " ".join(_digest((file.name, file.size, file.modified_ns))[:16] for file in files)


def holds_other_tensors(store: Store, folder: str, version: str) -> bool:
    """Whether a tensor file was added to the folder or changed since the folder had this version."""
    present = store.listing(folder).files if store.is_folder(folder) else ()
    return not set(output_version(store, folder, filter(holds_tensors, present)).split()) <= set(version.split())


def holds_tensors(name: str) -> bool:
    """Whether this is the name of an export's tensor file or index."""
    return stem_of(name) in (*WEIGHT_STEMS, OPTIMIZER) or torch_names.stem_of(name) is not None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
