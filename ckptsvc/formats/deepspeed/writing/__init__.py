"""Planning a checkpoint that DeepSpeed resumes, from any catalog.

target            the resuming run's settings
order             the order of its parameters
buffers           its flat buffers, and each rank's partition of them
frozen            the parameters that are not in the optimizer
passthrough       state that is not in the catalog: the scheduler, the loss scale and the client state
model_files       the contents of *_model_states.pt
optimizer_files   the contents of *_optim_states.pt
trainer           what the Hugging Face Trainer does differently under DeepSpeed
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from ....catalog import Catalog
from ....planned import PlannedFile, PlannedFiles
from ...base import CheckpointPlan, ResumeRequest
from ...run_files import LATEST
from ...torchfile.writing import plan_torch_file
from ...trainer_files import TrainerFiles
from .buffers import plan_groups
from .frozen import with_buffers_marked
from .model_files import ModelFiles
from .optimizer_files import OptimizerFiles
from .order import in_resuming_order
from .passthrough import ZERO_FORMATS, Passthrough
from .target import plan_target
from .trainer import for_trainer


def plan_checkpoint(catalog: Catalog, request: ResumeRequest) -> CheckpointPlan:
    target = plan_target(catalog, *request.options)
    beside = TrainerFiles(request.store, catalog, request.is_sharded)
    catalog, scheduler = in_resuming_order(catalog, beside.is_trainers, target.warnings), None
    if beside.is_trainers and catalog.format not in ZERO_FORMATS:
        catalog, scheduler = for_trainer(catalog, target, beside)
    passthrough = Passthrough(catalog, request, scheduler)
    tag, notes, warnings = _tag(catalog, beside), _notes(catalog, passthrough), target.warnings
    if target.stage == 3 and catalog.format not in ZERO_FORMATS:
        catalog = with_buffers_marked(catalog, warnings)
    groups = plan_groups(catalog, target, warnings)
    optimizers = OptimizerFiles(catalog, target, passthrough, groups, warnings)
    models = ModelFiles(catalog, target, passthrough, groups, warnings)
    micro_batch = target.settings.get("train_micro_batch_size_per_gpu")
    small_files = [*beside.plan(target.world_size, micro_batch, scheduler, notes), PlannedFile(LATEST, tag.encode())]
    model_names = [f"{tag}/{models.name(rank)}" for rank in range(models.count)]
    optimizer_names = [f"{tag}/{optimizers.name(rank)}" for rank in range(target.world_size)]

    def model_file(rank: int) -> PlannedFile:
        state = passthrough.for_rank(rank)
        file = plan_torch_file(model_names[rank], models.pickled(rank, state))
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


def _tag(catalog: Catalog, beside: TrainerFiles) -> str:
    if catalog.format in ZERO_FORMATS:
        return os.path.basename(catalog.path)
    if beside.is_one_save and not beside.is_trainers:
        return "pytorch_model"  # where Accelerate's load_state looks
    return f"global_step{catalog.training.step or 0}"


def _notes(catalog: Catalog, passthrough: Passthrough) -> list[str]:
    notes = ["The script must build its optimizer's groups as before, in the same order: DeepSpeed loads by position."]
    if catalog.training.model_parallel:
        notes.append("The output is for data parallelism alone: each rank builds the whole model, with these names.")
    if catalog.format not in ZERO_FORMATS and passthrough.first.entries.get("lr_scheduler") is None:
        notes.append(
            "No scheduler state is written. If the engine has a scheduler, pass load_lr_scheduler_states=False."
        )
    if catalog.format == "native":
        notes.append("DeepSpeed restores neither random states nor the position of the data loader.")
    elif catalog.training.stage == 0:
        notes.append(
            "Stage 0 does not mark frozen parameters. If its optimizer was given any, DeepSpeed cannot load this."
        )
    return notes
