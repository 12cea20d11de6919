"""Reading from SeaweedFS behind a proxy that adds 30 ms to each request, beside rclone; and roots of many steps.

    python -m benchmarks.storage [--megabytes N] [--ranks N ...] [--steps N] [--rounds N] [--only PART ...]

Needs weed and rclone on the PATH, and FUSE for the mount. Exits with status 1 if a target is missed.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import ckptsvc
from ckptsvc.jobs.batch import Batch
from ckptsvc.jobs.watch import Watch
from ckptsvc.options import ExportOptions
from tests.support.at_scale import Model, write_deepspeed
from tests.support.processes import eventually, serving

from . import measure
from .slow_s3 import BUCKET, SlowS3, slow_s3

PARTS = ("bucket", "disk", "mount", "look", "steps", "restart")
LAYERS = 12


def llama(megabytes: int) -> Model:
    """The shapes of a Llama whose fp32 weights and Adam state take about this much."""
    width = 8 * round((megabytes * 1e6 / 12 / (12 * LAYERS + 16)) ** 0.5 / 8)
    shapes = {"model.embed_tokens.weight": (16 * width, width)}
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        shapes |= {f"{layer}.self_attn.{name}_proj.weight": (width, width) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj.weight": (width * 8 // 3, width) for name in ("gate", "up", "down")}
        shapes |= {f"{layer}.{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
    return Model(shapes)


def convert(source: str | Path, out: Path) -> measure.Command:
    return [*measure.CKPTSVC, "convert", source, out, "--optimizer", "--no-fsync"]


def from_bucket(s3: SlowS3, run: Path, scratch: Path, rounds: int) -> list[bool]:
    url = f"s3://{BUCKET}/{run.name}"
    commands = {
        "rclone copy": lambda out: ["rclone", "-q", "copy", f"s3:{BUCKET}/{run.name}", out],
        "convert --optimizer": lambda out: convert(url, out),
        "verify": lambda _: [*measure.CKPTSVC, "verify", url],
    }
    results = measure.compare(commands, scratch, rounds)
    measure.print_figures(f"{run.name}, from a bucket", results)
    peer = results.pop("rclone copy").seconds
    met = [measure.judge(f"{name} over rclone", ours.seconds / peer, at_most=1.2) for name, ours in results.items()]
    sizes = [path.stat().st_size for path in run.rglob("*") if path.is_file()]
    bound = len(sizes) + sum(sizes) / (8 << 20)
    calls = {
        "convert": lambda: ckptsvc.convert(url, scratch / "out", optimizer=True, fsync=False),
        "verify": lambda: ckptsvc.verify(url),
    }
    for name, call in calls.items():
        s3.requests.value = 0
        call()
        claim = f"{name}'s {s3.requests.value:,} requests over files + bytes / 8 MiB"
        met.append(measure.judge(claim, s3.requests.value / bound, at_most=4))
    shutil.rmtree(scratch / "out")
    return met


def through_a_restart(s3: SlowS3, scratch: Path) -> None:
    """From bucket to bucket. It raises unless the export arrives, with the bytes of a local one."""
    write_deepspeed(run := scratch / "restart", llama(200), 3, 4)
    url, outage = s3.upload(run, run.name), threading.Thread(target=s3.restart, args=(3,))

    def restart_on_the_way(done: int, total: int) -> None:
        if done > total / 3 and outage.ident is None:
            outage.start()

    began = time.perf_counter()
    ckptsvc.convert(url, f"{url}-export", optimizer=True, progress=restart_on_the_way)
    seconds = time.perf_counter() - began
    outage.join()
    ckptsvc.convert(run, run / "export", optimizer=True, fsync=False)
    s3.rclone("check", "--download", run / "export", f"s3:{url[5:]}-export").check_returncode()
    shutil.rmtree(run)
    print(f"\nA conversion during which the server was killed for 3 s is complete and correct after {seconds:.0f} s")


def on_disk(run: Path, scratch: Path) -> bool:
    sizes, preadv = [], os.preadv
    with mock.patch.object(os, "preadv", lambda *given: sizes.append(size := preadv(*given)) or size):
        ckptsvc.open(run)
        opening = len(sizes)
        ckptsvc.convert(run, scratch / "out", optimizer=True, fsync=False)
    shutil.rmtree(scratch / "out")
    data = sizes[2 * opening :]
    print(f"\n{run.name}, on a disk: {opening:,} reads to open it, and {len(data):,} of data")
    print(f"  share of the bytes in reads of 1 MiB or more: {sum(n for n in data if n >= 2**20) / sum(data):.0%}")
    return measure.judge("their median in MiB", statistics.median(data) / 2**20, at_least=1)


@contextlib.contextmanager
def mounted(folder: Path) -> Iterator[Path]:
    """A new mount each time, so that the kernel has cached nothing."""
    folder.mkdir(exist_ok=True)
    with subprocess.Popen(["rclone", "-q", "mount", "--read-only", f"s3:{BUCKET}", folder]) as rclone:
        try:
            eventually(lambda: os.path.ismount(folder) or rclone.poll() is not None)
            if not os.path.ismount(folder):
                sys.exit("This machine does not allow FUSE mounts. Leave that part out with --only.")
            yield folder
        finally:
            rclone.terminate()


def from_mount(run: Path, scratch: Path) -> bool:
    results = {}
    for name, command in {"cp -r": lambda *paths: ["cp", "-r", *paths], "convert --optimizer": convert}.items():
        with mounted(scratch / "mount") as folder:
            results[name] = measure.run_once(command(folder / run.name, scratch / "out"))
        shutil.rmtree(scratch / "out")
    measure.print_figures(f"{run.name}, from an rclone mount", results)
    peer, ours = results.values()
    return measure.judge("convert over cp", ours.seconds / peer.seconds, at_most=2)


def many_steps(root: Path, count: int) -> Path:
    """Laid out as the Trainer does."""
    write_deepspeed(saved := root.with_suffix(".saved"), Model({"a": (4, 4), "b": (3,)}), 3, 2)
    [step] = saved.glob("global_step*")
    for folder in (root / f"checkpoint-{number}" for number in range(count)):
        shutil.copytree(step, folder / step.name, copy_function=os.link)
        shutil.copy(saved / "latest", folder)
        (folder / "config.json").write_text('{"model_type": "llama"}')
    return root


def one_look(s3: SlowS3, scratch: Path) -> bool:
    url = s3.upload(many_steps(scratch / "hundred", 100), "hundred")
    watch = Watch(Batch(url, str(scratch / "out"), ExportOptions()))
    watch.poll()
    s3.requests.value, began = 0, time.perf_counter()
    found = len(watch.poll())
    print(f"\nOne look at a bucket finds {found} steps in {s3.requests.value} requests")
    return measure.judge("seconds", time.perf_counter() - began, at_most=1)


def large_root(count: int, scratch: Path, idle_seconds: float = 20) -> list[bool]:
    root = many_steps(scratch / "large", count)
    print(f"\nA root of {count:,} steps")
    with serving(root) as server:
        began = time.perf_counter()
        assert server.get("/v1/checkpoints").json()["items"]
        met = [measure.judge("seconds for the first page", time.perf_counter() - began, at_most=2)]
    command = [*measure.CKPTSVC, "batch", root, scratch / "watched", "--watch", "--no-fsync"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as batch:
        try:
            eventually(lambda: any((scratch / "watched").glob("*/*/model.safetensors")))
            seconds = time.perf_counter() - began
        finally:
            batch.terminate()  # a shell makes its background jobs ignore SIGINT
    met.append(measure.judge("seconds until a watch's first export", seconds, at_most=2))
    watch, handled = Watch(Batch(str(root), str(scratch / "out"), ExportOptions())), 0
    while handled < count:
        handled += len(watch.poll())
    began, processor = time.perf_counter(), time.process_time()
    while time.perf_counter() < began + idle_seconds:
        time.sleep(2)
        assert not watch.poll()
    share = (time.process_time() - processor) / (time.perf_counter() - began)
    return [*met, measure.judge("percent of a core for an idle watch", 100 * share, at_most=5)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=290, help="the size of each stage 3 checkpoint")
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 64])
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    parts, met = set(args.only), []
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if "steps" in parts:
            met += large_root(args.steps, scratch)
        if parts & {"bucket", "mount", "look", "restart"}:
            s3 = stack.enter_context(slow_s3(scratch / "seaweedfs"))
            inherited = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RCLONE_"))}
            stack.enter_context(mock.patch.dict(os.environ, inherited | s3.environment(s3.delayed), clear=True))
        if "look" in parts:
            met.append(one_look(s3, scratch))
        for ranks in args.ranks if parts & {"bucket", "disk", "mount"} else ():
            write_deepspeed(run := scratch / f"{ranks}-ranks", llama(args.megabytes), 3, ranks)
            if "disk" in parts:
                met.append(on_disk(run, scratch))
            if parts & {"bucket", "mount"}:
                s3.upload(run, run.name)
            if "bucket" in parts:
                met += from_bucket(s3, run, scratch, args.rounds)
            if "mount" in parts:
                met.append(from_mount(run, scratch))
            shutil.rmtree(run)
        if "restart" in parts:
            through_a_restart(s3, scratch)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
