"""The process that has the model. It answers one call per connection, and ends when the host does."""

import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any

from ...core import errors
from .handler import SOCKET

_BACKLOG = 128


def main(lifeline: Connection, folder: Path) -> None:
    path, settings = lifeline.recv()
    threading.Thread(target=_end_with_the_host, args=(lifeline, folder), daemon=True).start()
    try:
        from ..endpoint import EndpointHandler

        handler = EndpointHandler(path, **settings)
        (folder / SOCKET).unlink(missing_ok=True)
        listener = Listener(str(folder / SOCKET), backlog=_BACKLOG)
    except Exception as error:
        lifeline.send(_failure(error, errors.LoadFailed))
        os._exit(1)
    lifeline.send((None, None))
    while True:
        threading.Thread(target=_answer, args=(listener.accept(), handler), daemon=True).start()


def _answer(connection: Connection, handler: Callable[[Any], Any]) -> None:
    with connection, suppress(OSError):
        try:
            connection.send((None, handler(connection.recv())))
        except Exception as error:
            connection.send(_failure(error, errors.LasttokenError))


def _failure(error: Exception, unexpected: type[Exception]) -> tuple[str, tuple[str, str | None]]:
    """By name and text, since the host cannot unpickle an error of a library that it lacks."""
    if isinstance(error, errors.LasttokenError):
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return kind.__name__, (Exception.__str__(error), error.field)
    traceback.print_tb(error.__traceback__)
    return unexpected.__name__, (f"{type(error).__name__}: {error}", None)


def _end_with_the_host(lifeline: Connection, folder: Path) -> None:
    """A host that is ended by a signal cleans nothing up."""
    lifeline.poll(None)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), Path(sys.argv[2]))
