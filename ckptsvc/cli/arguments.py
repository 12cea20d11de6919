"""The parser, and the arguments that several commands share.

This uses argparse because typer imports pydantic, which would make a 2 GB conversion take about 50% longer.
"""

from argparse import ArgumentError, ArgumentParser, HelpFormatter, Namespace
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

from .. import checkpoint
from .._version import __version__
from ..errors import UsageError
from ..options import OPTIONS
from ..wording import front_end, option

READING = tuple(name for name, declared in OPTIONS.items() if declared.for_reading)


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        layout = partial(HelpFormatter, max_help_position=28)
        # No abbreviations: a new option could make one ambiguous, and break a user's script.
        super().__init__(allow_abbrev=False, exit_on_error=False, formatter_class=layout, **options)

    def error(self, message: str, advice: str = "") -> NoReturn:
        """One line, like every other error, in place of argparse's usage text."""
        raise UsageError(f"{message[0].upper()}{message[1:]}.{advice} See `{self.prog} --help`.")

    def parse(self, words: list[str]) -> Namespace:
        """Options may stand between the positional arguments."""
        try:
            args, unknown = self.parse_known_intermixed_args(words)
        except ArgumentError as error:
            flag = error.argument_name
            has_dash = any(word == flag and value.startswith("-") for word, value in pairwise(words))
            self.error(str(error), f" Write a value that begins with - as {flag}=VALUE." if has_dash else "")
        if unknown:
            typed = next((word for word in unknown if word.startswith("--")), "").partition("=")[0].replace("_", "-")
            flags = (flag for action in self._actions for flag in action.option_strings)
            self.error(f"unrecognized arguments: {' '.join(unknown)}", _suggestion(typed, flags))
        return args


def _suggestion(word: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


class Command(NamedTuple):
    parser: _Parser
    run: Callable[[Namespace], None]
    example: str
    failure_status: int  # the exit status after an error


class Commands:
    def __init__(self) -> None:
        self._parser = _Parser(
            prog="ckptsvc",
            description="Inspect sharded checkpoints, and convert them to serve a model or to resume a run.",
            epilog="`ckptsvc COMMAND --help` gives a command's options. "
            "Exit status: 0 success, 1 a problem with the checkpoint or the output, 2 wrong usage.",
        )
        self._parser.add_argument("--version", action="version", version=f"ckptsvc {__version__}")
        self._subparsers = self._parser.add_subparsers(title="commands", metavar="COMMAND")
        self.by_name: dict[str, Command] = {}

    def add(
        self, name: str, run: Callable[[Namespace], None], about: str, example: str, failure_status: int = 1
    ) -> ArgumentParser:
        epilog = f"Example: ckptsvc {name} {example}"
        parser = self._subparsers.add_parser(name, help=about, description=about, epilog=epilog)
        self.by_name[name] = Command(parser, run, example, failure_status)
        return parser

    def parse(self, words: list[str]) -> tuple[Command, Namespace]:
        if not words:
            self._parser.exit(2, self._parser.format_help())
        name, *rest = [*words[1:2], "--help"] if words[0] == "help" else words
        if command := self.by_name.get(name):
            return command, command.parser.parse(rest)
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


def add_source(parser: ArgumentParser, options: Iterable[str] = READING, nargs: str | None = None) -> None:
    about = "a run folder, a step folder, a shard or a model, on a disk or in a bucket; or hf://NAMESPACE/NAME"
    parser.add_argument("source", metavar="SRC", nargs=nargs, help=about)
    add = parser.add_argument_group("which step").add_argument
    add("--tag", metavar="T", help="take the step in the folder of this name")
    add("--step", type=int, metavar="N", help="take the step of this number")
    add_options(parser, "how to read it", options)


def reading_options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in READING}


def open_source(args: Namespace) -> checkpoint.Checkpoint:
    return checkpoint.open(args.source, tag=args.tag, step=args.step, **reading_options(args))


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="report as JSON")
