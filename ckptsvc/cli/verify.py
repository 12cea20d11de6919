"""`ckptsvc verify`."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import inspection
from ..errors import UsageError
from ..wording import byte_size, counted
from . import arguments, terminal

if TYPE_CHECKING:
    from ..analysis.findings import Finding, RunVerification, Verification


def register(commands: arguments.Commands) -> None:
    about = "Check every shard, checksum and value, and report each fault with its place."
    parser = commands.add("verify", _verify, about, "runs/a --all")
    arguments.add_source(parser)
    parser.add_argument("--all", action="store_true", help="verify every step of a run, and name the last intact one")
    arguments.add_json(parser)


def _verify(given: Namespace) -> None:
    if given.all and (given.tag is not None or given.step is not None):
        raise UsageError("--all takes every step, so give it without --tag or --step.")
    result: Verification | RunVerification
    with terminal.progress_bar("Verifying") as progress:
        options = {**arguments.reading_options(given), "progress": progress}
        if given.all:
            result = run = inspection.verify_run(given.source, **options)
        else:
            result = step = inspection.verify(given.source, tag=given.tag, step=given.step, **options)
    if given.json:
        terminal.say_json(result)
    elif given.all:
        _show_run(run)
    else:
        _show_step(step)
    terminal.exit_with(result.verdict != "intact")


def _show_step(result: Verification) -> None:
    terminal.say(f"Took {result.path} ({result.chosen})")
    _show_findings(result.findings)
    if result.tensor_count:
        read = byte_size(result.checked_bytes + result.unchecked_bytes)
        bare = f"{byte_size(result.unchecked_bytes)} of it has no checksum" if result.checked_bytes else "no checksums"
        terminal.say(
            f"Read {counted(result.tensor_count, 'tensor')}, {read}; "
            f"{bare if result.unchecked_bytes else 'every byte has a checksum'}"
        )
    else:
        terminal.say("No values were read.")
    terminal.say(_verdict(result).capitalize())


def _show_run(run: RunVerification) -> None:
    def name(path: str) -> str:
        return os.path.basename(path) if path == run.path else path.removeprefix(run.path + "/")

    for step in run.steps:
        if step.findings:
            terminal.say(f"{name(step.path)}:")
            _show_findings(step.findings)
    _show_findings(run.findings)
    rows = [("-" if step.step is None else str(step.step), name(step.path), _verdict(step)) for step in run.steps]
    terminal.say_table([("STEP", "FOLDER", "VERDICT"), *rows], numeric=(0,))
    terminal.say()
    number = "" if run.last_intact_step is None else f" (step {run.last_intact_step})"
    terminal.say(f"Last intact step: {run.last_intact}{number}" if run.last_intact else "No step is intact.")


def _show_findings(findings: Sequence[Finding]) -> None:
    """Those in a tensor's values make a table. Each of the others needs its sentence."""
    located = [finding for finding in findings if finding.first_position is not None]
    for line in dict.fromkeys(f"{f.severity}: {f.message}" for f in findings if f.first_position is None):
        terminal.say(line)
    if located:
        rows = [
            (f.severity, f.code, f.parameter, f.state, f.count, f.first_index, f.first_position, f.rank, f.file)
            for f in located
        ]
        head = ("", "FINDING", "PARAMETER", "STATE", "COUNT", "FIRST", "AT", "RANK", "FILE")
        cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
        terminal.say_table([head, *cells], numeric=(4, 5, 7))
    if findings:
        terminal.say()


def _verdict(result: Verification) -> str:
    faults = sum(finding.severity == "fault" for finding in result.findings)
    counts = {"fault": faults, "warning": len(result.findings) - faults}
    told = ", ".join(counted(count, noun) for noun, count in counts.items() if count)
    return f"{result.verdict}: {told}" if told and result.verdict in ("intact", "faulty") else result.verdict
