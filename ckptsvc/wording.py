"""Helpers for the text of errors, warnings and notes."""

import contextlib
import shlex
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Literal

FrontEnd = Literal["python", "cli", "http"]

_front_end: ContextVar[FrontEnd] = ContextVar("front_end", default="python")
# Options that take a list have a plural name, but their flag is repeated and so is singular.
_SINGULAR_FLAGS = {"shard_dirs": "--shard-dir", "states": "--state"}


@contextlib.contextmanager
def front_end(name: FrontEnd) -> Iterator[None]:
    """Within this context, `option` spells options as this front end's users type them."""
    token = _front_end.set(name)
    try:
        yield
    finally:
        _front_end.reset(token)


def option(name: str, value: str | int | list[str] | None = None) -> str:
    """An option for use in a message. `name` is its Python keyword, and a `value` of True means a switch.

    `option("dtype", "bf16")` is `--dtype bf16` on the command line, `dtype='bf16'` in Python and `dtype=bf16` over
    HTTP. `option("allow_missing", True)` is `--allow-missing`, `allow_missing=True` and `allow_missing=true`.
    """
    current = _front_end.get()
    if isinstance(value, list) and current != "python":  # the flag or the query parameter is repeated
        return (" " if current == "cli" else "&").join(option(name, item) for item in value)
    if current == "cli":
        flag = _SINGULAR_FLAGS.get(name) or "--" + name.replace("_", "-")
        return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"
    if value is None:
        return f"`{name}`"
    if current == "http":
        return f"{name}={'true' if value is True else value}"
    return f"{name}={value!r}"


def how_to_list_names() -> str:
    where = {"cli": "`ckptsvc inspect`", "python": "`checkpoint.parameters()`", "http": "The /parameters route"}
    return f"{where[_front_end.get()]} lists the names."


def some(items: Iterable[object], most: int = 8) -> str:
    """A comma-separated list that is cut after `most` items."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def byte_size(size: float) -> str:
    """In decimal units, as the Hugging Face Hub shows sizes."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


def inert(text: str) -> str:
    """One line of valid Unicode that cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
