"""The files that a trainer keeps beside DeepSpeed's step folder, and needs in order to resume."""

from __future__ import annotations

import os
import re

from ....documents import parse_object, render
from ....planned import PlannedFile
from ....storage import Listing, Store
from ....wording import some
from ...asset_names import is_asset_name
from ...run_files import LATEST
from .target import Target

_TRAINER_STATE = "trainer_state.json"
# The Hugging Face Trainer's, and Accelerate's. Each rank has its own.
_RANDOM_STATE = re.compile(r"rng_state(_(?P<rank>[0-9]+))?\.pth|random_states_(?P<accelerate>[0-9]+)\.pkl")
_NOT_NEEDED = re.compile(rf"{LATEST}(_universal)?|zero_to_\w+\.py|\..*")
# These duplicate the shards. Other weight files, such as an EMA's, are part of the run's state and are copied.
_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?")


def plan_trainer_files(store: Store, step_folder: str, target: Target, notes: list[str]) -> list[PlannedFile]:
    """From a folder such as checkpoint-500, all files but the weights. From a run folder, the config and tokenizer."""
    folder = os.path.dirname(step_folder)
    if not store.is_folder(folder):
        return []
    listing = store.listing(folder)
    is_one_save = _TRAINER_STATE in listing.files or any(map(_RANDOM_STATE.fullmatch, listing.files))
    if is_one_save:
        left_out = (_NOT_NEEDED, _WEIGHTS, _RANDOM_STATE)
        names = [name for name in listing.files if not any(kind.fullmatch(name) for kind in left_out)]
        if others := [name for name in listing.folders if listing.child(name) != step_folder and name[0] != "."]:
            notes.append(f"The folders beside the step were not copied: {some(others)}.")
    else:
        names = list(filter(is_asset_name, listing.files))
    files = {name: PlannedFile.copy(name, store.file(listing.child(name))) for name in names}
    if _TRAINER_STATE in files and (micro := target.settings.get("train_micro_batch_size_per_gpu")):
        file = store.file(listing.child(_TRAINER_STATE))
        with store.reader() as reader:
            state = parse_object(reader.read_document(file), file)
        if state.get("train_batch_size") not in (None, micro):  # the Trainer may prefer it to its own arguments
            files[_TRAINER_STATE] = PlannedFile(_TRAINER_STATE, render(state | {"train_batch_size": micro}))
    return [*files.values(), *_random_states(store, listing, target.world_size, notes)]


def _random_states(store: Store, listing: Listing, world_size: int, notes: list[str]) -> list[PlannedFile]:
    matches = filter(None, map(_RANDOM_STATE.fullmatch, listing.files))
    saved = sorted(matches, key=lambda match: int(match["rank"] or match["accelerate"] or 0))
    if not saved:
        return []
    if world_size > len(saved):
        notes.append(f"Ranks {len(saved)} and up get copies of the first ranks' random states.")
    if saved[0]["accelerate"]:
        template = "random_states_{}.pkl"
    else:
        template = "rng_state_{}.pth" if world_size > 1 else "rng_state.pth"
    sources = [store.file(listing.child(match[0])) for match in saved[:world_size]]
    return [PlannedFile.copy(template.format(rank), sources[rank % len(sources)]) for rank in range(world_size)]
