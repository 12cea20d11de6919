"""The parser, and the arguments that several commands share.

argparse rather than typer, which loads pydantic: that would add half as much again to the time of a 2 GB conversion.
"""

import difflib
import re
from argparse import ArgumentParser, HelpFormatter, Namespace
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, NoReturn

from .. import checkpoint
from .._version import __version__
from ..errors import UsageError
from ..options import OPTIONS
from ..wording import front_end, option

READING = tuple(name for name, declared in OPTIONS.items() if declared.for_reading)
_OPTION = re.compile(r"--[a-z][a-z-]*")


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        layout = partial(HelpFormatter, max_help_position=28)
        # An abbreviation that works today would be a promise against every later option.
        super().__init__(allow_abbrev=False, formatter_class=layout, **options)

    def error(self, message: str) -> NoReturn:
        """One line, like every other error, in place of argparse's screen of usage."""
        advice = ""
        if message.startswith("unrecognized") and (unknown := _OPTION.search(message.replace("_", "-"))):
            advice = _suggestion(unknown[0], _OPTION.findall(self.format_usage()))
        elif message.endswith("expected one argument") and (option := _OPTION.search(message)):
            advice = f" Write a value that begins with - as {option[0]}=VALUE."
        raise UsageError(f"{message[0].upper()}{message[1:]}.{advice} See `{self.prog} --help`.")


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


class Command(NamedTuple):
    parser: ArgumentParser
    run: Callable[[Namespace], None]
    failure: int  # the exit status when it cannot do its work


class Commands:
    def __init__(self) -> None:
        self._parser = _Parser(
            prog="ckptsvc",
            description="Inspect sharded ZeRO checkpoints and reassemble them into safetensors.",
            epilog="`ckptsvc COMMAND --help` gives a command's options. "
            "Exit status: 0 fine, 1 the checkpoint or the output is at fault, 2 wrong usage.",
        )
        self._parser.add_argument("--version", action="version", version=f"ckptsvc {__version__}")
        self._subparsers = self._parser.add_subparsers(title="commands", metavar="COMMAND")
        self.by_name: dict[str, Command] = {}

    def add(
        self, name: str, run: Callable[[Namespace], None], about: str, example: str, failure: int = 1
    ) -> ArgumentParser:
        epilog = f"Example: ckptsvc {name} {example}"
        parser = self._subparsers.add_parser(name, help=about, description=about, epilog=epilog)
        self.by_name[name] = Command(parser, run, failure)
        return parser

    def parse(self, words: list[str]) -> tuple[Command, Namespace]:
        if not words:
            self._parser.exit(2, self._parser.format_help())
        name, *rest = [*words[1:2], "--help"] if words[0] == "help" else words
        if command := self.by_name.get(name):  # its own parser lets options stand between the arguments
            return command, command.parser.parse_intermixed_args(rest)
        if name in ("-h", "--help", "--version"):
            self._parser.parse_args([name])
        advice = _suggestion(name, self.by_name) or f" Begin with one of: {', '.join(self.by_name)}."
        raise UsageError(f"{name!r} is not a command.{advice}")


def add_options(parser: ArgumentParser, title: str, names: Iterable[str]) -> None:
    """A group in the help text, with the flags of these export options."""
    group = parser.add_argument_group(title)
    for name in names:
        declared = OPTIONS[name]
        with front_end("cli"):
            add = partial(group.add_argument, option(name), dest=name, help=declared.help)
        metavar = declared.metavar or "|".join(declared.choices)
        if declared.is_switch:
            add(action="store_true")
        elif declared.is_list:
            add(action="append", default=[], metavar=metavar, help=f"{declared.help}; repeatable")
        elif declared.default is None:
            add(metavar=metavar)
        else:
            add(default=declared.default, metavar=metavar, help=f"{declared.help} (default: {declared.default})")


def add_source(parser: ArgumentParser, options: Iterable[str] = READING) -> None:
    about = "a run folder, a step folder, a Trainer's output folder, a shard, safetensors, or any of them in a bucket"
    parser.add_argument("source", metavar="SRC", help=about)
    add = parser.add_argument_group("which step").add_argument
    add("--tag", metavar="T", help="take the step in the folder of this name")
    add("--step", type=int, metavar="N", help="take the step of this number")
    add_options(parser, "how to read it", options)


def reading_options(given: Namespace) -> dict[str, Any]:
    return {name: getattr(given, name) for name in READING}


def open_source(given: Namespace) -> checkpoint.Checkpoint:
    return checkpoint.open(given.source, tag=given.tag, step=given.step, **reading_options(given))


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="report as JSON")
