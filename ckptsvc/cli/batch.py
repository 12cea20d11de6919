"""`ckptsvc batch`."""

from argparse import Namespace

from ..errors import UsageError
from . import arguments, export


def register(commands: arguments.Commands) -> None:
    about = "Convert every step under a folder, but for those that are converted and unchanged."
    parser = commands.add("batch", _batch, about, "runs/a models --dtype bf16 --watch")
    parser.add_argument("root", metavar="ROOT", help="a folder or bucket URL with checkpoints at any depth")
    parser.add_argument("output", metavar="OUT", help="each step goes to its own path from ROOT, under this folder")
    add = parser.add_argument_group("which steps").add_argument
    add("--tag", metavar="T", help="only those in a folder of this name")
    add("--step", type=int, metavar="N", help="only those of this number")
    add("--watch", action="store_true", help="keep running, and convert each new step once it is whole")
    add("--interval", type=float, default=2, metavar="SECONDS", help="how often --watch looks (default: 2)")
    arguments.add_options(parser, "how to read them", arguments.READING)
    export.add_conversion(parser)
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="steps to convert at once (default: 1)")
    parser.add_argument("--data-dir", metavar="DIR", help="where the records are kept (default: OUT/.ckptsvc)")


def _batch(given: Namespace) -> None:
    if given.workers < 1 or not 0 < given.interval < 1e6:
        raise UsageError("--workers and --interval take numbers above 0.")
    if given.watch and given.dry_run:
        raise UsageError("--watch cannot go with --dry-run. Leave one of them out.")
    from .batching import run

    run(given)
