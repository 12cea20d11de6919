"""Planning a checkpoint that DeepSpeed resumes, from any data-parallel catalog.

target            the resuming run's settings
buffers           its flat buffers, and each rank's partition of them
frozen            the parameters that are not in the optimizer
passthrough       state that is not in the catalog: the scheduler, the loss scale and the client state
model_files       the contents of *_model_states.pt
optimizer_files   the contents of *_optim_states.pt
trainer_files     the files beside the step folder
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from ....catalog import Catalog
from ....planned import PlannedFile, PlannedFiles
from ....storage import Reader, Store
from ...base import CheckpointPlan, Extras, PlanOptions
from ...run_files import LATEST
from ...torchfile.writing import plan_torch_file
from .buffers import plan_groups
from .model_files import ModelFiles
from .optimizer_files import OptimizerFiles
from .passthrough import Passthrough
from .target import plan_target
from .trainer_files import plan_trainer_files


def plan_checkpoint(
    store: Store, reader: Reader, catalog: Catalog, extras_of: Callable[[int], Extras], options: PlanOptions
) -> CheckpointPlan:
    target = plan_target(catalog, options.world_size, options.stage, options.config)
    tag, notes, warnings = os.path.basename(catalog.path), _notes(catalog), target.warnings
    passthrough = Passthrough(reader, catalog, extras_of)
    groups = plan_groups(catalog, target, warnings)
    optimizers = OptimizerFiles(catalog, target, passthrough, groups, warnings)
    models = ModelFiles(catalog, target, passthrough, groups, warnings)
    small_files = [*plan_trainer_files(store, catalog.path, target, notes), PlannedFile(LATEST, tag.encode())]
    model_names = [f"{tag}/{models.name(rank)}" for rank in range(models.count)]
    optimizer_names = [f"{tag}/{optimizers.name(rank)}" for rank in range(target.world_size)]

    def model_file(rank: int) -> PlannedFile:
        state = passthrough.for_rank(rank)
        file = plan_torch_file(model_names[rank], models.tree(rank, state), state.copy_storage)
        passthrough.verify_copied_storages(state)
        return file

    def optimizer_file(rank: int) -> PlannedFile:
        return plan_torch_file(optimizer_names[rank], optimizers.tree(rank), passthrough.first.copy_storage)

    # Each file is planned only when it is written, so the total size is estimated from rank 0's files.
    size = optimizer_file(0).size * target.world_size + sum(file.size for file in small_files)
    planned_early = [model_file(0)]
    size += planned_early[0].size * models.count

    def files() -> Iterator[PlannedFile]:
        yield planned_early.pop()  # popped, so that it is freed once it is written
        yield from map(model_file, range(1, models.count))
        yield from map(optimizer_file, range(target.world_size))
        yield from small_files

    names = [*model_names, *optimizer_names, *(file.name for file in small_files)]
    planned = PlannedFiles(names, files(), size, last_with_tensors=optimizer_names[-1])
    return CheckpointPlan(planned, target.stage, target.settings, notes, warnings)


def _notes(catalog: Catalog) -> list[str]:
    notes = ["The script must build its optimizer's groups as before, in the same order: DeepSpeed loads by position."]
    if catalog.format == "native":
        notes.append("DeepSpeed restores neither random states nor the position of the data loader.")
    elif catalog.training.stage == 0:
        notes.append(
            "Stage 0 does not mark frozen parameters. If its optimizer was given any, DeepSpeed cannot load this."
        )
    return notes
