"""The entry point: run a command, and turn its errors into a message and an exit status."""

import os
import signal
import sys
import traceback

from ..errors import CkptsvcError, UsageError
from ..wording import front_end
from . import batch, diff, export, inspect, ls, reshard, serve, stats, terminal, verify
from .arguments import Commands


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # clean up as on Ctrl-C, so that no partial output stays
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's own threads would only compete with the writer's
    if sys.stdout is None:  # closed by the shell
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    sys.exit(run(sys.argv[1:]))


def all_commands() -> Commands:
    commands = Commands()
    for module in (inspect, ls, verify, stats, diff, export, batch, reshard, serve):
        module.register(commands)
    return commands


@front_end("cli")
def run(words: list[str]) -> int:
    failure_status = 1
    try:
        command, args = all_commands().parse(words)
        failure_status = command.failure_status
        command.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `ckptsvc inspect run | head`
        terminal.discard_stdout()
        return 128 + signal.SIGPIPE
    except Exception as error:
        if os.environ.get("CKPTSVC_DEBUG") or not isinstance(error, CkptsvcError | OSError | MemoryError):
            traceback.print_exc()
        terminal.print_error(_as_ckptsvc_error(error), as_json="--json" in words)
        return 2 if isinstance(error, UsageError) else failure_status
    return 0


def _as_ckptsvc_error(error: Exception) -> CkptsvcError:
    if isinstance(error, CkptsvcError):
        return error
    if isinstance(error, MemoryError):
        return CkptsvcError("Out of memory. Free some, or raise this process's limit.", "out_of_memory")
    if isinstance(error, OSError):  # such as a full stdout, or a working folder that was deleted
        return CkptsvcError(f"{error}. Check the working folder, and where the output is sent.", "system_error")
    return CkptsvcError("This is a bug in ckptsvc. Please report it, with the lines above.", "internal_error")
