"""The server's life: listen, load the model, serve, drain."""

import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress

import uvicorn

from ..errors import InvalidInput
from ..settings import Settings
from .app import create_app
from .gateway import Gateway

logger = logging.getLogger(__name__)

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep theirs, so that they close first
_LAST_WORDS_SECONDS = 2


def run(settings: Settings) -> None:
    """Returns after SIGTERM or Ctrl-C. HTTP has a thread of its own, so that it answers while this one loads."""
    _log_to_stderr()
    listener = _listen(settings)
    gateway = Gateway(settings)
    http = _HttpThread(create_app(gateway), listener)
    sys.setswitchinterval(0.001)  # the event loop and the engine need the GIL often and briefly
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    # Callbacks run last first. A second signal cuts the drain short.
    with suppress(KeyboardInterrupt), ExitStack() as on_exit:
        http.start()
        on_exit.callback(http.drain, _LAST_WORDS_SECONDS)
        logger.info("Listening on %s; loading %s", _url(*listener.getsockname()[:2]), settings.model)
        from ..service import Service

        service = Service(settings)
        on_exit.callback(service.close)
        on_exit.callback(http.drain, settings.drain_seconds)
        gc.freeze()  # a full collection over torch's and transformers' objects would pause every thread
        gateway.open(service)
        on_exit.callback(logger.info, "Stopping; accepted requests have %g s to finish", settings.drain_seconds)
        logger.info("Ready")
        http.ended.wait()


class _HttpThread(threading.Thread):
    def __init__(self, app: object, listener: socket.socket) -> None:
        super().__init__(name="http", daemon=True)
        self.ended = threading.Event()
        self._listener = listener
        self._server = uvicorn.Server(
            uvicorn.Config(
                app,  # type: ignore[arg-type]
                log_level="warning",
                access_log=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                ws="none",
            )
        )

    def run(self) -> None:
        try:
            self._server.run([self._listener])
        finally:
            self.ended.set()

    def drain(self, seconds: float) -> None:
        """Takes no new connection, and waits for the open ones."""
        self._server.should_exit = True
        self.ended.wait(seconds)


def _listen(settings: Settings) -> socket.socket:
    try:
        family, _, protocol, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        bound = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise InvalidInput(f"Cannot listen on {settings.host} port {settings.port}: {reason}") from None
    if settings.api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
        logger.warning(
            "Listening beyond loopback with no LASTTOKEN_API_KEY: whoever reaches the port can use the model"
        )
    # asyncio turns Nagle's delay off only for a socket that names its protocol.
    return socket.socket(family, socket.SOCK_STREAM, protocol, bound.detach())


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package = logging.getLogger(__name__.partition(".")[0])
    package.addHandler(handler)
    package.setLevel(logging.INFO)
    package.propagate = False
