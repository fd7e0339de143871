"""The server's life: listen, load the model, serve, drain."""

import gc
import ipaddress
import logging
import signal
import sys
import threading
from contextlib import ExitStack, suppress

from ..core.system import require_posix
from ..jobs.data_dir import holding
from .admin import Admin
from .app import create_app
from .gateway import Gateway
from .http_thread import HttpThread, listen, url_of

logger = logging.getLogger(__name__)

SWITCH_SECONDS = 0.001  # the event loop and the engine need the GIL often and briefly
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_WAKE_SECONDS = 0.1  # a signal that reaches another thread does not end this one's wait
_LAST_WORDS_SECONDS = 2  # to tell the callers that the drain left behind


def run(gateway: Gateway, node_ip: str | None = None) -> None:
    """Returns after SIGTERM or Ctrl-C. HTTP has a thread of its own, so that it answers while this one loads.

    `node_ip` is where other machines of a cluster find this one.
    """
    require_posix("The server")
    with holding(gateway.settings.data_dir):
        _serve(gateway, node_ip)


def _serve(gateway: Gateway, node_ip: str | None) -> None:
    settings = gateway.settings
    _log_to_stderr()
    listener = listen(settings.host, settings.port)
    host, port = listener.getsockname()[:2]
    if settings.api_key is None and not ipaddress.ip_address(host).is_loopback:
        logger.warning("Listening beyond loopback with no LASTTOKEN_API_KEY: anyone who reaches the port can use it")
    admin = Admin(settings)
    http = HttpThread(create_app(gateway, admin), listener)
    sys.setswitchinterval(SWITCH_SECONDS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    # Callbacks run last first. A second signal cuts the drain short.
    with suppress(KeyboardInterrupt), ExitStack() as on_exit:
        http.start()
        on_exit.callback(http.drain, _LAST_WORDS_SECONDS)
        logger.info("Listening on %s; loading %s", url_of(host, port), settings.model)
        service = gateway.load()
        on_exit.callback(service.close)
        on_exit.callback(http.drain, settings.drain_seconds)
        gc.freeze()  # a full collection over torch's and transformers' objects would pause every thread
        stop_asked = _note_next_signal()
        gateway.open(service)
        on_exit.callback(admin.stop)
        admin.start(url_of((node_ip or _LOOPBACK_OF[host]) if host in _LOOPBACK_OF else host, port))
        on_exit.callback(logger.info, "Stopping; accepted requests have %g s to finish", settings.drain_seconds)
        logger.info("The console is at %s/console", url_of(_LOOPBACK_OF.get(host, host), port))
        logger.info("Ready")
        while not (stop_asked.is_set() or http.ended.wait(_WAKE_SECONDS)):
            pass


def _note_next_signal() -> threading.Event:
    """An exception raised by a handler is lost if it lands in a finalizer, so only a second signal raises."""
    noted, numbers = threading.Event(), (signal.SIGTERM, signal.SIGINT)

    def note(*_: object) -> None:
        noted.set()
        for number in numbers:
            signal.signal(number, signal.default_int_handler)

    for number in numbers:
        signal.signal(number, note)
    return noted


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package = logging.getLogger(__name__.partition(".")[0])
    package.addHandler(handler)
    package.setLevel(logging.INFO)
    package.propagate = False
