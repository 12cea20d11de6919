"""Accelerate, and so the Hugging Face Trainer, saves the model and the optimizer as two checkpoints side by side."""

from __future__ import annotations

import os
import re

from ...storage import Listing, Store

METADATA = r"(__[0-9]{1,9})?\.metadata"
_MODEL, _OPTIMIZER = "pytorch_model_fsdp_", "optimizer_"
_EITHER = re.compile(rf"({_MODEL}|{_OPTIMIZER})(?P<number>[0-9]{{1,9}})")


def accelerate_folders(number: int) -> tuple[str, str]:
    """The names of a model's folder and of its optimizer's."""
    return f"{_MODEL}{number}", f"{_OPTIMIZER}{number}"


def is_optimizer_folder(name: str, parent: Listing) -> bool:
    return name.startswith(_OPTIMIZER) and _MODEL + name.removeprefix(_OPTIMIZER) in parent.folders


def step_folders(store: Store, path: str) -> list[str]:
    """The folders of the step that this one belongs to, the model's first."""
    parent, name = os.path.split(path)
    if not (match := _EITHER.fullmatch(name)):
        return [path]
    paths = [os.path.join(parent, prefix + match["number"]) for prefix in (_MODEL, _OPTIMIZER)]
    return list(filter(store.is_folder, paths))
