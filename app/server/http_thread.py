"""The listening socket, and the thread that serves it."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..core.errors import InvalidInput
from .bodies import SLOWEST_BYTES_PER_SECOND

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they close first


def listen(host: str, port: int, check: Callable[[str], None] = lambda address: None) -> socket.socket:
    """`check` sees the address that `host` stands for, before the port opens."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        check(str(address[0]))
        bound = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise InvalidInput(f"Cannot listen on {host} port {port}: {reason}") from None
    # asyncio turns Nagle's delay off only for a socket that names its protocol.
    return socket.socket(family, kind, protocol, bound.detach())


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Connection(H11Protocol):
    """Drops a caller who stops reading a reply, or never finishes its headers. To the app, that caller has left."""

    patience: float
    _reading: asyncio.TimerHandle | None = None
    _greeting: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(float("inf"))

    def resume_writing(self) -> None:
        _cancel(self._reading)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._reading, self._greeting)
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        def check(before: object) -> None:
            if self.cycle is before:
                self.transport.close()

        _cancel(self._greeting)
        self._greeting = self.loop.call_later(_KEEP_ALIVE_SECONDS + self.patience, check, self.cycle)

    def _watch_reader(self, unsent_before: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent_before - unsent < SLOWEST_BYTES_PER_SECOND * self.patience:
            self.transport.abort()
        else:
            self._reading = self.loop.call_later(self.patience, self._watch_reader, unsent)


def _cancel(*timers: asyncio.TimerHandle | None) -> None:
    for timer in filter(None, timers):
        timer.cancel()


class HttpThread(threading.Thread):
    def __init__(self, app: FastAPI, listener: socket.socket) -> None:
        super().__init__(name="http", daemon=True)
        self.ended = threading.Event()
        self._listener = listener
        config = uvicorn.Config(
            app,
            # Named, since uvicorn would take others when an extra happens to install them.
            loop="asyncio",
            http=type("Connection", (_Connection,), {"patience": app.state.gateway.settings.body_timeout_seconds}),
            ws="none",
            log_level="warning",
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server = uvicorn.Server(config)

    def run(self) -> None:
        try:
            self._server.run([self._listener])
        finally:
            self.ended.set()

    def drain(self, seconds: float) -> None:
        """Takes no new connection, and waits for the open ones."""
        self._server.should_exit = True
        self.ended.wait(seconds)
