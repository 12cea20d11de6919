"""What the checkpoint benchmarks share: their input, and timing whole processes side by side."""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tests.support.deepspeed_writer import launch

ROOT = Path(__file__).parent.parent
CKPTSVC = [sys.executable, "-m", "ckptsvc"]
LLAMA_494M = {
    "hidden_size": 1536,
    "num_hidden_layers": 14,
    "intermediate_size": 4096,
    "num_attention_heads": 12,
    "vocab_size": 32000,
}
# A process starts out with its parent's peak memory, so the parent must be a small one.
_LAUNCHER = """
import os, sys, time
began = time.perf_counter()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - began, usage.ru_maxrss)
sys.exit(bool(status))
"""
Command = Sequence[str | Path]


class Figures(NamedTuple):
    seconds: float
    peak_mb: float


def parser(description: str | None, rounds: int = 3) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    about = "where the benchmark checkpoints are kept; they take 13 GB, and some minutes to write the first time"
    result.add_argument("--checkpoints", type=Path, default=ROOT / "build" / "bench", metavar="DIR", help=about)
    result.add_argument("--rounds", type=int, default=rounds, help="how often the commands take turns")
    return result


def checkpoint(folder: Path, stage: int) -> Path:
    """The run folder of a 494M-parameter Llama that DeepSpeed trained for a step on four ranks, in bf16."""
    run = folder / f"z{stage}" / "checkpoint"
    if not (run / "config.json").exists():
        print(f"Writing {run} with DeepSpeed", flush=True)
        case = {"stage": stage, "dtype": "bf16", "steps": 1, "groups": 1, "llama": LLAMA_494M}
        launch(folder, {f"z{stage}": case}, world_size=4)
    return run


def run_once(command: Command) -> Figures:
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    launcher = [sys.executable, "-S", "-c", _LAUNCHER]
    finished = subprocess.run([*launcher, *command], capture_output=True, text=True, env=environment, cwd=ROOT)
    if finished.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{finished.stderr[-3000:]}")
    seconds, peak = map(float, finished.stdout.split())
    return Figures(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)


def compare(commands: Mapping[str, Callable[[Path], Command]], scratch: Path, rounds: int) -> dict[str, Figures]:
    """The shortest time and the highest peak memory of each command, which is given a path to write to.

    The commands take turns, and each runs twice in a row, so that the second run has its input in the cache. The
    shortest time counts because on a virtual machine, writing into fresh memory is sometimes ten times as slow.
    """
    compileall.compile_dir(ROOT / "ckptsvc", quiet=1)  # as an installation does
    runs: dict[str, list[Figures]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            for _ in range(2):
                folder = Path(tempfile.mkdtemp(dir=scratch))
                try:
                    runs[name].append(run_once(command(folder / "out")))
                finally:
                    shutil.rmtree(folder)
    return {
        name: Figures(min(run.seconds for run in all), max(run.peak_mb for run in all)) for name, all in runs.items()
    }


def print_figures(title: str, results: Mapping[str, Figures]) -> None:
    print(f"\n{title:<44}{'seconds':>9}{'peak MB':>9}")
    for name, figures in results.items():
        print(f"  {name:<42}{figures.seconds:>9.2f}{figures.peak_mb:>9.0f}")


def judge(claim: str, value: float, *, at_least: float = 0, at_most: float = float("inf")) -> bool:
    met = at_least <= value <= at_most
    target = f"at least {at_least:g}" if at_least else f"at most {at_most:g}"
    print(f"  {claim}: {value:.2f} (target {target}): {'met' if met else 'MISSED'}", flush=True)
    return met
