"""`ckptsvc diff`."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from .. import checkpoint, inspection
from ..analysis.rows import headed, sorted_rows
from ..wording import counted, some
from . import arguments, terminal
from .stats import add_selection
from .terminal import number

if TYPE_CHECKING:
    from ..analysis.diff import Diff, TensorDiff

_DIFFER, _CANNOT_COMPARE = 1, 2


def register(commands: arguments.Commands) -> None:
    about = "Compare two checkpoints of any formats. Exits 0 if equal, 1 if they differ, 2 if it cannot compare."
    parser = commands.add("diff", _diff, about, "runs/a/global_step100 runs/a/global_step200", _CANNOT_COMPARE)
    add = parser.add_argument
    add("a", metavar="A", help="a checkpoint or a converted folder; for a run folder, its latest step")
    add("b", metavar="B", help="the same for the other side")
    add("--atol", type=float, default=0.0, help="values agree if |a - b| <= atol + rtol * |b| (default: 0)")
    add("--rtol", type=float, default=0.0, help="see --atol (default: 0)")
    arguments.add_options(parser, "how to read both sides", ("tp_rules", "key"))
    add = parser.add_argument_group("how to read one side").add_argument
    for side in "AB":
        about = f"another node's folder with more shards of {side}; repeatable"
        add(f"--shard-dir-{side.lower()}", action="append", default=[], metavar="DIR", help=about)
        add(f"--key-{side.lower()}", metavar="NAME", help=f"as --key, for {side} only")
    add_selection(parser)
    add = parser.add_argument
    add("--exclude", action="append", default=[], metavar="GLOB", help="leave out the names that match; repeatable")
    add("--top", type=int, metavar="N", help="list only the N tensors that changed most")
    arguments.add_json(parser)


def _diff(args: Namespace) -> None:
    a = checkpoint.open(args.a, shard_dirs=args.shard_dir_a, tp_rules=args.tp_rules, key=args.key_a or args.key)
    b = checkpoint.open(args.b, shard_dirs=args.shard_dir_b, tp_rules=args.tp_rules, key=args.key_b or args.key)
    with terminal.progress_bar("Comparing") as progress:
        result = inspection.diff(
            a,
            b,
            atol=args.atol,
            rtol=args.rtol,
            include=args.include,
            states=args.state,
            exclude=args.exclude,
            top=args.top,
            progress=progress,
        )
    if args.json:
        terminal.print_json(result)
    else:
        _show(result, args.top)
    terminal.warn([*result.warnings, *result.corrupt])
    terminal.exit_with(_CANNOT_COMPARE if result.corrupt else 0 if result.equal else _DIFFER)


def _show(result: Diff, top: int | None) -> None:
    from ..analysis.diff import largest_change_first

    terminal.print_table([(name, f"{side.path} ({side.chosen})") for name, side in (("A", result.a), ("B", result.b))])
    terminal.print_line()
    notes = []
    for side, names in (("only in A", result.only_in_a), ("only in B", result.only_in_b)):
        notes += [(side, f"{only.name} ({only.state})") for only in names[:top]]
        notes += [(side, f"and {len(names) - top:,} more")] if top and len(names) > top else []
    for row in result.tensors:
        if row.shape_a != row.shape_b:
            notes.append(("shape", f"{row.name} ({row.state}): {row.shape_a} -> {row.shape_b}"))
        if row.dtype_a != row.dtype_b:
            notes.append(("dtype", f"{row.name} ({row.state}): {row.dtype_a} -> {row.dtype_b}"))
    for kind, changes in (("optimizer", result.scalars), ("setting", result.hyperparameters)):
        notes += [(kind, f"{c.key}: {c.a} -> {c.b}, in {counted(c.parameter_count, 'parameter')}") for c in changes]
    ordered = sorted_rows(result.tensors, lambda row: (not row.differing_count, largest_change_first(row)))
    changed = ordered[: sum(bool(row.differing_count) for row in result.tensors)]
    head = ("NAME", "STATE", "DIFFERING", "FIRST", "NON-FINITE", "MAX ABS", "RELATIVE", "COSINE")
    if notes:
        terminal.print_table(notes)
        terminal.print_line()
    if changed:
        terminal.print_table(headed(head, changed, _cells), numeric=range(2, 8))
        terminal.print_line()
    terminal.print_line(_verdict(result))


def _cells(row: TensorDiff) -> list[str]:
    counts = (str(count) for count in (row.differing_count, row.first_index, row.non_finite_count))
    cosine = "-" if row.cosine is None else f"{row.cosine:.6f}"
    return [
        row.name,
        row.state,
        *counts,
        number(row.max_abs),
        "from zero" if row.from_zero else number(row.relative),
        cosine,
    ]


def _verdict(result: Diff) -> str:
    compared = counted(result.compared_count, "tensor")
    if result.corrupt:
        return f"Cannot compare: {counted(len(result.corrupt), 'checksum')} failed"
    if result.equal:
        compared += "" if result.optimizer_compared else ", weights only"
        largest = max((row.max_abs or 0 for row in result.tensors), default=0)
        return f"Equal: {compared}" + (f", within the tolerance (at most {number(largest)} apart)" if largest else "")
    unmatched = len(result.only_in_a) + len(result.only_in_b)
    rest = f"; {unmatched:,} on one side only" if unmatched else ""
    rest += f"; the optimizer's {some(dict.fromkeys(c.key for c in result.scalars))}" if result.scalars else ""
    if not result.compared_count:
        return f"Different: no name in common{rest}"
    return f"Different: {result.differing_count:,} of {compared}{rest}"
