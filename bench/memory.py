"""Peak resident memory of a process and its descendants, on Linux."""

import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

_SAMPLE_SECONDS = 0.25


def own_peak_rss(pid: int) -> int:
    """The kernel's high-water mark in bytes, so that no spike is missed; 0 for a process that has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def peak_rss(pid: int) -> int:
    """The sum of the peaks of a process and its living descendants, in bytes."""
    try:
        descendants = psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return 0
    return own_peak_rss(pid) + sum(own_peak_rss(child.pid) for child in descendants)


class PeakRss:
    """Follows a tree whose workers come and go: `with PeakRss(pid) as peak: ...`, then `peak.bytes`."""

    def __init__(self, pid: int) -> None:
        self.bytes = 0
        self._pid = pid
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _follow(self) -> None:
        stopped = False
        while not stopped:
            stopped = self._stop.wait(_SAMPLE_SECONDS)
            self.bytes = max(self.bytes, peak_rss(self._pid))
