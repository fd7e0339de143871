"""A request's sequences."""

from collections import deque
from dataclasses import dataclass, field

from ..sequence import Sequence


@dataclass(eq=False)
class SequenceGroup:
    """Fairness is between groups, however many rows each brings."""

    bulk: bool
    waiting: deque[Sequence]
    running: list[Sequence] = field(default_factory=list)  # the first admitted first
    last_running: int = 0  # the step at which it arrived, or last had a row running
    last_prefill: int = -1
    # After a shared step has failed: how far each of its sequences there must get before it shares steps again.
    doubted: dict[Sequence, int] = field(default_factory=dict)
