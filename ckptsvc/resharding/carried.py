"""The scheduler, the loss scale and the client state. DeepSpeed's pass through as they were pickled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..catalog import Catalog, Checksums, DType, Tensor
from ..catalog.wrappers import absent_bases, unwrapped
from ..errors import ExportRefused
from ..formats import read_extras
from ..formats.torchfile import Opaque, StoredTensor, TorchFile, TorchFiles
from ..formats.torchfile.fields import lookup
from ..formats.torchfile.values import Storage
from ..storage import File, Reader, Store
from .storages import NewStorage, copy_of, storage_of

_RELEASE = "0.20.3"  # whose layout is written for a source that names no release of DeepSpeed


@dataclass
class Carried:
    """What one rank's model file keeps."""

    entries: dict[Any, Any]  # of its top level
    module: dict[Any, Any] = field(default_factory=dict)  # the source's, for what is no tensor of the catalog
    module_attributes: Any = None
    source: TorchFile | None = None
    _storages: dict[Storage, NewStorage] = field(default_factory=dict)

    @property
    def frozen_keys(self) -> dict[str, str]:
        """DeepSpeed looks frozen parameters up by their live names, which wrapper modules are part of."""
        return {unwrapped(key): key for key in _pairs(self.entries.get("frozen_param_shapes")) if type(key) is str}

    @property
    def borrowed(self) -> list[Tensor]:
        """The source's storages that have been asked for."""
        return [storage.runs[0].source for storage in self._storages.values()]

    def storage(self, stored: Storage) -> NewStorage:
        if self.source is None or stored.dtype is None:
            raise ExportRefused(
                "The client state holds a quantized or complex128 tensor. Save the checkpoint without it.",
                "client_state_unsupported",
            )
        if stored not in self._storages:
            whole = StoredTensor(stored, stored.dtype, 0, (stored.size // stored.dtype.size,), (1,))
            self._storages[stored] = storage_of(self.source.tensor(whole))
        return self._storages[stored]


class Carrier:
    """A new rank takes what the old rank of its number saved, and the old ranks are dealt out again past their end."""

    def __init__(self, store: Store, reader: Reader, catalog: Catalog) -> None:
        self._store = store
        self._reader = reader
        self._catalog = catalog
        self._opener = TorchFiles(reader, verbatim=True)
        models = [file for file in catalog.files if file.name.endswith("_model_states.pt")]
        self._models = list({file.rank: file for file in models}.values())
        self.first = self._read(0)
        version = self.first.entries.get("ds_version")
        self.version = version if type(version) is str else _RELEASE

    def of(self, rank: int) -> Carried:
        count = len(self._models) or self._catalog.training.world_size or 1
        return self._read(rank % count) if rank % count else self.first

    def checksums(self, carried: Carried) -> Mapping[File, Checksums]:
        """For the tensors that `carried` has been asked for."""
        if carried.source is None:
            return self._catalog.checksums
        carried.source.record_checksums()
        return self._opener.checksums

    @property
    def excludes_frozen(self) -> bool:
        """Whether the script chose not to save the frozen weights, and so has another source for them."""
        flagged = (self._catalog.training.stage or 0) >= 2 and self.first.entries.get("frozen_param_shapes", {}) is None
        return flagged or (bool(self._catalog.missing) and any(absent_bases(self._catalog.parameters)))

    def in_fp32(self) -> set[str]:
        """The parameters that stayed in fp32 in a 16-bit run of stage 3, as their placeholders show."""
        training = self._catalog.training
        if training.stage != 3 or training.precision == "fp32":
            return set()
        return {name for name, value in self.first.module.items() if _dtype_of(value) is DType.F32}

    def loss_scaler(self) -> dict[str, Any]:
        """The saved attributes of DeepSpeed's scaler, as far as the source has them."""
        saved = [f for f in self._catalog.files if f.name.endswith("optim_states.pt") or f.name == "optimizer_state.pt"]
        if self._models and saved:
            root = self._opener.open(saved[0]).root
            scaler = lookup(root, "optimizer_state_dict", "loss_scaler") or lookup(root, "loss_scaler")
            return dict(scaler.state) if type(scaler) is Opaque and type(scaler.state) is dict else {}
        if not (scale := read_extras(self._store, self._catalog).loss_scaler):
            return {}
        now = max(self._catalog.training.step or 0, int(scale["clean_steps"]))
        return {
            "cur_scale": scale["scale"],
            "cur_hysteresis": int(scale["overflows_left"]),
            "cur_iter": now,
            "last_overflow_iter": now - int(scale["clean_steps"]) - 1,
        }

    def _read(self, rank: int) -> Carried:
        if self._models:
            source = self._opener.open(self._models[rank])
            entries = _pairs(source.root)
            module = entries.get("module")
            return Carried(entries, _pairs(module), module.state if type(module) is Opaque else None, source)
        extras = read_extras(self._store, self._catalog, rank)
        entries = {**_with_storages(extras.client_state), "lr_scheduler": _with_storages(extras.scheduler)}
        return Carried(entries, _with_storages(extras.module))


def _pairs(value: Any) -> dict[Any, Any]:
    """A dict or an OrderedDict."""
    if type(value) is Opaque and value.keyed:
        keys: Iterable[Any] = value.contents[::2]
        return {key: item for key, item in zip(keys, value.contents[1::2], strict=True) if type(key) is str}
    return dict(value) if type(value) is dict else {}


def _dtype_of(value: Any) -> DType | None:
    match value:
        case Opaque(_, (Storage() as storage, *_)):
            return storage.dtype
    return None


def _with_storages(tree: Any) -> Any:
    if type(tree) is dict:
        return {key: _with_storages(item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(_with_storages, tree))
    return copy_of(tree) if type(tree) is Tensor else tree
