"""The command line and the server, as real processes."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).parent.parent.parent
COMMAND = [sys.executable, "-m", "ckptsvc"]


def _start(before):
    return [sys.executable, "-c", f"{before}\nfrom ckptsvc.cli import main\nmain()"] if before else COMMAND


def run_command(*words, before=None, **options):
    """`before` is Python that runs first in the new process, such as a call that lowers a resource limit."""
    command = [*_start(before), *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False, **options)


@contextlib.contextmanager
def serving(*words, env=None, log=subprocess.DEVNULL, before=None, port=0):
    """Yields a client, whose `process` is the server. Without --data-dir, its jobs go to a temporary folder."""
    command = [*_start(before), "serve", *map(str, words), "--port", str(port)]
    with tempfile.TemporaryDirectory() as state:
        env = os.environ | {"XDG_STATE_HOME": state} | (env or {})
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, cwd=ROOT, env=env) as process:
            try:
                url = process.stdout.readline().split()[-1]
                with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                    client.process = process
                    yield client
            finally:
                process.terminate()


def eventually(condition, seconds=60):
    """The first true value of `condition`. The limit is far off, so that a loaded machine fails no test."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def bytes_read(pid=None):
    """What the process has read so far, from files and sockets alike. Linux only."""
    return int(Path(f"/proc/{pid or os.getpid()}/io").read_text().split()[1])
