"""Runs one part in a fresh process, so that its memory is its own and its crash or hang costs only itself."""

import multiprocessing
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from .plan import CannotRun, Record, failure

Records = Generator[Record, str | None, None]
Part = Callable[[], Records]


def run_isolated(part: Part, patience: float, deadline: float) -> Records:
    """The part rests until its next record is asked for, and receives what is sent to this generator.

    Gives up after `patience` seconds with no result, or at `deadline` on the monotonic clock.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_send_records, args=(part, theirs))
    process.start()
    theirs.close()
    try:
        while (left := deadline - time.monotonic()) > 0 and ours.poll(min(patience, left)):
            if (record := ours.recv()) is None:
                return
            ours.send((yield record))
        yield failure(CannotRun(f"no result for {patience:g} s" if left > patience else "the time limit was reached"))
    except (EOFError, ConnectionError):
        process.join()
        yield failure(CannotRun(f"its process died with exit code {process.exitcode}"))
    finally:
        with suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
        process.kill()
        process.join()
        ours.close()


def _send_records(part: Part, connection: Connection) -> None:
    try:
        records, message = part(), None
        while True:
            connection.send(records.send(message))
            message = connection.recv()
    except StopIteration:
        pass
    except Exception as error:
        connection.send(failure(error))
        connection.recv()
    connection.send(None)
