"""`ckptsvc reshard`."""

import json
import time
from argparse import Namespace

from ..resharding import reshard
from ..wording import byte_size, counted
from . import arguments, terminal


def register(commands: arguments.Commands) -> None:
    about = "Write a checkpoint that DeepSpeed resumes at another world size or stage."
    parser = commands.add("reshard", _reshard, about, "runs/a runs/a-on-6 --world-size 6 --stage 3")
    arguments.add_source(parser, ("shard_dirs", "key"))
    parser.add_argument("output", metavar="OUT", help="a new run folder, or a bucket URL")
    add = parser.add_argument_group("the resuming run").add_argument
    add("--world-size", type=int, required=True, metavar="N", help="its number of ranks")
    add("--stage", type=int, choices=(1, 2, 3), help="its ZeRO stage (default: the config's)")
    add("--ds-config", metavar="FILE", help="its DeepSpeed config (default: the one that the source ran with)")
    about = "do not wait for the disk: unsafe if the power fails"
    parser.add_argument("--no-fsync", dest="fsync", action="store_false", help=about)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="spread the work over this Dask cluster")
    arguments.add_json(parser)


def _reshard(args: Namespace) -> None:
    began = time.perf_counter()
    options = {name: value for name, value in vars(args).items() if name != "json"}
    with terminal.progress_bar("Resharding") as progress:
        report = reshard(**options, progress=progress)
    if args.json:
        terminal.print_json(report)
    else:
        what = f"stage {report.stage} for {counted(report.world_size, 'rank')}, {byte_size(report.size)}"
        terminal.print_line(f"Took {report.source} ({report.chosen})")
        terminal.print_line(f"Wrote {what}, to {report.output} in {time.perf_counter() - began:.2f} s")
        terminal.print_line("Resume with these settings in the DeepSpeed config:")
        terminal.print_table([("", key, json.dumps(value)) for key, value in report.settings.items()])
        for note in report.notes:
            terminal.print_line(f"note: {note}")
    terminal.warn(report.warnings)
