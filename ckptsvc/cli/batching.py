"""Running a batch, and telling of each step as it ends. Apart from `batch.py`, so that other commands never load it."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import sys
import time
import uuid
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ..conversion import output_path
from ..errors import CkptsvcError, NotFound
from ..formats import Step
from ..jobs.attempt import Conditions
from ..jobs.batch import Batch, Watch
from ..jobs.database import Database, default_folder
from ..jobs.model import Item
from ..jobs.runner import Runner
from ..options import ExportOptions, as_path
from ..storage import urls
from ..wording import byte_size, counted, inert
from . import terminal


def run(given: Namespace) -> None:
    options = ExportOptions.of(vars(given))
    root, output = urls.absolute(as_path(given.root)), output_path(given.output)
    batch = Batch(root, output, options.with_absolute_paths(), given.overwrite, given.tag, given.step)
    steps = [] if given.watch else batch.steps()
    if not steps and not given.watch:
        raise NotFound(f"{root} holds no step to convert. Check the path, --tag and --step.", "checkpoint_not_found")
    beside_output = default_folder("batch", [output]) if urls.is_url(output) else os.path.join(output, ".ckptsvc")
    data_dir = as_path(given.data_dir or beside_output)
    with contextlib.ExitStack() as stack:
        database = None
        if not given.dry_run or os.path.isdir(data_dir):
            database = stack.enter_context(contextlib.closing(Database(data_dir)))
        session = _Session(batch, database, given)
        stack.callback(session.stop)
        if given.watch:
            session.watch()
        session.convert(steps)
    session.conclude()


class _Session:
    def __init__(self, batch: Batch, database: Database | None, given: Namespace) -> None:
        self._batch = batch
        self._database = database
        self._given = given
        self._rows: list[dict[str, Any]] = []
        self._ended: queue.SimpleQueue[Item] = queue.SimpleQueue()
        self._watch = Watch(batch)
        self._runner = None
        if database is not None and not given.dry_run:
            for id in database.unfinished():  # this run decides afresh what is due
                database.cancel(id)
            conditions = Conditions("cli", scheduler=given.scheduler, fsync=given.fsync)
            self._runner = Runner(database, conditions, workers=given.workers, on_end=self._ended.put)
            self._runner.start()

    def stop(self) -> None:
        if self._runner is not None:
            self._runner.stop()

    def watch(self) -> None:
        print(f"Watching {inert(self._batch.root)}", file=sys.stderr)
        while True:
            try:
                self.convert(self._watch.settled())
            except CkptsvcError as error:
                if error.code != "bucket_error":  # an outage should not end a watch of several days
                    raise
                terminal.warn([str(error)])
            time.sleep(self._given.interval)

    def convert(self, steps: Iterable[Step]) -> None:
        due = []
        for step in steps:
            finding = self._batch.examine(step, self._database)
            if finding.verdict == "due" and self._runner is not None:
                due.append(finding.item)
            elif finding.verdict == "not whole" and self._given.watch:
                self._tell("waiting", finding.item)
            else:
                self._tell({"due": "due", "unchanged": "skipped"}.get(finding.verdict, "failed"), finding.item)
        if due and self._runner is not None:
            self._work_off(self._runner, due)

    def conclude(self) -> None:
        counts = Counter(row["state"] for row in self._rows)
        if self._given.json:
            terminal.say_json({"items": self._rows})
        else:
            terminal.say(", ".join(f"{count:,} {state}" for state, count in counts.items()))
        if counts["failed"]:
            sys.stdout.flush()
            print(f"error: {counted(counts['failed'], 'step')} of {len(self._rows):,} failed.", file=sys.stderr)
            sys.exit(1)

    def _work_off(self, runner: Runner, items: list[Item]) -> None:
        id, sizes = uuid.uuid4().hex, {item.key: item.bytes_total for item in items}
        total = sum(sizes.values())
        runner.submit(id, self._batch.options, self._batch.output, items)
        with terminal.progress_bar("Converting") as progress:
            done, finished = 0, False
            while not finished:
                finished = runner.wait(id, 0.2)
                while not self._ended.empty():
                    item = self._ended.get()
                    self._tell("converted" if item.state == "succeeded" else "failed", item)
                    done += sizes[item.key]
                if progress:
                    progress(done + runner.bytes_in_progress, total)

    def _tell(self, state: str, item: Item) -> None:
        self._watch.note(item)
        result = item.result
        error = result.code and {**result.error_fields, "message": result.message}
        row: dict[str, Any] = {"source": item.source, "output": item.output, "state": state}
        row |= {"files": result.files, "warnings": result.warnings, "error": error}
        if not self._given.watch:
            self._rows.append(row)
        if not self._given.json:
            size = byte_size(sum(result.files.values()))
            terminal.say(f"{state:<10}{item.name}: {result.message or f'{item.output} ({size})'}")
        elif self._given.watch:
            print(json.dumps(row))
        terminal.warn([] if state == "skipped" else [f"{item.name}: {warning}" for warning in result.warnings])
