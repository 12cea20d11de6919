"""`ckptsvc batch`. The job modules are imported where they are used, so that other commands start without them."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..conversion import output_path
from ..errors import CkptsvcError, NotFound, UsageError
from ..formats import Step
from ..options import ExportOptions, as_path
from ..storage import urls
from ..wording import byte_size, counted, inert
from . import arguments, export, terminal

if TYPE_CHECKING:
    from ..jobs.batch import Batch
    from ..jobs.database import Database
    from ..jobs.model import Item
    from ..jobs.runner import Runner
    from ..jobs.watch import Watch


def register(commands: arguments.Commands) -> None:
    about = "Convert every step under a folder, and skip those that are already converted and unchanged."
    parser = commands.add("batch", _batch, about, "runs/a models --dtype bf16 --watch")
    parser.add_argument("root", metavar="ROOT", help="a folder or bucket URL with checkpoints at any depth")
    parser.add_argument("output", metavar="OUT", help="a folder or bucket URL; ROOT/a/b is exported to OUT/a/b")
    add = parser.add_argument_group("which steps").add_argument
    add("--tag", metavar="T", help="only those in a folder of this name")
    add("--step", type=int, metavar="N", help="only those of this number")
    add("--watch", action="store_true", help="keep running, and convert each new step once it is complete")
    add("--interval", type=float, default=2, metavar="SECONDS", help="how often --watch looks (default: 2)")
    arguments.add_options(parser, "how to read them", arguments.READING)
    export.add_conversion(parser)
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="steps to convert at once (default: 1)")
    parser.add_argument("--data-dir", metavar="DIR", help="where the records are kept (default: OUT/.ckptsvc)")


def _batch(args: Namespace) -> None:
    from ..jobs.batch import Batch
    from ..jobs.database import Database, default_folder
    from ..jobs.runner import Runner
    from ..jobs.watch import Watch
    from ..jobs.worker import WorkerSettings

    if args.workers < 1 or not 0 < args.interval < 1e6:
        raise UsageError("--workers and --interval take numbers above 0.")
    if args.watch and args.dry_run:
        raise UsageError("--watch cannot be used with --dry-run. Leave one of them out.")
    options = ExportOptions.of(vars(args)).with_absolute_paths()
    root, output = urls.absolute(as_path(args.root)), output_path(args.output)
    batch = Batch(root, output, options, args.overwrite, args.tag, args.step)
    steps = [] if args.watch else batch.steps()
    if not steps and not args.watch:
        raise NotFound(f"{root} holds no step to convert. Check the path, --tag and --step.", "checkpoint_not_found")
    default_dir = default_folder("batch", [output]) if urls.is_url(output) else os.path.join(output, ".ckptsvc")
    data_dir = as_path(args.data_dir or default_dir)
    command = _BatchCommand(batch, Watch(batch), args)
    with contextlib.ExitStack() as stack:
        if not args.dry_run:
            command.database = database = stack.enter_context(contextlib.closing(Database(data_dir)))
            for id in database.unfinished():  # left by an interrupted batch; this one decides again what to convert
                database.cancel(id)
            receipts_in = output if urls.is_url(output) else None
            settings = WorkerSettings("cli", scheduler=args.scheduler, fsync=args.fsync, receipts_in=receipts_in)
            command.runner = Runner(database, settings, workers=args.workers, on_end=command.ended.put)
            stack.callback(command.runner.stop)
            command.runner.start()
        elif os.path.isdir(data_dir):
            command.database = stack.enter_context(contextlib.closing(Database(data_dir)))
        if args.watch:
            command.watch_forever()
        command.convert(steps)
    command.print_summary()


class _BatchCommand:
    """Hands steps to the runner, and prints the result of each. A dry run has no runner."""

    def __init__(self, batch: Batch, watch: Watch, args: Namespace) -> None:
        self._batch, self._watch, self._args = batch, watch, args
        self._rows: list[dict[str, Any]] = []
        self.database: Database | None = None
        self.runner: Runner | None = None
        self.ended: queue.SimpleQueue[Item] = queue.SimpleQueue()

    def watch_forever(self) -> None:
        print(f"Watching {inert(self._batch.root)}", file=sys.stderr)
        pause = self._args.interval / 10  # the steps that are already there should not wait long for their second look
        while True:
            try:
                steps, workers = self._watch.poll(), self._args.workers
                self.convert(steps[:workers])  # these need not wait until all others have been checked
                self.convert(steps[workers:])
            except CkptsvcError as error:
                if error.code != "bucket_error":  # an outage should not end a watch of several days
                    raise
                terminal.warn([str(error)])
            time.sleep(pause)
            pause = self._args.interval

    def convert(self, steps: Iterable[Step]) -> None:
        due = []
        for step in steps:
            status, item = self._batch.check(step, self.database)
            if status == "due" and self.runner is not None:
                due.append(item)
            else:
                self._report("failed" if status == "waiting" and not self._args.watch else status, item)
        if due and self.runner is not None:
            self._run(self.runner, due)

    def print_summary(self) -> None:
        counts = Counter(row["state"] for row in self._rows)
        if self._args.json:
            terminal.print_json({"items": self._rows})
        else:
            terminal.print_line(", ".join(f"{count:,} {state}" for state, count in counts.items()))
        if counts["failed"]:
            sys.stdout.flush()
            print(f"error: {counted(counts['failed'], 'step')} of {len(self._rows):,} failed.", file=sys.stderr)
            sys.exit(1)

    def _run(self, runner: Runner, items: list[Item]) -> None:
        id, sizes = os.urandom(16).hex(), {item.key: item.bytes_total for item in items}
        total = sum(sizes.values())
        runner.submit(id, self._batch.options, self._batch.output, items)
        with terminal.progress_bar("Converting") as progress:
            done, finished = 0, False
            while not finished:
                finished = runner.wait(id, 0.2)
                while not self.ended.empty():
                    item = self.ended.get()
                    self._report("converted" if item.state == "succeeded" else "failed", item)
                    done += sizes[item.key]
                if progress:
                    progress(done + runner.bytes_in_progress, total)

    def _report(self, state: str, item: Item) -> None:
        self._watch.retry_if_temporary(item)
        result = item.result
        error = result.code and {**result.error_fields, "message": result.message}
        row: dict[str, Any] = {"source": item.source, "output": item.output, "state": state}
        row |= {"files": result.files, "warnings": result.warnings, "error": error}
        if not self._args.watch:
            self._rows.append(row)
        if not self._args.json:
            size = byte_size(sum(result.files.values()))
            terminal.print_line(f"{state:<10}{item.name}: {result.message or f'{item.output} ({size})'}")
        elif self._args.watch:
            print(json.dumps(row))
        terminal.warn([] if state == "skipped" else [f"{item.name}: {warning}" for warning in result.warnings])
