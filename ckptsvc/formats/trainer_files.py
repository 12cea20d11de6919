"""The files that a trainer keeps beside its shards, and needs in order to resume."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

from ..catalog import Catalog
from ..documents import parse_object, render
from ..planned import PlannedFile
from ..storage import File, Listing, Store
from ..wording import some
from .asset_names import is_asset_name
from .run_files import LATEST, TRAINER_STATE
from .torchfile import TorchFiles
from .torchfile.fields import expect
from .torchfile.writing import plan_torch_file

_SCHEDULER = "scheduler.pt"
_FOR_EACH_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs")
# The Hugging Face Trainer's, and Accelerate's. Each rank has its own.
_RANDOM_STATE = re.compile(r"rng_state(_(?P<rank>[0-9]+))?\.pth|random_states_(?P<accelerate>[0-9]+)\.pkl")
_NOT_NEEDED = re.compile(rf"{LATEST}(_universal)?|zero_to_\w+\.py|\..*")
# These duplicate the shards. Other weight files, such as an EMA's, are part of the run's state and are copied.
_REWRITTEN = re.compile(
    r"(pytorch_|adapter_)?model(_fsdp)?(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?|optimizer(\.pt|\.bin|_0)"
)


class TrainerFiles:
    """From a folder such as checkpoint-500, all files but the weights. From any other, the config and tokenizer."""

    def __init__(self, store: Store, catalog: Catalog, is_sharded: bool) -> None:
        self._store, self._config = store, catalog.config
        self._step = step = catalog.path
        own, parent = (store.listing(path) if store.is_folder(path) else None for path in (step, os.path.dirname(step)))
        listing = own if own and (_is_one_save(own) or not is_sharded) else parent
        self._listing = listing or Listing(step, (), ())
        self.is_one_save = _is_one_save(self._listing)  # of the Hugging Face Trainer, or of Accelerate's save_state
        self.is_trainers = TRAINER_STATE in self._listing.files

    def _find(self, name: str) -> File | None:
        return self._store.file(self._listing.child(name)) if name in self._listing.files else None

    def scheduler(self, groups: Sequence[int]) -> dict[str, Any] | None:
        """The state of the Trainer's scheduler, for an optimizer whose groups continue these saved ones."""
        if (file := self._find(_SCHEDULER)) is None:
            return None
        with self._store.reader() as reader:
            state = expect(TorchFiles(reader, verbatim=True).open(file).root, dict, file, "a scheduler's state")
        lists = {key: state[key] for key in _FOR_EACH_GROUP if type(state.get(key)) is list and state[key]}
        return state | {key: [saved[min(at, len(saved) - 1)] for at in groups] for key, saved in lists.items()}

    def plan(
        self, world_size: int | None, micro_batch: int | None, scheduler: dict[str, Any] | None, notes: list[str]
    ) -> list[PlannedFile]:
        """A `scheduler` state replaces the saved one."""
        store, listing = self._store, self._listing
        if self.is_one_save:
            left_out = (_NOT_NEEDED, _REWRITTEN, _RANDOM_STATE)
            names = [name for name in listing.files if not any(kind.fullmatch(name) for kind in left_out)]
            folders = (name for name in listing.folders if not any(kind.fullmatch(name) for kind in left_out))
            if others := [name for name in folders if listing.child(name) != self._step]:
                notes.append(f"The folders beside the step were not copied: {some(others)}.")
        else:
            names = list(filter(is_asset_name, listing.files))
        files = {name: PlannedFile.copy(name, store.file(listing.child(name))) for name in names}
        if self._config is not None:
            files["config.json"] = PlannedFile("config.json", render(dict(self._config)))
        if scheduler is not None:
            files[_SCHEDULER] = plan_torch_file(_SCHEDULER, scheduler)
        if micro_batch and (file := self._find(TRAINER_STATE)):
            with store.reader() as reader:
                state = parse_object(reader.read_document(file), file)
            if state.get("train_batch_size") not in (None, micro_batch):  # the Trainer may prefer it to its arguments
                files[TRAINER_STATE] = PlannedFile(TRAINER_STATE, render(state | {"train_batch_size": micro_batch}))
        return [*files.values(), *self._random_states(world_size, notes)]

    def _random_states(self, world_size: int | None, notes: list[str]) -> list[PlannedFile]:
        matches = filter(None, map(_RANDOM_STATE.fullmatch, self._listing.files))
        saved = sorted(matches, key=lambda match: int(match["rank"] or match["accelerate"] or 0))
        if not saved:
            return []
        world_size = world_size or len(saved)
        if world_size > len(saved):
            notes.append(f"Ranks {len(saved)} and up get copies of the first ranks' random states.")
        if saved[0]["accelerate"]:
            template = "random_states_{}.pkl"
        else:
            template = "rng_state_{}.pth" if world_size > 1 else "rng_state.pth"
        sources = [self._store.file(self._listing.child(match[0])) for match in saved[:world_size]]
        return [PlannedFile.copy(template.format(rank), sources[rank % len(sources)]) for rank in range(world_size)]


def _is_one_save(listing: Listing) -> bool:
    return TRAINER_STATE in listing.files or any(map(_RANDOM_STATE.fullmatch, listing.files))
