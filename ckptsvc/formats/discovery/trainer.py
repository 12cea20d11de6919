"""What the Hugging Face Trainer leaves around its steps: a record of the best one, and model files."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from ...catalog import Catalog
from ...errors import CkptsvcError, DamagedCheckpoint
from ...storage import File, Listing, Reader, Store
from ...wording import option
from ..plain_torch.names import optimizer_path
from ..registry import format_of
from ..run_files import read_trainer_state
from ..safetensors.conventions import SUFFIX
from ..safetensors.header import read_header

_MODEL_FILE = re.compile(r"(model|pytorch_model|adapter_model)(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)")


def other_models_of_run(store: Store, run: Listing, step_path: str) -> list[str]:
    """Warnings for a step that was taken as the newest, where the user may have meant the best or the final model."""
    save = os.path.relpath(step_path, run.path).partition("/")[0]
    if not save.startswith("checkpoint-"):
        return []
    warnings = []
    best = read_trainer_state(store, run.child(save)).get("best_model_checkpoint")
    if isinstance(best, str) and (best := re.split(r"[/\\]", best.rstrip("/\\"))[-1]) not in (save, ""):
        advice = f"To read that one, give {option('tag', best)}." if best in run.folders else "It is no longer there."
        warnings.append(f"{save} was taken, but the Trainer's best step is {best}. {advice}")
    if final := next(filter(_MODEL_FILE.fullmatch, run.files), None):
        warnings.append(
            f"{save} was taken, but the folder also has a final model of its own, which may be from another step: "
            f"{run.child(final)}. To read that one, give this file as the source."
        )
    return warnings


def placeholder_files(store: Store, catalog: Catalog, folders: Sequence[str]) -> Iterator[tuple[File, list[str]]]:
    """The model and adapter files beside a stage 3 step that have no tensors or empty ones, with the empty ones."""
    if catalog.training.stage != 3:
        return
    truly_empty = {name for name, parameter in catalog.parameters.items() if not parameter.weight.numel}
    with store.reader() as reader:
        for path in _model_files(store, folders):
            try:
                shapes = _shapes(file := store.file(path), reader)
            except CkptsvcError:
                continue  # the file is not part of this checkpoint, so damage to it is not reported
            empty = [name for name, shape in shapes.items() if 0 in shape and name not in truly_empty]
            if file not in catalog.files and (empty or not shapes):
                yield file, empty


def damaged_optimizer_file(store: Store, catalog: Catalog) -> Iterator[DamagedCheckpoint]:
    """An optimizer.pt beside a model file. The model opens without it, but a trainer cannot resume."""
    if catalog.no_optimizer_reason and not format_of(catalog).sharded:
        from ..torchfile import damaged_archives

        if path := optimizer_path(store, catalog):
            yield from damaged_archives(store, [(path, None)])


def _model_files(store: Store, folders: Sequence[str]) -> Iterator[str]:
    for folder in folders:
        with contextlib.suppress(CkptsvcError):
            listing = store.listing(folder)
            yield from map(listing.child, filter(_MODEL_FILE.fullmatch, listing.files))


def _shapes(file: File, reader: Reader) -> dict[str, tuple[int, ...]]:
    if file.name.endswith(SUFFIX):
        return {name: tensor.shape for name, tensor in read_header(file, reader).tensors.items()}
    from ..torchfile import StoredTensor, TorchFiles

    root = TorchFiles(reader).open(file).root
    entries = root.items() if type(root) is dict else ()
    return {str(name): value.shape for name, value in entries if type(value) is StoredTensor}
