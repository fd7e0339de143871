"""The sink for decisions. A request only joins a queue, and a thread does the writing."""

import logging
import threading
from collections import deque
from pathlib import Path

import numpy as np

from .traffic import DAY, RecordedAnswer, Traffic

MAX_WAITING, MAX_WAITING_BYTES = 20_000, 64 * 2**20
_BATCH_SECONDS, _TRIM_SECONDS = 0.05, 60
_log = logging.getLogger(__name__)


class Recorder:
    """With `keep` off, it keeps no text or state: only how many decisions each level had."""

    def __init__(self, data_dir: Path, keep: bool = False, max_mb: int = 1024, max_days: float = 30) -> None:
        self.dropped = 0
        """Records lost to a full queue or a failing disk."""
        self._traffic = Traffic(data_dir.absolute())
        self._limits = (max_mb * 2**20, max_days * DAY) if keep else None
        self._waiting: deque[RecordedAnswer] = deque()
        self._waiting_bytes = 0
        self._failing = False
        self._lock, self._wake, self._closed = threading.Lock(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._thread.start()

    def add(self, record: RecordedAnswer) -> None:
        if not (self._limits or record.digest):
            return
        size = _size(record)
        with self._lock:
            if len(self._waiting) >= MAX_WAITING or self._waiting_bytes + size > MAX_WAITING_BYTES:
                self.dropped += 1
                return
            self._waiting.append(record)
            self._waiting_bytes += size
        self._wake.set()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._thread.join(10)

    def _run(self) -> None:
        while not self._closed.is_set():
            self._wake.wait(_TRIM_SECONDS)
            self._closed.wait(_BATCH_SECONDS)
            self._wake.clear()
            self._flush()
        if self._waiting:
            self._flush()

    def _flush(self) -> None:
        with self._lock:
            records, self._waiting, self._waiting_bytes = self._waiting, deque(), 0
        kept = []
        for record in records if self._limits else ():
            try:
                kept.append(record.row())
            except (TypeError, ValueError):  # one that cannot be stored must not take the others with it
                self.dropped += 1
        try:
            if records or self._traffic.path.exists():
                self._traffic.write([each for each in records if each.digest], kept, self._limits)
            self._failing = False
        except Exception as error:
            self.dropped += len(records)
            if not self._failing:
                _log.warning("Decisions are not being recorded: %s", error)
            self._failing = True


def _size(record: RecordedAnswer) -> int:
    """Roughly."""
    texts = (record.input, record.answer, *(each.get("text") for each in record.candidates))
    return sum(len(str(text)) for text in texts) + sum(4 * np.size(each) for each in record.states.values())
