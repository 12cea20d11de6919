"""Printing text, tables and JSON. Control characters are escaped, because names come from untrusted checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import Any

from zlib_ng import zlib_ng as zlib

from ..documents import error_fields, fields_of
from ..errors import CkptsvcError
from ..wording import inert

_LONGEST_INDENTED_LIST = 4

_BLOCK_ROWS = 1000


def print_line(line: str = "") -> None:
    _print_encodable(inert(line))


def _print_encodable(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def warn(warnings: Iterable[str]) -> None:
    sys.stdout.flush()
    for warning in warnings:
        print(f"warning: {inert(warning)}", file=sys.stderr)


def print_error(error: CkptsvcError, as_json: bool) -> None:
    print(f"error: {error}", file=sys.stderr)
    try:
        if as_json:
            print_json({"error": {**error_fields(error), "message": str(error)}})
        sys.stdout.flush()
    except OSError:
        discard_stdout()


def discard_stdout() -> None:
    """Call this after a write to stdout has failed. Otherwise Python flushes it at exit, and prints a second error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_json(value: Any) -> None:
    """Each item of a long list goes on one line, which is faster and easy to grep."""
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
            for index, row in enumerate(item):
                write(f"{',' if index else '['}\n    {json.dumps(row, default=fields_of)}")
            write("\n  ]")
        else:
            write(json.dumps(list(item) if is_table else item, indent=2, default=fields_of).replace("\n", "\n  "))
    write("\n}\n")


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def exit_with(status: int) -> None:
    """For commands whose exit status is their result, such as diff."""
    if status:
        sys.stdout.flush()
        sys.exit(status)


def print_table(rows: Iterable[Sequence[str]], numeric: Sequence[int] = ()) -> None:
    """Never wraps or cuts, so that a name can be copied and the table searched with grep.

    The rows wait in compressed blocks until the widths are known, so that lazily built ones take little memory.
    """
    widths: list[int] = []
    blocks, pending = [], iter(rows)
    while block := [row if "".join(row).isprintable() else [*map(inert, row)] for row in islice(pending, _BLOCK_ROWS)]:
        longest = (max(map(len, column)) for column in zip_longest(*block, fillvalue=""))
        widths = list(map(max, zip_longest(widths, longest, fillvalue=0)))
        blocks.append(zlib.compress("\n".join(map("\t".join, block)).encode(), 1))
    formats = [f"%{'' if at in numeric else '-'}{width}s" for at, width in enumerate(widths)]
    templates = ["  ".join(formats[:count]) for count in range(len(widths) + 1)]
    for packed in blocks:
        lines = (tuple(line.split("\t")) if line else () for line in zlib.decompress(packed).decode().split("\n"))
        _print_encodable("\n".join([(templates[len(cells)] % cells).rstrip() for cells in lines]))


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
