"""Measures of memory and traffic that do not rely on the runtime's own accounts."""

import gc
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runtime.transports import SharedMemory


class LiveBytes(TorchDispatchMode):
    """The bytes of all tensors that were made under this mode and still exist, wherever they are held."""

    def __init__(self):
        super().__init__()
        self._storages = {}
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.untyped_storage().nbytes() > 256:
                    reference = StorageWeakRef(tensor.untyped_storage())
                    if reference.cdata not in self._storages:
                        self._storages[reference.cdata] = (reference, tensor.untyped_storage().nbytes())
                        self.peak = max(self.peak, self.now())
        return result

    def now(self):
        self._storages = {key: entry for key, entry in self._storages.items() if not entry[0].expired()}
        return sum(size for _, size in self._storages.values())


@contextmanager
def counting_traffic():
    """Counts collectives, and the elements that this rank sends, at the process group and in shared memory."""
    count = SimpleNamespace(calls=0, sent=0, by_group=Counter())

    def counted(name, sent):
        original = getattr(dist.ProcessGroup, name)

        def call(group, *args, **kwargs):
            count.calls += 1
            count.sent += sent(group.size(), *args)
            count.by_group[tuple(dist.get_process_group_ranks(group))] += sent(group.size(), *args)
            return original(group, *args, **kwargs)

        patch.setattr(dist.ProcessGroup, name, call)

    def through_shared_memory(memory, peer, tensors, tag, send=SharedMemory._send):
        count.calls += 1
        count.sent += sum(tensor.numel() for tensor in tensors)
        send(memory, peer, tensors, tag)

    def unexpected(*_):
        raise AssertionError("this collective is not counted")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SharedMemory, "_send", through_shared_memory)
        counted("send", lambda size, tensors, *_: tensors[0].numel())
        counted("recv", lambda *_: 0)
        counted("allreduce", lambda size, tensors, *_: 2 * tensors[0].numel() * (size - 1) / size)
        for name in dir(dist.ProcessGroup):
            if any(word in name for word in ("gather", "scatter", "alltoall", "all_to_all", "broadcast")):
                counted(name, unexpected)
        yield count


@contextmanager
def counting_host_syncs():
    """Counts the calls that read a tensor's values into Python. On a GPU, each makes the host wait for the device."""
    callers = []

    def counted(name):
        original = getattr(torch.Tensor, name)

        def call(*args, **kwargs):
            caller = sys._getframe(1).f_globals["__name__"]
            if caller.startswith("runtime."):
                callers.append(f"{caller}: {name}")
            return original(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"):
            patch.setattr(torch.Tensor, name, counted(name), raising=False)
        yield callers


def resident_bytes(field="RssAnon"):
    gc.collect()
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024
