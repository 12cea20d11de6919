"""`ckptsvc reshard`."""

import json
import time
from argparse import Namespace

from ..reshard_options import MODEL_OPTIONS, RUN_OPTIONS, TARGETS
from ..resharding import reshard
from ..wording import byte_size, counted
from . import arguments, terminal


def register(commands: arguments.Commands) -> None:
    about = "Write a checkpoint that DeepSpeed or FSDP resumes, from any that has optimizer state."
    parser = commands.add("reshard", _reshard, about, "runs/a runs/a-on-6 --world-size 6 --stage 3")
    arguments.add_source(parser)
    parser.add_argument("output", metavar="OUT", help="a new run folder, or a bucket URL")
    add = parser.add_argument_group("the resuming run").add_argument
    add("--to", choices=TARGETS, default=TARGETS[0], help=f"{RUN_OPTIONS['to'].help} (default: {TARGETS[0]})")
    add("--world-size", type=int, metavar="N", help=RUN_OPTIONS["world_size"].help)
    add("--stage", type=int, choices=(1, 2, 3), help=RUN_OPTIONS["stage"].help)
    add("--ds-config", metavar="FILE", help=RUN_OPTIONS["ds_config"].help)
    arguments.add_options(parser, "its model", MODEL_OPTIONS)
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
        ranks = counted(report.world_size, "rank") if report.world_size and report.stage else "any number of ranks"
        what = f"{f'stage {report.stage}' if report.stage else 'DCP'} for {ranks}, {byte_size(report.size)}"
        terminal.print_line(f"Took {report.source} ({report.chosen})")
        terminal.print_line(f"Wrote {what}, to {report.output} in {time.perf_counter() - began:.2f} s")
        if report.settings:
            terminal.print_line("Resume with these settings in the DeepSpeed config:")
            terminal.print_table([("", key, json.dumps(value)) for key, value in report.settings.items()])
        for note in report.notes:
            terminal.print_line(f"note: {note}")
    terminal.warn(report.warnings)
