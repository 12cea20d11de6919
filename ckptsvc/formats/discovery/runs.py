"""Which of the steps in one folder are steps of the same model. It goes by names alone, and opens no checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...errors import NotFound
from ...wording import some
from .models import NAMES_A_STEP, is_accelerates
from .steps import Step

# `model_100` and `model_200` are steps, and `seed_1` and `seed_2` are not.
_COUNTED = re.compile(r"(?P<name>.*[-_=.]|model)[0-9]+(\.pth?|\.ckpt|\.bin)?")
_NUMBERS_A_RUN = re.compile(
    r"(^|[-_.])(run|exp|experiment|seed|trial|job|fold|v|version|lr|fsdp|tp|pp|dp)[-_=.]$", re.I
)


class Run(NamedTuple):
    folder: str
    model: str  # tells apart the runs of one folder, such as actor and critic. Empty for its only or its main run
    steps: list[Step]

    @property
    def path(self) -> str:
        """It identifies the run, and need not exist."""
        return os.path.join(self.folder, self.model) if self.model else self.folder


def runs_of(steps: Iterable[tuple[str, Step]]) -> list[Run]:
    """Each step comes with its run's folder. The runs and their steps keep that order."""
    folders: dict[str, dict[Step, str | None]] = {}
    for folder, step in steps:
        folders.setdefault(folder, {})[step] = _model_of(step, folder)
    runs: dict[tuple[str, str], Run] = {}
    for folder, models in folders.items():
        has_several = len(set(models.values()) - {None}) > 1
        for step, model in models.items():
            key = folder, model if has_several and model else ""
            runs.setdefault(key, Run(*key, [])).steps.append(step)
    return list(runs.values())


def steps_of_one_run(folder: str, steps: Sequence[Step]) -> list[Step]:
    """Those of the folder's only or main run."""
    runs = runs_of((folder, step) for step in steps)
    if main := next((run for run in runs if not run.model), None):
        return main.steps
    names = some(os.path.relpath(run.steps[-1].path, folder) for run in runs)
    raise NotFound(
        f"{folder} holds checkpoints whose names do not make them steps of one run: {names}. If they are, put them in "
        "folders called step-N.",
        "ambiguous_source",
    )


def _model_of(step: Step, folder: str) -> str | None:
    """None for a name such as `best`, which may belong to any run."""
    if step.path == folder or step.tag in ("checkpoint", "ckpt.pt", "release"):
        return ""
    if word := NAMES_A_STEP.search(step.tag):
        prefix = "" if step.format.has_tags else step.tag[: word.start()].rstrip("-_=. ").removesuffix("global")
        return prefix or ("" if word[0][-1].isdigit() else None)
    if (outer := os.path.dirname(step.path)) != folder:  # in a folder of its step, as verl's actor is
        numbers = re.findall("[0-9]+", step.tag)
        repeats_the_step = numbers and numbers == re.findall("[0-9]+", os.path.basename(outer))
        return "" if repeats_the_step and not is_accelerates(step) else step.tag
    if step.format.has_tags:
        return ""
    counted = _COUNTED.fullmatch(step.tag)
    return counted["name"].rstrip("-_=.") if counted and not _NUMBERS_A_RUN.search(counted["name"]) else step.tag
