"""Loads the optimizer state of a sharded run into a torch optimizer, whose parameters are plain or DTensors."""

import os

from torch import nn
from torch.optim import Optimizer

from ckptsvc.errors import CkptsvcError
from ckptsvc.formats import ReadOptions, open_source
from ckptsvc.storage import Store

from ..errors import CheckpointError


def load_optimizer(
    optimizer: Optimizer, model: nn.Module, source: str | os.PathLike[str], *, key: str | None = None
) -> int | None:
    """Give `optimizer` the states, step counts and hyperparameters in `source`, and return the run's step.

    `source` is an export made with `--optimizer`, or any checkpoint that ckptsvc reads. Parameters are matched by
    their names in `model`, so their order does not matter. The model's weights are left alone. If anything does not
    match, `CheckpointError` is raised and the optimizer is unchanged. `key` chooses one of several models.
    Under FSDP2, call it on every rank.
    """
    from ckptsvc.pytorch.loading import load_optimizer  # imports torch's DTensor, which is slow

    store = Store()
    try:
        catalog = open_source(store, os.path.expanduser(source), options=ReadOptions(key=key)).catalog
        load_optimizer(store, catalog, model, optimizer)
    except CkptsvcError as error:
        raise CheckpointError(str(error)) from error
    return catalog.training.step
