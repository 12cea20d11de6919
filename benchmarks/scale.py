"""How time and memory grow: every command on synthetic checkpoints of two sizes, as whole processes.

    python -m benchmarks.scale [--checkpoints DIR] [--only CASE] [--earlier CHECKOUT] [--shrink N]

In `ranks`, `tensors` and `bytes`, the larger has four times as many as the smaller. Outputs are checked against the
values that were written. `get`, `dcp`, `megatron` and `commands` each run one frontier size against its target; the
first three use sparse or hard-linked files of zeros, so few pages are read from disk.

Needs 9 GB of disk and 5 GB of memory for a while, and keeps nothing. Exits with status 1 on a miss.
"""

import argparse
import compileall
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open

import ckptsvc
from tests.support import sparse_checkpoints
from tests.support.at_scale import ADAM, Model, write_deepspeed
from tests.support.native_at_scale import write_native

from . import measure
from .measure import Figures

GROWTH = 4
LEEWAY = 1.5  # quadratic work would need 4
MOST_MEMORY_GROWTH = 1.25  # with the bytes
COPY = "plain copy"
MOST_MB, MOST_MB_IN_ANALYSIS = 150, 200
ANALYSIS = ("verify", "stats", "diff")
ROWS_AT_ONCE = 4096
HUGE_COLUMNS = 8193
READ_METADATA = """
import sys, time
from torch.distributed.checkpoint import FileSystemReader
began = time.perf_counter()
metadata = FileSystemReader(sys.argv[1]).read_metadata()
open(sys.argv[2], "w").write(str(time.perf_counter() - began))
"""
FROM_A_CHECKOUT = (
    "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module('ckptsvc', None, '__main__')"
)


class Case(NamedTuple):
    title: str
    model: Callable[[int], Model]
    ranks: Callable[[int], int]
    size: int
    formats: tuple[str, ...]  # every command runs on the first, and only `inspect` and `convert` on the others
    of_bytes: bool = False


def huge(rows: int) -> Model:
    """Under plain SGD, so that one rank's shard is the weights alone. The second tensor lies behind the first."""
    return Model({"embed.weight": (rows, HUGE_COLUMNS), "head.weight": (5, 7), "norm.weight": (11,)}, states=())


CASES = {
    "ranks": Case(
        "{:,} ranks", lambda _: Model.of_experts(500, 128, 128), lambda n: n, 1024, ("stage 3", "stage 2", "native")
    ),
    "tensors": Case("{:,} tensors", Model.of_experts, lambda _: 8, 50_000, ("stage 3", "stage 2", "native")),
    "bytes": Case("{:,} rows of 32 KB", huge, lambda _: 1, 132_000, ("stage 3",), of_bytes=True),
}


def require(sound: bool, what: object) -> None:
    if not sound:
        sys.exit(f"Wrong values in {what}")


def check_tensor(model: Model, name: str, state: str, rows_of: Callable[[slice], torch.Tensor], dtype) -> None:
    height, *rest = model.shapes[name]
    width = model.count(name) // height
    for start in range(0, height, ROWS_AT_ONCE):
        stop = min(height, start + ROWS_AT_ONCE)
        truth = torch.from_numpy(model.values(name, state, start * width, stop * width)).view(-1, *rest).to(dtype)
        found = rows_of(slice(start, stop))
        require(found.dtype == dtype and torch.equal(found, truth), f"{name} ({state})")


def check_export(folder: Path, model: Model, states: tuple[str, ...], dtype=torch.float32) -> None:
    """Every element, as the safetensors package reads it."""
    lacking = {n if state == "weight" else f"{n}.{state}": (n, state) for n in model.shapes for state in states}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                require(key in lacking, path)
                check_tensor(model, *lacking.pop(key), file.get_slice(key).__getitem__, dtype)
    require(not lacking, folder)


def check_resharded(run: Path, model: Model) -> None:
    checkpoint = ckptsvc.open(run)
    require(list(checkpoint) == list(model.shapes), run)
    for name in list(model.shapes)[:: max(1, len(model.shapes) // 100)]:
        for state in model.states:

            def rows_of(rows: slice, name: str = name, state: str = state) -> torch.Tensor:
                return torch.from_numpy(checkpoint.read(name, state, rows=rows))

            check_tensor(model, name, state, rows_of, torch.float32)


def fastest(command: measure.Command, out: Path, runs: int) -> Figures:
    """Writing gigabytes into fresh memory is sometimes several times as slow. The last run's output stays."""
    results = []
    for _ in range(runs):
        shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
        results.append(measure.run_once(command))
    return Figures(min(figures.seconds for figures in results), max(figures.peak_mb for figures in results))


def run_commands(run: Path, model: Model, everything: bool, runs: int) -> Iterator[tuple[str, Figures]]:
    out, last = run.with_name("out"), list(model.shapes)[-1]

    def ckptsvc_(command: str, *words: str | Path) -> Figures:
        return fastest([*measure.CKPTSVC, command, run, *words], out, runs)

    yield "inspect", ckptsvc_("inspect")
    yield "convert --optimizer", ckptsvc_("convert", out, "--no-fsync", "--optimizer")
    check_export(out, model, model.states)
    if not everything:
        return
    yield "convert, bf16 shards", ckptsvc_("convert", out, "--no-fsync", "--dtype", "bf16", "--max-shard-size", "5MB")
    check_export(out, model, ("weight",), torch.bfloat16)
    yield "get", ckptsvc_("get", last, out / "one.safetensors")
    with safe_open(out / "one.safetensors", "np") as file:
        require(all(np.array_equal(file.get_tensor(s).ravel(), model.values(last, s)) for s in model.states), last)
    # These three exit with status 0 only if they find nothing amiss.
    yield "verify", ckptsvc_("verify")
    yield "stats", ckptsvc_("stats")
    yield "diff", ckptsvc_("diff", run)
    yield "reshard", ckptsvc_("reshard", out, "--no-fsync", "--world-size", "3")
    check_resharded(out, model)


def plain_copy(run: Path, runs: int) -> Figures:
    (shard,), out = run.glob("*/*optim_states.pt"), run.with_name("out")
    script = Path(__file__).with_name("plain_copy.py")
    return fastest([sys.executable, script, out, str(shard.stat().st_size), shard], out, runs)


def run_size(case: Case, size: int, scratch: Path) -> dict[str, Figures]:
    model, ranks, results = case.model(size), case.ranks(size), {}
    runs = 3 if case.of_bytes else 1
    for format in case.formats:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            run = Path(folder, "run")
            if format == "native":
                write_native(run, model, ranks)
            else:
                write_deepspeed(run, model, int(format[-1]), ranks)
            os.sync()  # or the commands would wait for this writing
            if case.of_bytes:
                results[COPY] = plain_copy(run, runs)
            for command, figures in run_commands(run, model, format == case.formats[0], runs):
                results[f"{format}: {command}"] = figures
    measure.print_figures(case.title.format(size), results)
    return results


def run_case(case: Case, scratch: Path) -> bool:
    small, large = (run_size(case, size, scratch) for size in (case.size // GROWTH, case.size))

    def judge_highest(claim: str, values: dict[str, float], most: float) -> bool:
        worst = max(values, key=values.__getitem__)
        return measure.judge(f"highest {claim} ({worst})", values[worst], at_most=most)

    times = {name: large[name].seconds / small[name].seconds for name in large}
    linear = max(GROWTH, times.pop(COPY, 0))  # once the bytes outgrow the cache, even a copy waits for the disk
    peaks = {name: figures.peak_mb for name, figures in large.items()}
    analysing = {name: peaks.pop(name) for name in large if name.endswith(ANALYSIS)}
    # It holds the source's pickle and the new one whole, so with many tensors it is only held to linear growth.
    resharding = next(name for name in large if name.endswith("reshard"))
    verdicts = [
        judge_highest("growth of time", times, round(LEEWAY * linear, 1)),
        measure.judge("growth of reshard's memory", peaks.pop(resharding) / small[resharding].peak_mb, at_most=GROWTH),
        judge_highest("peak MB", peaks, MOST_MB),
        judge_highest("peak MB in analysis", analysing, MOST_MB_IN_ANALYSIS),
    ]
    if case.of_bytes:
        growths = {name: large[name].peak_mb / small[name].peak_mb for name in large}
        verdicts.append(judge_highest("growth of memory", growths, MOST_MEMORY_GROWTH))
    return all(verdicts)


def get_from_many_ranks(folder: Path, given: argparse.Namespace) -> bool:
    shapes, ranks = sparse_checkpoints.deepseek_v3_shapes(max(1, 58 // given.shrink)), 1024 // given.shrink
    run, name, out = sparse_checkpoints.write_stage3(folder / "run", shapes, ranks), list(shapes)[-1], folder / "out"
    figures = fastest([*measure.CKPTSVC, "get", run, name, out / "one.safetensors", "--no-fsync"], out, 2)
    with safe_open(out / "one.safetensors", "pt") as file:
        require(all(torch.equal(file.get_tensor(s), torch.zeros(shapes[name])) for s in ("weight", *ADAM)), name)
    measure.print_figures(f"{len(shapes):,} tensors on {ranks:,} ranks", {"get": figures})
    return all([measure.judge("seconds", figures.seconds, at_most=10), judge_peak("get", figures, 200)])


def inspect_many_chunks(folder: Path, given: argparse.Namespace, of_megatron: bool) -> bool:
    """Ours is a whole process. Torch's time is that of the call alone, and its memory that of its process."""
    tensors, ranks, step, out = 3000 // given.shrink, 256 // given.shrink, folder / "step", folder / "out"
    if of_megatron:
        sparse_checkpoints.write_megatron(step, tensors, ranks)
    else:
        sparse_checkpoints.write_dcp(step, list(Model.of_experts(tensors).shapes), ranks, linked=True)
    ours = fastest([*measure.CKPTSVC, "inspect", step], out, 2)
    theirs = measure.run_once([sys.executable, "-c", READ_METADATA, step, out])._replace(seconds=float(out.read_text()))
    title = f"{'Megatron' if of_megatron else 'DCP'}: {tensors:,} tensors on {ranks} ranks"
    measure.print_figures(title, {"inspect": ours, "torch's read_metadata": theirs})
    verdicts = [
        measure.judge("times torch's time", ours.seconds / theirs.seconds, at_most=1),
        measure.judge("times torch's memory", ours.peak_mb / theirs.peak_mb, at_most=0.5),
    ]
    return all(verdicts)


def commands_on_many_tensors(folder: Path, given: argparse.Namespace) -> bool:
    model, run, out = Model.of_experts(50_000 // given.shrink), folder / "run", folder / "out"
    write_deepspeed(run, model, 3, 8)
    commands = {
        "convert": ([out, "--no-fsync", "--optimizer"], lambda: check_export(out, model, model.states)),
        "stats": ([], lambda: None),
        "reshard": ([out, "--no-fsync", "--world-size", "3"], lambda: check_resharded(out, model)),
    }
    verdicts = []
    for command, (words, check) in commands.items():
        results = {"now": fastest([*measure.CKPTSVC, command, run, *words], out, 1)}
        check()
        if given.earlier:
            earlier = [sys.executable, "-c", FROM_A_CHECKOUT, given.earlier.absolute()]
            results["earlier"] = fastest([*earlier, command, run, *words], out, 1)
        measure.print_figures(f"{command} of {len(model.shapes):,} tensors", results)
        verdicts.append(judge_peak(command, results["now"], MOST_MB))
        if given.earlier:
            share = results["now"].seconds / results["earlier"].seconds
            verdicts.append(measure.judge("share of the earlier time", share, at_most=0.34))
    return all(verdicts)


def judge_peak(command: str, figures: Figures, most: float) -> bool:
    return measure.judge(f"peak MB of {command}", figures.peak_mb, at_most=most)


FRONTIER: dict[str, Callable[[Path, argparse.Namespace], bool]] = {
    "get": get_from_many_ranks,
    "dcp": partial(inspect_many_chunks, of_megatron=False),
    "megatron": partial(inspect_many_chunks, of_megatron=True),
    "commands": commands_on_many_tensors,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    about = "where to write them"
    parser.add_argument("--checkpoints", type=Path, default=measure.ROOT / "build" / "bench", metavar="DIR", help=about)
    parser.add_argument("--only", choices=[*CASES, *FRONTIER], help="run just this case")
    parser.add_argument("--earlier", type=Path, metavar="CHECKOUT", help="an earlier ckptsvc, as `commands`' baseline")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the frontier sizes, to test this")
    given = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    compileall.compile_dir(measure.ROOT / "ckptsvc", quiet=1)
    given.checkpoints.mkdir(parents=True, exist_ok=True)
    met = [run_case(case, given.checkpoints) for name, case in CASES.items() if given.only in (None, name)]
    for name, run_frontier in FRONTIER.items():
        if given.only in (None, name):
            with tempfile.TemporaryDirectory(dir=given.checkpoints) as folder:
                met.append(run_frontier(Path(folder), given))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
