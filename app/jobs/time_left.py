"""How fast a job goes, and when it will end."""

from collections import deque
from statistics import median

from .job import JobProgress

WINDOW_SECONDS = 10
LEAST_SECONDS = 5
LEAST_GUESSES = 4
SPREAD = 0.25


class Pace:
    """Work arrives in bursts, so a time left is given only while the latest guesses at the end agree."""

    def __init__(self) -> None:
        self._last = JobProgress()
        self._began = self._done_before = 0.0
        self._guesses: deque[tuple[float, float]] = deque()  # when each was made, and the end that it expects

    def advance(self, now: float, done: float, total: float | None, unit: str) -> JobProgress:
        if (unit, total) != (self._last.unit, self._last.total) or done < self._last.done:  # a new stage
            self._began, self._done_before = now, done
            self._guesses.clear()
        rate = (done - self._done_before) / (now - self._began) if done > self._done_before and now > self._began else 0
        left = self._steady(now, max(total - done, 0) / rate) if rate and total is not None else None
        self._last = JobProgress(done=done, total=total, unit=unit, rate=rate or None, seconds_left=left)
        return self._last

    def _steady(self, now: float, left: float) -> float | None:
        guesses = self._guesses
        if not guesses or now - guesses[-1][0] >= 1:
            guesses.append((now, now + left))
        while len(guesses) > LEAST_GUESSES and now - guesses[0][0] > WINDOW_SECONDS:
            guesses.popleft()
        ends = [end for _, end in guesses]
        if len(ends) < LEAST_GUESSES or now - guesses[0][0] < LEAST_SECONDS:
            return None
        return max(median(ends) - now, 0) if max(ends) - min(ends) <= max(SPREAD * left, 2) else None
