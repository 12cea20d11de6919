"""NVMe offload: a swapped sub-group lies in headerless files, and the optimizer file keeps empty placeholders."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ....catalog import WEIGHT
from ....offload import offload_device
from ....storage import File
from ...errors import unsupported
from ...torchfile import fields
from .model_file import ModelFile
from .optimizer_file import OptimizerFile
from .step_files import StepFiles

_FOLDER = "offloaded_tensors"
_RANK_FOLDERS_SINCE = (0, 18)


def locate_swapped(files: StepFiles, model: ModelFile, ranks: Sequence[OptimizerFile], step_folder: str) -> None:
    """Point each placeholder to its swap file."""
    if offload_device(model.config, "optimizer", stage=3) != "nvme":
        return
    for rank in ranks:
        swapped = [buffer for buffer in rank.buffers if buffer.pieces[WEIGHT].length == 0]
        if not swapped:
            continue
        if model.model_ranks > 1:
            raise unsupported(step_folder, "NVMe offload together with tensor parallelism")
        if any(fields.lookup(model.config, kind, f"{kind}_master_weights_and_grads") for kind in ("bf16", "fp16")):
            raise unsupported(step_folder, "NVMe offload of 16-bit master weights, whose swap files record no dtype")
        folder = _folder_of(rank.file, files, model, ranks)
        for buffer in swapped:
            if buffer.swap_id is None or not buffer.swap_id.replace("_", "").isalnum():
                raise unsupported(step_folder, "NVMe offload before DeepSpeed 0.13, which saved no swap files")
            for state, piece in buffer.pieces.items():
                if piece.length == 0:
                    stem = buffer.swap_id if state == WEIGHT else f"{os.path.basename(state)}-{buffer.swap_id}"
                    file = files.file(os.path.join(folder, f"{stem}.tensor.swp"), rank.file.rank)
                    length = file.size // piece.dtype.size
                    buffer.pieces[state] = piece._replace(file=file, offset=0, length=length, padded=True)


def _folder_of(file: File, files: StepFiles, model: ModelFile, ranks: Sequence[OptimizerFile]) -> str:
    step_folder = os.path.dirname(file.path)
    neighbours = [rank.file for rank in ranks if os.path.dirname(rank.file.path) == step_folder]
    node_local = fields.lookup(model.config, "checkpoint", "use_node_local_storage") is True
    top = os.path.join(step_folder, _FOLDER)
    own = os.path.join(top, f"rank{neighbours.index(file) if node_local else file.rank:02d}")
    if files.store.is_folder(own) or model.release is None or model.release >= _RANK_FOLDERS_SINCE:
        return own
    if len(neighbours) > 1:
        raise unsupported(step_folder, "NVMe offload before DeepSpeed 0.18, whose ranks share one name for their files")
    return top
