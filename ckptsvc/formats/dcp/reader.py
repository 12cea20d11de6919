"""From a checkpoint folder, or Accelerate's pair of folders, to a catalog."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Protocol

from ...catalog import Catalog, Checksums, DType, Parameter, Tensor, Training
from ...catalog.wrappers import absent_bases
from ...errors import NotFound
from ...storage import File, Store
from ...wording import some
from ..errors import UNREADABLE_TENSOR, choices, missing_files, unsupported
from ..run_files import read_trainer_state
from ..torchfile.values import is_count
from .chunks import Value
from .entries import CheckpointFolder
from .folders import step_folders
from .metadata import Entry
from .optimizer import OptimizerStates, split_off_optimizers
from .state_dicts import StateDict, choose, is_weight

_STEP_KEYS = ("step", "global_step", "global_steps")
_PRECISIONS = {DType.F32: "fp32", DType.BF16: "bf16", DType.F16: "fp16"}


def read_catalog(store: Store, paths: Sequence[str], key: str | None, describe_only: bool = False) -> Catalog:
    folders = list(map(store.listing, step_folders(store, paths[0]) or paths[:1]))
    elsewhere = [store.listing(folder) for path in paths[1:] for folder in step_folders(store, path)]
    path = folders[0].path
    with store.reader() as reader:
        parts = []
        for folder in folders:
            name = os.path.basename(folder.path)
            alike = [other for other in elsewhere if len(folders) == 1 or os.path.basename(other.path) == name]
            parts.append(CheckpointFolder(store, reader, [folder, *alike], describe_only))
        if any(name.startswith("rng_state/shard_") for name in parts[0].entries):  # only Megatron has such keys
            raise missing_files(path, [("metadata.json", None)])
        step = read_trainer_state(store, os.path.dirname(path)).get("global_step")
        catalog = CatalogReader(path, parts, key).catalog(step if is_count(step) else None)
        not_checked = " and ".join(filter(None, (part.not_checked for part in parts)))
        return replace(catalog, not_checked=not_checked) if not_checked else catalog


class SavedDict(Protocol):
    """The entries of a nested dict that was saved, in a CheckpointFolder or in one torch.save file."""

    entries: dict[str, Entry]

    @property
    def files(self) -> list[File]: ...

    @property
    def checksums(self) -> dict[File, Checksums]: ...

    def fingerprint(self, entry: Entry) -> object: ...

    def value(self, entry: Entry) -> Value: ...

    def tensor(self, entry: Entry) -> Tensor | None: ...


class CatalogReader:
    def __init__(self, path: str, parts: Sequence[SavedDict], key: str | None) -> None:
        self._path = path
        self._parts = parts
        self._was_chosen = key is not None
        self._holders = {id(entry): part for part in parts for entry in part.entries.values()}
        entries = (entry for part in parts for entry in part.entries.values())
        self._optimizers, self._entries = split_off_optimizers(entries, self._value)
        self._require_flattened()
        self._choice = choose(path, self._entries, self._optimizers, key)
        self._model = self._choice.model
        in_model = set(map(id, self._model.values()))
        self._rest = [entry for entry in self._entries if id(entry) not in in_model]

    def catalog(self, step: int | None) -> Catalog:
        choice = self._choice
        tensors = {name: entry for name, entry in self._model.items() if entry.shape is not None}
        if not tensors:
            raise NotFound(
                f"{self._path} holds no model. Give the folder that has the weights.", "checkpoint_not_found"
            )
        parameters, missing = {}, {}
        for name, entry in tensors.items():
            if tensor := self._tensor(entry):
                parameters[name] = Parameter(name, "unknown" if tensor.dtype.is_float else "buffer", tensor)
            else:
                missing[name] = UNREADABLE_TENSOR
        states = OptimizerStates(parameters, self._model, self._tensor)
        for optimizer, dicts in choice.optimizers:
            states.attach(optimizer, partial(_find_weight, dicts, optimizer.names))
        if states.absent and not any(group.order for group in states.groups):
            states.problem = f"its names, such as {states.absent[0]}, are not the model's"
        else:
            reason = "the optimizer has it, but the model's dict was saved without it"
            missing = dict.fromkeys(states.absent, reason) | missing
        self._tie(parameters)
        missing |= dict.fromkeys(absent_bases(parameters), "the trainer saved the adapter alone")
        return Catalog(
            format="dcp",
            path=self._path,
            files=tuple(file for part in self._parts for file in part.files),
            parameters=parameters,
            groups=tuple(states.groups),
            training=self._training(parameters, step),
            checksums={file: checksums for part in self._parts for file, checksums in part.checksums.items()},
            missing=missing,
            optimizer_problem=choice.optimizer_problem or states.problem,
            no_optimizer_reason=choice.no_optimizer_reason,
            warnings=tuple(self._warnings()),
            key=choice.key if self._was_chosen or len(choice.keys) > 1 else None,
            keys=tuple(choice.keys) if len(choice.keys) > 1 else (),
        )

    def _require_flattened(self) -> None:
        for entry in self._entries:
            if entry.shape is None and not entry.is_flattened:
                value = self._value(entry)
                if isinstance(value.plain, dict) and value.holds_tensors:
                    raise unsupported(self._path, f"flatten_state_dict=False, which pickles {entry.name} as a whole")

    def _tensor(self, entry: Entry) -> Tensor | None:
        return self._holders[id(entry)].tensor(entry)

    def _value(self, entry: Entry) -> Value:
        return self._holders[id(entry)].value(entry)

    def _tie(self, parameters: dict[str, Parameter]) -> None:
        """A tied weight is stored in full under each name, and its optimizer state under only one."""

        def fingerprint(name: str) -> object:
            entry = self._model[name]
            return self._holders[id(entry)].fingerprint(entry) if len(entry.shape or ()) > 1 else None

        untrained = {p.weight.shape for p in parameters.values() if p.group is None}
        trained: dict[object, list[Parameter]] = {}
        for name, parameter in parameters.items():
            if (
                parameter.states
                and parameter.step
                and parameter.weight.shape in untrained
                and (key := fingerprint(name))
            ):
                trained.setdefault(key, []).append(parameter)
        shapes = {equal[0].weight.shape for equal in trained.values()}
        for name, parameter in parameters.items():
            may_be_alias = parameter.group is None and parameter.weight.shape in shapes
            if may_be_alias and len(equal := trained.get(fingerprint(name), [])) == 1:
                parameters[name] = equal[0]

    def _training(self, parameters: dict[str, Parameter], step: int | None) -> Training:
        if step is None:
            beside = (*self._rest, *(entry for entry in self._model.values() if entry.shape is None))
            counters = [e for e in beside if e.path[-1] in _STEP_KEYS and len(e.path) <= 2 and not e.shape]
            steps = [value for value, _ in map(self._value, counters) if is_count(value)]
            step = steps[0] if steps else self._optimizer_step(parameters)
        ranks = [file.rank for part in self._parts for file in part.files if file.rank is not None]
        dtypes = {p.weight.dtype for p in parameters.values() if p.weight.dtype.is_float and p.weight.shape[1:]}
        precision = _PRECISIONS.get(dtypes.pop()) if len(dtypes) == 1 else None
        return Training(step, world_size=max(ranks) + 1 if ranks else None, precision=precision, writer="PyTorch DCP")

    def _optimizer_step(self, parameters: dict[str, Parameter]) -> int | None:
        """The count of the model's optimizer. An EMA has none, and gets that of any other."""
        steps = [parameter.step for parameter in parameters.values() if parameter.step is not None]
        if not steps:
            saved = (states for optimizer in self._optimizers for states in optimizer.states.values())
            counts = [self._value(states["step"]).plain for states in islice(saved, 1) if "step" in states]
            steps = [int(count) for count in counts if type(count) in (int, float) and 0 <= count < 2**48]
        return max(steps, default=None)

    def _warnings(self) -> list[str]:
        warnings, choice = [], self._choice
        others = choices(key for key in choice.keys if key != choice.key)
        if choice.key is None and len(choice.keys) > 1:
            warnings.append(
                f"The checkpoint holds several state dicts, so each name starts with its dict's key, and no model "
                f"will load them as they are. Choose one: {others}."
            )
        if not self._was_chosen and (left_out := [entry.name for entry in self._rest if is_weight(entry)]):
            warnings.append(
                f"The model is taken to be {choice.key!r}, which leaves out {some(left_out, 4)}. "
                f"To read those: {others}."
            )
        if plain := [name for name, entry in self._model.items() if entry.shape is None and len(entry.path) > 1]:
            warnings.append(f"Left out, because they are not tensors: {some(plain)}.")
        return warnings


def _find_weight(dicts: Sequence[StateDict], shapes: Mapping[str, tuple[int, ...] | None], name: str) -> Entry | None:
    owner, *further = dicts
    return owner.find(name) or next(filter(None, (other.find(name, shapes.get(name)) for other in further)), None)
