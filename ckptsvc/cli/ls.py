"""`ckptsvc ls`."""

from argparse import Namespace

from ..listing import ListedStep, ls
from ..wording import byte_size
from . import arguments, terminal


def register(commands: arguments.Commands) -> None:
    parser = commands.add("ls", _ls, "List the runs and steps under a folder, from their metadata alone.", "runs")
    parser.add_argument("root", nargs="?", default=".", metavar="ROOT", help="a folder or a bucket (default: here)")
    arguments.add_json(parser)


def _ls(args: Namespace) -> None:
    listed = ls(args.root)
    if args.json:
        terminal.print_json(listed)
    elif listed.runs:
        head = ("RUN", "STEP", "FORMAT", "RANKS", "ELEMENTS", "SIZE", "HOLDS", "PATH")
        rows = [(run.name, *_cells(step)) for run in listed.runs for step in run.steps]
        terminal.print_table([head, *rows], numeric=(1, 3, 4, 5))
    terminal.warn(f"{step.name}: {step.problem}" for run in listed.runs for step in run.steps if step.problem)
    terminal.warn(f"{other.path} is left out: {other.reason}." for other in listed.left_out)


def _cells(step: ListedStep) -> tuple[str, ...]:
    number, ranks, elements = ("-" if n is None else f"{n:,}" for n in (step.step, step.rank_count, step.element_count))
    holds = "(does not open)" if step.problem else "weights, optimizer" if step.states else "weights"
    return number, step.format, ranks, elements, "-" if step.size is None else byte_size(step.size), holds, step.name
