"""What both schedulers share: each request's waiting and running sequences."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..sequence import Sequence
from ..step import Step


@dataclass(eq=False)
class SequenceGroup:
    """One request's sequences. Fairness is between groups, however many rows each brings."""

    bulk: bool
    waiting: deque[Sequence]
    running: list[Sequence] = field(default_factory=list)  # oldest first
    last_prefill: int = -1

    @property
    def share(self) -> tuple[bool, int]:
        """The group with the smallest share is admitted next."""
        return self.bulk, len(self.running)


class Scheduler(ABC):
    def __init__(self, max_tokens: int, max_rows: int, capacity_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.max_rows = max_rows
        self.capacity_tokens = capacity_tokens
        self.groups: list[SequenceGroup] = []
        self.running: dict[Sequence, SequenceGroup] = {}
        self.cached_tokens = 0
        self.preemptions = 0

    def add(self, sequences: Iterable[Sequence], bulk: bool = False) -> SequenceGroup:
        group = SequenceGroup(bulk, deque(sequences))
        self.groups.append(group)
        return group

    def add_forks(self, origin: Sequence, twins: list[Sequence]) -> None:
        self.running[origin].waiting.extendleft(reversed(twins))

    def finish(self, sequence: Sequence, group: SequenceGroup) -> None:
        if sequence in self.running:
            self._stop(sequence)
        else:
            group.waiting.remove(sequence)

    def remove(self, group: SequenceGroup) -> None:
        for sequence in list(group.running):
            self._stop(sequence)
        self.groups.remove(group)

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
        """The next step, never empty while there are groups. The caller moves each sequence on afterwards."""

    @abstractmethod
    def forget_prefixes(self) -> None: ...

    @property
    @abstractmethod
    def used_tokens(self) -> int: ...

    def _start(self, sequence: Sequence, group: SequenceGroup) -> None:
        group.waiting.remove(sequence)
        group.running.append(sequence)
        self.running[sequence] = group

    def _stop(self, sequence: Sequence) -> SequenceGroup:
        group = self.running.pop(sequence)
        group.running.remove(sequence)
        sequence.num_computed_tokens = 0
        return group
