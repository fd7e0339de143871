"""What both schedulers share: each request's waiting and running sequences."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from .sequence import Sequence, Step


@dataclass(eq=False)
class Lane:
    """One request's sequences. Fairness is between lanes, however many rows each brings."""

    bulk: bool
    waiting: deque[Sequence]
    running: list[Sequence] = field(default_factory=list)  # oldest first
    last_prefill: int = -1

    @property
    def share(self) -> tuple[bool, int]:
        """The lane with the smallest share is admitted next."""
        return self.bulk, len(self.running)


class Scheduler(ABC):
    def __init__(self, max_tokens: int, max_rows: int, capacity_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.max_rows = max_rows
        self.capacity_tokens = capacity_tokens
        self.lanes: list[Lane] = []
        self.running: dict[Sequence, Lane] = {}
        self.cached_tokens = 0
        self.preemptions = 0

    def add(self, sequences: Iterable[Sequence], bulk: bool = False) -> Lane:
        lane = Lane(bulk, deque(sequences))
        self.lanes.append(lane)
        return lane

    def finish(self, sequence: Sequence) -> None:
        lane = self._stop(sequence)
        if not lane.running and not lane.waiting:
            self.lanes.remove(lane)

    def cancel(self, lane: Lane) -> None:
        if lane in self.lanes:
            for sequence in list(lane.running):
                self._stop(sequence)
            self.lanes.remove(lane)

    def preempt(self, sequence: Sequence) -> None:
        """Give up a sequence's memory. It keeps its tokens and results, and is recomputed later."""
        self._stop(sequence).waiting.appendleft(sequence)
        self.preemptions += 1

    def take_back(self, step: Step) -> None:
        """Undo a step that did not run to its end, so that nothing half written is ever read."""
        for chunk in reversed(step.chunks):
            self.preempt(chunk.sequence)
        self.forget_prefixes()

    @abstractmethod
    def schedule(self) -> Step:
        """The next step, never empty while there are lanes. The caller moves each `computed` on afterwards."""

    @abstractmethod
    def forget_prefixes(self) -> None: ...

    @property
    @abstractmethod
    def used_tokens(self) -> int: ...

    def _start(self, sequence: Sequence, lane: Lane) -> None:
        lane.waiting.remove(sequence)
        lane.running.append(sequence)
        self.running[sequence] = lane

    def _stop(self, sequence: Sequence) -> Lane:
        lane = self.running.pop(sequence)
        lane.running.remove(sequence)
        sequence.computed = 0
        return lane
