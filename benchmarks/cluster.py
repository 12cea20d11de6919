"""A conversion from bucket to bucket by one Dask worker and by two, each behind a link of capped bandwidth.

    python -m benchmarks.cluster [--rounds N] [--cap MB_PER_SECOND] [--tiny]

The source is a synthetic 240 MB stage 3 checkpoint of four ranks in SeaweedFS, and the output has its optimizer state
too. The time is that of the whole call, with opening and publishing. Exits with status 1 if the target is missed.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import distributed

import ckptsvc
from tests.support.buckets import without_cloud_settings
from tests.support.processes import eventually
from tests.support.synthetic import write_run

from . import measure
from .slow_s3 import HOST, slow_s3

TENSORS, ELEMENTS = 16, 1_250_000
LOOPBACK = ["--host", HOST, "--no-dashboard", "--dashboard-address", f"{HOST}:0"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=1, help="timed runs with each number of workers")
    parser.add_argument("--cap", type=float, default=10, help="MB/s for each worker, in each direction")
    parser.add_argument("--tiny", action="store_true", help="use a tiny model, to test this script")
    given = parser.parse_args()
    elements = 1000 if given.tiny else ELEMENTS
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_run(folder / "run", [{f"w{n}": (elements,) for n in range(TENSORS)}], 4, 3)
        s3 = stack.enter_context(slow_s3(folder / "weed"))
        environment = without_cloud_settings(s3.direct) | s3.environment(s3.direct)
        os.environ.clear()
        os.environ.update(environment, DASK_TEMPORARY_DIRECTORY=str(folder))
        source, meeting = s3.upload(folder / "run", "run"), folder / "scheduler.json"
        port = int(s3.direct.rpartition(":")[2])
        links = [stack.enter_context(_capped_link(port, given.cap * 1e6)) for _ in range(2)]
        stack.enter_context(_dask(meeting, "scheduler", "--port", "0"))
        text = eventually(lambda: meeting.exists() and meeting.read_text().endswith("}") and meeting.read_text())
        address = json.loads(text)["address"]
        client = stack.enter_context(distributed.Client(address, set_as_default=False))
        options = {"scheduler": address, "optimizer": True, "max_shard_size": 8 * elements}
        speeds = []
        for workers, link in enumerate(links, 1):
            stack.enter_context(_dask(meeting, "worker", "--no-nanny", "--nthreads", "4", AWS_ENDPOINT_URL=link))
            client.wait_for_workers(workers, timeout=120)
            ckptsvc.convert(source, f"{source}-warm-up-{workers}", **options, include="w[01]")
            times = []
            for turn in range(given.rounds):
                began = time.perf_counter()
                size = ckptsvc.convert(source, f"{source}-{workers}-{turn}", **options).size
                times.append(time.perf_counter() - began)
            speeds.append(size / statistics.median(times) / 1e6)
            print(f"  {workers} x {given.cap:g} MB/s: {statistics.median(times):.1f} s, {speeds[-1]:.1f} MB/s")
        s3.rclone("check", *(f"s3:{source[5:]}-{workers}-0" for workers in (1, 2)), "--download").check_returncode()
    met = measure.judge("two workers' throughput over one's", speeds[1] / speeds[0], at_least=1.7)
    sys.exit(not (met or given.tiny))


@contextlib.contextmanager
def _dask(meeting: Path, *words: str, **variables: str) -> Iterator[None]:
    command = [sys.executable, "-m", "dask", *words, *LOOPBACK, "--scheduler-file", str(meeting)]
    with subprocess.Popen(command, env=os.environ | variables, cwd=measure.ROOT, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def _capped_link(port: int, bytes_per_second: float) -> Iterator[str]:
    """A proxy whose connections share one bandwidth up and one down, as those of a machine do."""
    with socket.create_server((HOST, 0), backlog=1024) as listener:
        process = multiprocessing.get_context("fork").Process(target=_proxy, args=(listener, port, bytes_per_second))
        process.start()
        try:
            yield f"http://{HOST}:{listener.getsockname()[1]}"
        finally:
            process.kill()


def _proxy(listener: socket.socket, port: int, bytes_per_second: float) -> None:
    free_at = {"up": 0.0, "down": 0.0}

    async def forward(source: asyncio.StreamReader, target: asyncio.StreamWriter, direction: str) -> None:
        with contextlib.suppress(OSError), contextlib.closing(target):
            while data := await source.read(64 << 10):
                # 10 ms of credit make up for sleeping too long.
                free_at[direction] = max(free_at[direction], time.monotonic() - 0.01) + len(data) / bytes_per_second
                await asyncio.sleep(free_at[direction] - time.monotonic())
                target.write(data)
                await target.drain()

    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(HOST, port)
        await asyncio.gather(forward(from_client, to_server, "up"), forward(from_server, to_client, "down"))

    async def serve() -> None:
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    asyncio.run(serve())


if __name__ == "__main__":
    main()
