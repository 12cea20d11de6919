"""Planning a checkpoint that `dcp.load` and `set_state_dict` resume, from any catalog.

state_dicts   the model's and the optimizer's state dict, as `get_state_dict` gives them
files         a nested dict as `.distcp` files and their `.metadata`
"""

from __future__ import annotations

from typing import Any

from ....catalog import Catalog
from ....planned import PlannedFile, PlannedFiles
from ....wording import option, some
from ...base import CheckpointPlan, ResumeRequest
from ...deepspeed.batch_size import global_batch_size
from ...torchfile.writing import plan_torch_file
from ...trainer_files import SCHEDULER, TrainerFiles
from ..folders import accelerate_folders
from .files import plan_folder
from .state_dicts import model_state_dict, optimizer_state_dict


def plan_checkpoint(catalog: Catalog, request: ResumeRequest) -> CheckpointPlan:
    ranks, _, given_config = request.options
    beside = TrainerFiles(request.store, catalog.path, request.is_sharded)
    warnings: list[str] = []
    notes = []
    model = model_state_dict(catalog, adapter_as_saved=beside.is_one_save)
    config = catalog.training.config if given_config is None else given_config
    optimizer = optimizer_state_dict(catalog, config, warnings)
    if catalog.missing:
        warnings.append(
            f"The checkpoint never stored {some(catalog.missing, 4)}. The resuming script must load them itself, and "
            "leave them out of the dict that it gives to dcp.load."
        )
    if size := global_batch_size(catalog.training):
        notes.append(f"The run's global batch size was {size:,}.")
    files = beside.plan(ranks, None, notes)
    if beside.is_one_save:
        if beside.is_trainers:
            files += _complete_for_trainer(catalog, optimizer["param_groups"], beside, warnings)
        notes.append("Resume under FSDP with state_dict_type SHARDED_STATE_DICT.")
        if ranks is None:
            notes.append(
                f"The random states are for the old number of ranks. For another, give {option('world_size')}."
            )
        model_folder, optimizer_folder = accelerate_folders(0)
        files += plan_folder(f"{optimizer_folder}/", {"optimizer": optimizer}, ranks)
        files += plan_folder(f"{model_folder}/", {"model": model}, ranks)
    else:
        notes.append('Load it into {"model": ..., "optimizer": ...}. It holds no scheduler and no data loader state.')
        files += plan_folder("", {"model": model, "optimizer": optimizer}, ranks)
    return CheckpointPlan(PlannedFiles.of(files), None, {}, notes, warnings)


def _complete_for_trainer(
    catalog: Catalog, groups: list[dict[str, Any]], beside: TrainerFiles, warnings: list[str]
) -> list[PlannedFile]:
    """Add to `groups`, and return the files, that the Trainer expects under FSDP and does not save under DeepSpeed."""
    if len(groups) == 1:  # DeepSpeed drops the group without weight decay if it is empty, as it is with LoRA
        groups.append(groups[0] | {"weight_decay": 0.0, "params": []})
    if beside.find(SCHEDULER):
        return []
    # Without this file the Trainer would skip the optimizer's state too, and say nothing.
    step = (catalog.training.step or 0) - (catalog.training.skipped_steps or 0)
    rates = [group["lr"] for group in groups]
    state = {"last_epoch": step, "_step_count": step + 1, "_last_lr": rates, "lr_lambdas": [None] * len(groups)}
    warnings.append(
        f"The run used a scheduler of DeepSpeed's. The Trainer's own continues from step {step:,}: set "
        "lr_scheduler_type and warmup_steps to give the same learning rates."
    )
    return [plan_torch_file(SCHEDULER, state)]
