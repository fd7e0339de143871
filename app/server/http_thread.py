"""The listening socket, and the thread that serves it."""

import os
import socket
import threading

import uvicorn
from fastapi import FastAPI

from ..core.errors import InvalidInput

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they close first


def listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise InvalidInput(f"Cannot listen on {host} port {port}: {reason}") from None
    # asyncio turns Nagle's delay off only for a socket that names its protocol.
    return socket.socket(family, kind, protocol, bound.detach())


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpThread(threading.Thread):
    def __init__(self, app: FastAPI, listener: socket.socket) -> None:
        super().__init__(name="http", daemon=True)
        self.ended = threading.Event()
        self._listener = listener
        config = uvicorn.Config(
            app,
            # Named, since uvicorn would take others when an extra happens to install them.
            loop="asyncio",
            http="h11",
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
