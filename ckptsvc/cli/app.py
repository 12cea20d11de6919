"""The entry point: run a command, and turn its errors into a message and an exit status."""

import os
import signal
import sys
from importlib import import_module

from ..errors import CkptsvcError, UsageError
from ..wording import front_end
from . import terminal
from .arguments import Commands

# The module of each command, in the order of the help text.
_MODULES = {
    **{name: name for name in ("inspect", "ls", "verify", "stats", "diff")},
    **dict.fromkeys(("convert", "average", "get"), "export"),
    **{name: name for name in ("batch", "reshard", "serve")},
}


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # clean up as on Ctrl-C, so that no partial output stays
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's own threads would only compete with the writer's
    if sys.stdout is None:  # closed by the shell
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    sys.exit(run(sys.argv[1:]))


def all_commands(wanted: str = "") -> Commands:
    """If `wanted` is a command's name, only its module is imported."""
    commands = Commands()
    for module in [_MODULES[wanted]] if wanted in _MODULES else dict.fromkeys(_MODULES.values()):
        import_module(f".{module}", __package__).register(commands)
    return commands


@front_end("cli")
def run(words: list[str]) -> int:
    failure_status = 1
    try:
        command, args = all_commands(*words[:1]).parse(words)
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
            sys.excepthook(*sys.exc_info())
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
