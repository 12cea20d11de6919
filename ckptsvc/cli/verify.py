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
    about = "Check every shard, checksum and value, and report where each problem is."
    parser = commands.add("verify", _verify, about, "runs/a --all")
    arguments.add_source(parser)
    parser.add_argument("--all", action="store_true", help="verify every step of a run, and name the last intact one")
    arguments.add_json(parser)


def _verify(args: Namespace) -> None:
    if args.all and (args.tag is not None or args.step is not None):
        raise UsageError("--all verifies every step. Leave out --tag and --step.")
    result: Verification | RunVerification
    with terminal.progress_bar("Verifying") as progress:
        options = {**arguments.reading_options(args), "progress": progress}
        if args.all:
            result = run = inspection.verify_run(args.source, **options)
        else:
            result = step = inspection.verify(args.source, tag=args.tag, step=args.step, **options)
    if args.json:
        terminal.print_json(result)
    elif args.all:
        _show_run(run)
    else:
        _show_step(step)
    terminal.exit_with(result.verdict != "intact")


def _show_step(result: Verification) -> None:
    terminal.print_line(f"Took {result.path} ({result.chosen})")
    _show_findings(result.findings)
    if result.tensor_count:
        read = byte_size(result.checked_bytes + result.unchecked_bytes)
        unchecked = (
            f"{byte_size(result.unchecked_bytes)} of it has no checksum" if result.checked_bytes else "no checksums"
        )
        terminal.print_line(
            f"Read {counted(result.tensor_count, 'tensor')}, {read}; "
            f"{unchecked if result.unchecked_bytes else 'every byte has a checksum'}"
        )
    else:
        terminal.print_line("No values were read.")
    terminal.print_line(_verdict(result).capitalize())


def _show_run(run: RunVerification) -> None:
    def name(path: str) -> str:
        return os.path.basename(path) if path == run.path else path.removeprefix(run.path + "/")

    for step in run.steps:
        if step.findings:
            terminal.print_line(f"{name(step.path)}:")
            _show_findings(step.findings)
    _show_findings(run.findings)
    rows = [("-" if step.step is None else str(step.step), name(step.path), _verdict(step)) for step in run.steps]
    terminal.print_table([("STEP", "FOLDER", "VERDICT"), *rows], numeric=(0,))
    terminal.print_line()
    step_number = "" if run.last_intact_step is None else f" (step {run.last_intact_step})"
    terminal.print_line(
        f"Last intact step: {run.last_intact}{step_number}" if run.last_intact else "No step is intact."
    )


def _show_findings(findings: Sequence[Finding]) -> None:
    """Findings at a position in a tensor go in a table. The others are printed as messages."""
    located = [finding for finding in findings if finding.first_position is not None]
    for line in dict.fromkeys(f"{f.severity}: {f.message}" for f in findings if f.first_position is None):
        terminal.print_line(line)
    if located:
        rows = [
            (f.severity, f.code, f.parameter, f.state, f.count, f.first_index, f.first_position, f.rank, f.file)
            for f in located
        ]
        head = ("", "FINDING", "PARAMETER", "STATE", "COUNT", "FIRST", "AT", "RANK", "FILE")
        cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
        terminal.print_table([head, *cells], numeric=(4, 5, 7))
    if findings:
        terminal.print_line()


def _verdict(result: Verification) -> str:
    faults = sum(finding.severity == "fault" for finding in result.findings)
    counts = {"fault": faults, "warning": len(result.findings) - faults}
    listed = ", ".join(counted(count, noun) for noun, count in counts.items() if count)
    return f"{result.verdict}: {listed}" if listed and result.verdict in ("intact", "faulty") else result.verdict
