"""Running a command, and how the process ends."""

import os
import signal
import sys
import traceback

from ..errors import CkptsvcError, UsageError
from ..wording import front_end
from . import batch, diff, export, inspect, reshard, serve, stats, terminal, verify
from .arguments import Commands


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind as on Ctrl-C, so that nothing is left behind
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    if sys.stdout is None:  # closed by the shell
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    sys.exit(run(sys.argv[1:]))


def all_commands() -> Commands:
    commands = Commands()
    for module in (inspect, verify, stats, diff, export, batch, reshard, serve):
        module.register(commands)
    return commands


@front_end("cli")
def run(words: list[str]) -> int:
    failure = 1
    try:
        command, given = all_commands().parse(words)
        failure = command.failure
        command.run(given)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `ckptsvc inspect run | head`
        terminal.drop_output()
        return 128 + signal.SIGPIPE
    except Exception as error:
        if os.environ.get("CKPTSVC_DEBUG") or not isinstance(error, CkptsvcError | OSError | MemoryError):
            traceback.print_exc()
        terminal.fail(_explained(error), as_json="--json" in words)
        return 2 if isinstance(error, UsageError) else failure
    return 0


def _explained(error: Exception) -> CkptsvcError:
    if isinstance(error, CkptsvcError):
        return error
    if isinstance(error, MemoryError):
        return CkptsvcError("Out of memory. Free some, or raise this process's limit.", "out_of_memory")
    if isinstance(error, OSError):  # of the process's own surroundings, such as a full stdout or a deleted folder
        return CkptsvcError(f"{error}. Check the working folder, and where the output is sent.", "system_error")
    return CkptsvcError("This is a defect in ckptsvc. Please report it, with the lines above.", "internal_error")
