"""The worker process that makes one attempt at one item: `Attempt` starts it, and `main` runs inside it.

It is a process and not a thread, so that its crashes, its memory and its use of the GIL do not affect the parent. It
reads its task as one line of JSON, and prints its progress and its result as lines of JSON. It stops when its stdin is
closed, which happens when the parent cancels the attempt or dies.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from .. import conversion
from ..errors import CkptsvcError
from ..export.cluster import require_usable
from ..export.destination import Destination, EmptyFolder
from ..export.inputs import find_inputs
from ..export.write import WriteOptions
from ..progress import Progress
from ..reshard_options import ReshardOptions, job_options
from ..resharding import write_resharded
from ..storage import Store
from ..wording import FrontEnd, front_end
from . import receipts, versions
from .model import Result

if TYPE_CHECKING:
    from .database import Claim

# Uses the parent's sys.path. `python -m` would import from the working folder, which may hold untrusted files.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"
_PROGRESS_SECONDS = 0.05
_SIGTERM_AFTER_SECONDS = 1
_EXIT_AFTER_SECONDS = 60


@dataclass(frozen=True)
class WorkerSettings:
    """The same for every attempt of one server or one batch."""

    front_end: FrontEnd = "python"  # how messages spell options
    roots: tuple[str, ...] | None = None  # sources are confined to these
    scheduler: str | None = None
    fsync: bool = True
    niceness: int = 0
    receipts_in: str | None = None  # the output of a batch, if that is in a bucket

    def __post_init__(self) -> None:
        if self.scheduler is not None:  # fail now, and not once for each item
            require_usable(self.scheduler)


class Attempt:
    """The parent's side of a worker. The worker keeps `lock_descriptor` open until it exits."""

    def __init__(self, claim: Claim, settings: WorkerSettings, lock_descriptor: int) -> None:
        self.claim = claim
        self.progress = (0, 0)
        self.stopped = False
        self._settings = settings
        self._lock_descriptor = lock_descriptor
        self._lock = threading.Lock()
        self._stdin: int | None = None

    def run(self) -> Result | None:
        """None if the worker was stopped or died."""
        item = self.claim.item
        task = asdict(self._settings) | {"options": asdict(self.claim.options)}
        task |= {"source": item.source, "output": item.output, "overwrite": item.overwrite}
        with self._lock:
            if self.stopped:
                return None
            process = self._start(json.dumps(task).encode() + b"\n")
        result = None
        try:
            for line in process.stdout or ():
                if line.startswith(b"{") and line.endswith(b"}\n"):  # a kill may truncate the last line
                    message = json.loads(line)
                    self.progress = tuple(message.get("progress", self.progress))
                    result = Result(**message["result"]) if "result" in message else result
        finally:
            self._close_stdin()
            process.communicate()
        return result

    def stop(self) -> None:
        self.stopped = True
        self._close_stdin()

    def _start(self, task: bytes) -> subprocess.Popen[bytes]:
        environment = {name: value for name, value in os.environ.items() if not _is_server_token(name)}
        read_end, write_end = os.pipe()
        try:
            command = [sys.executable, "-c", _START, *sys.path]
            # In its own session the worker does not get Ctrl-C. The parent stops it instead.
            process = subprocess.Popen(
                command,
                stdin=read_end,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,
                pass_fds=[self._lock_descriptor],
            )
        except OSError:
            os.close(write_end)
            raise
        finally:
            os.close(read_end)
        self._stdin = write_end
        with contextlib.suppress(BrokenPipeError):
            while task:
                task = task[os.write(write_end, task) :]
        return process

    def _close_stdin(self) -> None:
        with self._lock:
            if self._stdin is not None:
                os.close(self._stdin)
                self._stdin = None


def _is_server_token(name: str) -> bool:
    return name.upper().startswith("CKPTSVC_") and name.upper().endswith("_TOKEN")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if not (line := sys.stdin.readline()):
        return
    stopping = threading.Event()
    threading.Thread(target=_stop_when_stdin_closes, args=(stopping,), daemon=True).start()
    next_report = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal next_report
        if stopping.is_set():
            sys.exit(1)
        if time.monotonic() >= next_report:
            next_report = time.monotonic() + _PROGRESS_SECONDS
            _send({"progress": [done, total]})

    task = json.loads(line)
    try:
        with front_end(task["front_end"]):
            result = _convert(task, progress)
    except CkptsvcError as error:
        result = Result.of(error)
    _ignore_sigterm()
    _send({"result": asdict(result)})


def _ignore_sigterm() -> None:
    """Once publishing has begun, the export is finished and reported even if the attempt is cancelled."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _convert(task: dict[str, Any], progress: Progress) -> Result:
    os.nice(task["niceness"])
    store, options = Store(task["roots"]), job_options(task["options"])
    source = versions.open_exactly(store, task["source"], options)
    how = WriteOptions(
        may_be_retry=True,
        fsync=task["fsync"],
        scheduler=task["scheduler"],
        progress=progress,
        before_commit=_ignore_sigterm,
    )
    if isinstance(options, ReshardOptions):
        written = write_resharded(store, source, options, EmptyFolder(task["output"], is_jobs_own=True), how)
        settings = [f"Resume with these DeepSpeed settings: {json.dumps(written.settings)}"] if written.settings else []
        return Result(written.files, [*written.warnings, *settings, *written.notes])
    inputs = find_inputs(store, [source], options)
    input_version = versions.input_version(store, inputs)
    to = Destination(task["output"], task["overwrite"], one_file=False)
    report = conversion.export(store, inputs, to, how)
    output_version = versions.output_version(Store(), to.path, report.files)
    result = Result(report.files, report.warnings, input_version, output_version)
    try:
        if task["receipts_in"]:
            receipts.write(task["receipts_in"], task["source"], to.path, result)
    except CkptsvcError as error:
        result.warnings.append(f"A batch on another machine will not recognise this export: {error}")
    return result


def _send(message: dict[str, Any]) -> None:
    data = json.dumps(message).encode() + b"\n"
    with contextlib.suppress(BrokenPipeError):  # the parent has died
        while data:
            data = data[os.write(1, data) :]


def _stop_when_stdin_closes(stopping: threading.Event) -> None:
    """First ask the conversion to stop at its next block, then send SIGTERM, and finally exit without cleaning up."""
    while os.read(0, 1):
        pass
    stopping.set()
    time.sleep(_SIGTERM_AFTER_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_EXIT_AFTER_SECONDS)
    os._exit(1)
