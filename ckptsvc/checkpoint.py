"""`ckptsvc.open`: one saved step, read on demand."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from . import descriptions
from .catalog import WEIGHT
from .errors import UsageError
from .export.files import Output
from .export.options import Rows, as_slice
from .export.plan import cut_rows
from .formats import ReadOptions, Source, open_source
from .reading import ChecksumVerifier, TensorReader, UnreadBytes
from .storage import Store

if TYPE_CHECKING:
    from numpy.typing import NDArray

PathLike = str | os.PathLike[str]


def open(
    source: PathLike,
    *,
    tag: str | None = None,
    step: int | None = None,
    shard_dirs: Iterable[PathLike] = (),
    tp_rules: PathLike | None = None,
) -> Checkpoint:
    """Open a run folder, a step folder, a shard, or a safetensors file or folder. Only metadata is read.

    `tag` or `step` picks one of a run's steps, and `shard_dirs` adds the folders of other nodes. `tp_rules` is a
    JSON file that says how tensor-parallel pieces join, where the checkpoint does not.
    """
    store = Store()
    rules = None if tp_rules is None else as_path(tp_rules)
    return Checkpoint(
        store, open_source(store, as_path(source), tag, step, ReadOptions(tuple(as_paths(shard_dirs)), rules))
    )


def as_path(path: PathLike) -> str:
    if not (text := os.fsdecode(path)):  # the work of an unset shell variable, far more often than a wish for "."
        raise UsageError("A path is empty. Name the file or folder; the current folder is `.`.")
    return os.path.expanduser(text)


def as_paths(paths: Iterable[PathLike]) -> list[str]:
    return [as_path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


class Checkpoint:
    """What `open` returns. Iterating yields every name of the model's state dict.

    It holds no file open, and threads may share it.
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

    @property
    def path(self) -> str:
        """The step that was taken."""
        return self._catalog.path

    @property
    def step(self) -> int | None:
        return self._catalog.training.step

    def summary(self) -> descriptions.Summary:
        """The format, the run's settings, sizes, groups, missing weights and warnings."""
        return descriptions.summarize(self._source)

    def parameters(self) -> list[descriptions.ParameterRow]:
        """The name, shape, dtype and states of each tensor."""
        return [descriptions.parameter_row(self._catalog, name) for name in self]

    def describe(self, name: str) -> descriptions.ParameterDetail:
        """One parameter, with the fragment map of its weight and of each state."""
        return descriptions.parameter_detail(self._catalog, name)

    def read(self, name: str, state: str = WEIGHT, *, rows: Rows | None = None) -> NDArray[Any]:
        """A weight or one optimizer state in its full shape, or only `rows` of it. 16-bit floats come as float32."""
        import numpy as np

        cut = None if rows is None else as_slice(rows)
        tensor = self._catalog.tensor(name, state)
        entry, _, start = cut_rows(Output.whole(name, tensor, tensor.dtype.widened), cut, name)
        values = np.empty(entry.shape, entry.dtype.full_name)
        audit = ChecksumVerifier(self._catalog.checksums)
        with self._store.reader() as reader:
            TensorReader(reader, audit).read_into(tensor, start, values.reshape(-1).view(np.uint8).data, entry.dtype)
            audit.finish(reader, UnreadBytes.READ_IF_CHEAP)
        return values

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
