"""The server's life: listen, load the model, serve, drain."""

import faulthandler
import gc
import logging
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ..core.system import require_posix
from ..jobs.data_dir import holding
from .admin import Admin
from .app import create_app
from .gateway import Gateway
from .http_thread import HttpThread, listen, url_of
from .keys import check_exposure

logger = logging.getLogger(__name__)

SWITCH_SECONDS = 0.001  # the event loop and the engine need the GIL often and briefly
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_WAKE_SECONDS = 0.1  # a signal that reaches another thread does not end this one's wait
_LAST_WORDS_SECONDS = 2  # to tell the callers that the drain left behind
_STOPPING_SECONDS = 20  # beyond the drain, for the job, the engine and a cluster to stop


def run(gateway: Gateway, node_ip: str | None = None, on_loaded: Callable[[], None] = lambda: None) -> None:
    """Returns after SIGTERM or Ctrl-C. HTTP has a thread of its own, so that it answers while this one loads.

    `node_ip` is where other machines of a cluster find this one.
    """
    require_posix("The server")
    with holding(gateway.settings.data_dir):
        _serve(gateway, node_ip, on_loaded)


def _serve(gateway: Gateway, node_ip: str | None, on_loaded: Callable[[], None]) -> None:
    settings = gateway.settings
    _log_to_stderr()
    listener = listen(settings.host, settings.port, lambda address: check_exposure(address, settings))
    host, port = listener.getsockname()[:2]
    admin = Admin(settings)
    http = HttpThread(create_app(gateway, admin), listener)
    sys.setswitchinterval(SWITCH_SECONDS)
    signals = _Signals(settings.drain_seconds + _STOPPING_SECONDS)

    # Callbacks run last first. A second signal cuts the drain short.
    with suppress(KeyboardInterrupt), ExitStack() as on_exit:
        http.start()
        on_exit.callback(http.drain, _LAST_WORDS_SECONDS)
        logger.info("Listening on %s; loading %s", url_of(host, port), settings.model)
        service = gateway.load()
        on_exit.callback(service.close)
        on_exit.callback(http.drain, settings.drain_seconds)
        on_loaded()
        gc.freeze()  # a full collection over torch's and transformers' objects would pause every thread
        signals.interrupt = False
        gateway.open(service)
        on_exit.callback(admin.stop)
        admin.start(url_of((node_ip or _LOOPBACK_OF[host]) if host in _LOOPBACK_OF else host, port))
        on_exit.callback(logger.info, "Stopping; accepted requests have %g s to finish", settings.drain_seconds)
        logger.info("The console is at %s/console", url_of(_LOOPBACK_OF.get(host, host), port))
        logger.info("Ready")
        while not (signals.stop_asked or http.ended.wait(_WAKE_SECONDS)):
            pass


class _Signals:
    """An exception raised by a handler is lost if it lands in a finalizer, so each signal is noted too."""

    def __init__(self, seconds_to_stop: float) -> None:
        self.stop_asked = False
        self.interrupt = True
        self._seconds_to_stop = min(seconds_to_stop, threading.TIMEOUT_MAX / 2)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._hear)

    def _hear(self, *_: object) -> None:
        # This timer needs no GIL, so it ends the process whatever a thread is stuck in, and logs where that is.
        seconds = _STOPPING_SECONDS if self.interrupt else self._seconds_to_stop
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)
        self.stop_asked, interrupt, self.interrupt = True, self.interrupt, True
        if interrupt:
            raise KeyboardInterrupt


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package = logging.getLogger(__name__.partition(".")[0])
    package.addHandler(handler)
    package.setLevel(logging.INFO)
    package.propagate = False
