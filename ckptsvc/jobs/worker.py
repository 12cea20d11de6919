"""The process that makes one attempt at one item.

It reads its order as a line of JSON, and writes a line for each step of progress and one for the result. Its standard
input is a lifeline: that ends when the parent cancels the attempt or dies, however it dies, and the worker then stops.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
from dataclasses import asdict
from typing import Any

from .. import conversion
from ..errors import CkptsvcError
from ..export.assets import find_assets
from ..export.destination import Destination
from ..export.write import WriteOptions
from ..options import ExportOptions
from ..progress import Progress
from ..storage import Store
from ..wording import front_end
from . import versions
from .model import Result

_REPORT_SECONDS = 0.05
_PATIENCE_SECONDS = 1
_LAST_RESORT_SECONDS = 60


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if not (line := sys.stdin.readline()):
        return
    cut = threading.Event()
    threading.Thread(target=_watch_lifeline, args=(cut,), daemon=True).start()
    next_report = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal next_report
        if cut.is_set():
            sys.exit(1)
        if time.monotonic() >= next_report:
            next_report = time.monotonic() + _REPORT_SECONDS
            _tell({"progress": [done, total]})

    order = json.loads(line)
    try:
        with front_end(order["front_end"]):
            result = _convert(order, progress)
    except CkptsvcError as error:
        result = Result.of(error)
    _see_it_through()
    _tell({"result": asdict(result)})


def _see_it_through() -> None:
    """An export that is being published is finished and reported, rather than thrown away."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _convert(order: dict[str, Any], progress: Progress) -> Result:
    os.nice(order["niceness"])
    store, options = Store(order["roots"]), ExportOptions(**order["options"])
    source = versions.open_exactly(store, order["source"], options)
    assets = find_assets(store, source.asset_dirs, options)
    read = versions.input_version(store, source, assets, options)
    to = Destination(order["output"], order["overwrite"], one_file=False)
    how = WriteOptions(
        may_be_retry=True,
        fsync=order["fsync"],
        scheduler=order["scheduler"],
        progress=progress,
        before_commit=_see_it_through,
    )
    report = conversion.export(store, source, assets, options, to, how)
    return Result(report.files, report.warnings, read, versions.output_version(Store(), to.path, report.files))


def _tell(message: dict[str, Any]) -> None:
    data = json.dumps(message).encode() + b"\n"
    with contextlib.suppress(BrokenPipeError):  # the lifeline has ended too
        while data:
            data = data[os.write(1, data) :]


def _watch_lifeline(cut: threading.Event) -> None:
    """Stopping between two blocks is tried first, since it interrupts nothing."""
    while os.read(0, 1):
        pass
    cut.set()
    time.sleep(_PATIENCE_SECONDS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_LAST_RESORT_SECONDS)
    os._exit(1)
