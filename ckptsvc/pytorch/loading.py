"""Loading a catalog into a live model and its optimizer, whether they are plain or made of DTensors."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..catalog import Catalog
from ..errors import CkptsvcError
from ..reading import ChecksumVerifier, TensorReader, UnreadBytes
from ..reading.shared_checksums import SharedChecksums
from ..storage import Store
from ..wording import some
from .model import LiveTensor, Match, in_layout_of, live_tensors, match_model
from .optimizer import OptimizerMatch
from .reading import fill
from .values import read_whole


class IncompatibleKeys(NamedTuple):
    """As `load_state_dict` returns."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_into(
    store: Store, catalog: Catalog, model: nn.Module, optimizer: Optimizer | None, strict: bool
) -> IncompatibleKeys:
    tensors = live_tensors(model)
    match = _match(store, catalog, model, tensors)
    match.require_fit(strict)
    states = None if optimizer is None else OptimizerMatch(optimizer, match, tensors, strict)
    computed: dict[str, torch.Tensor] = {}

    def read(reader: TensorReader) -> dict[str, Any] | None:
        for live, parameter in match.pairs:
            tensor = live.tensor
            if live.is_computed and not isinstance(tensor, DTensor):
                tensor = read_whole(parameter.weight, reader)
            else:
                fill(tensor, parameter.weight, reader)
            if live.is_computed:
                computed.update(dict.fromkeys(live.names, tensor))
        return states.read(reader) if states else None

    state_dict = _read_and_verify(store, catalog, tensors, read)
    if computed:
        model.load_state_dict(computed, strict=False)
    if optimizer is not None:
        optimizer.load_state_dict(state_dict)
    left_out = [f"These frozen weights were not saved, and keep their values: {some(match.never_saved, 4)}."]
    for warning in (*match.catalog.warnings, *(left_out if match.never_saved else ())):
        warnings.warn(warning, stacklevel=3)
    return IncompatibleKeys(match.missing + match.never_saved, match.unexpected)


def load_optimizer(store: Store, catalog: Catalog, model: nn.Module, optimizer: Optimizer) -> None:
    """The model's weights are left alone. After an error the optimizer is unchanged."""
    tensors = live_tensors(model)
    states = OptimizerMatch(optimizer, _match(store, catalog, model, tensors), tensors, strict=True)
    optimizer.load_state_dict(_read_and_verify(store, catalog, tensors, states.read))


def _match(store: Store, catalog: Catalog, model: nn.Module, tensors: list[LiveTensor]) -> Match:
    catalog = in_layout_of(model, [name for live in tensors for name in live.names], catalog)
    with store.reader() as reader:
        return match_model(catalog, tensors, TensorReader(reader))


def _read_and_verify(
    store: Store, catalog: Catalog, tensors: list[LiveTensor], read: Callable[[TensorReader], Any]
) -> Any:
    """Returns what `read` does. If one rank of a sharded model fails, all raise its error."""
    meshes = [live.tensor.device_mesh for live in tensors if isinstance(live.tensor, DTensor)]
    mesh = max((mesh for mesh in meshes if mesh.get_coordinate() is not None), key=DeviceMesh.size, default=None)
    with store.reader() as reader, torch.no_grad():
        if mesh is None:
            result = read(TensorReader(reader, verifier := ChecksumVerifier(catalog.checksums)))
            verifier.finish(reader, UnreadBytes.READ)
            return result
        checksums, results = SharedChecksums(catalog), []

        def read_own_part() -> Any:
            results.append(read(TensorReader(reader, checksums.verifier)))
            return checksums.report(reader)

        reports = _on_every_rank(mesh, read_own_part)
    is_first = not any(mesh.get_coordinate() or ())
    _on_every_rank(mesh, partial(checksums.verify, reports if is_first else [], store))
    return results[0]


def _on_every_rank(mesh: DeviceMesh, work: Callable[[], Any]) -> list[Any]:
    """The results of all ranks."""
    try:
        outcomes = [work()]
    except CkptsvcError as error:
        outcomes = [error]
    for group in mesh.get_all_groups():
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, outcomes, group)
        outcomes = [outcome for part in gathered for outcome in part]
    if failure := next((outcome for outcome in outcomes if isinstance(outcome, CkptsvcError)), None):
        raise failure
    return outcomes
