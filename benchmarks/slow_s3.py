"""SeaweedFS on loopback, behind a proxy that delays each request and counts them."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

HOST = "127.0.0.1"
BUCKET = "bench"
_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) /\S* HTTP/1\.1\r\n")


class SlowS3(NamedTuple):
    direct: str
    delayed: str
    requests: Any  # its `value` counts those through the proxy
    restart: Callable[[float], None]  # kills the server, and starts it again after this many seconds

    def environment(self, endpoint: str) -> dict[str, str]:
        """For ckptsvc, and for rclone as the remote `s3:`."""
        keys = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "REGION": "us-east-1"}
        remote = keys | {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ENDPOINT": endpoint}
        return {
            **{f"AWS_{name}": value for name, value in (keys | {"ENDPOINT_URL": endpoint}).items()},
            **{f"RCLONE_CONFIG_S3_{name}": value for name, value in remote.items()},
            "RCLONE_CONFIG": os.devnull,
        }

    def rclone(self, *words: str | Path) -> subprocess.CompletedProcess[bytes]:
        """Without the delay."""
        environment = {"PATH": os.environ["PATH"], **self.environment(self.direct)}
        return subprocess.run(["rclone", "-q", *words], env=environment, capture_output=True)

    def upload(self, folder: Path, name: str) -> str:
        self.rclone("copy", "--transfers=8", folder, f"s3:{BUCKET}/{name}").check_returncode()
        return f"s3://{BUCKET}/{name}"


@contextlib.contextmanager
def slow_s3(folder: Path, delay: float = 0.03) -> Iterator[SlowS3]:
    if not (shutil.which("weed") and shutil.which("rclone")):
        sys.exit("This needs weed and rclone on the PATH. conda-forge has them as seaweedfs and rclone.")
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with contextlib.ExitStack() as held:
        ports = {name: held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for name in names}
    identity = {"name": "bench", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-s3", "-s3.config=s3.json", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=100", "-master.volumeSizeLimitMB=4096"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))

        def start() -> subprocess.Popen[bytes]:
            started = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
            stack.callback(started.kill)
            return started

        def restart(seconds: float) -> None:
            nonlocal server
            server.kill()
            time.sleep(seconds)
            server = start()

        server = start()
        listener = stack.enter_context(socket.create_server((HOST, 0), backlog=1024))
        requests = multiprocessing.RawValue("q")
        proxy = multiprocessing.Process(target=_proxy, args=(listener, ports["s3.port"], delay, requests))
        proxy.start()
        stack.callback(proxy.kill)
        direct, delayed = (f"http://{HOST}:{port}" for port in (ports["s3.port"], listener.getsockname()[1]))
        s3 = SlowS3(direct, delayed, requests, restart)
        deadline = time.monotonic() + 120
        while s3.rclone("mkdir", "--retries=1", "--low-level-retries=1", f"s3:{BUCKET}").returncode:
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-3000:]}")
            time.sleep(0.5)
        yield s3


def _proxy(listener: socket.socket, port: int, delay: float, requests: Any) -> None:
    async def forward(source: socket.socket, target: socket.socket, delays: bool) -> None:
        loop, buffer = asyncio.get_running_loop(), memoryview(bytearray(4096 if delays else 1 << 20))
        with contextlib.suppress(OSError):
            while size := await loop.sock_recv_into(source, buffer):
                if delays and _REQUEST.match(buffer[:size]):  # a client sends one only after the last answer
                    requests.value += 1
                    await asyncio.sleep(delay)
                await loop.sock_sendall(target, buffer[:size])
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    async def connect(client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, socket.create_connection((HOST, port)) as server:
            for end in (client, server):
                end.setblocking(False)
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.gather(forward(client, server, True), forward(server, client, False))

    async def serve() -> None:
        listener.setblocking(False)
        async with asyncio.TaskGroup() as connections:
            while True:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
                connections.create_task(connect(client))

    asyncio.run(serve())
