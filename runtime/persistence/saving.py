"""Saving: check that the ranks agree, write, commit, delete old checkpoints. All but the check may run in a thread."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ckptsvc.errors import CkptsvcError
from ckptsvc.formats.native.commit import Save, prune
from ckptsvc.formats.native.shards import ShardPlan
from ckptsvc.formats.run_files import LATEST

from ..accelerator import SideStream, get_accelerator
from ..errors import CheckpointError
from ..log import logger, warn
from ..memory import pinned_zeros
from ..training.trainer import Phase
from .coordinator import Coordinator
from .pretrained import model_files
from .snapshot import Snapshot
from .state import RunState

_SPARE_BYTES = 1 << 16  # so that the buffer can be reused when the client state grows
_UNREPORTED: set["PendingSave"] = set()


@dataclass(frozen=True)
class SaveOptions:
    run: str
    tag: str
    client_state: Any
    move_latest: bool
    exclude_frozen: bool
    keep_last: int | None

    def check(self) -> None:
        parts = self.tag.split("/")
        if (
            self.tag != self.tag.strip()
            or not self.tag.isprintable()
            or LATEST in parts[:1]
            or {"", ".", ".."} & {*parts}
        ):
            raise CheckpointError(f"The tag {self.tag!r} cannot name a step's folder. Choose one like 'global_step10'.")
        if self.keep_last is not None and (type(self.keep_last) is not int or self.keep_last < 1):
            raise CheckpointError(f"keep_last is {self.keep_last!r}. Give 1 or more, or None to keep all.")
        if self.keep_last is not None and len(parts) > 1:
            raise CheckpointError("keep_last prunes only the folders directly in save_dir. Use a tag without '/'.")


class PendingSave:
    """A save that runs in the background."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), name="checkpoint")  # Python joins it at exit
        self._thread.start()

    def done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Block until the checkpoint is committed. Raises, once, if it was not."""
        self._thread.join()
        _UNREPORTED.discard(self)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error
            _UNREPORTED.add(self)
            logger.error(str(error))


@atexit.register
def _fail_the_process_for_unreported_errors() -> None:
    """Exit with status 1 if a background save failed and the script never waited for it.

    Python ignores exceptions and `sys.exit` in exit handlers, so only `os._exit` can change the status. It would skip
    the other handlers, so they are run first.
    """
    if _UNREPORTED:
        for pending in _UNREPORTED:
            print(f"CheckpointError: {pending._error}", file=sys.stderr)
        atexit.unregister(_fail_the_process_for_unreported_errors)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


class Saver:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._pending: PendingSave | None = None
        self._copy = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.resumed_from: set[str] = set()

    def wait(self) -> None:
        if self._pending is not None:
            self._pending.wait()

    def join(self) -> None:
        """Wait for a background save to end. Its error is kept for `wait`."""
        if self._pending is not None:
            self._pending._thread.join()

    def save(self, live: RunState, options: SaveOptions, in_background: bool) -> PendingSave | None:
        jobs: list[_Job] = []
        copied = threading.Event()

        def prepare() -> Any:
            self.wait()  # here, so that all ranks raise even if some have already seen the error
            options.check()
            snapshot = Snapshot(live, options.client_state, options.exclude_frozen)
            data = self._start_copy(live.device, snapshot, copied) if in_background else snapshot.pieces
            jobs.append(_Job(live, self._coordinator, options, snapshot, data, set(self.resumed_from)))
            return {"tag": options.tag, "dp_root": jobs[0].dp_root, "layout": snapshot.layout_digest}

        try:
            self._coordinator.run(f"Saving {options.tag}", prepare, _require_agreement)
            if in_background:
                self._pending = PendingSave(jobs[0].run)
        except BaseException:
            copied.set()  # nothing will be copied, so training must not wait
            raise
        trainer = live.trainer
        if trainer is not None and trainer.phase is not Phase.NO_GRADIENTS:
            warn(f"{options.tag} is saved in the middle of a step, without the gradients accumulated so far.")
        if in_background:
            return self._pending
        jobs[0].run()
        return None

    def _start_copy(
        self, device: torch.device, snapshot: Snapshot, copied: threading.Event
    ) -> Callable[[], Iterable[Tensor]]:
        """The buffer is kept for the next save: fresh memory is several times slower to fill."""
        size = snapshot.plan.size - len(snapshot.plan.head)
        if self._copy.numel() < size:
            self._copy = self._copy.new_empty(0)  # freed before the larger one is made
            if device.type == "cuda":
                self._copy = pinned_zeros(size + _SPARE_BYTES, torch.uint8)
            else:
                self._copy = self._copy.new_empty(size + _SPARE_BYTES)
        get_accelerator().synchronize()
        copy_the_rest = snapshot.start_copy(self._copy, copied)

        def finish() -> list[Tensor]:
            try:
                get_accelerator().set_device(device.index or 0)  # a new thread starts on GPU 0
                SideStream(device).run(copy_the_rest)()
            finally:
                copied.set()
            return [self._copy[:size]]

        return finish


def _require_agreement(reports: list[dict[str, Any]]) -> None:
    for rank, report in enumerate(reports):
        if report["tag"] != reports[0]["tag"]:
            raise CheckpointError(f"Rank {rank} gave the tag {report['tag']!r}. Give every rank the same.")
        if report["layout"] != reports[report["dp_root"]]["layout"]:
            raise CheckpointError(
                f"Rank {rank} has other parameters or optimizer states than rank {report['dp_root']}. Freeze the same "
                "parameters and pass the same arguments on every rank."
            )


class _Job:
    """One save. It copies what it needs from the engine, so training can continue while it runs."""

    def __init__(
        self,
        live: RunState,
        coordinator: Coordinator,
        options: SaveOptions,
        snapshot: Snapshot,
        data: Callable[[], Iterable[Tensor]],
        protected: set[str],
    ) -> None:
        self.dp_root = live.dp_root
        self._coordinator = coordinator
        self._options = options
        self._plan: ShardPlan = snapshot.plan
        self._data = data
        self._pieces: Iterable[Tensor] = ()
        self._protected = protected
        self._file_index = live.file_index
        self._part = snapshot.describe_part() if self._file_index == 0 else None
        self._run = snapshot.describe_run() if coordinator.rank == 0 else {}
        self._assets = model_files(live.model.module) if coordinator.rank == 0 else {}

    def run(self) -> None:
        options, coordinator = self._options, self._coordinator
        doing = f"Saving {options.tag}"

        def take_data() -> None:
            self._pieces = self._data()

        def begin(_: Any) -> Any:
            save = Save.begin(options.run, options.tag)
            return [save.sequence, save.id]

        save = Save(options.run, options.tag, *coordinator.run(doing, take_data, begin))
        coordinator.run(doing, lambda: self._write(save), lambda reports: self._commit(save, reports), save.tidy)

    def _write(self, save: Save) -> Any:
        file = self._plan.write(save.shard_path(self._coordinator.rank, self._coordinator.size), self._on_the_host())
        return {"dp_root": self.dp_root, "index": self._file_index, "file": file, "part": self._part}

    def _on_the_host(self) -> Iterator[memoryview]:
        return (piece.cpu().numpy().data for piece in self._pieces)

    def _commit(self, save: Save, reports: list[dict[str, Any]]) -> None:
        parts: dict[int, dict[str, Any]] = {}
        for report in sorted(reports, key=lambda report: (report["dp_root"], report["index"])):
            parts.setdefault(report["dp_root"], {"files": [], **(report["part"] or {})})["files"].append(report["file"])
        save.commit({**self._run, "parts": list(parts.values())}, self._assets, self._options.move_latest)
        logger.info(f"Saved {save.folder}")
        if self._options.keep_last is not None:
            try:
                prune(save.run, self._options.keep_last, {save.folder, *self._protected})
            except (OSError, CkptsvcError) as error:
                logger.warning(f"An old checkpoint could not be removed: {error}")
