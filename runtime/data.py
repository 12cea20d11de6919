"""The data loader that `initialize` returns."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler


class EpochSampler(DistributedSampler[int]):
    """A DistributedSampler that reshuffles for each epoch, even if the script never calls `set_epoch`."""

    _in_epoch = False
    unused_tail = 0
    """Indices at the end that the loader drops."""

    def __iter__(self) -> Iterator[int]:
        indices = super().__iter__()
        self.epoch += 1
        for count, index in enumerate(indices, 1):
            self._in_epoch = count < len(self) - self.unused_tail
            yield index

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._in_epoch = epoch, False

    @property
    def epoch_to_resume(self) -> int:
        """The current epoch, or the next if this one is finished."""
        return self.epoch - self._in_epoch


class Loader(DataLoader[Any]):
    @property
    def data_sampler(self) -> Any:
        """DeepSpeed's name for the sampler."""
        return self.sampler


class RepeatingLoader:
    """Starts a loader again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)
