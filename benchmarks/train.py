"""The runtime's step time and peak memory beside DDP, FSDP2 and DeepSpeed, on two CPU ranks or on one GPU.

    python -m benchmarks.train [--rounds N] [WORKLOAD ...] [--engines ENGINE ...]

Exits with status 1 if a target is missed or an engine fails. DeepSpeed's rows need it installed, with ninja and a C++
compiler; its first run also builds its kernels.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple


class Target(NamedTuple):
    ours: str
    peer: str
    speed: float | None  # how many times as fast ours must be, with lower peak memory. None only reports


_AGAINST_DEEPSPEED = [Target("runtime:2", "deepspeed:2", 1), Target("runtime:3", "deepspeed:3", 1)]
TARGETS = {
    "64-tokens": [Target("runtime:1", "ddp", 1), Target("runtime:2", "ddp", 1), Target("runtime:3", "fsdp2", 1.8)],
    "1024-tokens": _AGAINST_DEEPSPEED,
    "trainer": _AGAINST_DEEPSPEED,
    "gpu": [Target(ours, "fsdp2", None) for ours in ("runtime:2", "runtime:3", "runtime:3:cpu")],
}

Figures = dict[str, float]


def run_ranks(workload: str, *arguments: str, scratch: Path | None = None, on_gpu: bool = False) -> Any:
    """Run a script beside this one on each rank, with a folder as its last argument, and return its result.json."""
    ranks = 1 if on_gpu else 2
    environment = os.environ | {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed looks for ninja
    }
    environment |= {"DS_ACCELERATOR": "cuda"} if on_gpu else {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        command = [sys.executable, str(Path(__file__).with_name(workload)), *arguments, str(Path(folder).resolve())]
        logs = [Path(folder, f"rank{rank}.log") for rank in range(ranks)]
        processes = []
        for rank, log in enumerate(logs):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            with log.open("w") as output:
                processes.append(subprocess.Popen(command, env=environment | own, stdout=output, stderr=output))
        for process, log in zip(processes, logs, strict=True):
            if process.wait() != 0:
                for other in processes:
                    other.kill()
                sys.exit(f"{workload} {arguments} failed:\n{log.read_text()[-3000:]}")
        return json.loads(Path(folder, "result.json").read_text())


def measure(workload: str, engines: list[str], rounds: int) -> dict[str, Figures]:
    """The engines take turns. Each figure is the median of the rounds."""
    runs: dict[str, list[Figures]] = {engine: [] for engine in engines}
    for _ in range(rounds):
        for engine in runs:
            runs[engine].append(run_ranks("train_workload.py", workload, engine, on_gpu=workload == "gpu"))
            print(f"{workload}, {engine}: {runs[engine][-1]['step_s']:.3f} s", file=sys.stderr)
    return {
        engine: {key: statistics.median(figures[key] for figures in repeats) for key in repeats[0]}
        for engine, repeats in runs.items()
    }


def report(workload: str, results: dict[str, Figures]) -> bool:
    """Print the table and the targets. Returns whether every target that was measured is met."""
    print(f"\n{workload:<18}{'step (s)':>10}{'CPU (s)':>10}{'peak (MB)':>11}{'loss':>10}")
    for engine, figures in results.items():
        print("  {:<16}{step_s:>10.3f}{cpu_s:>10.3f}{peak_mb:>11.0f}{loss:>10.4f}".format(engine, **figures))
    all_met = True
    for ours, peer, wanted in TARGETS[workload]:
        if ours in results and peer in results:
            speed = results[peer]["step_s"] / results[ours]["step_s"]
            memory = results[ours]["peak_mb"] / results[peer]["peak_mb"]
            met = wanted is None or (speed >= wanted and memory < 1)
            all_met &= met
            verdict = "" if wanted is None else f" (target {wanted:g}): {'met' if met else 'MISSED'}"
            print(
                f"  {ours} is {speed:.2f} times as fast as {peer}, in {memory:.2f} of its memory{verdict}", flush=True
            )
    return all_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    on_cpu = [name for name in TARGETS if name != "gpu"]
    parser.add_argument("workloads", nargs="*", default=on_cpu, help=f"of {', '.join(TARGETS)}; by default all but gpu")
    about = "of ddp, fsdp2, deepspeed:STAGE and runtime:STAGE[:cpu|nvme]; by default those that the targets compare"
    parser.add_argument("--engines", nargs="+", help=about)
    parser.add_argument("--rounds", type=int, default=1, help="run the engines in turn this often, and take medians")
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in TARGETS]:
        parser.error(f"there is no workload {unknown[0]}. Choose from {', '.join(TARGETS)}.")
    verdicts = []
    for workload in args.workloads:
        compared = [engine for target in TARGETS[workload] for engine in (target.peer, target.ours)]
        verdicts.append(report(workload, measure(workload, args.engines or compared, args.rounds)))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
