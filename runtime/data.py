"""The data loader that `initialize` returns."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler


class EpochSampler(DistributedSampler[int]):
    """This rank's share of a dataset, shuffled anew on each pass unless the script calls `set_epoch` itself."""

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
        """The pass that is under way, or else the next."""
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
