"""A save that fails. Each kill needs new ranks, so this imports no more than they have already."""

import errno
import os
import signal
from functools import partial

import pytest
import torch.distributed as dist

import runtime
from tests.runtime.reference import Stack, seeded, settings, start, train

# Every call by which a save changes the disk.
CHANGES = ("mkdir", "ftruncate", "pwrite", "fsync", "replace", "rename", "unlink", "rmdir")


def trained(steps):
    engine = start(seeded(Stack, 4, 1), settings(3))
    train(engine, steps)
    return engine


def save_with_failure(folder, tag, victim, failure, at, async_save=False):
    """The victim's `at`-th change of the disk fails. Returns the changes that it made, and any error."""
    engine = trained(2)
    changes = []

    def intercept(name, real, *arguments, **options):
        if not (name == "pwrite" and changes[-2:] == [name, name]):  # two writes stand for all
            changes.append(name)
            if len(changes) == at + 1:
                if failure == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES if dist.get_rank() == victim else ():
            patch.setattr(os, name, partial(intercept, name, getattr(os, name)))
        try:
            engine.save_checkpoint(folder, tag, keep_last=1, async_save=async_save)
            engine.wait()
        except runtime.CheckpointError as error:
            return changes, str(error)
    return changes, None
