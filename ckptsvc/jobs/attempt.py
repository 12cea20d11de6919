"""Running a worker process. Its crash, its memory and its hold on the GIL never touch the parent."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
from dataclasses import asdict, dataclass

from ..export.cluster import require_usable
from ..wording import FrontEnd
from .database import Claim
from .model import Result

# With the parent's path and not `-m`, which would import from the working folder, where a checkpoint may lie.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.worker import main; main()"


@dataclass(frozen=True)
class Conditions:
    """What holds for every attempt of one server or one batch."""

    front_end: FrontEnd = "python"  # how messages spell options
    roots: tuple[str, ...] | None = None  # sources are confined to these
    scheduler: str | None = None
    fsync: bool = True
    niceness: int = 0

    def __post_init__(self) -> None:
        if self.scheduler is not None:  # or else every item would fail, each in its turn
            require_usable(self.scheduler)


class Attempt:
    """The worker holds the descriptor `inherited` open for as long as it lives."""

    def __init__(self, claim: Claim, conditions: Conditions, inherited: int) -> None:
        self.claim = claim
        self.progress = (0, 0)
        self.stopped = False
        self._conditions = conditions
        self._inherited = inherited
        self._lock = threading.Lock()
        self._lifeline: int | None = None

    def run(self) -> Result | None:
        """None if the worker was stopped or died."""
        item = self.claim.item
        order = asdict(self._conditions) | {"options": self.claim.options.given}
        order |= {"source": item.source, "output": item.output, "overwrite": item.overwrite}
        with self._lock:
            if self.stopped:
                return None
            process = self._start(json.dumps(order).encode() + b"\n")
        result = None
        try:
            for line in process.stdout or ():
                if line.startswith(b"{") and line.endswith(b"}\n"):  # a kill may cut the last one
                    message = json.loads(line)
                    self.progress = tuple(message.get("progress", self.progress))
                    result = Result(**message["result"]) if "result" in message else result
        finally:
            self._cut()
            process.communicate()
        return result

    def stop(self) -> None:
        self.stopped = True
        self._cut()

    def _start(self, order: bytes) -> subprocess.Popen[bytes]:
        environment = {name: value for name, value in os.environ.items() if not _is_our_token(name)}
        theirs, ours = os.pipe()
        try:
            command = [sys.executable, "-c", _START, *sys.path]
            # In a session of its own, Ctrl-C reaches it only by way of the parent.
            process = subprocess.Popen(
                command,
                stdin=theirs,
                stdout=subprocess.PIPE,
                env=environment,
                start_new_session=True,
                pass_fds=[self._inherited],
            )
        except OSError:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        self._lifeline = ours
        with contextlib.suppress(BrokenPipeError):
            while order:
                order = order[os.write(ours, order) :]
        return process

    def _cut(self) -> None:
        with self._lock:
            if self._lifeline is not None:
                os.close(self._lifeline)
                self._lifeline = None


def _is_our_token(name: str) -> bool:
    return name.upper().startswith("CKPTSVC_") and name.upper().endswith("_TOKEN")
