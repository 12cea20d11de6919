"""Errors for ranks that do not make the same collective calls.

gloo's messages carry a tag for each weight, so ranks that disagree wait until they time out. NCCL has no tags, and
pairs any two gathers of the same size. `GatherLog` finds that afterwards.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ckptsvc.wording import some

from ..collectives import Collectives
from ..errors import PartitionedParameterError

SAME_MODULES = (
    "In stage 3 every rank must call the same modules in the same order. If ranks call different experts, pass the "
    "class of the module that contains them to runtime.utils.set_z3_leaf_modules."
)
SAME_CALLS = (
    "Every rank must make the same calls in the same order. That includes the safe_get_full functions, "
    "GatheredParameters and consolidated_state_dict, so do not put them under `if rank == 0`."
)
_MODULUS = 524_287  # a prime so small that the squared hashes of 32,768 ranks add up exactly in a float


@contextmanager
def explaining_failure(action: str, names: Iterable[str], hint: str = SAME_CALLS) -> Iterator[None]:
    """Name the parameters in the error of a collective. `names` is read only after an error."""
    try:
        yield
    except (PartitionedParameterError, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        raise PartitionedParameterError(
            f"Rank {dist.get_rank()} was {action} {some(names, 4)}, and another rank did not take part: the ranks have "
            f"diverged, or one has exited. {hint} The backend reported: {error}"
        ) from error


class GatherLog:
    """The weights that this rank has gathered since the ranks last compared them."""

    def __init__(self, group: Collectives) -> None:
        self._group = group
        self._names: list[str] = []
        self._hash = 0

    def add(self, name: str, number: int) -> None:
        if self._group.size > 1:
            self._names.append(name)
            self._hash = (self._hash * 1_000_003 + number) % _MODULUS

    def sum_and_compare(self, values: Sequence[float | Tensor] = ()) -> list[float]:
        """`Collectives.sum`. In the same collective it compares the logs, and raises on all ranks if they differ."""
        own, names = self._hash, self._names
        self._hash, self._names = 0, []
        with explaining_failure("waiting to compare its", [f"gathers up to {names[-1]}" if names else "gradients"]):
            hashes, squares, *totals = self._group.sum([own, own * own, *values])
        if int(hashes) ** 2 != self._group.size * int(squares):  # the variance is not 0
            raise PartitionedParameterError(
                f"The ranks called different modules: {self._first_difference(names)}. They have computed with each "
                f"other's weights. {SAME_MODULES}"
            )
        return totals

    def _first_difference(self, names: list[str]) -> str:
        logs: list[Any] = [None] * self._group.size
        dist.all_gather_object(logs, names, self._group.process_group)
        gathers = next(gathers for gathers in zip_longest(*logs, fillvalue="nothing") if len(set(gathers)) > 1)
        rank = next(rank for rank, name in enumerate(gathers) if name != gathers[0])
        return f"rank 0 gathered {gathers[0]} where rank {rank} gathered {gathers[rank]}"
