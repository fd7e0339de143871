"""Runs a policy on stored answers, which needs no model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .arrays import Array
from .candidate import Candidate
from .decider import Decider, Decision
from .horizon import Trace, spent
from .policy import Policy

NEVER = -1.0  # the confidence of a question that no threshold answers


@dataclass(frozen=True)
class Episode:
    """A question's answers as a server would meet them: the greedy one first, if there is one."""

    candidates: list[Candidate]
    right: list[bool]
    group: str = ""  # questions of one group are not independent; with none, it stands alone
    traces: Sequence[Trace] = ()  # from a running head

    def taking(self, order: Sequence[int]) -> Self:
        candidates, right = [self.candidates[at] for at in order], [self.right[at] for at in order]
        traces = [self.traces[at] for at in order] if self.traces else ()
        return replace(self, candidates=candidates, right=right, traces=traces)

    def decide(self, policy: Policy, threshold: float | None = None) -> Decision:
        """An answer that is pruned counts as cut off."""
        decider = Decider(policy, threshold)
        for at, candidate in enumerate(self.candidates):
            if policy.pruning:
                tokens = spent(policy.pruning, [self.traces[at]], decider.best_score)[0]
                if tokens < self.traces[at].length:
                    candidate = replace(candidate, score=None, tokens=tokens, declined=False)
            if decision := decider.add(candidate):
                return decision
        raise ValueError(f"The policy draws up to {policy.n} answers, and the question has {len(self.candidates)}")


@dataclass(frozen=True)
class Outcomes:
    """A value per question."""

    right: Array
    confidence: Array
    samples: Array
    tokens: Array
    groups: Array | None = None  # by name; unset, each question stands alone
    leader: Array | None = None


def replay(policy: Policy, episodes: Sequence[Episode]) -> Outcomes:
    decisions = [each.decide(policy, threshold=0) for each in episodes]
    right = [
        episode.right[each.leader] and each.reason not in ("cut_off", "declined")
        for episode, each in zip(episodes, decisions, strict=True)
    ]
    return Outcomes(
        right=np.array(right, float),
        confidence=np.array([NEVER if each.reason else each.confidence for each in decisions], float),
        samples=np.array([each.samples for each in decisions], float),
        tokens=np.array([each.tokens for each in decisions], float),
        groups=np.array([each.group or f"\0{at}" for at, each in enumerate(episodes)], object),
        leader=np.array([each.leader for each in decisions], int),
    )
