"""`ckptsvc.open`: one saved step, read on demand."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .catalog import WEIGHT
from .errors import UsageError
from .formats import ReadOptions, Source, open_source
from .formats.safetensors.plan import cut_rows
from .options import FLOAT_TYPES, ExportOptions, PathLike, Rows, as_path, as_slice, dtype_name, parse_dtype
from .planned import Output
from .reading import ChecksumVerifier, TensorReader, UnreadBytes
from .storage import Store
from .wording import option, some

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from . import descriptions
    from .pytorch.loading import IncompatibleKeys


def open(
    source: PathLike,
    *,
    tag: str | None = None,
    step: int | None = None,
    shard_dirs: Iterable[PathLike] = (),
    tp_rules: PathLike | None = None,
    key: str | None = None,
) -> Checkpoint:
    """Open a run folder, a step folder, a shard, or a safetensors file or folder. Only metadata is read.

    `tag` or `step` picks one of a run's steps, and `shard_dirs` adds the folders of other nodes. `tp_rules` is a
    JSON file that says how tensor-parallel pieces join, if the checkpoint does not. `key` picks one of several state
    dicts or models, such as "ema".

    `source` may also be `hf://NAMESPACE/NAME[@REVISION]`, or a server's `http://HOST:PORT/v1/checkpoints/ID`.
    """
    options, store = read_options(ExportOptions.for_reading(locals())), Store()
    if (path := as_path(source)).startswith(("http://", "https://")):
        for name, value in {"tag": tag, "step": step, "shard_dirs": shard_dirs or None, "tp_rules": tp_rules}.items():
            if value is not None:
                raise UsageError(f"A server's URL names one step. Leave out {option(name)}.", option=name)
        return _ServedCheckpoint(path, key)
    return Checkpoint(store, open_source(store, path, tag, step, options))


def read_options(options: ExportOptions) -> ReadOptions:
    """The part of the options that formats need."""
    return ReadOptions.of(options)


class Checkpoint:
    """What `open` returns. Iterating yields every name of the model's state dict.

    It keeps no file open, and is safe to share between threads.
    """

    def __init__(self, store: Store, source: Source) -> None:
        self._store = store
        self._source = source
        self._catalog = source.catalog

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self._catalog.format}, step {self.step}, {len(self)} tensors>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.parameters)

    def __len__(self) -> int:
        return len(self._catalog.parameters)

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.parameters

    def __getitem__(self, name: str) -> torch.Tensor:
        """One weight or buffer as a torch tensor, in its stored dtype."""
        from .pytorch.state_dict import read_weight

        verifier = ChecksumVerifier(self._catalog.checksums)
        with self._store.reader() as reader:
            values = read_weight(self._catalog, name, TensorReader(reader, verifier))
            verifier.finish(reader, UnreadBytes.READ_IF_CHEAP)
        return values

    @property
    def path(self) -> str:
        """The path of the step that was opened."""
        return self._catalog.path

    @property
    def step(self) -> int | None:
        return self._catalog.training.step

    def summary(self) -> descriptions.Summary:
        """The format, the run's settings, sizes, groups, missing weights and warnings."""
        from . import descriptions

        return descriptions.summarize(self._source)

    def parameters(self) -> list[descriptions.ParameterRow]:
        """The name, shape, dtype and states of each tensor."""
        from . import descriptions

        return [descriptions.parameter_row(self._catalog, name) for name in self]

    def describe(self, name: str) -> descriptions.ParameterDetail:
        """One parameter, with the fragment map of its weight and of each state."""
        from . import descriptions

        return descriptions.parameter_detail(self._catalog, name)

    def read(self, name: str, state: str = WEIGHT, *, rows: Rows | None = None) -> NDArray[Any]:
        """A weight or one optimizer state in its full shape, or only `rows` of it. 16-bit floats come as float32."""
        import numpy as np

        row_slice = None if rows is None else as_slice(rows)
        tensor = self._catalog.tensor(name, state)
        entry, _, start = cut_rows(Output.whole(name, tensor, tensor.dtype.widened), row_slice, name)
        values = np.empty(entry.shape, entry.dtype.full_name)
        verifier = ChecksumVerifier(self._catalog.checksums)
        with self._store.reader() as reader:
            TensorReader(reader, verifier).read_into(tensor, start, values.reshape(-1).view(np.uint8).data, entry.dtype)
            verifier.finish(reader, UnreadBytes.READ_IF_CHEAP)
        return values

    def state_dict(self, dtype: torch.dtype | str | None = None) -> Mapping[str, torch.Tensor]:
        """The weights and buffers as torch tensors on the CPU, each read when it is looked up.

        Without a `dtype` they have their stored dtypes, which for master weights is fp32. A `dtype` casts the
        tensors that `convert` would cast.
        """
        missing = self._catalog.missing
        lacks = [f"{self.path} never stored {some(missing, 4)}, so the state dict lacks them."] if missing else []
        for warning in (*self._catalog.warnings, *lacks):
            warnings.warn(warning, stacklevel=2)
        return self._state_dict(None if dtype is None else dtype_name(dtype))

    def _state_dict(self, dtype: str | None) -> Mapping[str, torch.Tensor]:
        from .pytorch.state_dict import LazyStateDict

        return LazyStateDict(self._store, self._catalog, dtype)

    def load_into(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None = None, *, strict: bool = True
    ) -> IncompatibleKeys:
        """Fill a plain, FSDP2 or DTensor model in place, and give `optimizer` its states and hyperparameters.

        Tensors are matched by name. If they do not fit, `ModelMismatch` is raised and nothing is changed. With
        `strict=False`, names that only one side has are skipped and returned. For a model of DTensors, every rank of
        its mesh must make this call, and each reads only its own part.
        """
        from .pytorch.loading import load_into

        return load_into(self._store, self._catalog, model, optimizer, strict)

    def state(self, name: str) -> dict[str, Any]:
        """`weight` and each optimizer state as arrays, with `step`, `hyperparameters` and any other single values."""
        parameter = self._catalog.parameter(name)
        self._catalog.require_optimizer_names()
        return {
            **{state: self.read(name, state) for state in parameter.tensors},
            **parameter.scalars,
            "step": self._catalog.step_of(parameter),
            "hyperparameters": self._catalog.hyperparameters(parameter),
        }


class _ServedCheckpoint(Checkpoint):
    """Tensors are read by Range requests. Descriptions come from the server, and so speak of the shards."""

    def __init__(self, url: str, key: str | None) -> None:
        from .client.remote import Remote

        self._remote = Remote(url, key)
        store, catalog = self._remote.open()
        super().__init__(store, Source(catalog, "as given", ()))

    def summary(self) -> descriptions.Summary:
        return self._remote.summary

    def parameters(self) -> list[descriptions.ParameterRow]:
        return list(self._remote.rows)

    def describe(self, name: str) -> descriptions.ParameterDetail:
        return self._remote.describe(name)

    def _state_dict(self, dtype: str | None) -> Mapping[str, torch.Tensor]:
        from .pytorch.state_dict import LazyStateDict

        if dtype is None:
            return super()._state_dict(None)
        return LazyStateDict(
            *self._remote.open(next(name for name, known in FLOAT_TYPES.items() if known is parse_dtype(dtype))), None
        )
