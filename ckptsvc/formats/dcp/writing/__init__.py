"""Planning a checkpoint that `dcp.load` and `set_state_dict` resume, from any catalog.

state_dicts   the model's and the optimizer's state dict, as `get_state_dict` gives them
files         a nested dict as `.distcp` files and their `.metadata`
"""

from __future__ import annotations

from typing import Any

from ....catalog import Catalog
from ....catalog.wrappers import unwrapped
from ....planned import PlannedFiles
from ....wording import option, some
from ...base import CheckpointPlan, ResumeRequest
from ...deepspeed.batch_size import global_batch_size
from ...trainer_files import TrainerFiles
from ..folders import accelerate_folders
from .files import plan_folder
from .state_dicts import model_state_dict, optimizer_state_dict


def plan_checkpoint(catalog: Catalog, request: ResumeRequest) -> CheckpointPlan:
    ranks, _, given_config = request.options
    beside = TrainerFiles(request.store, catalog, request.is_sharded)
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
    scheduler = None
    if beside.is_trainers:
        if len(optimizer["param_groups"]) == 1:
            optimizer["param_groups"] = _as_two_groups(optimizer["param_groups"][0], catalog)
        groups = optimizer["param_groups"]
        scheduler = beside.scheduler(range(len(groups))) or _new_scheduler(catalog, groups, warnings)
    files = beside.plan(ranks, None, scheduler, notes)
    if beside.is_one_save:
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


def _as_two_groups(group: dict[str, Any], catalog: Catalog) -> list[dict[str, Any]]:
    """Under FSDP the Trainer has a second group, for biases and norms, even if it is empty.

    DeepSpeed drops an empty group, and an optimizer that its config names has only one.
    """
    vectors = {unwrapped(p.name) for p in catalog.stored if len(p.weight.shape) < 2 and ".lora_" not in p.name}
    return [group | {"params": [n for n in group["params"] if (n in vectors) == second]} for second in (False, True)]


def _new_scheduler(catalog: Catalog, groups: list[dict[str, Any]], warnings: list[str]) -> dict[str, Any]:
    """Without a scheduler's state, the Trainer would skip the optimizer's too, and say nothing."""
    step = (catalog.training.step or 0) - (catalog.training.skipped_steps or 0)
    rates = [group["lr"] for group in groups]
    state = {"last_epoch": step, "_step_count": step + 1, "_last_lr": rates, "lr_lambdas": [None] * len(groups)}
    warnings.append(
        f"The run used a scheduler of DeepSpeed's. The Trainer's own continues from step {step:,}: set "
        "lr_scheduler_type and warmup_steps to give the same learning rates."
    )
    return state
