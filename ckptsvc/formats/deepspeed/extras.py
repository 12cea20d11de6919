"""The scheduler, the loss scaler and the script's client state, rebuilt without running their pickles."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from ... import limits
from ...catalog import Catalog
from ...storage import File, Store
from ..base import Extras
from ..torchfile import Name, Opaque, StoredTensor, TorchFile, TorchFiles
from ..torchfile.fields import lookup

# DeepSpeed merges the client state into the top level of the model file. Any key but these is client state.
_OWN_KEYS = re.compile(
    r"module|buffer_names|optimizer|(frozen_)?param_shapes|frozen_param_fragments|shared_params|lr_scheduler"
    r"|data_sampler|random_ltd|(sparse|csr)_tensor_module_names|skipped_steps|global_(steps|samples)|[dm]p_world_size"
    r"|checkpoint_parallel_dimensions|ds_(config|version|autoep_layers)|universal_checkpoint_info|num_experts"
)
_NUMBER_TYPES = re.compile(r"[biufc][0-9]{1,2}")


def read_extras(store: Store, catalog: Catalog, rank: int) -> Extras:
    models = [file for file in catalog.files if re.search(r"mp_rank_00_model_states\.pt$", file.name)]
    optimizers = [file for file in catalog.files if file.name.endswith("optim_states.pt")]
    if not models:
        return Extras()
    with store.reader() as reader:
        opener = TorchFiles(reader)
        model = opener.open(_of_rank(models, rank))
        rebuilder = _Rebuilder(model)
        client = {key: value for key, value in model.root.items() if is_client_state(key)}
        states = lookup(model.root, "module") or {}
        own = {name for name, p in catalog.parameters.items() if p.kind == "buffer"} if model.file.rank else set()
        own |= {
            name for name, value in states.items() if type(value) is not StoredTensor and name not in catalog.missing
        }
        scaled = lookup(opener.open(optimizers[0]).root, "optimizer_state_dict", "loss_scaler") if optimizers else None
        extras = Extras(
            scheduler=rebuilder.rebuild(model.root.get("lr_scheduler"), "the scheduler"),
            loss_scaler=_loss_scaler(scaled.state if type(scaled) is Opaque else model.root.get("optimizer")),
            client_state=rebuilder.rebuild(client, "client_state"),
            module=rebuilder.rebuild({name: states[name] for name in own if name in states}, "module"),
            unreadable=rebuilder.unreadable,
            checksums=opener.checksums,
        )
        model.record_checksums()
    return extras


def is_client_state(key: object) -> bool:
    return not (type(key) is str and _OWN_KEYS.fullmatch(key))


def _of_rank(files: list[File], rank: int) -> File:
    return next((file for file in files if file.rank == rank), files[0])


def _loss_scaler(state: Any) -> dict[str, float] | None:
    scale, now, overflowed = (lookup(state, key) for key in ("cur_scale", "cur_iter", "last_overflow_iter"))
    if type(scale) not in (int, float) or type(now) is not int or type(overflowed) is not int:
        return None
    if not abs(scale) < 1e308:  # NaN, or too large for a float
        return None
    hysteresis = lookup(state, "cur_hysteresis")
    overflows_left = hysteresis if type(hysteresis) is int else 1
    return {"scale": float(scale), "overflows_left": overflows_left, "clean_steps": max(0, now - overflowed - 1)}


class _Rebuilder:
    def __init__(self, source: TorchFile) -> None:
        self._source = source
        self._rebuilt: dict[int, Any] = {}  # so that what the pickle shares is built once
        self._built_bytes = 0
        self.unreadable: list[str] = []

    def rebuild(self, value: Any, where: str, depth: int = 0) -> Any:
        if type(value) is StoredTensor:
            return self._source.tensor(value)
        if type(value) not in (dict, list, tuple, Opaque, Name):
            return value
        if id(value) not in self._rebuilt:
            self._rebuilt[id(value)] = self._build(value, where, depth + 1)
            self._rebuilt[~id(value)] = value  # keeps the object alive, so that its id is not reused
        return self._rebuilt[id(value)]

    def _build(self, value: Any, where: str, depth: int) -> Any:
        where = where[:200]  # a long key would be copied for every value below it
        if depth > limits.NESTING:
            self.unreadable.append(where)
            return None
        if type(value) is dict:
            pairs = [(self.rebuild(key, where, depth), item) for key, item in value.items()]
            return {_hashable(key): self.rebuild(item, f"{where}[{key!r}]", depth) for key, item in pairs}
        if type(value) in (list, tuple):
            return type(value)(self.rebuild(item, f"{where}[{at}]", depth) for at, item in enumerate(value))
        match value:
            case Opaque(Name("collections", "Counter"), (dict() as counts,)):
                return self.rebuild(counts, where, depth)
        if (known := _bytes(value)) is not None or (known := _array(value)) is not None:
            self._built_bytes += memoryview(known).nbytes  # a crafted pickle can pass one long string to many calls
            if self._built_bytes > limits.PICKLE_BYTES:
                raise limits.exceeded(self._source.file, "bytes of pickle", limits.PICKLE_BYTES)
            return known
        self.unreadable.append(where)
        return self._source.plain(value)


def _hashable(key: Any) -> Any:
    return key if type(key) in (str, int, float, bool, bytes, tuple, type(None)) else repr(key)


def _bytes(value: Any) -> Any:
    match value:
        case bytes():
            return value
        case Opaque(Name("_codecs", "encode"), (str() as text, "latin1")):
            return text.encode("latin-1", "replace")
        case Opaque(Name("__builtin__", "bytes"), ()):
            return b""
    return None


def _array(value: Any) -> Any:
    match value:
        case Opaque(
            Name(_, "_reconstruct"),
            _,
            (1, tuple() as shape, Opaque(_, (str() as code, *_), (_, "<" | "|", *_)), fortran, data),
        ):
            raw = _bytes(data)
            try:
                if _NUMBER_TYPES.fullmatch(code) and len(raw) == math.prod(shape) * np.dtype(code).itemsize:
                    return np.frombuffer(raw, code).reshape(shape, order="F" if fortran else "C").copy()
            except (TypeError, ValueError):
                pass
    return None
