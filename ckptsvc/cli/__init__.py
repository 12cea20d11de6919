"""The `ckptsvc` command."""

import atexit
import gc

__all__ = ["main"]


def main() -> None:
    # Imports and catalogs make many objects that stay until the exit, so collecting often, or then, frees nothing.
    gc.set_threshold(50_000, 30)
    atexit.register(gc.freeze)
    from .app import main as run_command_line

    run_command_line()
