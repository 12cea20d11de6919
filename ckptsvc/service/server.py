"""Listening on a port, until a signal says to stop."""

from __future__ import annotations

import contextlib
import ipaddress
import logging
import resource
import signal
import socket
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

from ..errors import CkptsvcError, UsageError
from .app import create_app
from .settings import Settings

_SHUTDOWN_SECONDS = 5
_OPEN_FILES = 8192


def run(settings: Settings) -> None:
    with _listening(settings) as listener:
        serve(create_app(settings), listener)


def serve(app: FastAPI, listener: socket.socket) -> None:
    """On SIGTERM or Ctrl-C, running requests get a few seconds to end, and running jobs go back to the queue."""
    _raise_open_file_limit()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    address, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped, which a service manager would take for a failure.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    print(f"Serving on http://{f'[{address}]' if ':' in address else address}:{port}", flush=True)
    server.run([listener])


def require_protection(settings: Settings, address: str) -> None:
    if not (ipaddress.ip_address(address).is_loopback or settings.has_tokens or settings.allow_unauthenticated):
        raise UsageError(
            f"On {settings.host}, anyone who can reach this machine could read the checkpoints and start jobs. Set "
            "CKPTSVC_TOKEN, or pass --allow-unauthenticated if the network is trusted.",
            "token_required",
        )


@contextlib.contextmanager
def _listening(settings: Settings) -> Iterator[socket.socket]:
    with contextlib.ExitStack() as stack:
        try:
            found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = found[0]
            require_protection(settings, str(address[0]))
            # asyncio sets TCP_NODELAY only if the socket's protocol is given.
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # the kernel drops a client that stops reading
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, settings.stall_timeout * 1000)
            listener.bind(address)
            listener.listen()
        except (OSError, UnicodeError) as error:
            raise CkptsvcError(
                f"Cannot listen on {settings.host}:{settings.port}: {getattr(error, 'strerror', error)}. Choose "
                "another --host or --port.",
                "cannot_listen",
            ) from None
        yield listener


def _raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
