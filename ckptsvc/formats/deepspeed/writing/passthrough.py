"""State that is not in the catalog: the scheduler, the loss scale and the client state.

From a DeepSpeed source it is copied as it was pickled, without being run. From the runtime it comes from `Extras`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from ....catalog import Catalog, Tensor
from ....catalog.wrappers import absent_bases
from ....errors import ExportRefused
from ....reading import ChecksumVerifier, TensorReader, UnreadBytes
from ...base import ResumeRequest
from ...torchfile import Opaque, StoredTensor, TorchFile, TorchFiles
from ...torchfile.fields import lookup
from ...torchfile.new_tensors import NewStorage, copy_of, storage_of
from ...torchfile.values import Storage
from ..extras import is_client_state

ZERO_FORMATS = ("deepspeed", "native")
_MODEL_FILE = re.compile(r"mp_rank_00_model_states\.pt$")
_KEPT = ("lr_scheduler", "data_sampler", "random_ltd", "ds_version")
_DEFAULT_VERSION = "0.20.3"  # written as ds_version if the source has none


@dataclass
class RankState:
    """What passes from one rank's old model file to a new one."""

    entries: dict[Any, Any]  # the file's top-level dict
    module: dict[Any, Any]  # its state dict, for the entries that are not tensors of the catalog
    module_attributes: Any = None  # the state dict's `_metadata`
    source: TorchFile | None = None
    live_names: dict[str, str] = field(default_factory=dict)  # see `Extras`
    copied: dict[Storage, NewStorage] = field(default_factory=dict)

    def copy_storage(self, stored: Storage) -> NewStorage:
        if self.source is None or stored.dtype is None:
            raise ExportRefused(
                "The client state holds a quantized or complex128 tensor. Save the checkpoint without it.",
                "client_state_unsupported",
            )
        if stored not in self.copied:
            flat = StoredTensor(stored, stored.dtype, 0, (stored.size // stored.dtype.size,), (1,))
            self.copied[stored] = storage_of(self.source.tensor(flat))
        return self.copied[stored]


class Passthrough:
    def __init__(self, catalog: Catalog, request: ResumeRequest, scheduler: dict[str, Any] | None) -> None:
        """`scheduler` is the state of the Trainer's, which DeepSpeed looks for in the model file."""
        self._reader = request.reader
        self._catalog = catalog
        self._extras_of = request.extras_of
        self._scheduler = scheduler
        self._torch_files = TorchFiles(request.reader, verbatim=True)
        is_split = bool(catalog.training.model_parallel) or any(f.name.startswith("layer_") for f in catalog.files)
        # Otherwise what the source says about its state dict describes one part of the model, or other names.
        self._same_model = not (is_split or request.is_renamed)
        models = [file for file in catalog.files if _MODEL_FILE.search(file.name)]
        self._models = list({file.rank: file for file in models}.values())
        self.first = self._read(0)
        version = self.first.entries.get("ds_version")
        self.version = version if type(version) is str else _DEFAULT_VERSION

    def for_rank(self, rank: int) -> RankState:
        """New rank r gets the state of old rank r modulo the old world size."""
        count = len(self._models) or self._catalog.training.world_size or 1
        return self._read(rank % count) if rank % count else self.first

    def verify_copied_storages(self, state: RankState) -> None:
        """The catalog has no checksums for them, and the output's new checksums must not hide corrupt bytes."""
        if state.source is not None:
            state.source.record_checksums()
        verifier = ChecksumVerifier(self._catalog.checksums if state.source is None else self._torch_files.checksums)
        tensors = TensorReader(self._reader, verifier)
        for tensor in (source for storage in state.copied.values() for source in storage.runs.sources):
            tensors.read(tensor, 0, 1, tensor.dtype)  # `finish` then reads the rest of it
        verifier.finish(self._reader, UnreadBytes.READ)

    @property
    def excludes_frozen(self) -> bool:
        """Whether the script chose not to save the frozen weights, and so loads them from somewhere else."""
        flagged = (self._catalog.training.stage or 0) >= 2 and self.first.entries.get("frozen_param_shapes", {}) is None
        return flagged or (bool(self._catalog.missing) and any(absent_bases(self._catalog.parameters)))

    def loss_scaler(self) -> dict[str, Any]:
        """The attributes of DeepSpeed's loss scaler that the source has."""
        saved = [f for f in self._catalog.files if f.name.endswith("optim_states.pt") or f.name == "optimizer_state.pt"]
        if self._models and saved:
            root = self._torch_files.open(saved[0]).root
            scaler = lookup(root, "optimizer_state_dict", "loss_scaler") or lookup(root, "loss_scaler")
            return dict(scaler.state) if type(scaler) is Opaque and type(scaler.state) is dict else {}
        if not (scale := self._extras_of(0).loss_scaler):
            return {}
        now = max(self._catalog.training.step or 0, int(scale["clean_steps"]))
        return {
            "cur_scale": scale["scale"],
            "cur_hysteresis": int(scale["overflows_left"]),
            "cur_iter": now,
            "last_overflow_iter": now - int(scale["clean_steps"]) - 1,
        }

    def _read(self, rank: int) -> RankState:
        if self._models:
            source = self._torch_files.open(self._models[rank])
            entries = as_dict(source.root)
            if not self._same_model:
                entries = {key: item for key, item in entries.items() if key in _KEPT or is_client_state(key)}
            module = entries.get("module")
            return RankState(entries, as_dict(module), module.state if type(module) is Opaque else None, source)
        if self._scheduler is not None:
            return RankState({"lr_scheduler": self._scheduler}, {})
        extras = self._extras_of(rank)
        entries = {**_with_new_tensors(extras.client_state), "lr_scheduler": _with_new_tensors(extras.scheduler)}
        if not self._same_model:
            return RankState(entries, {})
        return RankState(entries, _with_new_tensors(extras.module), live_names=extras.live_names)


def as_dict(value: Any) -> dict[Any, Any]:
    """The items of a pickled dict or OrderedDict. Empty for anything else."""
    if type(value) is Opaque and value.keyed:
        items = zip(value.contents[::2], value.contents[1::2], strict=True)
        return {key: item for key, item in items if type(key) is str}
    return dict(value) if type(value) is dict else {}


def _with_new_tensors(tree: Any) -> Any:
    if type(tree) is dict:
        return {key: _with_new_tensors(item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(_with_new_tensors, tree))
    return copy_of(tree) if type(tree) is Tensor else tree
