"""Runs the phases of a save or load so that all ranks succeed or all raise, also from a background thread."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ckptsvc.errors import CkptsvcError

from ..collectives import collectives_for
from ..errors import CheckpointError

_TIMEOUT = timedelta(hours=1)  # long enough for the slowest disk; a dead rank is noticed immediately


class Coordinator:
    """Uses a gloo group that is not registered with torch.distributed.

    Its messages cannot mix with training's collectives, and it still works if the script calls `destroy_process_group`
    while a save is running.
    """

    def __init__(self) -> None:
        """Collective."""
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group: Any = None
        if self.size > 1:
            name = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=_unseeded())
            collectives_for(dist.group.WORLD).broadcast(name)
            c10d: Any = dist.distributed_c10d
            store = c10d.PrefixStore(f"checkpoints-{name.item()}", c10d._get_default_store())
            self._group = c10d.ProcessGroupGloo(store, self.rank, self.size, _TIMEOUT)

    def run(
        self,
        doing: str,
        each: Callable[[], Any] = lambda: None,
        first: Callable[[list[Any]], Any] = lambda _: None,
        afterwards: Callable[[], None] = lambda: None,
    ) -> Any:
        """Run `each` on every rank, then `first` on rank 0 with their results, and return its result on every rank.

        Results must be JSON values. If a function raises on any rank, every rank raises. Rank 0 runs `afterwards`
        before the others are released, also after an error.
        """
        report, cause = _attempt(each, self.rank)
        try:
            try:
                reports = self._gather(report)
                outcome = next((report for report in reports if "error" in report), None)
                if self.rank == 0 and outcome is None:
                    outcome, cause = _attempt(lambda: first([report["result"] for report in reports]), 0)
            finally:
                if self.rank == 0:
                    afterwards()
            outcome = self._broadcast(outcome)
        except RuntimeError as error:
            raise CheckpointError(f"{doing} failed: another rank has died or does not answer ({error})") from error
        if "error" in outcome:
            where = f" on rank {outcome['rank']}" if self.size > 1 else ""
            raise CheckpointError(f"{doing} failed{where}: {outcome['error']}") from cause
        return outcome["result"]

    def _gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        if self._group is None:
            return [json.loads(json.dumps(value))]
        text = json.dumps(value).encode()
        longest = torch.tensor([len(text)], device="cpu")
        self._group.allreduce(longest, dist.ReduceOp.MAX).wait()
        padded = _as_tensor(text.ljust(int(longest)))
        received = [torch.empty_like(padded) for _ in range(self.size)] if self.rank == 0 else []
        self._group.gather([received] if received else [], [padded], dist.GatherOptions()).wait()
        return [json.loads(row.numpy().tobytes()) for row in received]

    def _broadcast(self, value: Any) -> Any:
        if self._group is None:
            return value
        text = json.dumps(value).encode()
        length = torch.tensor([len(text)], device="cpu")
        self._group.broadcast(length, 0).wait()
        message = _as_tensor(text.ljust(int(length))[: int(length)])
        self._group.broadcast(message, 0).wait()
        return json.loads(message.numpy().tobytes())


def _attempt(action: Callable[[], Any], rank: int) -> tuple[dict[str, Any], Exception | None]:
    try:
        return {"result": action()}, None
    except Exception as error:
        if isinstance(error, CkptsvcError | CheckpointError):
            message = str(error)
        elif isinstance(error, OSError):
            message = f"{error}. Free some space, or use a folder that every rank can write to."
        else:
            message = f"{type(error).__name__}: {error}"
        return {"error": message, "rank": rank}, error


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _unseeded() -> torch.Generator:
    generator = torch.Generator()
    generator.seed()
    return generator
