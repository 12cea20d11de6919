"""Writing for people. Names come from checkpoints, so nothing that is printed may steer the terminal."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from ..descriptions import error_fields, fields_of
from ..errors import CkptsvcError
from ..wording import inert

_LONGEST_INDENTED_LIST = 4


def say(line: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(inert(line).encode(encoding, "backslashreplace").decode(encoding))


def warn(warnings: Iterable[str]) -> None:
    sys.stdout.flush()
    for warning in warnings:
        print(f"warning: {inert(warning)}", file=sys.stderr)


def fail(error: CkptsvcError, as_json: bool) -> None:
    print(f"error: {error}", file=sys.stderr)
    try:
        if as_json:
            say_json({"error": {**error_fields(error), "message": str(error)}})
        sys.stdout.flush()
    except OSError:
        drop_output()


def drop_output() -> None:
    """Once stdout has failed, or Python would try it again at exit and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say_json(value: Any) -> None:
    """The rows of a long table stand on a line each, for grep and for speed."""
    fields = fields_of(value) if dataclasses.is_dataclass(value) else value
    if not isinstance(fields, dict):
        print(json.dumps(fields, indent=2, default=fields_of))
        return
    write = sys.stdout.write
    write("{")
    for at, (key, item) in enumerate(fields.items()):
        write(f"{',' if at else ''}\n  {json.dumps(key)}: ")
        is_table = isinstance(item, Sequence) and not isinstance(item, str)
        if is_table and len(item) > _LONGEST_INDENTED_LIST:
            for number, row in enumerate(item):
                write(f"{',' if number else '['}\n    {json.dumps(row, default=fields_of)}")
            write("\n  ]")
        else:
            write(json.dumps(list(item) if is_table else item, indent=2, default=fields_of).replace("\n", "\n  "))
    write("\n}\n")


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def exit_with(status: int) -> None:
    """For a command that has reported, and whose status is its verdict."""
    if status:
        sys.stdout.flush()
        sys.exit(status)


def say_table(rows: Sequence[Sequence[str]], numeric: Sequence[int] = ()) -> None:
    """Never wraps or cuts, so that a name can be copied and the table searched with grep.

    It goes over the rows twice and keeps none, as they may be made on demand.
    """
    widths: list[int] = []
    for row in rows:
        widths = list(map(max, zip_longest(widths, map(len, map(inert, row)), fillvalue=0)))
    for row in rows:
        cells = enumerate(map(inert, row))
        padded = (cell.rjust(widths[at]) if at in numeric else cell.ljust(widths[at]) for at, cell in cells)
        say("  ".join(padded).rstrip())


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(label, *columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
