"""Whether two formulas are equal, by math-verify.

It runs in a process of its own, which is killed at a deadline. Its own timeouts need the main thread, and cannot
stop one long operation, such as 9^{9^{9^9}}.
"""

import atexit
import json
import logging
import select
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

SECONDS = 3
_SECONDS_TO_START = 120
_MEMORY_BYTES = 2**31
_LONGEST = 2000


class _Process:
    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._end)

    def compare(self, reference: str, answer: str) -> bool | None:
        with self._lock:
            try:
                child = self._child = self._child or self._start()
                assert child.stdin
                child.stdin.write(json.dumps([reference, answer]).encode() + b"\n")
                return json.loads(_line(child, SECONDS))
            except BaseException as error:
                self._end()  # or its late reply would be taken for the next one's
                if isinstance(error, BrokenPipeError | json.JSONDecodeError):
                    return None
                raise

    def _start(self) -> subprocess.Popen[bytes]:
        # -P keeps this folder off its path, where numbers.py would hide the standard library's.
        command = [sys.executable, "-P", __file__]
        self._child = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not _line(self._child, _SECONDS_TO_START):
            raise RuntimeError("The process that compares formulas did not start. Is math-verify installed?")
        return self._child

    def _end(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            child.communicate()


def _line(child: subprocess.Popen[bytes], seconds: float) -> bytes:
    assert child.stdout
    ready = select.poll()
    ready.register(child.stdout, select.POLLIN)
    return child.stdout.readline() if ready.poll(seconds * 1000) else b""


_process = _Process()


@lru_cache(4096)
def equal(reference: str, answer: str) -> bool | None:
    """`reference` is LaTeX, and `answer` text with formulas in `$` or `\\boxed`. None if it took too long."""
    return _process.compare(reference, answer) if len(reference) + len(answer) <= _LONGEST else None


def _serve() -> None:
    import resource
    import signal

    from math_verify import parse, verify

    def compare(reference: str, answer: str) -> bool:
        gold, given = (parse(text, parsing_timeout=None) for text in (f"\\boxed{{{reference}}}", answer))
        return bool(verify(gold, given, timeout_seconds=None))

    logging.disable()
    compare(r"\frac{1}{2}(x+1)", r"$0.5x+\sqrt{1/4}$")  # the first builds the parser's tables
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print(flush=True)
    for line in sys.stdin:
        signal.alarm(10 * SECONDS)  # ends it if its parent has died
        print(json.dumps(compare(*json.loads(line))), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
