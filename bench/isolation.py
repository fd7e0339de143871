"""Runs one part in a fresh process, so that its memory is its own and its crash or hang costs only itself."""

import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from .plan import CannotRun, Record, failure

Part = Callable[[], Iterable[Record]]


def run_isolated(part: Part, patience: float, deadline: float) -> Iterator[Record]:
    """Gives up after `patience` seconds with no result, or at `deadline` on the monotonic clock."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_records, args=(part, sender))
    process.start()
    sender.close()
    try:
        while (left := deadline - time.monotonic()) > 0 and receiver.poll(min(patience, left)):
            if (record := receiver.recv()) is None:
                return
            yield record
        yield failure(CannotRun(f"no result for {patience:g} s" if left > patience else "the time limit was reached"))
    except EOFError:
        process.join()
        yield failure(CannotRun(f"its process died with exit code {process.exitcode}"))
    finally:
        with suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
        process.kill()
        process.join()
        receiver.close()


def _send_records(part: Part, sender: Connection) -> None:
    try:
        for record in part():
            sender.send(record)
    except Exception as error:
        sender.send(failure(error))
    sender.send(None)
